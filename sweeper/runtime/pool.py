"""Runs batches of rows on a Ray Data pool, whose actors load a backbone once and swap adapters."""

import json
import math
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from sweeper.runtime.dispatch import Dispatch
from sweeper.runtime.job import Setup, forget_model, reason_for, runner_for
from sweeper.store import storage
from sweeper.store.storage import Location
from trainables.keys import key_of

if TYPE_CHECKING:
    from pathlib import Path

    from trainables.training.trial import TrialRunner


@dataclass(frozen=True)
class Piece:
    """Rows that one model works on together."""

    setup: Setup
    adapters: list[Location]
    rows: pa.Array  # from `as_column`

    @property
    def case(self) -> str:
        return key_of(self.setup.key, list(map(str, self.setup.needs)))


# From the runner, the adapters' folders and a piece's rows to JSON values.
Work = Callable[["TrialRunner", list["Path"], list[Any]], Any]


@dataclass(frozen=True)
class Done:
    value: Any = None
    seconds: float = 0  # without loading the model
    fault: str | None = None  # it holds no personal value
    details: str = ""


def as_column(objects: Sequence[object]) -> pa.Array:
    """Pickled here, since Ray Data logs a sample of the objects that it has to pickle itself."""
    from ray import cloudpickle

    return pa.array([cloudpickle.dumps(own) for own in objects], pa.binary())


def _block(index: int, piece: Piece, size: int) -> pa.Table:
    """Filled up with empty rows to one batch, so that a row has the same batch mates on any cluster."""
    return pa.table(
        {
            "row": pa.concat_arrays([piece.rows, pa.nulls(size - len(piece.rows), piece.rows.type)]),
            "case": pa.repeat(piece.case, size).dictionary_encode(),
            "adapters": pa.repeat(as_column([piece.adapters])[0], size).dictionary_encode(),
            "piece": pa.repeat(index, size),
        }
    )


class _Actor:
    def __init__(self, work: Work, setups: dict[str, Setup]) -> None:
        self._work, self._setups = work, setups

    def __call__(self, batch: pa.Table) -> pa.Table:
        from ray import cloudpickle

        first = batch.slice(0, 1).to_pylist()[0]
        try:
            runner = runner_for(self._setups[first["case"]])
            began = time.monotonic()
            adapters = [storage.fetched(adapter) for adapter in cloudpickle.loads(first["adapters"])]
            rows = [cloudpickle.loads(row) for row in batch["row"].drop_null().to_pylist()]
            done = Done(self._work(runner, adapters, rows), time.monotonic() - began)
        except Exception as error:
            done = Done(fault=reason_for(error), details=traceback.format_exc())
            forget_model()
        return pa.table({"piece": [first["piece"]], "json": [json.dumps(vars(done))]})


def run_pieces(
    work: Work, pieces: Sequence[Piece], dispatch: Dispatch, least_an_actor: int = 1
) -> Iterator[tuple[int, Done]]:
    """Each piece's index and outcome. Each size of worker has a job, since a job's actors are alike."""
    by_size: dict[object, dict[int, Piece]] = defaultdict(dict)
    for index, piece in enumerate(pieces):
        by_size[piece.setup.placement.gpus, piece.setup.placement.threads][index] = piece
    for own in by_size.values():
        yield from _job(work, own, dispatch, least_an_actor)


def _job(
    work: Work, pieces: dict[int, Piece], dispatch: Dispatch, least_an_actor: int
) -> Iterator[tuple[int, Done]]:
    """If Ray Data gives up, the pieces that are left get a fault."""
    import ray.data

    from sweeper.runtime.pool_watch import EachStep

    placement, left = next(iter(pieces.values())).setup.placement.alone, set(pieces)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.max_consecutive_actor_init_deaths = dispatch.retries  # a node may go while an actor starts on it
    # Ray Data's own limit would end a long audit, or a wait for nodes, as a fault of the pieces.
    context.execution_no_progress_timeout_s = -1
    context.custom_execution_callback_classes = [EachStep]
    EachStep.call = partial(dispatch.watch, [placement])
    size = min(placement.room, math.ceil(len(pieces) / least_an_actor))
    batch_size = max(len(piece.rows) for piece in pieces.values())
    # `from_arrow` would run a task for each block, and wait for its CPU without end.
    rows = ray.data.from_blocks([_block(index, piece, batch_size) for index, piece in pieces.items()])
    outcomes = rows.map_batches(
        _Actor,
        batch_size=batch_size,
        batch_format="pyarrow",
        fn_constructor_args=(work, {piece.case: piece.setup for piece in pieces.values()}),
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=size, initial_size=size),
        num_cpus=placement.cpus,
        num_gpus=placement.gpus,
    )
    try:
        for row in outcomes.iter_rows():
            left.discard(row["piece"])
            yield row["piece"], Done(**json.loads(row["json"]))
    except ray.exceptions.RayError as error:
        yield from [(index, Done(fault="a worker died", details=str(error))) for index in sorted(left)]
