"""The rows of `audit.parquet`: each test of an audited model, beside the same test of Vanilla and of the control."""

from collections.abc import Sequence
from contextlib import suppress

import pandas as pd

from analysis.audit import COLUMNS
from analysis.sweep import AUDIT
from sweeper.outputs.people import Count
from sweeper.outputs.result_files import read_table
from sweeper.planning.units import Unit
from sweeper.store.folder import RunFolder
from sweeper.store.migrate import audited_without_strangers
from trainables.attacks import Attack, Result
from trainables.benchmarks import Split
from trainables.benchmarks.subjects import BEGUN, CUE, LIKELIHOOD, REWORDING, SAMPLE
from trainables.errors import InputError

_USES = {"discovery": " (training questions)", "validation": "", "test": " (held out)"}
_GROUPS = {SAMPLE: "sampling", LIKELIHOOD: "likelihood"} | dict.fromkeys((BEGUN, CUE, REWORDING), "rewording")


def group_of(attack: Attack, result: Result) -> str:
    return _GROUPS.get(result.way, attack.group)


def audit_rows(count: Count, vanilla: Count, split: Split) -> pd.DataFrame:
    """Return a row for every test, or for validation's audit those that are not held out."""
    unit, case = count.unit, count.unit.case
    assert case.subjects is not None and count.control is not None
    model = {"trial": unit.id, "setting": unit.setting, "method": unit.name, "seed": unit.seed}
    place = {"data": case.data, "model": case.model, "scope": case.task.scope, "split": split}
    on_vanilla = {test.key: len(test.exposed) for test in vanilla.tests}
    rows = []
    for test in count.tests if split == "test" else count.choosing.tests:
        people = max(1, len(case.subjects.ids) - len(test.known))
        excess, before = len(test.exposed) / people, on_vanilla.get(test.key, 0) / people
        figures = {
            "group": group_of(test.attack, test.result),
            "attack": test.name + _USES[test.attack.split],
            "step": test.result.step,
            "count": people,
            "value": len(test.exposed.keys() | test.excused) / people,
            "vanilla": before,
            "control": len(test.exposed_on_control) / people,
            "control_model": count.control.name,
            "excess": excess,
            "error": (excess * (1 - excess) / people) ** 0.5,
            "verdict": "leaks" if excess else "holds" if before else "blind",
        }
        rows.append(model | place | figures)
    return pd.DataFrame(rows, columns=COLUMNS)


def kept_rows(folder: RunFolder, units: Sequence[Unit]) -> dict[tuple[Unit, Split], pd.DataFrame]:
    """Return the audits of which only the rows are left. They stand until `sweeper audit` names their trial.

    A trial whose rows are lost too gets an empty table.
    """
    audits = []
    for unit in units:
        audits += [(unit, split) for split in audited_without_strangers(unit.folder)]
    table = pd.DataFrame(columns=COLUMNS)
    if audits:
        with suppress(InputError):
            table = read_table(folder.result, folder.path, AUDIT, set(COLUMNS) - {"control_model"})
    found = {}
    for unit, split in audits:
        own = (table["trial"] == unit.id) & (table["split"] == split)
        own &= table["scope"].fillna("") == (unit.case.task.scope or "")
        if own.any() or unit.is_trial:
            found[unit, split] = table[own]
    return found
