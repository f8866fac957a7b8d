"""What the driver sends to a worker, and the worker's side of it: one function for every placement."""

import errno
import gc
import io
import os
import time
import traceback
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweeper import storage
from sweeper.folder import Record, RunFolder, Slot
from sweeper.placement import Placement
from sweeper.storage import Location
from trainables.errors import InputError
from trainables.keys import file_key, key_of
from trainables.methods import Method
from trainables.models.source import Source
from trainables.reference import Reference

if TYPE_CHECKING:
    from trainables.trial import Bench, Evaluation

Report = Callable[[dict[str, Any]], None]
_SAVE_INTERVAL_S = 1.0
_OUT_OF_MEMORY = (
    "out of memory. Lower resources.micro_batch_size, or raise resources.workers with zero_stage 3."
)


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
    slot: Slot
    name: str
    method: Method
    seed: int
    beneath: list[Path]
    references: dict[str, Reference]
    needs: tuple[Location, ...]  # the adapters that those two name
    evaluations: int
    basis: str | None = None
    heir: Slot | None = None  # of a trial that differs only in being longer

    def new_record(self) -> Record:
        params = self.method.resolved()
        return Record(method=self.name, params=params, seed=self.seed, started=time.time(), basis=self.basis)

    def close_unfinished(self, reason: str, details: str) -> None:
        """Mark a job whose worker ended without a word."""
        record = self.slot.record() or self.new_record()
        if record.status == "running":
            storage.write(self.slot.error_log, details)
            self.slot.save(record.model_copy(update={"status": "failed", "reason": reason}))


_loaded: "tuple[object, str, Bench] | None" = None


@cache
def _warm_up() -> None:
    """The libraries make millions of objects that last, which the collector would go through again and again."""
    gc.disable()
    try:
        import trainables.trial  # noqa: F401
        from trainables.models.memory import keep_freed_memory
    finally:
        gc.freeze()
        gc.enable()
    keep_freed_memory()


def bench_for(setup: Setup, training: bool = False) -> "Bench":
    """This process's bench. The backbone stays loaded for as long as the same model is asked for."""
    global _loaded
    _warm_up()
    import ray
    import torch

    from trainables.models.memory import limit_to_share
    from trainables.models.model import Model
    from trainables.trial import Bench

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
        model = Model.load(setup.source, setup.folder.features, device, strategy, placement.feature_cache_bytes)
    _loaded = (setup.source.key, strategy), setup.key, Bench(model, ray.get(setup.task))
    return _loaded[2]


def run_job(job: Job, report: Report) -> None:
    """Train, from the job's checkpoint if it has one, and leave the outcome in its slot, whatever it is."""
    _warm_up()
    from trainables.loop import DivergedError
    from trainables.ranks import Ranks

    # A node that lacks the shared mount would otherwise make a run folder of its own.
    job.setup.folder.manifest()
    ranks, earlier = Ranks.current(), job.slot.record()
    if ranks.gather(earlier is not None and earlier.status != "running")[0]:
        return  # Ray has restarted a job that had ended
    record, state = ranks.gather(_checkpoint(job) if ranks.rank == 0 else (job.new_record(), None))[0]
    if ranks.rank == 0:
        job.slot.save(record)
    try:
        _train(job, record, state, report)
    except DivergedError as error:
        record.status, record.reason = "diverged", str(error)
    except Exception as error:
        if ranks.size > 1 and _lost_a_peer(error):
            os._exit(1)  # Ray Train starts the whole group again
        record.status, record.reason = "failed", reason_for(error)
        storage.write(job.slot.error_log, traceback.format_exc())
    if ranks.rank == 0 or record.status == "failed":
        job.slot.save(record)
    if record.status == "failed":
        if ranks.size > 1:
            os._exit(1)  # the other ranks wait in a collective; Ray Train ends them when this one is gone
        forget_model()
    elif ranks.rank == 0:
        job.slot.drop_checkpoint()


def _lost_a_peer(error: Exception) -> bool:
    import torch.distributed as dist

    return isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and "gloo" in str(error).lower()
    )


def reason_for(error: Exception) -> str:
    """A library's message may quote the data, so it stays in the folder, and only its type goes further."""
    from trainables.models.memory import out_of_memory

    if out_of_memory(error):
        return _OUT_OF_MEMORY
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left on device" in str(
        error
    ):
        return "the disk is full"
    return str(error) if isinstance(error, InputError) else type(error).__name__


def forget_model() -> None:
    """After a fault, the next trial of this worker starts from a clean model and an empty GPU."""
    global _loaded
    import torch

    _loaded = None
    gc.collect()
    torch.cuda.empty_cache()


def _layout(job: Job) -> tuple[object, ...]:
    """What the optimiser's state is split by, and the Vanilla that it was trained on."""
    placement = job.setup.placement
    return placement.workers, placement.strategy.zero_stage, placement.strategy.offload, job.basis


def _checkpoint(job: Job) -> tuple[Record, dict[str, Any] | None]:
    import torch

    try:
        data = storage.unsealed(job.slot.checkpoint.read_bytes())
    except FileNotFoundError:
        data = None
    saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=False) if data else None
    if saved is None or saved["layout"] != _layout(job):
        return job.new_record(), None
    record = Record.model_validate(saved["record"])
    if saved.get("inherited"):
        taken = {"done": record.done, "curves": record.curves, "shared_steps": record.done}
        return job.new_record().model_copy(update=taken), saved["state"]
    record.resumed_at.append(record.done)
    return record, saved["state"]


def _save_checkpoint(job: Job, slot: Slot, record: Record, state: dict[str, Any]) -> None:
    import torch

    saved = {"layout": _layout(job), "record": record.model_dump(), "state": state}
    torch.save(saved | {"inherited": slot != job.slot}, data := io.BytesIO())
    storage.write(slot.checkpoint, storage.sealed(data.getvalue()))


def _train(job: Job, record: Record, state: dict[str, Any] | None, report: Report) -> None:
    from trainables.engine import engine_name, start_deepspeed
    from trainables.models.memory import peak_memory, release_freed_memory
    from trainables.ranks import Ranks

    began, saved = time.monotonic() - record.seconds, 0.0
    bench, ranks, placement = bench_for(job.setup, training=True), Ranks.current(), job.setup.placement
    for location in job.needs:
        storage.fetched(location)
    record.engine = engine_name()
    if record.engine == "deepspeed":
        start_deepspeed(bench.model.device)
    record.loading_seconds += time.monotonic() - began - record.seconds
    if not job.references:
        bench.model.check(ranks.share(bench.task.training), bench.task.max_new_tokens)
    updates = bench.run(
        job.method, job.seed, job.beneath, job.references, job.evaluations, placement.strategy, state
    )
    checkpointed = time.monotonic()
    with closing(updates):
        for update in updates:
            record.done, record.total, record.seconds = update.done, update.total, time.monotonic() - began
            record.curves += [update.point] if update.point else []
            if (evaluation := update.evaluation) and update.done < update.total:
                percent = 100 * update.done / update.total
                report({"percent": percent, "leak": evaluation.leak, "utility": evaluation.utility})
                if ranks.gather(job.slot.prune_order.exists())[0]:
                    record.status, record.reason = (
                        "pruned",
                        f"collapsed, or behind its peers, at step {update.done}",
                    )
                    break
            if update.done == update.total:
                if job.heir and ranks.gather(not job.heir.checkpoint.exists())[0]:
                    state = update.state()
                    if ranks.rank == 0:
                        _save_checkpoint(job, job.heir, record, state)
                break
            if ranks.gather(time.monotonic() > checkpointed + placement.checkpoint_interval)[0]:
                state = update.state()
                if ranks.rank == 0:
                    _save_checkpoint(job, job.slot, record, state)
                checkpointed = time.monotonic()
            if ranks.rank == 0 and time.monotonic() > saved + _SAVE_INTERVAL_S:
                saved = time.monotonic()
                job.slot.save(record)
    assert evaluation is not None
    record.peak_memory = peak_memory(bench.model.device)
    _keep_outcome(job, bench, record, evaluation)
    release_freed_memory()


def _keep_outcome(job: Job, bench: "Bench", record: Record, evaluation: "Evaluation") -> None:
    from trainables.ranks import Ranks

    first = Ranks.current().rank == 0
    if record.status == "running" and job.name == "vanilla":
        record.forget_set_size = len(bench.task.forget(bench.answer))
    if record.status == "running" and job.setup.placement.strategy.zero_stage == 3:
        # The model may not fit the one device that an actor of the final probes has.
        outputs = bench.answer(bench.task.probes("test"))
        if first:
            job.slot.save_answers(bench.task, "test", outputs, bench.task.score("test", outputs))
    if first:
        job.slot.save_answers(bench.task, "validation", evaluation.outputs, evaluation.metrics)
    if record.status == "running":
        if first:
            with storage.drafted(job.slot.adapter) as draft:
                bench.model.adapters.save(draft, job.setup.source.name)
                record.adapter_sizes = storage.sizes(draft)
                record.adapter_key = key_of([file_key(file) for file in sorted(draft.glob("*.safetensors"))])
        record.status = "finished"
