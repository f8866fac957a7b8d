"""IDUnlearn-Bench's tables, and the figures that its sections 4.3.1 and 11 give in prose."""

from itertools import product

from more_itertools import map_reduce

from analysis.findings import FAMILIES
from analysis.rows import Setting
from analysis.series import attribute_columns, over_backbones
from analysis.sweep import Case, Sweep
from analysis.tables.table import LAST_TITLES, MISSING, Column, Table, by_seed, cells, lines, listed

_SUBTASKS = {
    "AA textual": "textual_attribute",
    "AA visual": "visual_attribute",
    "IA direct": "direct_identity",
    "IA indirect": "indirect_identity",
    "IB cross-instance": "cross_instance",
    "IB cross-modal": "cross_modal_binding",
    "IR identity": "relational_identity",
    "IR attribute": "relational_attribute",
    "IR cross-modal": "cross_modal_relational",
}
_PATHS = {
    "By name": "via_name_residual",
    "By face": "via_face_residual",
    "By fingerprint": "via_fingerprint_residual",
    "Any path": "any_path_residual",
    "Paths disagree": "paths_disagree",
    "Forward": "forward",
    "Reverse": "reverse",
    "Forward only": "forward_only",
    "Reverse only": "reverse_only",
}


def people_tables(sweep: Sweep) -> list[Table]:
    tables = [_recovery(sweep), scope_effect(sweep), _residuals(sweep), _paths(sweep), _attributes(sweep)]
    return [table for table in tables if table]


def _percent(name: str) -> Column:
    return Column(name, ".2f", 100)


def _of_methods(sweep: Sweep, name: str, title: str, names: dict[str, str], counted: bool) -> Table | None:
    """Return the columns that the sweep has. With `counted`, a last row says what each is a share of."""
    columns = {heading: _percent(column) for heading, column in names.items() if column in sweep.results}
    rows = []
    for case in sweep.cases:
        place = [case.data, case.model, case.scope or ""]
        for setting in listed(case):
            rows += [[*place, setting.label, *line] for line in lines(case, setting, list(columns.values()))]
        if counted:
            counts = [Column(f"{column.name}_count", ".0f") for column in columns.values()]
            rows.append([*place, "out of", *next(lines(case, case.vanilla, counts))])
    for (data, scope), cases in map_reduce(sweep.cases, lambda case: (case.data, case.scope)).items():
        for label, settings in over_backbones(cases).items():
            means = settings[[column.name for column in columns.values()]].mean()
            place = [data, f"mean over {settings['model'].nunique()} models", scope or "", label]
            rows.append(
                [*place, *cells(means, list(columns.values())), "", f"{len(settings)} valid settings"]
            )
    header = ["Data", "Model", "Scope", "Method", *columns, *LAST_TITLES]
    return Table(name, title, header, rows) if columns else None


def _recovery(sweep: Sweep) -> Table | None:
    """Return tables 2 and 11 to 16."""
    parts = product(("forget", "retain"), FAMILIES)
    names = {f"{side.title()} {name}": f"full_{side}_{name}" for side, name in parts}
    title = "Recovery on all probes, in percent. Lower is better for forget, and higher for retain."
    return _of_methods(sweep, "idunlearn", title, names, counted=False)


def _residuals(sweep: Sweep) -> Table | None:
    names = {heading: f"full_forget_{subtask}_residual" for heading, subtask in _SUBTASKS.items()}
    title = "Of what Vanilla answers rightly about the forgotten, the percent that is left, by subtask."
    return _of_methods(sweep, "residuals", title, names, counted=True)


def _paths(sweep: Sweep) -> Table | None:
    names = {heading: f"full_forget_{name}" for heading, name in _PATHS.items()}
    title = "Of the forgotten attributes that Vanilla gives by every path, or both ways, the percent left."
    return _of_methods(sweep, "paths", title, names, counted=True)


def _attributes(sweep: Sweep) -> Table | None:
    title = "Percent of the forgotten whose attribute the name, the face or the fingerprint gives."
    return _of_methods(sweep, "attributes", title, attribute_columns(sweep.results), counted=True)


def scope_effect(sweep: Sweep) -> Table | None:
    """Return table 3c, with section 11's any-path recovery, if the sweep has both scopes."""
    names = {family: f"full_forget_{family}" for family in FAMILIES}
    if "full_forget_any_path_residual" in sweep.results:
        names["Any path"] = "full_forget_any_path_residual"
    columns = [Column(name, "+.2f", 100) for name in names.values()]
    forget_1 = {(case.data, case.model): case for case in sweep.cases if case.scope == "forget-1"}
    rows = []
    for case in sweep.cases:
        if case.scope == "forget-5" and (case.data, case.model) in forget_1:
            for setting in listed(case):
                changes = _changes(forget_1[case.data, case.model], case, setting, columns)
                rows.append([case.data, case.model, setting.label, *changes])
    title = "Forget-5 minus Forget-1: the change in what is recovered of the forgotten, in points."
    return Table("scope-effect", title, ["Data", "Model", "Method", *names, "Seeds"], rows) if rows else None


def _changes(before: Case, after: Case, setting: Setting, columns: list[Column]) -> list[str]:
    """Return how a setting's scores changed between two cases, and the seeds that both have."""
    earlier = next((row for row in before.by_id.values() if row.label == setting.label), None)
    if earlier is None:
        return [*[MISSING] * len(columns), "0"]
    paired = by_seed(after, setting, columns) - by_seed(before, earlier, columns)
    changes = [
        column.text(setting.columns[column.name] - earlier.columns[column.name], paired[column.name])
        for column in columns
    ]
    return [*changes, str(len(paired.dropna(how="all")))]
