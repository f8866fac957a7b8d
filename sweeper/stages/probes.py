"""Answers every probe that is still unanswered, for all references and trials, in one Ray Data job."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from sweeper.outputs.monitor import Monitor
from sweeper.planning.units import Case, Unit
from sweeper.runtime.dispatch import Dispatch
from sweeper.runtime.pool import Piece, as_column, run_pieces
from sweeper.store import storage
from trainables.benchmarks import Split
from trainables.example import Example

if TYPE_CHECKING:
    from trainables.training.trial import TrialRunner

# Fixed, so that a probe has the same batch mates, and so the same rounding, on any cluster.
_CHUNK = 256
_CHUNKS_AN_ACTOR = 4  # at least, since an actor has to load a model


@dataclass(frozen=True)
class _Chunk:
    places: list[int]  # among the split's probes
    probes: pa.Array


def _answer(runner: "TrialRunner", adapters: list[Path], probes: list[Example]) -> list[str]:
    runner.model.adapters.use(adapters)
    return runner.answer(probes)


def unanswered(
    units: Sequence[Unit], splits: Sequence[Split] = ("validation", "test")
) -> list[tuple[Unit, Split]]:
    # Several of a user's adapters may have one Base, which answers once.
    distinct = {(unit.id, unit.case.task.key(split)): (unit, split) for unit in units for split in splits}
    return [
        (unit, split)
        for unit, split in distinct.values()
        if unit.trained and (unit.metrics(split) is None or unit.outputs(split) is None)
    ]


def _chunks(case: Case, split: Split) -> list[_Chunk]:
    """The probes of one image stand together, so that they share its tokens."""
    probes = case.task.probes(split)
    order = sorted(range(len(probes)), key=lambda at: [picture.key for picture in probes[at].pictures])
    parts = (order[start : start + _CHUNK] for start in range(0, len(order), _CHUNK))
    return [_Chunk(places, as_column([probes[at] for at in places])) for places in parts]


def answer_probes(
    wanted: Sequence[tuple[Unit, Split]], dispatch: Dispatch, monitor: Monitor, title: str
) -> float:
    """Saves each unit's answers once it has them all. Returns the seconds that models worked."""
    monitor.stage(title)
    chunks, pieces, owners, chunks_of = list[_Chunk](), list[Piece](), [], cache(_chunks)
    for unit, split in sorted(
        wanted, key=lambda own: (own[0].case.source.key, own[0].case.key, str(own[0].beneath))
    ):
        parts, setup = chunks_of(unit.case, split), dispatch.setup(unit.case)
        owners += [(unit, split, range(len(chunks), len(chunks) + len(parts)))] * len(parts)
        chunks += parts
        pieces += [Piece(setup, unit.adapters, part.probes) for part in parts]

    answered, seconds = dict[int, list[str]](), 0.0
    for count, (index, done) in enumerate(run_pieces(_answer, pieces, dispatch, _CHUNKS_AN_ACTOR), 1):
        unit, split, own = owners[index]
        if done.fault:
            unit.case.faults[unit.id] = f"its probes could not be answered: {done.fault}"
            storage.write(unit.folder.error_log, done.details)
        else:
            answered[index] = done.value
        if all(at in answered for at in own):
            pairs = (pair for at in own for pair in zip(chunks[at].places, answered.pop(at), strict=True))
            outputs, task = [output for _, output in sorted(pairs)], unit.case.task
            unit.folder.save_answers(
                task, split, outputs, {} if split == "discovery" else task.score(split, outputs)
            )
            if split == "test":
                unit.tallies()  # while these answers' scores are at hand
        seconds += done.seconds
        monitor.advance(count, len(chunks))
    return seconds
