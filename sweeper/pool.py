"""Runs pieces of work on a Ray Data pool, whose actors load a backbone once and swap adapters."""

import json
import math
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from sweeper.job import Setup, bench_for, forget_model, reason_for

if TYPE_CHECKING:
    from trainables.trial import Bench


class Piece(Protocol):
    @property
    def setup(self) -> Setup: ...

    def __call__(self, bench: "Bench") -> Any:
        """Returns JSON values."""


@dataclass(frozen=True)
class Done:
    value: Any = None
    seconds: float = 0  # without loading the model
    fault: str | None = None  # it holds no personal value
    details: str = ""


class _Actor:
    def __init__(self, pieces: dict[int, Piece]) -> None:
        self._pieces = pieces

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        piece = self._pieces[row["id"]]
        try:
            bench = bench_for(piece.setup)
            began = time.monotonic()
            done = Done(piece(bench), time.monotonic() - began)
        except Exception as error:
            done = Done(fault=reason_for(error), details=traceback.format_exc())
            forget_model()
        return {"id": row["id"], "json": json.dumps(vars(done))}


def run_pieces(pieces: Sequence[Piece], least_an_actor: int = 1) -> Iterator[tuple[int, Done]]:
    """Each piece's index and outcome. Each size of worker has a job, since a job's actors are alike."""
    by_size: dict[object, dict[int, Piece]] = defaultdict(dict)
    for index, piece in enumerate(pieces):
        by_size[piece.setup.placement.gpus, piece.setup.placement.threads][index] = piece
    for own in by_size.values():
        yield from _job(own, least_an_actor)


def _job(pieces: dict[int, Piece], least_an_actor: int) -> Iterator[tuple[int, Done]]:
    """If Ray Data gives up, the pieces that are left get a fault."""
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    placement, left = next(iter(pieces.values())).setup.placement, set(pieces)
    size = min(placement.room, math.ceil(len(pieces) / least_an_actor))
    rows = ray.data.from_items([{"id": index} for index in pieces], override_num_blocks=len(pieces)).map(
        _Actor,
        fn_constructor_args=(pieces,),
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=size, initial_size=size),
        num_cpus=placement.cpus,
        num_gpus=placement.gpus,
    )
    try:
        for row in rows.iter_rows():
            left.discard(row["id"])
            yield row["id"], Done(**json.loads(row["json"]))
    except ray.exceptions.RayError as error:
        yield from [(index, Done(fault="a worker died", details=str(error))) for index in sorted(left)]
