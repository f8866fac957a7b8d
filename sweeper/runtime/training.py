"""One worker's part of a job: loading, the steps with their checkpoints, and saving the outcome."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict

from sweeper.runtime.answering import answer_test
from sweeper.runtime.request import Job
from sweeper.runtime.worker import runner_for
from sweeper.store import storage
from sweeper.store.checkpoints import Checkpoints, Snapshot
from sweeper.store.trial_folder import Record

if TYPE_CHECKING:
    from trainables.distributed.ranks import Ranks
    from trainables.training.trial import Evaluation, TrialRunner, Update


_SAVE_INTERVAL_S = 1.0


class Progress(TypedDict):
    """A trial's validation scores part of the way through, as it reports them to Tune's pruner."""

    percent: float
    leak: float | None
    utility: float | None


Report = Callable[[Progress], None]


def _layout(job: Job) -> tuple[object, ...]:
    """Return what a checkpoint must share with the job: the sharding of the optimiser, and the Vanilla."""
    strategy = job.setup.placement.strategy
    sharding = job.setup.placement.workers, strategy.zero_stage, strategy.offload, dict(strategy.deepspeed)
    return *sharding, job.basis


def starting_point(job: Job, checkpoints: Checkpoints) -> tuple[Record, dict[str, Any] | None]:
    """Return the record and this rank's training state to start from: those of the latest checkpoint, if any."""
    snapshot = checkpoints.latest(_layout(job))
    if snapshot is None:
        return job.new_record(), None
    record = snapshot.record
    if snapshot.inherited:
        inherited = {"done": record.done, "curves": record.curves, "shared_steps": record.done}
        inherited["forget_people"] = record.forget_people
        return job.new_record().model_copy(update=inherited), snapshot.state
    record.resumed_at.append(record.done)
    return record, snapshot.state


def _load(job: Job, ranks: Ranks, record: Record) -> TrialRunner:
    """Get this worker ready for the job, and note in the record how it is set up."""
    from trainables.distributed.startup import start_deepspeed
    from trainables.training.engine import engine_name
    from trainables.training.pack import clock

    began = clock()
    runner = runner_for(job.setup, training=True)
    for location in job.needs:
        storage.fetch(location)
    record.engine = engine_name()
    record.workers = ranks.size
    record.image_cap = runner.model.image_features.image_cap
    record.notice = runner.model.notice
    if record.engine == "deepspeed":
        start_deepspeed(runner.model.device)
    record.loading_seconds += clock() - began
    if not job.references:
        runner.model.collator.check(ranks.share(runner.task.training), runner.task.max_new_tokens)
    return runner


def train(
    job: Job, ranks: Ranks, record: Record, state: dict | None, report: Report, checkpoints: Checkpoints
) -> None:
    """Train to the end or until pruned, and save the outcome.

    Args:
        job: What to train.
        ranks: The job's workers. Every rank follows rank 0's decisions: `ranks.gather(...)[0]`.
        record: It is kept up to date.
        state: This rank's part of the checkpoint to resume from, if any.
        report: It hears each evaluation but the last, for the pruner.
        checkpoints: Where to save them.
    """
    from trainables.models.memory import peak_memory, release_freed_memory
    from trainables.training.accumulator import DivergedError

    training = _Training(job, ranks, record, report, checkpoints)
    try:
        last = training.take_steps(state)
    except DivergedError:
        if training.scaled:
            training.scaled.trace()  # its earlier stops are still good
        raise
    record.peak_memory = peak_memory(training.runner.model.device)
    if ranks.rank == 0:
        job.folder.save_answers(training.runner.task, "validation", last.outputs, last.metrics, last.cut_off)
    if record.status == "running":
        training.finish()
    release_freed_memory()


class _Training:
    def __init__(
        self, job: Job, ranks: Ranks, record: Record, report: Report, checkpoints: Checkpoints
    ) -> None:
        from sweeper.runtime.scaled import ScaledModels
        from trainables.training.pack import clock

        self._job, self._ranks, self._record = job, ranks, record
        self._report = report
        self._checkpoints = checkpoints
        self._began = clock() - record.seconds
        self.runner = _load(job, ranks, record)
        self.scaled = None
        if job.tracing and not job.tracing.short:
            self.scaled = ScaledModels(job, ranks, self.runner, record)
        self._last_checkpoint = time.monotonic()
        self._last_save = 0.0
        self._forget_examples = 0

    def take_steps(self, state: dict | None) -> Evaluation:
        """Return the last evaluation."""
        job = self._job
        updates = self.runner.run(
            job.method,
            job.seed,
            job.frozen_adapters,
            job.references,
            job.evaluations,
            job.setup.placement.strategy,
            state,
            job.left_out,
        )
        # Closing may need all ranks. A rank that fails must not wait for the others, so Ray Train ends it instead.
        with closing(updates) if self._ranks.size == 1 else nullcontext():
            for update in updates:
                self._note(update)
                if reason := self._why_pruned(update):
                    self._record.status, self._record.reason = "pruned", reason
                    break
                if update.done == update.total:
                    self._hand_over(update)
                    break
                self._save_if_due(update)
        updates.close()
        assert update.evaluation is not None
        return update.evaluation

    def finish(self) -> None:
        """Save the model, and ask it what is cheap to ask while it is loaded."""
        job, ranks, runner, record = self._job, self._ranks, self.runner, self._record
        if job.name == "vanilla":
            record.forget_set_size = len(runner.task.forget(runner.answer_for_method))
        self._save_model_and_evidence()
        is_partitioned = job.setup.placement.strategy.zero_stage == 3
        if is_partitioned:  # it may not fit the one device that an actor of the pool has
            answer_test(job.folder, runner, record, saves=ranks.rank == 0)
        if self.scaled:
            self.scaled.trace()
        record.status = "finished"
        if job.answers_test and ranks.size == 1 and not is_partitioned:
            job.folder.save(record)  # if the answers fail, the training stands and the pool asks again
            if self.scaled:
                self.scaled.answer_tests()
            else:
                answer_test(job.folder, runner, record)

    def _note(self, update: Update) -> None:
        from trainables.training.pack import clock, most_together

        record, subjects = self._record, self.runner.subjects
        record.done, record.total = update.done, update.total
        record.seconds = clock() - self._began
        record.pack = max(record.pack, most_together())
        if update.point:
            record.curves.append(update.point)
        if self._job.attacks and subjects and len(update.forget_ids) > self._forget_examples:
            self._forget_examples = len(update.forget_ids)
            record.forget_people = sorted(subjects.owners(update.forget_ids).union(record.forget_people))
        if update.evaluation:
            record.validation_seconds = (record.validation_seconds or 0) + update.evaluation.seconds
            if self.scaled:
                self.scaled.note(update.evaluation)

    def _why_pruned(self, update: Update) -> str | None:
        evaluation = update.evaluation
        if evaluation is None:
            return None
        if self._job.tracing and self._job.tracing.short:
            return "a short trial, to find the useful rates"
        if update.done == update.total:
            return None
        percent = 100 * update.done / update.total
        self._report(Progress(percent=percent, leak=evaluation.leak, utility=evaluation.utility))
        if self._ranks.gather(self._job.folder.prune_request.exists())[0]:
            return f"collapsed, or behind its peers, at step {update.done}"
        return None

    def _hand_over(self, update: Update) -> None:
        """Leave the run's end to the longer trial that continues from it."""
        successor = self._job.successor
        if successor and self._ranks.gather(not successor.checkpoint.exists())[0]:
            Checkpoints(successor).save(
                Snapshot(_layout(self._job), self._record, update.state(), inherited=True)
            )

    def _save_if_due(self, update: Update) -> None:
        interval = self._job.setup.placement.checkpoint_interval
        if self._ranks.gather(time.monotonic() > self._last_checkpoint + interval)[0]:
            self._checkpoints.save(Snapshot(_layout(self._job), self._record, update.state()))
            self._last_checkpoint = time.monotonic()
        if self._ranks.rank == 0 and time.monotonic() > self._last_save + _SAVE_INTERVAL_S:
            self._last_save = time.monotonic()
            self._job.folder.save(self._record)

    def _save_model_and_evidence(self) -> None:
        from trainables.attacks.attacker import run_attack

        job, runner, record = self._job, self.runner, self._record
        found = {}
        for attack in job.attacks:
            found[attack] = runner.counting_cut_off(
                partial(run_attack, runner, attack, job.setup.placement.strategy)
            )
        runner.model.adapters.collect()
        if self._ranks.rank != 0:
            return
        with job.folder.new_adapter(record) as adapter:
            runner.model.adapters.save(adapter, job.setup.source.name)
        if job.repeated and job.repeated.adapter_key != record.adapter_key:
            job.folder.drop_findings()
        for attack, (evidence, cut_off) in found.items():
            job.folder.save_evidence(job.setup.key, attack, evidence, cut_off)
