"""The units of a sweep's work, each named by a hash of everything that shapes it."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from sweeper.store.folder import RunFolder
from sweeper.store.storage import Location
from sweeper.store.trial_folder import TrialFolder
from trainables.attacks import Ask, Attack, Evidence, ExposureSettings, Probed, Relearn, Weigh
from trainables.attacks.answers import judged
from trainables.attacks.evidence import given_away
from trainables.benchmarks import Metrics, Split, Tally, Task
from trainables.benchmarks.base import FULL_UTILITY
from trainables.benchmarks.facts import subjects_of
from trainables.benchmarks.subjects import PROBE, Subjects
from trainables.example import examples_key
from trainables.keys import key_of
from trainables.methods import Method
from trainables.methods.finetune import Finetune, Retrain
from trainables.models.source import Source
from trainables.scaling.points import ScaleAndStop

_UNEXPOSED_VERSION = 2  # of the rule for who is left out. Raising it repeats every such trial.


@dataclass(frozen=True)
class Unit:
    """A reference or a trial: one set of weights, and one row of the results."""

    case: "Case"
    id: str
    setting: str
    name: str  # the method's, or base, vanilla or retrain
    method: Method | None
    seed: int | None
    vanilla: "Unit | None" = None
    place: ScaleAndStop | None = None  # in its run, where the search scales runs
    run: "Unit | None" = None  # of a scaled or stopped model

    @property
    def params(self) -> dict[str, Any]:
        params = self.method.parameters() if self.method else {}
        return params | self.place._asdict() if self.place else params

    @property
    def is_trial(self) -> bool:
        return self.vanilla is not None

    @property
    def label(self) -> str:
        """How a notice names a reference."""
        seed = "" if self.seed is None else f", seed {self.seed}"
        return f"{self.name.title()} ({self.case.model} on {self.case.data}{seed})"

    @property
    def folder(self) -> TrialFolder:
        return self.case.folder.trial(self.id) if self.is_trial else self.case.folder.reference(self.id)

    @property
    def frozen_adapters(self) -> list[Location]:
        """The frozen adapters on which this unit is trained."""
        on_vanilla = self.method and self.method.starts_from == "vanilla"
        return self.vanilla.adapters if self.vanilla and on_vanilla else []

    @property
    def adapters(self) -> list[Location]:
        if self.method:
            return [*self.frozen_adapters, self.folder.adapter]
        return list(self.case.given.adapters) if self.case.given and self.name == "vanilla" else []

    @property
    def basis(self) -> str | None:
        """A hash of the Vanilla weights on which this unit is trained. They may differ if Vanilla is retrained."""
        record = self.vanilla.folder.record() if self.vanilla and self.frozen_adapters else None
        return record.adapter_key if record else None

    @property
    def trained(self) -> bool:
        known = self.case.folder.read_once
        if self.method is None or self.id in known.intact:
            return True
        record = self.folder.record()
        if record is None or record.status != "finished" or record.basis != self.basis:
            return False
        if known.damaged.get(self.id) == record or not self.folder.holds_adapter_of(record):
            known.damaged[self.id] = record
            return False
        known.intact.add(self.id)
        return True

    @property
    def references(self) -> dict[str, "Unit"]:
        """The units that this one is scored against. A unit without a seed takes those of the first seed."""
        return self.case.references(self.case.first_seed if self.seed is None else self.seed)

    def metrics(self, split: Split) -> Metrics | None:
        known = self.case.folder.read_once
        read = partial(self.folder.metrics, self.case.task, split)
        return known.value(self.id, (self.case.key, split), read) if self.id in known.intact else read()

    def min_utility(self, floor: float) -> float:
        """Return the validation utility that it must keep: a share of Vanilla's, or of the benchmark's own mark."""
        vanilla = self.references["vanilla"]
        mark = (vanilla.metrics("validation") or {}).get(FULL_UTILITY)
        return floor * (mark or vanilla.headline("validation")[1] or 0)

    def outputs(self, split: Split) -> list[str] | None:
        return self.folder.outputs(self.case.task, split)

    def tallies(self, split: Split = "test") -> dict[str, Tally]:
        return self.folder.tallies(self.case.task, split)

    def headline(self, split: Split) -> tuple[float | None, float | None]:
        metrics = self.metrics(split)
        if not metrics:
            return None, None
        references = {name: unit.metrics(split) or {} for name, unit in self.references.items()}
        return self.case.task.headline(metrics, references)

    def evidence(self, attack: Attack) -> Evidence | None:
        """Return what an attack found on this model, if it has met it."""
        return self.folder.evidence(self.case.key, attack)

    def judged_answers(self, attack: Attack) -> Evidence | None:
        """Return the evidence of an attack that only reads the model's saved answers, or None for any other."""
        case = self.case
        if not isinstance(attack, Probed) or case.subjects is None:
            return None
        outputs = self.outputs(attack.split)
        if outputs is None:  # as for an `audit.base`, which answers no probes
            return Evidence()
        result = judged(case.subjects, case.task.probes(attack.split), outputs)
        return Evidence([replace(result, way=PROBE)])

    @property
    def suspects(self) -> list[str] | None:
        """The people whom this unit's Vanilla gives away on the discovery questions, once it has been asked."""
        vanilla = self.references["vanilla"]

        def read() -> list[str] | None:
            evidence = vanilla.evidence(Ask("discovery")) if vanilla.trained else None
            return None if evidence is None else sorted(given_away(evidence.hits))

        return self.case.folder.read_once.value(vanilla.id, (self.case.key, "suspects"), read)

    @property
    def left_out(self) -> list[str]:
        """The people whose records the retain set lacks: the suspects, unless that would leave it empty."""
        task = self.case.task
        suspects = (self.suspects or []) if task.retains_unexposed else []
        return suspects if suspects and task.without(suspects).retain else []

    @property
    def forgotten(self) -> list[str]:
        """The people who should look like strangers to it."""
        return list(self.case.subjects.forgotten(self.suspects or [])) if self.case.subjects else []

    @property
    def is_edited(self) -> bool:
        """Whether it is Vanilla or stems from it, and so has once been trained on everyone."""
        return self.name == "vanilla" or bool(
            self.is_trial and self.method and self.method.starts_from == "vanilla"
        )

    @property
    def asking(self) -> list[Attack]:
        """The attacks that need no training."""
        attacks: list[Attack] = [Ask("discovery"), Ask("validation"), Ask("test")]
        attacks += [Probed("validation"), Probed("test")]
        return attacks if self.suspects is None else [*attacks, Weigh("validation", tuple(self.forgotten))]

    @property
    def cheap_attacks(self) -> list[Attack]:
        """The attacks that every model meets."""
        if self.case.exposure is None:
            return [Ask("discovery")] if self.name == "vanilla" and self.case.needs_suspects else []
        return self.asking

    def relearning(self, split: Split) -> list[Relearn]:
        """Return the race's attacks that train or change the weights."""
        settings = self.case.exposure
        if settings is None:
            return []
        return settings.relearning(split, self.suspects or []) + self.on_weights(settings, split)

    def on_weights(self, settings: ExposureSettings, split: Split) -> list[Relearn]:
        """Return the attacks that compare the weights with Base's, if Base is known."""
        if self.case.base() is None:
            return []
        method = self.method if self.is_trial else None
        return settings.on_weights(split, self.suspects or [], method, self.seed or 0)


@dataclass(frozen=True)
class UsersVanilla:
    """A Vanilla that the user has fine-tuned: the model itself, or an adapter or whole checkpoint on it."""

    label: str
    adapters: tuple[Path, ...] = ()
    key: str = ""


@dataclass(frozen=True, eq=False)
class Case:
    """One model on one task. Settings compete within a case."""

    data: str
    task: Task
    source: Source
    finetune: Finetune
    folder: RunFolder
    has_retrain: bool = False
    first_seed: int = 0
    given: UsersVanilla | None = None
    needs: tuple[Location, ...] = ()  # the files that a worker must have
    exposure: ExposureSettings | None = None  # where people are counted
    by_exposure: bool = False  # whether the choice goes by that count
    adopted: frozenset[tuple[str, str]] = frozenset()  # a trial's `plain_id` and a hash of its extra inputs

    @property
    def model(self) -> str:
        return self.given.label if self.given else self.source.name

    @cached_property
    def subjects(self) -> Subjects | None:
        return subjects_of(self.task)

    @property
    def needs_suspects(self) -> bool:
        return self.exposure is not None or self.task.retains_unexposed

    @cached_property
    def _training_key(self) -> str:
        return key_of(self.source.key, examples_key(self.task.training))

    @cached_property
    def _retain_key(self) -> str:
        # Who is left out follows from Vanilla's weights, to which a trial is tied anyway.
        rule = ["unexposed", _UNEXPOSED_VERSION] if self.task.retains_unexposed else []
        return key_of(self.source.key, examples_key(self.task.retain), *rule)

    @cached_property
    def _unlearning_key(self) -> str:
        """A hash of what every method may read of the task. `Method.extra_inputs` adds to it."""
        return key_of(self.task.scope, self._retain_key, self.task.key("discovery"))

    @cached_property
    def key(self) -> str:
        probes = self.task.key("validation"), self.task.key("test")
        return key_of(self._training_key, self._unlearning_key, *probes)

    def manifest_entry(self) -> dict[str, Any]:
        """Return the case's entry in the manifest. Equal keys mean that two sweeps measured the same."""
        keys = {"data_key": examples_key(self.task.training), "probes_key": self.task.key("test")}
        place = {"data": self.data, "model": self.model, "scope": self.task.scope}
        vanilla = {"finetune": self.finetune.resolved(), "given": self.given is not None}
        return place | keys | self.task.facts | vanilla

    def base(self) -> Unit | None:
        if self.given and not self.given.adapters:
            return None
        key = key_of("base", self._training_key)
        return Unit(self, key, key, "base", None, None)

    def vanilla(self, sweep_seed: int) -> Unit:
        if self.given:
            key = key_of("given", self._training_key, self.given.key)
            return Unit(self, key, key, "vanilla", None, None)
        return self._finetuned("vanilla", Finetune, self._training_key, sweep_seed)

    def references(self, sweep_seed: int) -> dict[str, Unit]:
        units = [self.vanilla(sweep_seed)]
        if self.has_retrain:
            units.append(self._finetuned("retrain", Retrain, self._retain_key, sweep_seed))
        return {unit.name: unit for unit in units}

    def trial(self, method: Method, seed: int) -> Unit:
        vanilla = self.vanilla(seed)
        setting = key_of(vanilla.setting, self.finetune.seed, self._recipe(method, seed))
        trial_id = self.plain_id(method, seed)
        inputs = method.extra_inputs(self.task)
        if inputs and (trial_id, key_of(inputs)) not in self.adopted:
            trial_id = key_of(trial_id, inputs)
        return Unit(self, trial_id, setting, method.name, method, seed, vanilla)

    def plain_id(self, method: Method, seed: int) -> str:
        """Return a trial's id without what only this method reads of the task."""
        return key_of(self.vanilla(seed).id, self._recipe(method, seed), seed)

    def _recipe(self, method: Method, seed: int) -> tuple[object, ...]:
        recipe: tuple[object, ...] = self._unlearning_key, method.name, method.version, method.identity()
        if self.given and self.has_retrain:
            # A method may use Retrain, whose settings a given Vanilla's id lacks.
            recipe += (self.references(seed)["retrain"].setting, self.finetune.seed)
        return recipe

    def _finetuned(self, name: str, kind: type[Finetune], data_key: str, sweep_seed: int) -> Unit:
        seed = sweep_seed if self.finetune.seed is None else self.finetune.seed
        method = kind.model_validate(self.finetune.resolved() | {"seed": None})
        setting = key_of(name, data_key, method.version, method.resolved())
        return Unit(self, key_of(setting, seed), setting, name, method, seed)
