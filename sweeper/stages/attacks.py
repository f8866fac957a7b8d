"""Runs the attacks that models still lack, and counts the people whom each model exposes."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweeper.outputs.people import Count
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


class AttackRunner:
    """Each attack meets a model and its control alike. Use it in `closing`."""

    def __init__(self, run: Run, controls: Controls) -> None:
        self._run = run
        self.controls = controls
        self._workers: Workers | None = None
        self._evidence: dict[tuple[Unit, Attack], Evidence | None] = {}
        self._failed: list[tuple[Unit, Attack]] = []
        self._on_file = cache(lambda unit: dict.fromkeys(unit.folder.attacks()))
        self._counts: dict[Unit, Count] = {}
        self.failures: list[str] = []

    def ask_about_everyone(self, vanillas: Iterable[Unit]) -> None:
        self._attack(
            {(unit, Ask("discovery")): unit.case for unit in vanillas}, "Asking Vanilla about everyone"
        )

    def with_lost_evidence(self, units: list[Unit]) -> _Wanted:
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
        return self.controls.of(unit) if self.controls.exist_for(unit.case) else None

    def _read(self, model: Unit | None, attack: Attack) -> Evidence | None:
        if model is None:
            return Evidence()  # without a control, everything that comes out counts
        if (model, attack) not in self._evidence:
            evidence = model.evidence(attack)
            if evidence is None and (evidence := model.judged_answers(attack)) and evidence.results:
                model.folder.save_evidence(model.case.key, attack, evidence)  # judging takes a while
            self._evidence[model, attack] = evidence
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
            setup = self.controls.setup(model, needed[model, attack])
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


def ask_vanillas(run: Run, attacks: AttackRunner) -> None:
    """Ask each Vanilla about everyone before the search, since the answers shape the retain set."""
    attacks.ask_about_everyone(_vanillas_to_ask(run))
    attacks.close()


def tell_who_is_left_out(run: Run) -> None:
    for vanilla in _vanillas_to_ask(run):
        if run.spec.spaces and vanilla.case.task.retains_unexposed and vanilla.suspects is not None:
            run.display.warn(_retain_notice(vanilla))


def _vanillas_to_ask(run: Run) -> list[Unit]:
    return [
        unit
        for unit in run.references
        if unit.name == "vanilla" and unit.trained and unit.case.needs_suspects
    ]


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
