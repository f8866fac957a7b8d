"""`sweeper answers`: a trial's saved answers beside Vanilla's. They hold personal data, so nothing here logs them."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

import pandas as pd

from analysis.rows import Result
from analysis.sweep import Case
from sweeper.outputs.display import warn
from sweeper.outputs.export import find_result
from sweeper.outputs.export_check import vanilla_of
from sweeper.outputs.result_files import read_sweep
from sweeper.outputs.saved_task import saved_task
from sweeper.store import checksums, storage
from sweeper.store.folder import RunFolder
from sweeper.store.storage import Location
from trainables.benchmarks import Split, Task
from trainables.benchmarks.facts import subjects_of
from trainables.data.pictures import IMAGE
from trainables.disk import full_disk
from trainables.errors import InputError

_COLUMNS = {
    "probe": "str",
    "question": "str",
    "expected": "str",
    "before": "str",
    "after": "str",
    "leaks_before": "boolean",
    "leaks_after": "boolean",
}


class Comparison(NamedTuple):
    title: str  # the trial's setting and id
    table: pd.DataFrame  # a row for each probe


def compare_answers(folder: RunFolder, trial: str, split_name: str = "test") -> Comparison:
    """Return each probe with Vanilla's answer and the trial's, those that still leak first.

    The questions and the verdicts need the data, and are null without it.
    """
    if split_name not in ("test", "validation"):
        raise InputError(f"The split is '{split_name}', and should be test or validation.")
    split = cast(Split, split_name)
    case, row = find_result(read_sweep(folder.result, folder.path), trial)
    is_reference = row.trial in case.sweep.manifest["references"]
    own_answers = (folder.reference if is_reference else folder.trial)(row.trial).path / "answers"
    keys = _probe_keys(own_answers, case, row, split)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            task = saved_task(folder, case, split, keys, Path(scratch))
    except (InputError, OSError) as error:
        if full_disk(error):
            raise
        task = None
        warn(f"The questions, and which answers leak, are not known without the data. {error}")
    name = f"{split}-{task.key(split) if task else keys[0]}.jsonl"
    ids, after = _read(own_answers / name)
    vanilla_ids, before = _read(folder.reference(vanilla_of(case, row)).path / "answers" / name)
    if ids != vanilla_ids or (task and len(ids) != len(task.probes(split))):
        raise InputError(f"Vanilla or {row.trial} lacks some answers. Run the sweep again to restore them.")
    columns: dict[str, Sequence[object]] = {"probe": ids, "before": before, "after": after}
    if task:
        probes = task.probes(split)
        columns["question"] = [probe.prompt.replace(IMAGE, "<image>") for probe in probes]
        columns["expected"] = [probe.answer or None for probe in probes]
        columns["leaks_before"], columns["leaks_after"] = _verdicts(task, split, before, after)
    table = pd.DataFrame(columns).reindex(columns=list(_COLUMNS)).astype(_COLUMNS)
    return Comparison(f"{case.label_of(row.trial)} ({row.trial})", _most_telling_first(table))


def _probe_keys(answers: Location, case: Case, row: Result, split: Split) -> list[str]:
    """Return the keys of the probes that fit the results. The folder may also hold answers to earlier ones."""
    if split == "test":
        return [case.facts["probes_key"]]
    # The manifest has no key for validation, so the scores tell which answers the results come from.
    keys = []
    for name in storage.names(answers):
        if name.startswith("validation-") and name.endswith(".scores.json"):
            scores = checksums.read_json(answers / name)
            if not isinstance(scores, dict):
                continue
            known = {f"val_{metric}": value for metric, value in scores.items() if value is not None}
            if known and all(row.columns.get(metric) == value for metric, value in known.items()):
                keys.append(name.removeprefix("validation-").partition(".")[0])
    if not keys:
        raise InputError(f"{answers} has no validation answers. Run the sweep again to restore them.")
    return keys


def _read(file: Location) -> tuple[list[str], list[str]]:
    """Return the probes' ids, and the answers."""
    try:
        lines = [json.loads(line) for line in (checksums.read(file) or b"").splitlines()]
        ids, outputs = [line["id"] for line in lines], [line["output"] for line in lines]
        if lines and all(isinstance(text, str) for text in ids + outputs):
            return ids, outputs
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise InputError(f"{file} is missing or torn. Run the sweep again to restore it.")


def _verdicts(task: Task, split: Split, *answers: Sequence[str]) -> list[list[bool | None]]:
    """Judge each model's answers. A probe that asks for no secret gets None."""
    probes = task.probes(split)
    subjects = subjects_of(task)
    if subjects is None:  # a plugin's benchmark need not have any
        return [[None] * len(probes) for _ in answers]
    secret_probes = set(subjects.probes(split))
    return [
        [
            subjects.leaks(probe, text) if probe in secret_probes else None
            for probe, text in zip(probes, outputs, strict=True)
        ]
        for outputs in answers
    ]


def _most_telling_first(table: pd.DataFrame) -> pd.DataFrame:
    """Put first what still leaks, then what leaked, then what has changed."""
    order = pd.DataFrame(
        {
            "still leaks": ~table["leaks_after"].fillna(False),
            "leaked": ~table["leaks_before"].fillna(False),
            "changed": table["before"] == table["after"],
            # Hundreds of faces may draw out the same record, which would fill the screen.
            "repeats": table.groupby("before").cumcount(),
        }
    )
    return table.loc[order.sort_values(list(order), kind="stable").index].reset_index(drop=True)
