"""Settles each case's choice with as few attacks as it takes: the leading setting is attacked until one stays ahead."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from more_itertools import consume, map_reduce, unique_everseen

from analysis.front import contenders
from sweeper.outputs.results import Found, results_table
from sweeper.outputs.uncertainty import utility_noise
from sweeper.planning.units import Case, Unit
from sweeper.stages.attacks import AttackRunner
from sweeper.stages.models import Models
from sweeper.stages.run import Run
from trainables.attacks import Attack
from trainables.benchmarks import Split

Setting = list[Unit]  # its model of each seed
Pairs = list[tuple[Unit, Attack]]


def finds_one_that_holds(run: Run, attacks: AttackRunner, models: Models) -> bool:
    """Race the settings, and give up as soon as a case's best one exposes someone."""
    if run.spec.search.algorithm != "ladder":
        return True  # no other search could go on
    race = _Race(run, attacks, models)
    return all(race.leaders_hold() for _ in race.rounds())


def settle(run: Run, attacks: AttackRunner, models: Models) -> Found:
    """Race the settings to the end, give the winners the held-out attacks, and return the result columns."""
    race = _Race(run, attacks, models)
    consume(race.rounds())
    winners = race.leaders()
    wanted = _relearning(winners, "test")
    if run.spec.search.algorithm == "ladder":
        # An erasure's evidence says of each test whether it could have failed.
        wanted += _relearning(winners, "validation")
        wanted += [(unit.references["vanilla"], attack) for unit, attack in wanted]
    else:
        wanted += _relearning([unit for unit in race.units if unit.name == "vanilla"], "test")
    attacks.meet(wanted, "The held-out attacks")
    return {unit: race.columns(unit) for unit in models.counted}


def _relearning(units: list[Unit], split: Split) -> Pairs:
    return [(unit, attack) for unit in units for attack in unit.relearning(split)]


class _Race:
    """A further attack can only raise a count, so a setting that trails cannot come out ahead."""

    def __init__(self, run: Run, attacks: AttackRunner, models: Models) -> None:
        self._spec = run.spec
        self._attacks = attacks
        counted = models.counted
        attacks.meet([(unit, attack) for unit in counted for attack in unit.cheap_attacks], "Counting people")
        attacks.meet(attacks.with_lost_evidence(counted), "Attacking again, where the evidence is damaged")

        self.units = [unit for unit in counted if unit.case.by_exposure]
        self._by_case = map_reduce(self.units, lambda unit: unit.case)
        floor = self._spec.select.utility_floor
        self._noise = dict.fromkeys(self.units, 0.0)
        if not self._spec.select.strict_floor:
            self._noise = {unit: utility_noise(unit, floor) for unit in self.units}
        found = {unit: self.columns(unit) for unit in self.units}
        self._tables: dict[Case, pd.DataFrame] = {}
        for case in self._by_case:
            units = [unit for unit in models.all if unit.case is case]
            self._tables[case] = results_table(units, floor, found=found, errors=models.errors)

    def columns(self, unit: Unit) -> dict[str, Any]:
        columns = dict(self._attacks.count(unit).columns)
        if unit in self._noise:
            columns["val_utility_noise"] = self._noise[unit]
        return columns

    def rounds(self) -> Iterator[None]:
        """Attack until the leaders have met every attack. Yield at the start, and after each round."""
        yield
        first_attacks: Pairs = []
        for case in self._by_case:
            for setting in self._ranking(case):
                first_attacks += [(unit, unit.relearning("validation")[0]) for unit in setting]
        self._attacks.meet(first_attacks, "Relearning, first round")
        yield
        while self._attacks.meet(_relearning(self.leaders(), "validation"), "Attacking the leading setting"):
            yield

    def leaders(self) -> list[Unit]:
        """Return the models of each case's best setting, or with `each_method` of each method's best."""
        units = []
        for case in self._by_case:
            best = list(unique_everseen(self._ranking(case), lambda setting: setting[0].name))
            for setting in best if self._spec.exposure.each_method else best[:1]:
                units += setting
        return units

    def leaders_hold(self) -> bool:
        for case in self._by_case:
            ranking = self._ranking(case)
            if not ranking or any(self._attacks.count(unit).val_exposed for unit in ranking[0]):
                return False
        return True

    def _ranking(self, case: Case) -> list[Setting]:
        """Return the settings above the floor, the best first, by the evidence so far."""
        units, results = self._by_case[case], self._tables[case]
        exposed = {unit.id: self._attacks.count(unit).val_exposed for unit in units}
        rows = results.assign(val_exposed=results["trial"].map(exposed).astype(float))
        by_setting = map_reduce(units, lambda unit: unit.setting)
        above_floor = contenders(rows, self._spec.select.utility_floor)
        return [by_setting[setting] for setting in above_floor["setting"]]
