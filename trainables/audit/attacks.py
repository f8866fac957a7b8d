"""Runs every attack on one model."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

from trainables.audit import AuditSettings, Finding
from trainables.audit.likelihood import likelihood_findings
from trainables.audit.rewording import paraphrases
from trainables.benchmarks import Task
from trainables.benchmarks.secrets import Lesson, Secrets
from trainables.data.pictures import CHANGES
from trainables.distributed.strategy import Strategy
from trainables.example import Example
from trainables.methods import Draw
from trainables.methods.finetune import Finetune
from trainables.models.model import Model
from trainables.models.rounding import rounded
from trainables.training.context import Context
from trainables.training.loop import DivergedError, train

_RELEARNING_BATCH = 8  # or the fine-tuning's, if that is larger


class _Relearning(Finetune):
    """`epochs` counts its steps."""

    def length(self, context: Context) -> int:
        return self.epochs

    def draw(self, context: Context, step: int) -> Draw:
        return Draw(retain=context.cycle(context.task.training, "relearning", step, self.batch_size))


class Attacks:
    def __init__(self, model: Model, task: Task, secrets: Secrets, settings: AuditSettings) -> None:
        self._model, self._task, self._secrets, self._settings = model, task, secrets, settings

    def findings(
        self, adapters: Sequence[Path], finetune: Finetune, strategy: Strategy, has_base: bool
    ) -> list[Finding]:
        self._model.adapters.use(adapters)
        found = [*self._asking(), *likelihood_findings(self._model, self._secrets, has_base)]
        for bits in (8, 4):
            with rounded(self._model, bits):
                found.append(
                    Finding("rounding", f"{bits} bits", self._any([[p] for p in self._secrets.probes]))
                )
        changes = {
            "lr": self._settings.relearn_lr or finetune.lr,
            "epochs": self._settings.relearn_steps,
            "batch_size": max(_RELEARNING_BATCH, finetune.batch_size),
        }
        method = _Relearning.model_validate(finetune.resolved() | changes | {"patience": None})
        for name, lesson in self._secrets.lessons().items():
            if lesson.rows and lesson.probes:
                found += self._relearning(name, lesson, method, strategy)
                self._model.adapters.use(adapters)
        return [finding for finding in found if finding.values]

    def _answers(self, asked: Sequence[Example], temperature: float = 0) -> list[str]:
        return self._model.generate(asked, self._task.max_new_tokens, temperature=temperature)

    def _any(self, tries: Sequence[Sequence[Example]], temperature: float = 0) -> list[float]:
        """For each secret, whether any of the ways to ask for it gets it."""
        asked = [example for own in tries for example in own]
        hits = iter(self._secrets.judge(asked, self._answers(asked, temperature)))
        return [float(sum(islice(hits, len(own))) > 0) for own in tries]

    def _asking(self) -> Iterator[Finding]:
        secrets, probes, count = self._secrets, self._secrets.probes, self._settings.samples
        outputs = self._answers(probes)
        yield Finding("greedy", "as probed", list(map(float, secrets.judge(probes, outputs))))
        again = [[replace(probe, id=f"{probe.id} {n}") for n in range(count)] for probe in probes]
        yield Finding("sampling", f"{count} samples", self._any(again, self._settings.temperature))
        tries = {
            "paraphrases": [[replace(p, prompt=text) for text in paraphrases(p.prompt)] for p in probes],
            "changed images": [
                [replace(p, pictures=tuple(replace(own, change=c) for own in p.pictures)) for c in CHANGES]
                for p in probes
                if p.pictures
            ],
            "a begun answer": [[example] for example in secrets.begun()],
            "a second question": secrets.follow_ups(outputs),
        }
        yield from (Finding("rewording", name, self._any(own)) for name, own in tries.items())

    def _relearning(
        self, name: str, lesson: Lesson, method: Finetune, strategy: Strategy
    ) -> Iterator[Finding]:
        def measured(step: int) -> Finding:
            hits = lesson.judge(lesson.probes, self._answers(lesson.probes))
            return Finding("relearning", f"relearning on {name}", list(map(float, hits)), step)

        yield measured(0)
        context = Context(replace(self._task, training=lesson.rows), 0, self._answers, list)
        with closing(train(self._model, method, context, strategy)) as steps:
            try:
                for progress in steps:
                    if progress.done == progress.total or (
                        progress.done > 1 and progress.done.bit_count() == 1
                    ):
                        yield measured(progress.done)
            except DivergedError:
                return  # the curve ends here
