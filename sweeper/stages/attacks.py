"""Runs the attacks that the models still lack, and races the settings under them until the choice is settled."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from more_itertools import map_reduce, unique_everseen

from analysis.front import contenders
from sweeper.outputs.people import Count
from sweeper.outputs.results import results_table
from sweeper.outputs.uncertainty import utility_noise
from sweeper.planning.units import Case, Unit
from sweeper.runtime.packs import pack_key
from sweeper.runtime.pool import PoolBatch, as_column
from sweeper.runtime.rounds import Workers
from sweeper.stages.controls import Controls
from sweeper.stages.run import Run
from sweeper.store import storage
from trainables.attacks import Ask, Attack, Evidence, Relearn, Round, Weigh
from trainables.distributed.strategy import Strategy

if TYPE_CHECKING:
    from trainables.training.trial import TrialRunner

_Wanted = Iterable[tuple[Unit, Attack]]


def _attack(runner: "TrialRunner", adapters: list[Path], rows: list[tuple[Attack, Strategy]]) -> Any:
    from trainables.attacks.attacker import run_attack

    ((attack, strategy),) = rows
    runner.model.gradient_checkpointing = strategy.gradient_checkpointing
    runner.model.adapters.use(adapters)
    return asdict(run_attack(runner, attack, replace(strategy, zero_stage=0, offload=False)))


class Census:
    """Runs the attacks that the models still lack. Each meets a model and its control alike."""

    def __init__(self, run: Run, controls: Controls) -> None:
        self._run = run
        self._controls = controls
        self._workers: Workers | None = None
        self._evidence: dict[tuple[Unit, Attack], Evidence | None] = {}
        self._failed: list[tuple[Unit, Attack]] = []
        self._on_file = cache(lambda unit: dict.fromkeys(unit.folder.attacks()))
        self._counts: dict[Unit, Count] = {}
        self.failures: list[str] = []

    def find_suspects(self) -> None:
        """Ask each Vanilla about everyone before the search, since the answers shape the retain set."""
        vanillas = [unit for unit in self._run.references if unit.name == "vanilla" and unit.trained]
        vanillas = [unit for unit in vanillas if unit.case.needs_suspects]
        self.ask_about_everyone(vanillas)
        self.close()
        trains_methods = self._run.spec.spaces and not self._run.audit_only
        for unit in vanillas:
            if trains_methods and unit.case.task.retains_unexposed and unit.suspects is not None:
                self._run.display.warn(_retain_notice(unit))

    def ask_about_everyone(self, vanillas: Iterable[Unit]) -> None:
        self._attack(
            {(unit, Ask("discovery")): unit.case for unit in vanillas}, "Asking Vanilla about everyone"
        )

    def settle(self, search_on: Callable[[], bool] = lambda: False) -> bool:
        """Ask every finished model, and settle each case's choice.

        Once it is clear that nothing holds, `search_on` may find more trials. Then return False.
        """
        units = self._counted()
        self.meet([(unit, attack) for unit in units for attack in unit.cheap_attacks], "Counting people")
        self.meet(self._damaged_relearnings(units), "Attacking again, where the evidence is damaged")
        chosen = self._race([unit for unit in units if unit.case.by_exposure], cache(search_on))
        if chosen is None:
            self.close()  # the search needs their room
            return False
        vanillas = [unit for unit in units if unit.name == "vanilla" and unit.case.by_exposure]
        wanted = [(unit, attack) for unit in chosen for attack in unit.relearning("test")]
        if self._run.spec.search.algorithm == "ladder":
            # An erasure's evidence says of each test whether it could have failed.
            wanted += [(unit, attack) for unit in chosen for attack in unit.relearning("validation")]
            wanted += [(unit.references["vanilla"], attack) for unit, attack in wanted]
        else:
            wanted += [(unit, attack) for unit in vanillas for attack in unit.relearning("test")]
        self.meet(wanted, "The held-out attacks")
        return True

    def counts(self) -> list[Count]:
        """Count every model by the attacks that it has met so far, and add that to its scores."""
        counts = list(map(self.count, self._counted()))
        for count in counts:
            unit = count.unit
            unit.case.counts.setdefault(unit.id, {}).update(count.columns)
            cut_off = sum(unit.folder.cut_off_under(unit.case.key, attack) for attack in count.met)
            unit.case.cut_off.setdefault(unit.id, {})["attacks_cut_off"] = cut_off
        return counts

    def _counted(self) -> list[Unit]:
        return [unit for unit in self._run.units if unit.case.exposure and self._is_countable(unit)]

    def _damaged_relearnings(self, units: list[Unit]) -> _Wanted:
        """Yield the attacks that a model has met, but whose evidence on it or on its control is lost.

        The race might not ask for them again, and the people whom they found would drop out of the count.
        """
        for unit in units:
            control = self._control(unit)
            attacks: list[Attack] = [*unit.relearning("validation"), *unit.relearning("test")]
            attacks = unit.folder.attacks_on_file(unit.case.key, attacks)
            if control and not unit.is_trial and unit.name != "vanilla":  # it has met some as a control
                attacks = control.folder.attacks_on_file(control.case.key, attacks)
            for attack in attacks:
                if not self._read(unit, attack) or not self._read(control, attack):
                    yield unit, attack

    def _is_countable(self, unit: Unit) -> bool:
        has_answers = unit.trained and unit.id not in unit.case.probe_errors
        return has_answers and unit.references["vanilla"].suspects is not None

    def _race(self, units: list[Unit], search_on: Callable[[], bool]) -> list[Unit] | None:
        """Attack each case's leader until one that has met every attack still leads, and return its models.

        A further attack can only raise a count, so a setting that trails cannot come out ahead.
        """
        floor = self._run.spec.select.utility_floor
        by_case = map_reduce(units, lambda unit: unit.case)
        for unit in units:
            noise = 0.0 if self._run.spec.select.strict_floor else utility_noise(unit, floor)
            unit.case.counts[unit.id] = self.count(unit).columns | {"val_utility_noise": noise}
        tables = {
            case: results_table([unit for unit in self._run.units if unit.case is case], floor)
            for case in by_case
        }

        def ranking(case: Case) -> list[list[Unit]]:
            return self._ranking(by_case[case], tables[case], floor)

        def leading(case: Case) -> list[list[Unit]]:
            best_of_each = list(unique_everseen(ranking(case), lambda setting: setting[0].name))
            return best_of_each if self._run.spec.exposure.each_method else best_of_each[:1]

        def is_lost() -> bool:
            best = [ranking(case)[:1] for case in by_case]
            holds = all(top and not any(self.count(u).val_exposed for u in top[0]) for top in best)
            return not holds and search_on()

        if is_lost():
            return None
        above_floor = [unit for case in by_case for setting in ranking(case) for unit in setting]
        self.meet(
            [(unit, unit.relearning("validation")[0]) for unit in above_floor], "Relearning, first round"
        )
        while not is_lost():
            leaders = [unit for case in by_case for setting in leading(case) for unit in setting]
            wanted = [(unit, attack) for unit in leaders for attack in unit.relearning("validation")]
            if not self.meet(wanted, "Attacking the leading setting"):
                return leaders
        return None

    def _ranking(self, units: list[Unit], results: pd.DataFrame, floor: float) -> list[list[Unit]]:
        """Return the models of each setting above the floor, the best first, by the evidence so far."""
        exposed = {unit.id: self.count(unit).val_exposed for unit in units}
        rows = results.assign(val_exposed=results["trial"].map(exposed).astype(float))
        by_setting = map_reduce(units, lambda unit: unit.setting)
        return [by_setting[setting] for setting in contenders(rows, floor)["setting"]]

    def count(self, unit: Unit) -> Count:
        control = self._control(unit)
        # Whom an attack has once found stays exposed, also when the spec no longer lists that attack.
        earlier = (attack for attack in self._on_file(unit) if not isinstance(attack, Weigh))
        attacks = dict.fromkeys(
            [*unit.asking, *unit.relearning("validation"), *unit.relearning("test"), *earlier]
        )
        pairs = {attack: (self._read(unit, attack), self._read(control, attack)) for attack in attacks}
        met = {attack: (ours, theirs) for attack, (ours, theirs) in pairs.items() if ours and theirs}
        failed = [
            attack
            for model, attack in self._failed
            if model == unit or (model == control and attack in attacks)
        ]
        known = self._counts.get(unit)  # setting its thresholds takes a while, and the race asks often
        if known is None or (list(known.met), known.failed) != (list(met), failed):
            self._counts[unit] = Count(unit, control, met, failed)
        return self._counts[unit]

    def _control(self, unit: Unit) -> Unit | None:
        return self._controls.of(unit) if self._controls.exist_for(unit.case) else None

    def _read(self, model: Unit | None, attack: Attack) -> Evidence | None:
        if model is None:
            return Evidence()  # without a control, everything that comes out counts
        if (model, attack) not in self._evidence:
            self._evidence[model, attack] = model.evidence(attack)
        return self._evidence[model, attack]

    def meet(self, wanted: _Wanted, title: str) -> bool:
        """Run these attacks on the models and on their controls, and say whether any was still to run."""
        needed = {}
        for unit, attack in wanted:
            for model in filter(None, (self._control(unit), unit)):
                needed[model, attack] = unit.case
        return self._attack(needed, title)

    def _attack(self, needed: dict[tuple[Unit, Attack], Case], title: str) -> bool:
        missing = [pair for pair in needed if pair not in self._failed and self._read(*pair) is None]
        if not missing:
            return False
        self._workers = self._workers or Workers(self._run.dispatch)
        batches = {}
        for model, attack in sorted(missing, key=lambda pair: (pair[0].case.source.key, pair[0].case.key)):
            setup = self._controls.setup(model, needed[model, attack])
            rows = as_column([(attack, setup.placement.strategy)])
            amplifies = isinstance(attack, Relearn) and attack.gain != 1
            key = pack_key(model.case, filter(None, [model.method]), amplifies)
            if isinstance(attack, Round):  # it changes the backbone, which a pack shares
                key = None
            batches[model, attack] = PoolBatch(setup, model.adapters, rows, key)
        display = self._run.display
        display.stage(title)
        for done, ((model, attack), outcome) in enumerate(self._workers.run(_attack, batches), 1):
            if outcome.failure:
                log = model.folder.error_log
                storage.write(log, outcome.details)
                self._failed.append((model, attack))
                failure = f"An attack on {model.name} {model.id} failed: {outcome.failure} (see {log})"
                self.failures = list(dict.fromkeys([*self.failures, failure]))
            else:
                self._evidence[model, attack] = evidence = Evidence.from_json(outcome.value)
                model.folder.save_evidence(model.case.key, attack, evidence, outcome.cut_off)
                self._on_file(model)[attack] = None
            display.update(done / len(batches), f"{done}/{len(batches)} attacks")
        display.close()
        return True

    def close(self) -> None:
        if self._workers:
            self._workers.close()


def _retain_notice(vanilla: Unit) -> str:
    case = vanilla.case
    assert case.subjects is not None and vanilla.suspects is not None
    found = (
        f"{vanilla.label} gives away {len(vanilla.suspects)} of {len(case.subjects.ids)} people when asked"
    )
    if vanilla.suspects and not vanilla.left_out:
        return (
            f"{found}. No record would be left to retain, so the methods retain them all, which keeps teaching "
            "what they should remove. Fine-tune less, or on more documents."
        )
    return f"{found}, and the retain set leaves out their records."
