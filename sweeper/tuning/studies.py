"""A study is one method on one case. It hands out trials, and learns from those that end."""

import math
from collections import defaultdict, deque
from itertools import pairwise
from typing import Any

from sweeper.planning.units import Case, Unit
from sweeper.spec.schema import Spec
from sweeper.spec.space import Space
from trainables.methods import GradientMethod, Method
from trainables.scaling.tracing import Tracing


class Study:
    """A study whose settings are known in advance: a grid, or seeded random draws."""

    rounds = 1  # the fewest in which packs may take its trials. A study that learns needs results in between.

    def __init__(self, spec: Spec, case: Case, space: Space, seeds: list[int]) -> None:
        self.case = case
        self.space = space
        self.seeds = seeds
        self.budget = spec.setting_count(space)
        self.evaluations = spec.search.evaluations
        self.settings: dict[Method, list[Unit]] = {}
        self.prunes = spec.search.prune is not None
        self._waiting: deque[Unit] = deque()
        self._successors: dict[Unit, Unit] = {}
        self._blocked: set[Unit] = set()

    @property
    def units(self) -> list[Unit]:
        return [unit for units in self.settings.values() for unit in units]

    @property
    def remaining(self) -> int:
        """The number of trials still to hand out."""
        return len(self._waiting) + (self.budget - len(self.settings)) * len(self.seeds)

    @property
    def most_in_packs(self) -> int:
        """With so many of its trials running, a further one gets no seat beside another."""
        return math.ceil(self.budget / self.rounds) * len(self.seeds)

    def add(self, method: Method) -> None:
        units = self.settings[method] = [self.trial(method, seed) for seed in self.seeds]
        self._waiting += [unit for unit in units if not self._is_settled(unit)]

    def add_to_budget(self, method: Method) -> None:
        self.budget += 1
        self.add(method)

    def share_runs(self) -> None:
        """Chain the trials that differ only in length, so that each continues from the next shorter one's end."""
        chains: dict[object, dict[Any, Unit]] = defaultdict(dict)
        for unit in self._waiting:
            parts = unit.method.run_key_and_length() if isinstance(unit.method, GradientMethod) else None
            if parts:
                setting, length = parts
                chains[setting, unit.seed][length] = unit
        for by_length in chains.values():
            self._successors.update(pairwise(by_length[length] for length in sorted(by_length)))
        self._blocked = set(self._successors.values())

    def successor(self, unit: Unit) -> Unit | None:
        return self._successors.get(unit)

    def next_trial(self) -> Unit | None:
        unit = next((unit for unit in self._waiting if unit not in self._blocked), None)
        if unit:
            self._waiting.remove(unit)
        return unit

    def tell(self, unit: Unit) -> None:
        """Note that a trial has ended."""
        self._blocked.discard(self._successors.get(unit))

    def tracing(self, unit: Unit) -> Tracing | None:
        """Return what the trial is to find out by scaling its change, if anything."""
        return None

    def trial(self, method: Method, seed: int) -> Unit:
        return self.case.trial(method, seed)

    def _is_settled(self, unit: Unit) -> bool:
        """Say whether the trial need not run again. A pruned one does, if pruning is now off."""
        record = unit.folder.record()
        status = record and record.status
        return unit.trained or status == "diverged" or (status == "pruned" and self.prunes)
