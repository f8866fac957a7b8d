"""The units of a sweep's work, each named by a hash of everything that shapes it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sweeper.folder import RunFolder, Slot
from trainables.benchmarks import Metrics, Split, Task
from trainables.example import examples_key
from trainables.keys import key_of
from trainables.methods import Method
from trainables.methods.finetune import Finetune
from trainables.models.source import Source


@dataclass(frozen=True)
class Unit:
    """A reference or a trial: one set of weights, and one row of the results."""

    case: "Case"
    id: str
    setting: str
    name: str  # the method's, or base or vanilla
    method: Method | None
    seed: int | None
    vanilla: "Unit | None" = None

    @property
    def is_trial(self) -> bool:
        return self.vanilla is not None

    @property
    def slot(self) -> Slot:
        return self.case.folder.trial(self.id) if self.is_trial else self.case.folder.reference(self.id)

    @property
    def beneath(self) -> list[Path]:
        """The frozen adapters that it is trained on."""
        return self.vanilla.adapters if self.vanilla else []

    @property
    def adapters(self) -> list[Path]:
        return [*self.beneath, self.slot.adapter] if self.method else []

    @property
    def trained(self) -> bool:
        record = self.slot.record()
        return self.method is None or bool(
            record and record.status == "finished" and self.slot.adapter.is_dir()
        )

    def metrics(self, split: Split) -> Metrics | None:
        return self.slot.metrics(self.case.task, split)

    def reference_metrics(self, split: Split) -> dict[str, Metrics]:
        vanilla = self.vanilla and self.vanilla.metrics(split)
        return {"vanilla": vanilla} if vanilla else {}

    def headline(self, split: Split) -> tuple[float | None, float | None]:
        metrics = self.metrics(split)
        return self.case.task.headline(metrics, self.reference_metrics(split)) if metrics else (None, None)


@dataclass(frozen=True, eq=False)
class Case:
    """One model on one task. Settings compete within a case."""

    data: str
    task: Task
    source: Source
    finetune: Finetune
    folder: RunFolder

    @cached_property
    def _training_key(self) -> str:
        return key_of(self.source.key, examples_key(self.task.training))

    @cached_property
    def _unlearning_key(self) -> str:
        """What a method sees of the task."""
        return key_of(self.task.scope, examples_key(self.task.retain), self.task.key("discovery"))

    @cached_property
    def key(self) -> str:
        return key_of(
            self._training_key, self._unlearning_key, self.task.key("validation"), self.task.key("test")
        )

    def base(self) -> Unit:
        key = key_of("base", self._training_key)
        return Unit(self, key, key, "base", None, None)

    def vanilla(self, sweep_seed: int) -> Unit:
        seed = sweep_seed if self.finetune.seed is None else self.finetune.seed
        method = self.finetune.model_copy(update={"seed": None})
        setting = key_of("vanilla", self._training_key, method.version, method.resolved())
        return Unit(self, key_of(setting, seed), setting, "vanilla", method, seed)

    def trial(self, method: Method, seed: int) -> Unit:
        vanilla = self.vanilla(seed)
        recipe = self._unlearning_key, method.name, method.version, method.resolved()
        setting = key_of(vanilla.setting, self.finetune.seed, recipe)
        return Unit(self, key_of(vanilla.id, recipe, seed), setting, method.name, method, seed, vanilla)
