"""A finished sweep as its result files give it, and each of its cases with the seeds pooled."""

import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from analysis.columns import FULL_UTILITY, PEOPLE, SUMMARY
from analysis.front import CASE, REFERENCES, by_exposure, pool_seeds
from analysis.intervals import exact_interval, interval, over_seeds, rate_interval
from analysis.rows import Setting

FILES = ("results.json", "results.parquet", "curves.parquet", "draws.parquet")
AUDIT = "audit.parquet"  # only where the manifest says `audited`
PEOPLE_FILE = "people.parquet"  # only where it says `counted`


@dataclass(frozen=True, eq=False)
class Sweep:
    name: str
    manifest: dict[str, Any]
    results: pd.DataFrame
    curves: pd.DataFrame  # trial, name, step, value
    draws: pd.DataFrame  # for each row of the results: leak and utility as lists, and the people behind leak
    audit: pd.DataFrame | None = None
    people: pd.DataFrame | None = None

    @classmethod
    def read(cls, read_bytes: Callable[[str], bytes], name: str | None = None) -> "Sweep":
        manifest = json.loads(read_bytes(FILES[0]))
        results, curves, draws = (pd.read_parquet(io.BytesIO(read_bytes(file))) for file in FILES[1:])
        audit = pd.read_parquet(io.BytesIO(read_bytes(AUDIT))) if manifest.get("audited") else None
        people = pd.read_parquet(io.BytesIO(read_bytes(PEOPLE_FILE))) if manifest.get("counted") else None
        return cls(name or manifest["name"], manifest, results, curves, draws, audit, people)

    @property
    def swept(self) -> dict[str, list[str]]:
        """The parameters that vary, by method."""
        return dict(self.manifest["swept"])

    @property
    def floor(self) -> float:
        return float(self.manifest["utility_floor"])

    @property
    def failed(self) -> bool:
        """Whether anything failed. A trial may be pruned or diverge, but a reference has to finish."""
        status = self.results["status"]
        lost_references = self.results["method"].isin(REFERENCES) & (status != "finished")
        stage_failed = self.manifest.get("audit_failed") or self.manifest.get("harness_failed")
        return bool(stage_failed or ((status == "failed") | lost_references).any())

    @cached_property
    def cases(self) -> list["Case"]:
        cases = []
        for (data, model, scope), rows in self.results.groupby(CASE, dropna=False, sort=False):
            cases.append(Case(self, data, model, None if pd.isna(scope) else scope, rows))
        return cases


@dataclass(frozen=True, eq=False)
class Case:
    """One model on one data set under one scope. Settings compete within a case."""

    sweep: Sweep
    data: str
    model: str
    scope: str | None
    rows: pd.DataFrame

    @property
    def label(self) -> str:
        return " · ".join(part for part in (self.data, self.model, self.scope) if part is not None)

    @property
    def people(self) -> int:
        """The fewest people behind a part of `leak`, or 0 where that is not known."""
        return int(self.sweep.draws.loc[self.rows.index, "people"].fillna(0).max())

    @property
    def counted(self) -> bool:
        """Whether its people were counted."""
        return "exposed" in self.rows and bool(self.rows["exposed"].notna().any())

    @property
    def floor_utility(self) -> float:
        """The floor as a test utility."""
        return self.sweep.floor * (1 if FULL_UTILITY in self.rows else self.vanilla.utility)

    @property
    def floor_text(self) -> str:
        whose = "the first model's" if FULL_UTILITY in self.rows else "Vanilla's"
        return f"{self.sweep.floor:.0%} of {whose} utility"

    @property
    def by_exposure(self) -> bool:
        return by_exposure(self.rows)

    def people_of(self, trial: str) -> pd.DataFrame:
        """Return a reference's or a trial's rows of people.parquet."""
        people = self.sweep.people
        if people is None:
            return pd.DataFrame(columns=PEOPLE)
        return people[self._in_case(people) & (people["trial"] == trial)]

    def _in_case(self, table: pd.DataFrame) -> pd.Series:
        return (table[CASE].fillna("") == [self.data, self.model, self.scope or ""]).all(axis=1)

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What the manifest says of its data and probes."""
        by_case = {tuple(facts[key] for key in CASE): facts for facts in self.sweep.manifest.get("cases", [])}
        return dict(by_case.get((self.data, self.model, self.scope), {}))

    @cached_property
    def draws(self) -> dict[str, dict[str, np.ndarray]]:
        """The draws of each setting's mean test leak and utility. Those that are not known are left out."""
        seeds = self.rows["seed"].fillna(0).to_numpy(int)
        is_reference = self.rows["method"].isin(REFERENCES).to_numpy()
        groups = self.rows.groupby("setting", sort=False).indices
        pooled: dict[str, dict[str, np.ndarray]] = {str(setting): {} for setting in groups}
        for score in ("leak", "utility"):
            values = self.rows[score].to_numpy(float)
            draws = self.sweep.draws.loc[self.rows.index, score].to_numpy()
            for setting, indices in groups.items():
                known = [index for index in indices if draws[index] is not None]
                known.sort(key=seeds.__getitem__)
                if known and (len(known) == len(indices) or is_reference[known[0]]):
                    pooled[str(setting)][score] = over_seeds(values[known], np.stack(list(draws[known])))
        return pooled

    @cached_property
    def settings(self) -> pd.DataFrame:
        """A table of `Setting` rows: each setting's mean scores, their intervals, and its label."""
        metrics = self.rows.loc[:, "on_front":].select_dtypes("number").columns
        pooled = pool_seeds(self.rows, metrics)
        people = self.sweep.draws.loc[pooled.index, "people"]
        summaries = []
        for row, count in zip(pooled.to_dict("records"), people, strict=True):
            draws = self.draws[row["setting"]]
            leak = utility = exposed = (np.nan, np.nan)
            if pd.notna(row.get("exposed")):
                exposed = exact_interval(row["exposed_people"], row["people_count"])
            if "leak" in draws and pd.notna(row["leak"]):
                leak = rate_interval(row["leak"], draws["leak"], int(count))
            if "utility" in draws and pd.notna(row["utility"]):
                utility = interval(draws["utility"])
            swept = (f"{name}={_value_text(row[name])}" for name in self.sweep.swept.get(row["method"], ()))
            summaries.append((" ".join([row["method"], *swept]), *leak, *utility, *exposed))
        return pd.concat([pooled, pd.DataFrame(summaries, pooled.index, SUMMARY)], axis=1)

    @cached_property
    def by_id(self) -> dict[str, Setting]:
        return {row.setting: row for row in Setting.list_of(self.settings)}

    @cached_property
    def audits(self) -> dict[str, pd.DataFrame]:
        """Each trial's audit on the test probes. The chosen come first, and then the lowest worst cases."""
        audit = self.sweep.audit
        if audit is None:
            return {}
        by_trial = dict(list(audit[self._in_case(audit) & (audit["split"] == "test")].groupby("trial")))
        rows = self.rows[self.rows["trial"].isin(by_trial)]
        ranked = rows.sort_values(["chosen", "worst_case"], ascending=[False, True]) if by_trial else rows
        return {trial: by_trial[trial] for trial in ranked["trial"]}

    def label_of(self, trial: str) -> str:
        row = self.rows[self.rows["trial"] == trial].iloc[0]
        setting = self.by_id[row["setting"]]
        return f"{setting.label}, seed {row['seed']}" if setting.seeds > 1 else setting.label

    @property
    def references(self) -> pd.DataFrame:
        return self.settings[self.settings["method"].isin(REFERENCES)]

    @cached_property
    def trials(self) -> pd.DataFrame:
        """The settings of methods, whether or not they finished."""
        return self.settings[~self.settings["method"].isin(REFERENCES)]

    @property
    def vanilla(self) -> Setting:
        return next(row for row in self.by_id.values() if row.method == "vanilla")

    @property
    def chosen(self) -> Setting | None:
        return next((row for row in self.by_id.values() if row.chosen), None)

    @property
    def best_trial(self) -> str:
        """The id of the chosen setting's seed that did best on validation."""
        return str(rank(self.rows[self.rows["chosen"]])["trial"].iloc[0])

    def notable(self, limit: int) -> pd.DataFrame:
        """Return the scored settings, or of more than `limit` the best of each method and then the front."""
        scored = self.trials.dropna(subset=["val_utility"])
        if len(scored) <= limit:
            return scored
        marked = scored[scored["on_front"] | scored["best_of_method"]]
        order = ["chosen", "best_of_method", "val_exposed" if self.by_exposure else "val_leak"]
        ranked = marked.sort_values(order, ascending=[False, False, True], kind="stable")
        return ranked.head(limit).sort_index()

    def with_references(self, settings: pd.DataFrame) -> list[Setting]:
        return Setting.list_of(pd.concat([self.references, settings]))


def rank(rows: pd.DataFrame) -> pd.DataFrame:
    """Sort rows by rising exposure where the choice goes by it, then leak, and then by falling utility."""
    rising = ["val_exposed", "val_leak"] if by_exposure(rows) else ["val_leak"]
    return rows.sort_values(
        [*rising, "val_utility"], ascending=[*(True for _ in rising), False], kind="stable"
    )


def _value_text(value: object) -> str:
    if value is None or pd.isna(value):
        return "none"
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() else f"{value:.3g}"
    return str(value)
