"""Answers every probe that is still unanswered, for all references and trials, in one Ray Data job."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from sweeper import storage
from sweeper.dispatch import Dispatch
from sweeper.job import Setup
from sweeper.monitor import Monitor
from sweeper.pool import run_pieces
from sweeper.storage import Location
from sweeper.work import Case, Unit
from trainables.benchmarks import Split

if TYPE_CHECKING:
    from trainables.trial import Bench

# Fixed, so that a probe has the same batch mates, and so the same rounding, on any cluster.
_CHUNK = 256
_CHUNKS_AN_ACTOR = 4  # at least, since an actor has to load a model


@dataclass(frozen=True)
class _Chunk:
    setup: Setup
    adapters: list[Location]
    split: Split
    places: list[int]  # among the split's probes

    def __call__(self, bench: "Bench") -> list[str]:
        bench.model.adapters.use([storage.fetched(adapter) for adapter in self.adapters])
        probes = bench.task.probes(self.split)
        return bench.answer([probes[place] for place in self.places])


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


def _places(case: Case, split: Split) -> list[list[int]]:
    """The probes of one image stand together, so that they share its tokens."""
    probes = case.task.probes(split)
    order = sorted(range(len(probes)), key=lambda at: [picture.key for picture in probes[at].pictures])
    return [order[start : start + _CHUNK] for start in range(0, len(order), _CHUNK)]


def answer_probes(
    wanted: Sequence[tuple[Unit, Split]], dispatch: Dispatch, monitor: Monitor, title: str
) -> float:
    """Saves each unit's answers once it has them all. Returns the seconds that models worked."""
    monitor.stage(title)
    chunks, owners, places = list[_Chunk](), [], cache(_places)
    for unit, split in sorted(
        wanted, key=lambda own: (own[0].case.source.key, own[0].case.key, str(own[0].beneath))
    ):
        parts = places(unit.case, split)
        owners += [(unit, split, range(len(chunks), len(chunks) + len(parts)))] * len(parts)
        chunks += [_Chunk(dispatch.setup(unit.case), unit.adapters, split, part) for part in parts]

    answered, seconds = dict[int, list[str]](), 0.0
    for count, (index, done) in enumerate(run_pieces(chunks, _CHUNKS_AN_ACTOR), 1):
        unit, split, own = owners[index]
        if done.fault:
            unit.case.faults[unit.id] = f"its probes could not be answered: {done.fault}"
            storage.write(unit.slot.error_log, done.details)
        else:
            answered[index] = done.value
        if all(at in answered for at in own):
            pairs = (pair for at in own for pair in zip(chunks[at].places, answered.pop(at), strict=True))
            outputs, task = [output for _, output in sorted(pairs)], unit.case.task
            unit.slot.save_answers(
                task, split, outputs, {} if split == "discovery" else task.score(split, outputs)
            )
            if split == "test":
                unit.tallies()  # while these answers' scores are at hand
        seconds += done.seconds
        monitor.advance(count, len(chunks))
    return seconds
