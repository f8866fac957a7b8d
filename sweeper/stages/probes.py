"""Answers every probe that is still unanswered, for all references and trials, in one Ray Data job."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from sweeper.planning.units import Case, Unit
from sweeper.runtime.answering import answer_batch
from sweeper.runtime.packs import pack_key
from sweeper.runtime.pool import PoolBatch, as_column, probe_batches, run_on_pool
from sweeper.stages.run import Run
from sweeper.store import storage
from trainables.benchmarks import Split
from trainables.example import Example
from trainables.weighed import output_from_json, output_to_json

if TYPE_CHECKING:
    from trainables.training.trial import TrialRunner

_MIN_BATCHES_PER_ACTOR = 4  # since an actor has to load a model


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
    run: Run, wanted: Sequence[tuple[Unit, Split]], title: str, before_trials: bool = False
) -> dict[Unit, str]:
    """Answer these splits on the pool, save each as soon as it is complete, and return why any model failed.

    `before_trials` it takes every worker that it can use, since the trials will need them anyway.
    """
    if not wanted:
        return {}
    dispatch = run.dispatch
    run.display.stage(title)
    split_into_batches = cache(_split_into_batches)
    batches = {}
    for unit, split in sorted(wanted, key=lambda pair: _loading_order(pair[0])):
        setup = dispatch.setup(unit.case)
        key = pack_key(unit.case, filter(None, [unit.method]))
        for indices, probes in split_into_batches(unit.case, split).items():
            batches[unit, split, indices] = PoolBatch(setup, unit.adapters, probes, key)

    answers: dict[tuple[Unit, Split], dict[int, str]] = defaultdict(dict)
    cut_off: Counter[tuple[Unit, Split]] = Counter()
    errors = {}
    seconds = 0.0
    outcomes = run_on_pool(_answer, batches, dispatch, 1 if before_trials else _MIN_BATCHES_PER_ACTOR)
    for count, ((unit, split, indices), outcome) in enumerate(outcomes, 1):
        if outcome.failure:
            errors[unit] = f"its probes could not be answered: {outcome.failure}"
            storage.write(unit.folder.error_log, outcome.details)
        else:
            answers[unit, split].update(zip(indices, map(output_from_json, outcome.value), strict=True))
            cut_off[unit, split] += outcome.cut_off
        if len(answers[unit, split]) == len(unit.case.task.probes(split)):
            outputs = [output for _, output in sorted(answers.pop((unit, split)).items())]
            _save(unit, split, outputs, cut_off[unit, split])
        seconds += outcome.seconds
        run.display.update(count / len(batches))
    run.folder.update_manifest(probe_seconds=run.folder.manifest().get("probe_seconds", 0) + seconds)
    return errors


def _loading_order(unit: Unit) -> tuple[str, ...]:
    return unit.case.source.key, unit.case.key, str(unit.frozen_adapters)


def _split_into_batches(case: Case, split: Split) -> dict[tuple[int, ...], pa.Array]:
    """Return each batch's probes under their indices."""
    probes = case.task.probes(split)
    return {batch: as_column([probes[index] for index in batch]) for batch in probe_batches(probes)}


def _answer(runner: "TrialRunner", adapters: list[Path], probes: list[Example]) -> list[dict[str, Any]]:
    runner.model.adapters.use(adapters)
    return list(map(output_to_json, answer_batch(runner, probes)))


def _save(unit: Unit, split: Split, outputs: list[str], cut_off: int) -> None:
    task = unit.case.task
    unit.folder.drop_tallies(task, split)  # those of answers that were damaged
    metrics = {} if split == "discovery" else task.score(split, outputs)
    unit.folder.save_answers(task, split, outputs, metrics, cut_off)
    unit.case.folder.read_once.forget_values(unit.id)  # the scores of those too
    if split == "test":
        unit.tallies()  # while these answers' scores are still cached
