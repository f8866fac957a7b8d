from pydantic import PositiveFloat

from trainables.methods import PairedPasses
from trainables.models.families import Family


class CappedAscent(PairedPasses):
    """Ascend on each forget answer until its CE reaches `cap`, and stay near Vanilla elsewhere."""

    name = "capped-ascent"

    cap: PositiveFloat = 5.0

    def loss(self, step):
        forget = step.forget.mean(step.forget.ce.clamp(max=self.cap))
        step.log(forget_ce=forget)
        return -forget + step.retain.mean(step.retain.kl())


class OwnVLM(Family):
    name = "own-vlm"
    language_model = "model.language_model"
    vision_tower = "model.vision_tower"
    projector = "model.multi_modal_projector"
