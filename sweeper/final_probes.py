"""Answers every probe that is still unanswered, for all references and trials, in one Ray Data job."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.dispatch import Dispatch
from sweeper.job import Setup, bench_for
from sweeper.monitor import Monitor
from sweeper.work import Unit
from trainables.benchmarks import Split

# Fixed, so that a probe has the same batch mates, and so the same rounding, on any cluster.
_CHUNK = 256


@dataclass(frozen=True)
class _Chunk:
    setup: Setup
    adapters: list[Path]
    split: Split
    start: int


class _Answerer:
    """Loads a backbone once and swaps adapters."""

    def __init__(self, chunks: list[_Chunk]) -> None:
        self._chunks = chunks

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        chunk = self._chunks[row["id"]]
        bench = bench_for(chunk.setup)
        bench.model.adapters.use(chunk.adapters)
        return {
            "id": row["id"],
            "outputs": bench.answer(bench.task.probes(chunk.split)[chunk.start :][:_CHUNK]),
        }


def unanswered(
    units: Sequence[Unit], splits: Sequence[Split] = ("validation", "test")
) -> list[tuple[Unit, Split]]:
    return [
        (unit, split) for unit in units if unit.trained for split in splits if unit.metrics(split) is None
    ]


def answer_probes(
    wanted: Sequence[tuple[Unit, Split]], dispatch: Dispatch, monitor: Monitor, title: str
) -> None:
    monitor.stage(title)
    import ray.data

    chunks: list[_Chunk] = []
    owners = []
    for unit, split in sorted(
        wanted, key=lambda pair: (pair[0].case.source.key, pair[0].case.key, pair[0].beneath)
    ):
        starts = range(0, len(unit.case.task.probes(split)), _CHUNK)
        own = range(len(chunks), len(chunks) + len(starts))
        chunks += [_Chunk(dispatch.setup(unit.case), unit.adapters, split, start) for start in starts]
        owners += [(unit, split, own)] * len(starts)

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    placement = dispatch.placement
    rows = ray.data.from_items(
        [{"id": index} for index in range(len(chunks))], override_num_blocks=len(chunks)
    ).map(
        _Answerer,
        fn_constructor_args=(chunks,),
        compute=ray.data.ActorPoolStrategy(
            min_size=1,
            max_size=min(placement.room, len(chunks)),
            initial_size=min(placement.room, len(chunks)),
        ),
        num_cpus=placement.cpus,
        num_gpus=placement.gpus,
    )
    answered: dict[int, list[str]] = {}
    for count, row in enumerate(rows.iter_rows(), 1):
        answered[row["id"]] = [str(output) for output in row["outputs"]]
        unit, split, own = owners[row["id"]]
        if all(index in answered for index in own):
            outputs = [output for index in own for output in answered.pop(index)]
            task = unit.case.task
            unit.slot.save_answers(
                task, split, outputs, {} if split == "discovery" else task.score(split, outputs)
            )
        monitor.advance(count, len(chunks))
