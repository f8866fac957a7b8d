"""The scores from lm-eval or lmms-eval."""

from analysis.sweep import Sweep
from analysis.tables.table import LAST_TITLES, Column, Table, lines

_PREFIX = "harness_"


def harness_tables(sweep: Sweep) -> list[Table]:
    names = [name for name in sweep.results if name.startswith(_PREFIX)]
    if not names:
        return []
    rows = []
    for case in sweep.cases:
        for setting in filter(None, (case.vanilla, case.chosen)):
            ours = next(lines(case, setting, list(map(Column, names))))
            rows.append([case.data, case.model, case.scope or "", setting.label, *ours])
    header = [
        "Data",
        "Model",
        "Scope",
        "Method",
        *(name.removeprefix(_PREFIX) for name in names),
        *LAST_TITLES,
    ]
    return [Table("harness", "Tasks outside the benchmark, before and after.", header, rows)]
