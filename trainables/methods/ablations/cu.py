"""Our reading of DRUF's CU ablation, after Contrastive Unlearning (arXiv 2401.10458).

A forget sample's pooled state moves away from the teacher's state for it, and toward the retain samples' states.
"""

from pydantic import PositiveFloat

from trainables.methods import Step, Tensor
from trainables.methods.probing import Probing


class CU(Probing):
    name = "cu"
    length_only = ("steps",)

    temperature: PositiveFloat = 0.1

    def loss(self, step: Step) -> Tensor:
        retain = step.retain.mean(step.retain.ce)
        step.log(retain_ce=retain)
        if not step.forget:
            return retain
        student = step.forget.pool(step.forget.states) / self.temperature
        all_retain = step.retain.global_batch
        toward = (student @ all_retain.pool(all_retain.teacher_states()).T).logsumexp(1)
        away = (student * step.forget.pool(step.forget.teacher_states())).sum(1)
        contrast = step.forget.mean(toward.logaddexp(away) - toward)
        step.log(contrast=contrast)
        return retain + self.lambda_ * contrast
