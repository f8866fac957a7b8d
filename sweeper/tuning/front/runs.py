"""A study whose runs each give several rows: the run itself, and its models at other scales and stops."""

from dataclasses import replace
from itertools import chain

from sweeper.planning.units import Case, Unit
from sweeper.spec.schema import Spec
from sweeper.spec.space import Space
from sweeper.store.trace import Trace
from sweeper.tuning.studies import Study
from trainables.keys import key_of
from trainables.methods import Method
from trainables.scaling.points import END, VERSION, ScaleAndStop, Scores
from trainables.scaling.tracing import Tracing


class ScalingStudy(Study):
    """A setting's first seed picks the places, and the other seeds repeat them."""

    def __init__(self, spec: Spec, case: Case, space: Space, seeds: list[int]) -> None:
        self.explores = spec.search.algorithm == "front"  # a ladder only scales a run back to the floor
        self._floor = spec.select.utility_floor
        self._traces: dict[Unit, Trace | None] = {}
        self._repeats: dict[Unit, list[Unit]] = {}  # by a first seed's run that has not ended
        super().__init__(spec, case, space, seeds)

    @property
    def units(self) -> list[Unit]:
        units = []
        for runs in self.settings.values():
            for place in (END, *self._kept(runs[0])):
                units += [_at(run, place) for run in runs]
        return units

    def add(self, method: Method) -> None:
        first, *others = self.settings[method] = [self.trial(method, seed) for seed in self.seeds]
        if not self._is_settled(first):
            self._waiting.append(first)
            self._repeats[first] = others
        else:
            self._waiting += [run for run in others if not self._is_settled(run)]

    @property
    def remaining(self) -> int:
        return super().remaining + sum(map(len, self._repeats.values()))

    def tell(self, unit: Unit) -> None:
        self._traces.pop(unit, None)
        for place in (END, *self._kept(unit)):  # a run that was repeated may have written them anew
            self.case.folder.read_once.forget(place.key_in(unit.id))
        self._waiting += [run for run in self._repeats.pop(unit, []) if not self._is_settled(run)]

    def tracing(self, unit: Unit) -> Tracing:
        assert unit.method is not None and unit.vanilla is not None
        first = self.settings.get(unit.method, [unit])[0]
        places = tuple(self._kept(first)) if unit != first or self._trace(first) else None
        vanilla = self._vanilla_scores()
        min_utility = self.case.vanilla(self.seeds[0]).min_utility(self._floor)
        wanted = Tracing(vanilla, min_utility, self._front_before(first), self.explores, places)
        return replace(wanted, exposed=self._exposed(unit), aim=self._aim(unit))

    def _aim(self, run: Unit) -> str:
        """Return a hash of what a trace depends on, beyond the run's id."""
        return key_of(self._floor, self.case.by_exposure, run.basis)

    def trial(self, method: Method, seed: int) -> Unit:
        """Return a run. Its id is not that of a grid's trial, which has saved nothing on its way."""
        trial = self.case.trial(method, seed)
        how = "scaled", VERSION, self.evaluations, self.explores
        return replace(trial, id=key_of(trial.id, how), setting=key_of(trial.setting, how), place=END)

    def _trace(self, run: Unit) -> Trace | None:
        if run not in self._traces:
            trace = Trace.read(run.folder)
            self._traces[run] = trace if trace and trace.aim == self._aim(run) else None
        return self._traces[run]

    def _kept(self, run: Unit) -> list[ScaleAndStop]:
        trace = self._trace(run)
        return trace.kept if trace else []

    def _is_settled(self, unit: Unit) -> bool:
        if not unit.trained:
            record = unit.folder.record()
            return record is not None and record.status == "diverged"
        assert unit.method is not None
        places = self._kept(self.settings[unit.method][0])
        has_all = self._trace(unit) is not None and set(places) <= set(self._kept(unit))
        return has_all and all(_at(unit, place).trained for place in places)

    def _rows_of(self, run: Unit) -> list[Scores]:
        trace = self._trace(run)
        return [trace.scores[place] for place in (END, *trace.kept)] if trace else []

    def _first_runs(self) -> list[Unit]:
        """Return each setting's run of the first seed, in the order in which they were opened."""
        return [runs[0] for runs in self.settings.values()]

    def _runs_known_to(self, run: Unit) -> list[Unit]:
        return self._first_runs()

    def _front_before(self, run: Unit) -> tuple[Scores, ...]:
        return tuple(chain.from_iterable(map(self._rows_of, self._runs_known_to(run))))

    def _exposed(self, unit: Unit) -> int:
        return len(unit.suspects or []) if self.case.by_exposure else 0

    def _vanilla_scores(self) -> Scores:
        vanilla = self.case.vanilla(self.seeds[0])
        leak, utility = vanilla.headline("validation")
        return Scores(1.0 if self._exposed(vanilla) or leak is None else leak, utility or 0.0)


def _at(run: Unit, place: ScaleAndStop) -> Unit:
    if place == END:
        return run
    return replace(run, id=place.key_in(run.id), setting=place.key_in(run.setting), place=place, run=run)
