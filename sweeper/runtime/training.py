"""One worker's part of a job: loading, the steps with their checkpoints, and saving the outcome."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict

from sweeper.runtime.own_test import answer_test
from sweeper.runtime.request import Job
from sweeper.runtime.worker import runner_for
from sweeper.store import storage
from sweeper.store.checkpoints import Checkpoints, Snapshot
from sweeper.store.trial_folder import Record

if TYPE_CHECKING:
    from trainables.distributed.ranks import Ranks
    from trainables.training.trial import Evaluation, TrialRunner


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
    """Train to the end or until pruned. Every rank follows rank 0's decisions: `ranks.gather(...)[0]`."""
    from sweeper.runtime.scaled import ScaledModels
    from trainables.models.memory import peak_memory, release_freed_memory
    from trainables.training.pack import clock, most_together

    began = clock() - record.seconds
    runner = _load(job, ranks, record)
    placement = job.setup.placement
    updates = runner.run(
        job.method,
        job.seed,
        job.frozen_adapters,
        job.references,
        job.evaluations,
        placement.strategy,
        state,
        job.left_out,
    )
    scaled = ScaledModels(job, ranks, runner, record) if job.tracing and not job.tracing.short else None
    last_checkpoint = time.monotonic()
    last_save = 0.0
    forget_examples = 0
    # Closing may need all ranks. A rank that fails must not wait for the others, so Ray Train ends it instead.
    with closing(updates) if ranks.size == 1 else nullcontext():
        for update in updates:
            record.done, record.total = update.done, update.total
            record.seconds = clock() - began
            record.pack = max(record.pack, most_together())
            if update.point:
                record.curves.append(update.point)
            if job.attacks and runner.subjects and len(update.forget_ids) > forget_examples:
                forget_examples = len(update.forget_ids)
                record.forget_people = sorted(
                    runner.subjects.owners(update.forget_ids).union(record.forget_people)
                )
            evaluation = update.evaluation
            if evaluation:
                record.validation_seconds = (record.validation_seconds or 0) + evaluation.seconds
                if scaled:
                    scaled.note(evaluation)
                elif job.tracing:
                    record.status = "pruned"
                    record.reason = "a short trial, to find the useful rates"
                    break
            if update.done == update.total:
                if job.successor and ranks.gather(not job.successor.checkpoint.exists())[0]:
                    snapshot = Snapshot(_layout(job), record, update.state(), inherited=True)
                    Checkpoints(job.successor).save(snapshot)
                break
            if evaluation:
                percent = 100 * update.done / update.total
                report(Progress(percent=percent, leak=evaluation.leak, utility=evaluation.utility))
                if ranks.gather(job.folder.prune_request.exists())[0]:
                    record.status = "pruned"
                    record.reason = f"collapsed, or behind its peers, at step {update.done}"
                    break
            if ranks.gather(time.monotonic() > last_checkpoint + placement.checkpoint_interval)[0]:
                checkpoints.save(Snapshot(_layout(job), record, update.state()))
                last_checkpoint = time.monotonic()
            if ranks.rank == 0 and time.monotonic() > last_save + _SAVE_INTERVAL_S:
                last_save = time.monotonic()
                job.folder.save(record)
    updates.close()
    assert evaluation is not None
    record.peak_memory = peak_memory(runner.model.device)
    completed = record.status == "running"
    _save_outcome(job, ranks, runner, record, evaluation)
    if completed and scaled:
        scaled.trace()
    if completed:
        record.status = "finished"
    release_freed_memory()


def _save_outcome(job: Job, ranks: Ranks, runner: TrialRunner, record: Record, last: Evaluation) -> None:
    """Save the last evaluation's answers and, unless the job was pruned, its adapter."""
    from trainables.attacks.attacker import run_attack

    task = runner.task
    completed = record.status == "running"
    if completed and job.name == "vanilla":
        record.forget_set_size = len(task.forget(runner.answer_for_method))
    if completed and job.setup.placement.strategy.zero_stage == 3:
        # The model may not fit the one device that an actor of the final probes has.
        outputs, cut_off = runner.counting_cut_off(lambda: runner.answer(task.probes("test")))
        if ranks.rank == 0:
            job.folder.save_answers(task, "test", outputs, task.score("test", outputs), cut_off)
    found = {
        attack: runner.counting_cut_off(partial(run_attack, runner, attack, job.setup.placement.strategy))
        for attack in (job.attacks if completed else ())
    }
    if ranks.rank != 0:
        return
    job.folder.save_answers(task, "validation", last.outputs, last.metrics, last.cut_off)
    if completed:
        with job.folder.new_adapter(record) as adapter:
            runner.model.adapters.save(adapter, job.setup.source.name)
        if job.repeated and job.repeated.adapter_key != record.adapter_key:
            job.folder.drop_findings()
        for attack, (evidence, cut_off) in found.items():
            job.folder.save_evidence(job.setup.key, attack, evidence, cut_off)
        if job.answers_test and ranks.size == 1 and not runner.model.zero3:
            answer_test(job.folder, runner, record)
