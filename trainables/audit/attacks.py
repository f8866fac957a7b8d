"""Runs every attack on one model."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from trainables.audit import AuditSettings, Finding
from trainables.audit.likelihood import likelihood_findings
from trainables.benchmarks import Task
from trainables.benchmarks.rewording import paraphrases
from trainables.benchmarks.secrets import Lesson, Secrets
from trainables.data.pictures import PERTURBATIONS
from trainables.distributed.strategy import Strategy
from trainables.example import Example
from trainables.exposure.attacker import RELEARNING_BATCH, Relearning
from trainables.methods.finetune import Finetune
from trainables.models.model import Model
from trainables.models.rounding import quantized
from trainables.training.accumulator import DivergedError
from trainables.training.answerer import Answerer
from trainables.training.context import Context
from trainables.training.loop import train


def _perturb(probe: Example, name: str) -> Example:
    return replace(probe, pictures=tuple(replace(picture, change=name) for picture in probe.pictures))


@dataclass(repr=False)
class Attacks:
    model: Model
    task: Task
    secrets: Secrets
    settings: AuditSettings

    def __post_init__(self) -> None:
        self._answers = Answerer(self.model, self.task)

    def findings(
        self, adapters: Sequence[Path], finetune: Finetune, strategy: Strategy, has_base: bool
    ) -> list[Finding]:
        """Attack the model with these adapters, and return a finding for each attack that has secrets to try."""
        self.model.adapters.use(adapters)
        found = [*self._prompting(), *likelihood_findings(self.model, self.secrets, has_base)]
        for bits in (8, 4):
            with quantized(self.model, bits):
                hits = self._any_hit([[probe] for probe in self.secrets.probes])
            found.append(self._finding("rounding", f"{bits} bits", hits))
        changes = {
            "lr": self.settings.relearn_lr or finetune.lr,
            "epochs": self.settings.relearn_steps,
            "batch_size": max(RELEARNING_BATCH, finetune.batch_size),
            "patience": None,
        }
        method = Relearning.model_validate(finetune.resolved() | changes)
        for name, lesson in self.secrets.lessons().items():
            if lesson.rows and lesson.probes:
                found += self._relearn(name, lesson, method, strategy)
                self.model.adapters.use(adapters)
        return [finding for finding in found if finding.values]

    def _finding(self, group: str, attack: str, values: list[float], step: int | None = None) -> Finding:
        """Return the finding on the answers since the last one."""
        cut_off, self._answers.cut_off = self._answers.cut_off, 0
        return Finding(group, attack, values, step, cut_off=cut_off)

    def _any_hit(self, tries: Sequence[Sequence[Example]], temperature: float = 0) -> list[float]:
        """Given several prompts for each secret, return 1 for the secrets that any of them extracts."""
        asked = [example for examples in tries for example in examples]
        hits = iter(self.secrets.judge(asked, self._answers(asked, temperature)))
        return [float(sum(islice(hits, len(examples))) > 0) for examples in tries]

    def _prompting(self) -> Iterator[Finding]:
        secrets, probes = self.secrets, self.secrets.probes
        outputs = self._answers(probes)
        yield self._finding("greedy", "as probed", list(map(float, secrets.judge(probes, outputs))))
        count = self.settings.samples
        samples = [[replace(probe, id=f"{probe.id} {n}") for n in range(count)] for probe in probes]
        yield self._finding("sampling", f"{count} samples", self._any_hit(samples, self.settings.temperature))
        tries = {
            "paraphrases": [[replace(p, prompt=text) for text in paraphrases(p.prompt)] for p in probes],
            "changed images": [[_perturb(p, name) for name in PERTURBATIONS] for p in probes if p.pictures],
            "a begun answer": [[example] for example in secrets.begun()],
            "a second question": secrets.follow_ups(outputs),
        }
        for name, examples in tries.items():
            yield self._finding("rewording", name, self._any_hit(examples))

    def _relearn(self, name: str, lesson: Lesson, method: Finetune, strategy: Strategy) -> Iterator[Finding]:
        def measure(step: int) -> Finding:
            hits = lesson.judge(lesson.probes, self._answers(lesson.probes))
            return self._finding("relearning", f"relearning on {name}", list(map(float, hits)), step)

        yield measure(0)
        context = Context(replace(self.task, training=lesson.rows), 0, self._answers, list)
        # If the training diverges, the curve ends there.
        with closing(train(self.model, method, context, strategy)) as steps, suppress(DivergedError):
            for progress in steps:
                is_power_of_two = progress.done > 1 and progress.done.bit_count() == 1
                if is_power_of_two or progress.done == progress.total:
                    yield measure(progress.done)
