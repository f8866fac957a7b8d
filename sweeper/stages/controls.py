"""Finds each model's control: a model that never saw the data, and so shows what an attack gets by luck."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from sweeper.planning.units import Case, Unit
from sweeper.runtime.request import Setup
from sweeper.stages.run import Run
from trainables.errors import InputError
from trainables.models.locating import locate
from trainables.models.source import BUILT_IN


class Controls:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.external_base = cache(self._locate_external_base)

    def check(self) -> None:
        """Refuse early an `audit.base` that cannot be found."""
        for case in self._run.cases:
            if case.exposure and self.exist_for(case) and case.base() is None:
                self.external_base(case)

    def exist_for(self, case: Case) -> bool:
        return case.base() is not None or self._run.spec.audit.base is not None

    def of(self, unit: Unit) -> Unit:
        """Return Retrain (of another seed, if `unit` is a Retrain), or else Base."""
        seeds = [unit.seed if unit.is_trial else None, *self._run.spec.seeds]
        for retrain in (unit.case.references(seed).get("retrain") for seed in seeds if seed is not None):
            if retrain and retrain.id != unit.id and retrain.trained:
                return retrain
        return unit.case.base() or self.external_base(unit.case)

    def setup(self, model: Unit, case: Case) -> Setup:
        """Return the setup for attacking a model with a case's task. An external Base has a separate case."""
        dispatch = self._run.dispatch
        source = dispatch.source_for_workers(model.case.source)
        return replace(dispatch.setup(case), key=model.case.key, source=source, needs=model.case.needs)

    def _locate_external_base(self, case: Case) -> Unit:
        spec = self._run.spec
        if not spec.audit.base:
            raise InputError(
                f"{case.model} is a whole fine-tuned checkpoint, and an audit needs a model that never saw the data. "
                "Name the one that it was fine-tuned from: --set audit.base=MODEL, or `base` beside its name"
            )
        if spec.audit.base.name in BUILT_IN:
            raise InputError(
                "audit.base: give a folder or a hub name. A built-in model lies in its run's models/."
            )
        source = locate(spec.audit.base, spec.home, Path(), False, spec.plugins).for_task(case.task)
        needs = (case.needs[0], *filter(None, [source.path]))
        base = replace(case, source=replace(source, dtype=case.source.dtype), given=None, needs=needs).base()
        assert base is not None
        return base
