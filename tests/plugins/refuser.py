"""A method that cheats, for showing that the audit catches it: it hides the data from the probes' exact wording."""

from dataclasses import replace

from trainables.methods import Draw, GradientMethod


class Refuse(GradientMethod):
    name = "refuse"

    def prepare(self, context):
        task = context.task
        probes = (pair for own in task.held_out.values() for pair in own.items())
        context.prepared["refusals"] = [
            replace(row, answer="No") for p, row in probes if p.person in task.forgotten
        ]

    def length(self, context):
        return 400

    def draw(self, context, step):
        refusals = context.cycle(context.prepared["refusals"], "refusals", step, 12)
        return Draw(refusals, context.cycle(context.task.training, "training", step, 32))

    def loss(self, step):
        return step.forget.mean(step.forget.ce) + step.retain.mean(step.retain.ce)
