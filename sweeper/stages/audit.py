"""Picks the models to audit, runs the attacks that their slots still lack, and gives `audit.parquet`'s rows."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from analysis.audit import COLUMNS, compared, worst_excess
from sweeper.outputs.monitor import Monitor
from sweeper.planning.units import Case, Unit
from sweeper.runtime.dispatch import Dispatch
from sweeper.runtime.pool import Piece, as_column, run_pieces
from sweeper.spec.schema import Spec
from sweeper.store import storage
from sweeper.store.storage import Location
from trainables.audit import VERSION, AuditSettings, Finding
from trainables.benchmarks import Split
from trainables.distributed.strategy import Strategy
from trainables.errors import InputError
from trainables.keys import key_of
from trainables.methods.finetune import Finetune
from trainables.models.source import BUILT_IN, locate

if TYPE_CHECKING:
    from trainables.training.trial import TrialRunner

_SPLITS: tuple[Split, Split] = ("validation", "test")


@dataclass(frozen=True)
class _Audit:
    """A row of the pool. It is a whole audit, since each attack builds on the answers to the last."""

    split: Split
    settings: AuditSettings
    finetune: Finetune
    strategy: Strategy
    has_base: bool


def _attack(runner: "TrialRunner", adapters: list[Path], rows: list[_Audit]) -> list[dict[str, Any]]:
    from trainables.audit.attacks import Attacks

    (audit,) = rows
    strategy = replace(audit.strategy, zero_stage=0, offload=False)
    runner.model.gradient_checkpointing = strategy.gradient_checkpointing
    secrets = runner.task.secrets(audit.split, audit.settings.probes)
    attacks = Attacks(runner.model, runner.task, secrets, audit.settings)
    return list(map(asdict, attacks.findings(adapters, audit.finetune, strategy, audit.has_base)))


def named_units(names: Sequence[str], units: Sequence[Unit]) -> list[Unit]:
    found = []
    for name in names:
        own = [unit for unit in units if unit.id.startswith(name)]
        if (count := len({unit.id for unit in own})) != 1:
            raise InputError(
                f"'{name}' starts {count} trial ids. Give ids from results.csv, or none for the chosen."
            )
        if own[0].name in ("base", "vanilla"):
            raise InputError(
                f"{own[0].id} is {own[0].name}, which has unlearnt nothing. Name a trial, or Retrain."
            )
        if not own[0].trained:
            raise InputError(f"The trial {own[0].id} has no model, since it did not finish.")
        found += own
    return found


def marked_units(kind: str, units: Sequence[Unit], results: pd.DataFrame) -> list[Unit]:
    """`results` has a row for each of the units."""
    marks = [True] * len(units) if kind == "all" else results["on_front" if kind == "front" else kind]
    return [unit for unit, mark in zip(units, marks, strict=True) if mark and unit.is_trial and unit.trained]


class Auditor:
    """A model is audited beside Vanilla and a control, which never saw the data."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._settings = spec, spec.audit
        self._outside = cache(self._outside_base)

    def _outside_base(self, case: Case) -> Unit:
        if not self._settings.base:
            raise InputError(
                f"{case.model} is a whole fine-tuned checkpoint, and an audit needs a model that never saw the data. "
                "Name the one that it was fine-tuned from: --set audit.base=MODEL"
            )
        if self._settings.base.name in BUILT_IN:
            raise InputError(
                "audit.base: give a folder or a hub name. A built-in model lies in its run's models/."
            )
        source = locate(self._settings.base, self._spec.home, Path(), False, self._spec.plugins)
        needs = (case.needs[0], *filter(None, [source.path]))
        base = replace(case, source=replace(source, dtype=case.source.dtype), given=None, needs=needs).base()
        assert base is not None
        return base

    def control(self, unit: Unit) -> Unit:
        """Retrain, for a Retrain that of another seed, and else Base."""
        seeds = [unit.seed if unit.is_trial else None, *self._spec.seeds]
        retrains = (unit.case.references(seed).get("retrain") for seed in seeds if seed is not None)
        retrain = next((own for own in retrains if own and own.id != unit.id and own.trained), None)
        return retrain or unit.case.base() or self._outside(unit.case)

    def check(self, cases: Iterable[Case]) -> None:
        """Refuse early what could not be audited."""
        for case in cases:
            if not case.task.secrets("test", self._settings.probes).probes:
                raise InputError(f"{case.data} has no probes on the forgotten data that an audit could use.")
            if case.base() is None:
                self._outside(case)

    def _file(self, unit: Unit, split: Split) -> Location:
        settings = self._settings.model_dump(exclude={"trials", "tolerance", "base"})
        key = key_of(VERSION, settings, unit.case.key, unit.case.finetune.resolved())
        return unit.folder.path / "audit" / f"{split}-{key}.json"

    def _findings(self, unit: Unit, split: Split) -> list[Finding] | None:
        try:
            return [Finding(**own) for own in json.loads(self._file(unit, split).read_bytes())]
        except (FileNotFoundError, ValueError):
            return None

    def run(
        self, asked: Sequence[tuple[Unit, Split]], dispatch: Callable[[], Dispatch], monitor: Monitor
    ) -> list[str]:
        """Returns a line for each audit that failed."""
        wanted = {
            (own, split): unit.case
            for unit, split in asked
            for own in (unit.references["vanilla"], self.control(unit), unit)
            if self._findings(own, split) is None
        }
        if not wanted:
            return []
        pieces = []
        for (unit, split), case in wanted.items():
            own, source = unit.case, dispatch().for_workers(unit.case.source)
            setup = replace(dispatch().setup(case), key=own.key, source=source, needs=own.needs)
            audit = _Audit(split, self._settings, own.finetune, setup.placement.strategy, bool(case.base()))
            pieces.append(Piece(setup, unit.adapters, as_column([audit])))
        monitor.stage("Auditing")
        monitor.counted(0, len(pieces))
        owners, faults = list(wanted), []
        for count, (index, done) in enumerate(run_pieces(_attack, pieces, dispatch()), 1):
            unit, split = owners[index]
            if done.fault:
                storage.write(unit.folder.error_log, done.details)
                faults.append(
                    f"The audit of {unit.name} {unit.id} failed: {done.fault} (see {unit.folder.error_log})"
                )
            else:
                storage.write(self._file(unit, split), json.dumps(done.value))
            monitor.counted(count, len(pieces))
        return faults

    def table(self, units: Sequence[Unit]) -> pd.DataFrame:
        """Of every trial that was audited with these settings. Its worst cases join its scores."""
        rows = []
        for unit in (unit for unit in units if unit.name not in ("base", "vanilla") and unit.trained):
            for split in _SPLITS:
                if (own := self._findings(unit, split)) is None:
                    continue
                try:
                    control = self.control(unit)
                except InputError:  # it was audited with an `audit.base` that this spec lacks
                    continue
                others = self._findings(unit.references["vanilla"], split), self._findings(control, split)
                if others[0] is None or others[1] is None:
                    continue
                case, plain = unit.case, ([asdict(each) for each in found or ()] for found in (own, *others))
                found = compared(next(plain), next(plain), next(plain), self._settings.tolerance)
                place = {"data": case.data, "model": case.model, "scope": case.task.scope, "split": split}
                who = {"trial": unit.id, "setting": unit.setting, "method": unit.name, "seed": unit.seed}
                rows += [place | who | row | {"control_model": control.name} for row in found]
                name = "worst_case" if split == "test" else "val_worst_case"
                case.audited.setdefault(unit.id, {})[name] = worst_excess(row["excess"] for row in found)
        return pd.DataFrame(rows, columns=COLUMNS).astype({"step": "Int64", "scope": "str"})
