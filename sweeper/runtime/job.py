"""What the driver sends to a worker, and the worker's side of it: one function for every placement."""

import gc
import time
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweeper.runtime.cluster.placement import Placement
from sweeper.runtime.faults import Fault, fault_of
from sweeper.runtime.faults import reason_for as reason_for
from sweeper.store import storage
from sweeper.store.checkpoints import Checkpoints, Snapshot
from sweeper.store.folder import Record, RunFolder, TrialFolder
from sweeper.store.storage import Location
from trainables.errors import InputError
from trainables.keys import file_key, key_of
from trainables.methods import Method
from trainables.models.source import Source
from trainables.training.reference import Reference

if TYPE_CHECKING:
    from trainables.training.trial import Evaluation, TrialRunner

Report = Callable[[dict[str, Any]], None]
_SAVE_INTERVAL_S = 1.0


@dataclass(frozen=True)
class Setup:
    """How a worker gets a case ready. The task travels by reference, since Ray logs a job's arguments."""

    key: str
    source: Source
    task: Any
    folder: RunFolder
    needs: tuple[Location, ...]  # the data and the model's files
    placement: Placement


@dataclass(frozen=True)
class Job:
    setup: Setup
    folder: TrialFolder
    name: str
    method: Method
    seed: int
    beneath: list[Path]
    references: dict[str, Reference]
    needs: tuple[Location, ...]  # the adapters that those two name
    evaluations: int
    basis: str | None = None
    successor: TrialFolder | None = None  # of a trial that differs only in being longer

    def new_record(self) -> Record:
        params = self.method.resolved()
        return Record(method=self.name, params=params, seed=self.seed, started=time.time(), basis=self.basis)

    def close_unfinished(self, reason: str, details: str) -> None:
        """Mark the job as failed, unless it has an outcome already."""
        record = self.folder.record() or self.new_record()
        if record.status == "running":
            storage.write(self.folder.error_log, details)
            self.folder.save(record.model_copy(update={"status": "failed", "reason": reason}))

    def with_half_of(self, rows: int) -> "Job | None":
        """The job with passes of half that many rows, if those are smaller than it has."""
        placement, half = self.setup.placement, (rows + 1) // 2
        if half >= (placement.strategy.most_rows or rows):
            return None
        placement = replace(placement, strategy=replace(placement.strategy, most_rows=half))
        return replace(self, setup=replace(self.setup, placement=placement))


_loaded: "tuple[object, str, TrialRunner] | None" = None


@cache
def _warm_up() -> None:
    """The libraries make millions of objects that last, which the collector would go through again and again."""
    gc.disable()
    try:
        import trainables.training.trial  # noqa: F401
        from trainables.models.memory import keep_freed_memory
    finally:
        gc.freeze()
        gc.enable()
    keep_freed_memory()


def runner_for(setup: Setup, training: bool = False) -> "TrialRunner":
    """This process's runner. The backbone stays loaded for as long as the same model is asked for."""
    global _loaded
    _warm_up()
    import ray
    import torch

    from trainables.models.memory import limit_to_share
    from trainables.models.model import Model
    from trainables.training.trial import TrialRunner

    placement = setup.placement
    torch.set_num_threads(placement.threads)
    strategy = placement.strategy if training else None
    if _loaded and _loaded[:2] == ((setup.source.key, strategy), setup.key):
        return _loaded[2]
    setup.folder.local.mkdir(mode=0o700, parents=True, exist_ok=True)
    for location in setup.needs:
        if not storage.fetched(location).exists():
            raise InputError(f"A worker cannot see {location}. Put it on storage that every node shares.")
    if _loaded and _loaded[0] == (setup.source.key, strategy):
        model = _loaded[2].model
    else:
        _loaded = None
        gc.collect()
        device = f"cuda:{torch.cuda.current_device()}" if placement.on_gpu else "cpu"
        limit_to_share(torch.device(device), placement.gpus)
        model = Model.load(
            setup.source, setup.folder.features, device, strategy, placement.feature_cache_bytes
        )
    _loaded = (setup.source.key, strategy), setup.key, TrialRunner(model, ray.get(setup.task))
    return _loaded[2]


def run_job(job: Job, report: Report) -> None:
    """Train in this process, and leave the outcome in the job's slot, whatever it is."""
    see_through(job, lambda job: attempt(job, report, Checkpoints(job.folder)), after_fault=forget_model)


def see_through(job: Job, run: Callable[[Job], None], after_fault: Callable[[], None] = lambda: None) -> None:
    """Run the job, again with smaller batches for as long as they are too large, and note a failure."""
    remaining: Job | None = job
    while remaining:
        try:
            run(remaining)
            break
        except Fault as fault:
            remaining = remaining.with_half_of(fault.rows) if fault.rows else None
            if remaining is None:
                job.close_unfinished(fault.reason, fault.details)
        after_fault()  # only here, since the fault's traceback holds the model
    if (record := job.folder.record()) and record.status != "failed":
        job.folder.drop_checkpoint()


def attempt(job: Job, report: Report, checkpoints: Checkpoints) -> None:
    """One worker's part of the job, from its checkpoint if it has one. Raises a `Fault` if it fails."""
    _warm_up()
    from trainables.distributed.ranks import Ranks
    from trainables.training.loop import DivergedError

    # A node that lacks the shared mount would otherwise make a run folder of its own.
    job.setup.folder.manifest()
    ranks, earlier, record = Ranks.current(), job.folder.record(), None
    try:
        if ranks.gather(earlier is not None and earlier.status != "running")[0]:
            return  # Ray has restarted a job that had ended
        record, state = ranks.gather(
            _start(job, checkpoints) if ranks.rank == 0 else (job.new_record(), None)
        )[0]
        if ranks.rank == 0:
            job.folder.save(record)
        try:
            _train(job, record, state, report, checkpoints)
        except DivergedError as error:
            record.status, record.reason = "diverged", str(error)
        if ranks.rank == 0:
            job.folder.save(record)
    except Exception as error:
        if ranks.rank == 0 and record and record.status == "running":
            with suppress(OSError):
                job.folder.save(record)  # how far it came
        raise fault_of(error) from None  # Ray logs a chained error, which may quote the data


def forget_model() -> None:
    """After a fault, the next trial of this worker starts from a clean model and an empty GPU."""
    global _loaded
    import torch

    _loaded = None
    gc.collect()
    torch.cuda.empty_cache()


def _layout(job: Job) -> tuple[object, ...]:
    """What the optimiser's state is split by, and the Vanilla that it was trained on."""
    workers, strategy = job.setup.placement.workers, job.setup.placement.strategy
    return workers, strategy.zero_stage, strategy.offload, dict(strategy.deepspeed), job.basis


def _start(job: Job, checkpoints: Checkpoints) -> tuple[Record, dict[str, Any] | None]:
    if (snapshot := checkpoints.latest(_layout(job))) is None:
        return job.new_record(), None
    record = snapshot.record
    if snapshot.inherited:
        taken = {"done": record.done, "curves": record.curves, "shared_steps": record.done}
        return job.new_record().model_copy(update=taken), snapshot.state
    record.resumed_at.append(record.done)
    return record, snapshot.state


def _train(
    job: Job, record: Record, state: dict[str, Any] | None, report: Report, checkpoints: Checkpoints
) -> None:
    from trainables.distributed.ranks import Ranks
    from trainables.distributed.startup import start_deepspeed
    from trainables.models.memory import peak_memory, release_freed_memory
    from trainables.training.engine import engine_name

    began, saved = time.monotonic() - record.seconds, 0.0
    runner, ranks, placement = runner_for(job.setup, training=True), Ranks.current(), job.setup.placement
    for location in job.needs:
        storage.fetched(location)
    record.engine = engine_name()
    record.image_cap = runner.model.image_features.image_cap
    if record.engine == "deepspeed":
        start_deepspeed(runner.model.device)
    record.loading_seconds += time.monotonic() - began - record.seconds
    if not job.references:
        runner.model.check(ranks.share(runner.task.training), runner.task.max_new_tokens)
    updates = runner.run(
        job.method, job.seed, job.beneath, job.references, job.evaluations, placement.strategy, state
    )
    checkpointed = time.monotonic()
    # Closing may need all ranks. One that fails among others must not wait for them, so Ray Train ends it as it is.
    with closing(updates) if ranks.size == 1 else nullcontext():
        for update in updates:
            record.done, record.total, record.seconds = update.done, update.total, time.monotonic() - began
            record.curves += [update.point] if update.point else []
            if (evaluation := update.evaluation) and update.done < update.total:
                percent = 100 * update.done / update.total
                report({"percent": percent, "leak": evaluation.leak, "utility": evaluation.utility})
                if ranks.gather(job.folder.prune_order.exists())[0]:
                    record.status, record.reason = (
                        "pruned",
                        f"collapsed, or behind its peers, at step {update.done}",
                    )
                    break
            if update.done == update.total:
                if job.successor and ranks.gather(not job.successor.checkpoint.exists())[0]:
                    last = Snapshot(_layout(job), record, update.state(), inherited=True)
                    if ranks.rank == 0:
                        last.write(job.successor.checkpoint)
                break
            if ranks.gather(time.monotonic() > checkpointed + placement.checkpoint_interval)[0]:
                checkpoints.save(Snapshot(_layout(job), record, update.state()))
                checkpointed = time.monotonic()
            if ranks.rank == 0 and time.monotonic() > saved + _SAVE_INTERVAL_S:
                saved = time.monotonic()
                job.folder.save(record)
    updates.close()
    assert evaluation is not None
    record.peak_memory = peak_memory(runner.model.device)
    _keep_outcome(job, runner, record, evaluation)
    release_freed_memory()


def _keep_outcome(job: Job, runner: "TrialRunner", record: Record, evaluation: "Evaluation") -> None:
    from trainables.distributed.ranks import Ranks

    first = Ranks.current().rank == 0
    if record.status == "running" and job.name == "vanilla":
        record.forget_set_size = len(runner.task.forget(runner.answer))
    if record.status == "running" and job.setup.placement.strategy.zero_stage == 3:
        # The model may not fit the one device that an actor of the final probes has.
        outputs = runner.answer(runner.task.probes("test"))
        if first:
            job.folder.save_answers(runner.task, "test", outputs, runner.task.score("test", outputs))
    if first:
        job.folder.save_answers(runner.task, "validation", evaluation.outputs, evaluation.metrics)
    if record.status == "running":
        if first:
            with storage.drafted(job.folder.adapter) as draft:
                runner.model.adapters.save(draft, job.setup.source.name)
                record.adapter_sizes = storage.sizes(draft)
                record.adapter_key = key_of([file_key(file) for file in sorted(draft.glob("*.safetensors"))])
        record.status = "finished"
