"""Answers every probe that is still unanswered, for all references and trials, in one Ray Data job."""

import json
import math
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

from sweeper import storage
from sweeper.dispatch import Dispatch
from sweeper.job import Setup, bench_for, forget_model, reason_for
from sweeper.monitor import Monitor
from sweeper.storage import Location
from sweeper.work import Case, Unit
from trainables.benchmarks import Split

# Fixed, so that a probe has the same batch mates, and so the same rounding, on any cluster.
_CHUNK = 256
_CHUNKS_AN_ACTOR = 4  # at least, since an actor has to load a model


@dataclass(frozen=True)
class _Chunk:
    setup: Setup
    adapters: list[Location]
    split: Split
    places: list[int]  # among the split's probes


class _Answerer:
    """Loads a backbone once and swaps adapters."""

    def __init__(self, chunks: list[_Chunk]) -> None:
        self._chunks = chunks

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        chunk = self._chunks[row["id"]]
        try:
            bench = bench_for(chunk.setup)
            bench.model.adapters.use([storage.fetched(adapter) for adapter in chunk.adapters])
            probes, began = bench.task.probes(chunk.split), time.monotonic()
            result: dict[str, Any] = {"outputs": bench.answer([probes[place] for place in chunk.places])}
            result["seconds"] = time.monotonic() - began
        except Exception as error:
            result = {"fault": [reason_for(error), traceback.format_exc()]}
            forget_model()
        return {"id": row["id"], "json": json.dumps(result)}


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


def answer_probes(
    wanted: Sequence[tuple[Unit, Split]], dispatch: Dispatch, monitor: Monitor, title: str
) -> float:
    """Returns the seconds that models worked. Each size of worker has a job, since a job's actors are alike."""
    monitor.stage(title)
    by_size = defaultdict(list)
    for unit, split in wanted:
        placement = dispatch.placement(unit.case)
        by_size[placement.gpus, placement.threads].append((unit, split))
    total, seconds = sum(len(_chunks(unit.case, split)) for unit, split in wanted), 0.0
    for count, own in enumerate(chain.from_iterable(_answer(own, dispatch) for own in by_size.values()), 1):
        monitor.advance(count, total)
        seconds += own
    return seconds


@lru_cache(maxsize=64)
def _chunks(case: Case, split: Split) -> list[list[int]]:
    """The probes of one image stand together, so that they share its tokens."""
    probes = case.task.probes(split)
    order = sorted(range(len(probes)), key=lambda at: [picture.key for picture in probes[at].pictures])
    return [order[start : start + _CHUNK] for start in range(0, len(order), _CHUNK)]


def _answer(wanted: list[tuple[Unit, Split]], dispatch: Dispatch) -> Iterator[float]:
    """Saves each unit's answers once it has them all, and yields each chunk's seconds."""
    import ray.data

    chunks: list[_Chunk] = []
    owners = []
    wanted.sort(key=lambda pair: (pair[0].case.source.key, pair[0].case.key, str(pair[0].beneath)))
    for unit, split in wanted:
        parts = _chunks(unit.case, split)
        own = range(len(chunks), len(chunks) + len(parts))
        chunks += [_Chunk(dispatch.setup(unit.case), unit.adapters, split, places) for places in parts]
        owners += [(unit, split, own)] * len(parts)

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    placement = chunks[0].setup.placement
    size = min(placement.room, math.ceil(len(chunks) / _CHUNKS_AN_ACTOR))
    rows = ray.data.from_items(
        [{"id": index} for index in range(len(chunks))], override_num_blocks=len(chunks)
    ).map(
        _Answerer,
        fn_constructor_args=(chunks,),
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=size, initial_size=size),
        num_cpus=placement.cpus,
        num_gpus=placement.gpus,
    )
    answered: dict[int, list[str]] = {}
    for index, result in _results(rows, len(chunks)):
        unit, split, own = owners[index]
        if "fault" in result:
            unit.case.faults[unit.id] = f"its probes could not be answered: {result['fault'][0]}"
            storage.write(unit.slot.error_log, result["fault"][1])
        else:
            answered[index] = result["outputs"]
        if all(index in answered for index in own):
            pairs = (pair for at in own for pair in zip(chunks[at].places, answered.pop(at), strict=True))
            outputs, task = [output for _, output in sorted(pairs)], unit.case.task
            unit.slot.save_answers(
                task, split, outputs, {} if split == "discovery" else task.score(split, outputs)
            )
            if split == "test":
                unit.tallies()  # while these answers' scores are at hand
        yield result.get("seconds", 0.0)


def _results(rows: Any, count: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Every chunk's result. If Ray Data gives up, those that are left get a fault."""
    import ray

    left = set(range(count))
    try:
        for row in rows.iter_rows():
            left.discard(row["id"])
            yield row["id"], json.loads(row["json"])
    except ray.exceptions.RayError as error:
        yield from [(index, {"fault": ["a worker died", str(error)]}) for index in sorted(left)]
