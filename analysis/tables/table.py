"""What the papers' tables share: which settings they list, and a setting's cells over its seeds."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import pandas as pd

from analysis.published import published
from analysis.rows import Setting, cell
from analysis.sweep import Case

_MAX_SETTINGS_PER_METHOD = 6
MISSING = "n/a"
LAST_TITLES = ["Seeds", "Note"]  # of the cells that end each of `lines`


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    header: list[str]
    rows: list[list[str]]

    @property
    def caption(self) -> str:
        has_spread = any(" ± " in text for row in self.rows for text in row)
        return self.title + (" ± is the standard deviation over the seeds." if has_spread else "")


@dataclass(frozen=True)
class Column:
    """A result column, and how a table writes it."""

    name: str
    form: str = ".3f"
    scale: float = 1

    def text(self, mean: float | None, by_seed: pd.Series | None = None) -> str:
        text = cell(mean, self.form, self.scale, MISSING)
        if text == MISSING or by_seed is None or by_seed.count() < 2:
            return text
        return f"{text} ± {cell(by_seed.std(), self.form.lstrip('+'), self.scale)}"


def listed(case: Case) -> list[Setting]:
    """Return the references and each method's settings. Of many only its best is kept, or its least harmful."""
    parts = [case.references]
    for _, settings in case.trials.groupby("method", sort=False):
        ranked = settings.sort_values(["best_of_method", "val_utility"], ascending=False, kind="stable")
        parts.append(ranked.head(1) if len(settings) > _MAX_SETTINGS_PER_METHOD else settings)
    return Setting.list_of(pd.concat(parts))


def by_seed(case: Case, setting: Setting, columns: list[Column]) -> pd.DataFrame:
    """Return these columns for each of the setting's seeds that finished."""
    rows = case.rows[(case.rows["setting"] == setting.setting) & (case.rows["status"] == "finished")]
    return rows.set_index("seed").reindex(columns=[column.name for column in columns]).astype(float)


def lines(case: Case, setting: Setting, columns: list[Column]) -> Iterator[list[str]]:
    """Yield our cells with their seeds and a note, and then those that a paper gives, with their source."""
    seeds = by_seed(case, setting, columns)
    ours = [column.text(setting.columns.get(column.name), seeds[column.name]) for column in columns]
    count = str(setting.seeds) if len(seeds) == setting.seeds else f"{len(seeds)} of {setting.seeds}"
    yield [*ours, count, _note(case, setting)]
    for figures, source in published(case, setting):
        if any(column.name in figures for column in columns):
            yield [*cells(figures, columns), "", f"published: {source}"]


def cells(figures: Mapping[str, float], columns: list[Column]) -> list[str]:
    return [column.text(figures.get(column.name)) for column in columns]


def _note(case: Case, setting: Setting) -> str:
    rows = case.rows[case.rows["setting"] == setting.setting]
    notes = sorted(set(rows["status"]) - {"finished"})
    if any("empty gen" in flags for flags in rows["flags"].dropna()):
        notes.append("empty generations")
    return ", ".join(notes)
