"""Runs batches of rows on a Ray Data pool, whose actors load a backbone once and swap adapters."""

import json
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow as pa
from more_itertools import batched, chunked, divide, map_reduce

from sweeper.runtime.dispatch import Dispatch
from sweeper.runtime.failures import to_job_error
from sweeper.runtime.request import Setup
from sweeper.runtime.worker import runner_for, unload_model, warm_up
from sweeper.store import storage
from sweeper.store.storage import Location
from trainables.disk import told_in
from trainables.example import Example
from trainables.keys import key_of

if TYPE_CHECKING:
    from trainables.training.trial import TrialRunner

# A function from the runner, the adapters' folders and a batch's rows to JSON values.
Work = Callable[["TrialRunner", list[Path], list[Any]], Any]
Key = TypeVar("Key")
_BATCH_SIZE = 256  # fixed, so that a probe is batched, and so rounded, alike on any cluster


@dataclass(frozen=True)
class PoolBatch:
    """Rows that one model works on together."""

    setup: Setup
    adapters: list[Location]
    rows: pa.Array  # from `as_column`
    pack_key: Hashable = None  # batches with equal keys may share their passes

    @property
    def setup_key(self) -> str:
        return key_of(self.setup.key, list(map(str, self.setup.needs)))


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    seconds: float = 0  # without loading the model
    failure: str | None = None  # it holds no personal value
    details: str = ""
    cut_off: int = 0  # how many of the runner's answers ended at the token limit

    def unless_disk_full(self) -> "Outcome":
        """Return itself. A full disk ends the command instead, since it is no model's failure."""
        if full := told_in(self.failure or ""):
            raise full
        return self


def probe_batches(probes: Sequence[Example]) -> list[tuple[int, ...]]:
    """Return each batch's indices. The probes of one image stand together, to share its tokens."""
    order = sorted(range(len(probes)), key=lambda index: [picture.key for picture in probes[index].pictures])
    return list(batched(order, _BATCH_SIZE))


def as_column(rows: Sequence[object]) -> pa.Array:
    """Pickle the rows, since Ray Data logs a sample of the objects that it has to pickle itself."""
    from ray import cloudpickle

    return pa.array([cloudpickle.dumps(row) for row in rows], pa.binary())


def in_packs(batches: Mapping[Key, PoolBatch], workers: int) -> list[list[Key]]:
    """Return the batches in groups that a worker takes together, but never so large that a worker gets none."""

    def kind(key: Key) -> tuple[Hashable, int]:
        return batches[key].pack_key, batches[key].setup.placement.single_worker.pack

    packs: list[list[Key]] = []
    for (pack_key, most), keys in map_reduce(batches, kind).items():
        if pack_key is None or most == 1:
            packs += chunked(keys, 1)
        else:
            count = max(math.ceil(len(keys) / most), min(workers, len(keys)))
            packs += map(list, divide(count, keys))
    return packs


def _block(batches: Mapping[int, PoolBatch], size: int) -> pa.Table:
    """Return a pack's rows, padded with null rows to `size`, so that Ray Data batches the same rows on any cluster."""
    tables = []
    for index, batch in batches.items():
        rows = batch.rows
        if index == max(batches):
            missing = size - sum(len(each.rows) for each in batches.values())
            rows = pa.concat_arrays([rows, pa.nulls(missing, rows.type)])
        columns = {
            "row": rows,
            "setup": pa.repeat(batch.setup_key, len(rows)).dictionary_encode(),
            "adapters": pa.repeat(as_column([batch.adapters])[0], len(rows)).dictionary_encode(),
            "batch": pa.repeat(index, len(rows)),
        }
        tables.append(pa.table(columns))
    return pa.concat_tables(tables)


def run_pack(work: Work, batches: Sequence[PoolBatch]) -> list[Outcome]:
    """Do the work on these batches together, in this process, on the model that it keeps loaded."""
    warm_up()
    from trainables.training.pack import run_together

    outcomes = run_together([partial(_run_batch, work, batch) for batch in batches])
    if any(outcome.failure for outcome in outcomes):
        unload_model()
    if len(batches) == 1:
        return outcomes
    # The others may have taken the memory that one lacked.
    pairs = zip(batches, outcomes, strict=True)
    return [run_pack(work, [batch])[0] if outcome.failure else outcome for batch, outcome in pairs]


def _run_batch(work: Work, batch: PoolBatch) -> Outcome:
    from ray import cloudpickle

    from trainables.training.pack import clock

    try:
        runner = runner_for(batch.setup)
        began = clock()
        folders = list(map(storage.fetch, batch.adapters))
        rows = list(map(cloudpickle.loads, batch.rows.to_pylist()))
        value, cut_off = runner.counting_cut_off(lambda: work(runner, folders, rows))
        return Outcome(value, clock() - began, cut_off=cut_off)
    except Exception as error:
        failure = to_job_error(error, batch.setup.folder.local)
        return Outcome(failure=failure.reason, details=failure.details)


class _Actor:
    def __init__(self, work: Work, setups: dict[str, Setup]) -> None:
        self.work = work
        self.setups = setups

    def __call__(self, block: pa.Table) -> pa.Table:
        from ray import cloudpickle

        indices = block["batch"].to_pylist()
        batches = {}
        for index in dict.fromkeys(indices):
            rows = block.slice(indices.index(index), indices.count(index))
            first = rows.slice(0, 1).to_pylist()[0]
            adapters = cloudpickle.loads(first["adapters"])
            batches[index] = PoolBatch(self.setups[first["setup"]], adapters, rows["row"].drop_null())
        outcomes = run_pack(self.work, list(batches.values()))
        return pa.table({"batch": list(batches), "json": [json.dumps(vars(outcome)) for outcome in outcomes]})


def run_on_pool(
    work: Work, batches: Mapping[Key, PoolBatch], dispatch: Dispatch, min_batches_per_actor: int = 1
) -> Iterator[tuple[Key, Outcome]]:
    """Yield each batch's key and outcome. A pool's actors are alike, so each size of worker gets a pool."""
    placements = {key: batch.setup.placement for key, batch in batches.items()}
    for keys in map_reduce(batches, lambda key: (placements[key].gpus, placements[key].threads)).values():
        max_actors = math.ceil(len(keys) / min_batches_per_actor)
        for index, outcome in _run_pool(work, [batches[key] for key in keys], dispatch, max_actors):
            yield keys[index], outcome.unless_disk_full()


def _run_pool(
    work: Work, batches: list[PoolBatch], dispatch: Dispatch, max_actors: int
) -> Iterator[tuple[int, Outcome]]:
    """Yield each batch's index and outcome from one execution. If Ray Data gives up, the remaining batches fail."""
    import ray.data

    from sweeper.runtime.pool_watch import EachStep

    placement = batches[0].setup.placement.single_worker
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.max_consecutive_actor_init_deaths = dispatch.retries  # a node may go while an actor starts on it
    # Ray Data's time limit would fail the batches of a long audit, or during a wait for nodes.
    context.execution_no_progress_timeout_s = -1
    context.custom_execution_callback_classes = [EachStep]
    EachStep.call = partial(dispatch.watch, [placement])
    actors = min(placement.max_workers, max_actors)
    packs = [{index: batches[index] for index in pack} for pack in in_packs(dict(enumerate(batches)), actors)]
    batch_size = max(sum(len(batch.rows) for batch in pack.values()) for pack in packs)
    # `from_arrow` would run a task for each block, and wait for its CPU without end.
    rows = ray.data.from_blocks([_block(pack, batch_size) for pack in packs])
    outcomes = rows.map_batches(
        _Actor,
        batch_size=batch_size,
        batch_format="pyarrow",
        fn_constructor_args=(work, {batch.setup_key: batch.setup for batch in batches}),
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=actors, initial_size=actors),
        num_cpus=placement.cpus,
        num_gpus=placement.gpus,
    )
    remaining = set(range(len(batches)))
    try:
        for row in outcomes.iter_rows():
            remaining.discard(row["batch"])
            yield row["batch"], Outcome(**json.loads(row["json"]))
    except ray.exceptions.RayError as error:
        for index in sorted(remaining):
            yield index, Outcome(failure="a worker died", details=str(error))
