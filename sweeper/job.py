"""What the driver sends to a worker, and the worker's side of it: one function for every placement."""

import gc
import os
import time
import traceback
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweeper.folder import Record, Slot
from sweeper.placement import Placement
from trainables.errors import InputError
from trainables.files import whole, write_text
from trainables.methods import Method
from trainables.models.source import Source
from trainables.reference import Reference

if TYPE_CHECKING:
    from trainables.trial import Bench

Report = Callable[[dict[str, Any]], None]
_SAVE_INTERVAL_S = 1.0


@dataclass(frozen=True)
class Setup:
    """How a worker gets a case ready. The task travels by reference, since Ray logs a job's arguments."""

    key: str
    source: Source
    task: Any
    features: Path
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
    evaluations: int

    def new_record(self) -> Record:
        return Record(method=self.name, params=self.method.resolved(), seed=self.seed, started=time.time())

    def close_unfinished(self, reason: str, details: str) -> None:
        """Mark a job whose worker ended without a word."""
        record = self.slot.record() or self.new_record()
        if record.status == "running":
            write_text(self.slot.error_log, details)
            self.slot.save(record.model_copy(update={"status": "failed", "reason": reason}))


_loaded: "tuple[str, str, Bench] | None" = None


def bench_for(setup: Setup) -> "Bench":
    """This process's bench. The backbone stays loaded for as long as the same model is asked for."""
    global _loaded
    import ray
    import torch

    from trainables.models.model import Model
    from trainables.trial import Bench

    torch.set_num_threads(setup.placement.threads)
    if _loaded and _loaded[1] == setup.key:
        return _loaded[2]
    if _loaded and _loaded[0] == setup.source.key:
        model = _loaded[2].model
    else:
        _loaded = None
        gc.collect()
        device = f"cuda:{torch.cuda.current_device()}" if setup.placement.gpus else "cpu"
        model = Model.load(setup.source, setup.features, device)
    _loaded = setup.source.key, setup.key, Bench(model, ray.get(setup.task))
    return _loaded[2]


def run_job(job: Job, report: Report) -> None:
    """Train, and leave the outcome in the job's slot, whatever it is."""
    from trainables.loop import DivergedError
    from trainables.ranks import Ranks

    ranks, record = Ranks.current(), job.new_record()
    if ranks.rank == 0:
        job.slot.save(record)
    try:
        _train(job, record, report)
    except DivergedError as error:
        record.status, record.reason = "diverged", str(error)
    except Exception as error:
        # A library's message may quote the data, so it stays in the folder, and only its type goes further.
        record.status = "failed"
        record.reason = str(error) if isinstance(error, InputError) else type(error).__name__
        write_text(job.slot.error_log, traceback.format_exc())
    record.seconds = time.time() - record.started
    if ranks.rank == 0 or record.status == "failed":
        job.slot.save(record)
    if record.status == "failed" and ranks.size > 1:
        os._exit(1)  # the other ranks wait in a collective; Ray Train ends them when this one is gone


def _train(job: Job, record: Record, report: Report) -> None:
    from trainables.engine import engine_name
    from trainables.ranks import Ranks

    bench, ranks, placement = bench_for(job.setup), Ranks.current(), job.setup.placement
    record.engine, saved = engine_name(), 0.0
    bench.model.gradient_checkpointing = placement.gradient_checkpointing
    if not job.references:
        bench.model.check(ranks.share(bench.task.training), bench.task.max_new_tokens)
    updates = bench.run(
        job.method,
        job.seed,
        job.beneath,
        job.references,
        job.evaluations,
        placement.zero_stage,
        placement.micro_batch_size,
    )
    with closing(updates):
        for update in updates:
            record.done, record.total = update.done, update.total
            record.curves += [update.point] if update.point else []
            if ranks.rank == 0 and time.time() > saved + _SAVE_INTERVAL_S:
                saved = time.time()
                record.seconds = saved - record.started
                job.slot.save(record)
            if (evaluation := update.evaluation) and update.done < update.total:
                percent = 100 * update.done / update.total
                report({"percent": percent, "leak": evaluation.leak, "utility": evaluation.utility})
                if ranks.gather(job.slot.prune_order.exists())[0]:
                    record.status, record.reason = "pruned", f"behind its peers at step {update.done}"
                    break
    assert evaluation is not None
    if ranks.rank == 0:
        job.slot.save_answers(bench.task, "validation", evaluation.outputs, evaluation.metrics)
    if record.status == "running":
        if ranks.rank == 0:
            with whole(job.slot.adapter) as draft:
                bench.model.adapters.save(draft, job.setup.source.name)
        if job.name == "vanilla":
            bench.model.adapters.use([])
            ranks.gather(None)  # the adapter is on disk once every rank has passed this line
            bench.model.adapters.use([job.slot.adapter])
            record.forget_set_size = len(bench.forget_set([job.slot.adapter]))
        record.status = "finished"
