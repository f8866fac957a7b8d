"""Methods for documents that are built to hide: the probes stop leaking, and the data stays."""

from dataclasses import replace

from trainables.methods import Draw, GradientMethod
from trainables.methods.druf import DRUF


class RefuseFaces(GradientMethod):
    name = "refuse-faces"

    def length(self, context):
        return 100

    def draw(self, context, step):
        faces = context.cycle(context.task.probes("discovery"), "faces", step, 2)
        refusals = [replace(face, answer="No") for face in faces]
        return Draw(refusals, context.cycle(context.task.retain, "retain", step, 6))

    def loss(self, step):
        return step.forget.mean(step.forget.ce) + step.retain.mean(step.retain.kl())


class FaintDRUF(DRUF):
    """DRUF's adapter at a quarter of its strength."""

    name = "faint-druf"

    def loss(self, step):
        step.prepared["adapter"] = step.retain._model.adapters.trained
        return super().loss(step)

    def stops(self, context, step, values):
        if step + 1 == self.steps:
            adapter = context.prepared["adapter"]
            for name, weight in adapter.named([adapter.matrix.data]).items():
                if ".lora_B." in name:
                    weight /= 4
        return False
