"""A worker's part of the `front` search: saves a run on its way, and then scores and keeps scaled copies."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sweeper.runtime.answering import answer_test
from sweeper.runtime.request import Job
from sweeper.store import storage
from sweeper.store.storage import Location
from sweeper.store.trace import Trace
from sweeper.store.trial_folder import Record, TrialFolder
from trainables.attacks import Ask, Evidence
from trainables.attacks.attacker import run_attack
from trainables.attacks.evidence import given_away
from trainables.distributed.ranks import Ranks
from trainables.scaling.files import write_scaled
from trainables.scaling.points import END, ScaleAndStop, Scores
from trainables.scaling.tracing import ScaleSearch
from trainables.training.pack import clock
from trainables.training.trial import Evaluation, TrialRunner

_ASK = Ask("validation")


class ScaledModels:
    """All ranks make the same calls, and the first one writes."""

    def __init__(self, job: Job, ranks: Ranks, runner: TrialRunner, record: Record) -> None:
        assert job.tracing is not None
        self._tracing = job.tracing
        self._job, self._ranks, self._runner, self._record = job, ranks, runner, record
        self._evaluations: dict[ScaleAndStop, Evaluation] = {}
        self._stops: list[float] = []
        self._new: dict[ScaleAndStop, Record] = {}  # the models that have got a folder

    def note(self, evaluation: Evaluation) -> None:
        """Save the model in training, which has just been scored."""
        assert self._record.total
        passed = self._record.done * self._job.evaluations // self._record.total
        stop = passed / self._job.evaluations
        self._evaluations[ScaleAndStop(1.0, stop)] = evaluation
        if self._ranks.rank == 0 and stop != END.stop:
            with storage.atomic_path(self._saved_at(stop)) as folder:
                self._runner.model.adapters.save(folder, self._job.setup.source.name)

    def trace(self) -> None:
        """Score the run's models up to where it ended or diverged, and give each that is kept a trial's folder."""
        # All ranks go by what the first one finds, which has saved the run's end.
        self._stops = self._ranks.gather(self._saved_stops())[0]
        if not self._stops:
            return
        run = self._record.model_copy(deep=True)
        began = clock()
        search = ScaleSearch(self._tracing, self._score)
        kept = search.trace(self._stops)
        seconds = clock() - began
        if self._ranks.rank == 0:
            for place in kept:
                self._keep(place, run)
            Trace(search.scores, kept, self._tracing.aim).write(self._job.folder)
        self._record.seconds += seconds
        self._record.validation_seconds = (self._record.validation_seconds or 0) + seconds

    def answer_tests(self) -> None:
        """Answer the test probes of the run's end, and of each model that `trace` has kept."""
        for place, record in {END: self._record, **self._new}.items():
            with self._in_use(place):
                answer_test(self._folder_of(place), self._runner, record)

    def _folder_of(self, place: ScaleAndStop) -> TrialFolder:
        return self._job.setup.folder.trial(place.key_in(self._job.folder.path.name))

    def _saved_stops(self) -> list[float]:
        """Return where the run was saved. One of few steps has fewer stops than evaluations."""
        stops = (passed / self._job.evaluations for passed in range(1, self._job.evaluations + 1))
        return [stop for stop in stops if self._saved_at(stop).exists()]

    def _saved_at(self, stop: float) -> Location:
        folder = self._job.folder
        return folder.adapter if stop == END.stop else folder.checkpoints / f"stop-{stop}"

    def _write(self, place: ScaleAndStop, target: Path) -> None:
        stop = next(stop for stop in self._stops if stop >= place.stop)
        write_scaled(storage.fetch(self._saved_at(stop)), place.scale, target)

    @contextmanager
    def _in_use(self, place: ScaleAndStop) -> Iterator[None]:
        """Load the model from files, as the test probes and an export will."""
        scratch = self._job.setup.folder.scratch  # it is private, unlike the system's
        scratch.mkdir(parents=True, exist_ok=True)
        adapters = self._runner.model.adapters
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            self._write(place, Path(folder) / "adapter")
            adapters.use([*self._job.frozen_adapters, Path(folder) / "adapter"])
            yield
            adapters.use(self._job.frozen_adapters)

    def _score(self, place: ScaleAndStop) -> Scores:
        job = self._job
        # A smaller scale can hide a leak from the probes while people still come out, so they are asked too.
        found: Evidence | None = Evidence()
        if self._tracing.exposed:
            found = self._ranks.gather(job.folder.evidence(job.setup.key, _ASK) if place == END else None)[0]
        if place not in self._evaluations or found is None:
            with self._in_use(place):
                if place not in self._evaluations:
                    self._evaluations[place] = self._runner.validate(job.references)
                found = found or run_attack(self._runner, _ASK, job.setup.placement.strategy)
        evaluation = self._evaluations[place]
        if evaluation.leak is None or evaluation.utility is None:  # its answers are broken
            return Scores(0.0, 0.0)
        share = min(1.0, len(given_away(found.hits)) / max(1, self._tracing.exposed))
        return Scores(max(evaluation.leak, share), evaluation.utility)

    def _keep(self, place: ScaleAndStop, run: Record) -> None:
        folder = self._folder_of(place)
        if folder.finished(self._job.basis):  # it keeps what attacks have found on it
            return
        folder.clear()
        evaluation = self._evaluations[place]
        folder.save_answers(
            self._runner.task, "validation", evaluation.outputs, evaluation.metrics, evaluation.cut_off
        )
        assert run.total
        steps = [int(point["step"]) for point in run.curves]
        done = next(step for step in steps if step >= place.stop * run.total - 1e-9)
        training = run.seconds - run.loading_seconds - (run.validation_seconds or 0)
        own = {
            "params": run.params | place._asdict(),
            "done": done,
            "total": done,
            "seconds": training * done / run.done + evaluation.seconds,
            "loading_seconds": 0,
            "test_seconds": 0,
            "validation_seconds": evaluation.seconds,
            "curves": [],  # they are the run's
        }
        record = run.model_copy(update=own)
        with folder.new_adapter(record) as adapter:
            self._write(place, adapter)
        record.status = "finished"
        folder.save(record)
        self._new[place] = record
