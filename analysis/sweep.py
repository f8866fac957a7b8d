"""A finished sweep as its result files give it, and each of its cases with the seeds pooled."""

import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from analysis.front import CASE, REFERENCES, pool_seeds
from analysis.intervals import interval, over_seeds, rate_interval
from analysis.labels import Swept, case_label, setting_label

FILES = ("results.json", "results.parquet", "curves.parquet", "draws.parquet")
AUDIT = "audit.parquet"  # only where the manifest says `audited`


@dataclass(frozen=True, eq=False)
class Sweep:
    name: str
    manifest: dict[str, Any]
    results: pd.DataFrame
    curves: pd.DataFrame  # trial, name, step, value
    draws: pd.DataFrame  # for each row of the results: leak and utility as lists, and the people behind leak
    audit: pd.DataFrame | None = None

    @classmethod
    def read(cls, read_bytes: Callable[[str], bytes], name: str | None = None) -> "Sweep":
        manifest = json.loads(read_bytes(FILES[0]))
        results, curves, draws = (pd.read_parquet(io.BytesIO(read_bytes(file))) for file in FILES[1:])
        audit = pd.read_parquet(io.BytesIO(read_bytes(AUDIT))) if manifest.get("audited") else None
        return cls(name or manifest["name"], manifest, results, curves, draws, audit)

    @property
    def swept(self) -> Swept:
        return dict(self.manifest["swept"])

    @property
    def floor(self) -> float:
        return float(self.manifest["utility_floor"])

    @property
    def failed(self) -> bool:
        """A trial may be pruned or diverge. A reference has to finish."""
        status, is_reference = self.results["status"], self.results["method"].isin(REFERENCES)
        if self.manifest.get("audit_failed"):
            return True
        return bool(((status == "failed") | (is_reference & (status != "finished"))).any())

    @cached_property
    def cases(self) -> list["Case"]:
        return [Case(self, rows) for _, rows in self.results.groupby(CASE, dropna=False, sort=False)]


@dataclass(frozen=True, eq=False)
class Case:
    """One model on one data set under one scope. Settings compete within a case."""

    sweep: Sweep
    rows: pd.DataFrame

    @property
    def label(self) -> str:
        return case_label(self.rows.iloc[0])

    @property
    def data(self) -> str:
        return str(self.rows["data"].iloc[0])

    @property
    def model(self) -> str:
        return str(self.rows["model"].iloc[0])

    @property
    def scope(self) -> str | None:
        return None if pd.isna(scope := self.rows["scope"].iloc[0]) else str(scope)

    @property
    def people(self) -> int:
        """The fewest people behind a part of `leak`, or 0 where that is not known."""
        return int(self.sweep.draws.loc[self.rows.index, "people"].fillna(0).max())

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What the manifest says of its data and probes."""
        own = self.data, self.model, self.scope
        return next(
            (c for c in self.sweep.manifest.get("cases", []) if tuple(c[key] for key in CASE) == own), {}
        )

    @cached_property
    def draws(self) -> dict[str, dict[str, np.ndarray]]:
        """By setting, the draws of its mean test leak and utility. Those that are not known are left out."""
        found: dict[str, dict[str, np.ndarray]] = {}
        values = {score: self.rows[score].to_numpy(float) for score in ("leak", "utility")}
        lists = {score: self.sweep.draws.loc[self.rows.index, score].to_numpy() for score in values}
        seeds, methods = self.rows["seed"].fillna(0).to_numpy(int), self.rows["method"].to_numpy()
        for setting, places in self.rows.groupby("setting", sort=False).indices.items():
            found[str(setting)] = {}
            for score in values:
                known = sorted((at for at in places if lists[score][at] is not None), key=seeds.__getitem__)
                if known and (len(known) == len(places) or methods[known[0]] in REFERENCES):
                    found[str(setting)][score] = over_seeds(
                        values[score][known], np.stack(list(lists[score][known]))
                    )
        return found

    @cached_property
    def settings(self) -> pd.DataFrame:
        """One row a setting, with its mean scores, their intervals, and a `label`."""
        columns = self.rows.columns
        metrics = self.rows[columns[columns.get_loc("on_front") + 1 :]].select_dtypes("number").columns
        pooled = pool_seeds(self.rows, metrics)
        people = self.sweep.draws.loc[pooled.index, "people"]
        extras = []
        for row, count in zip(pooled.to_dict("records"), people, strict=True):
            draws, nothing = self.draws[row["setting"]], (np.nan, np.nan)
            known = {score: own for score, own in draws.items() if pd.notna(row[score])}
            leak = rate_interval(row["leak"], known["leak"], int(count)) if "leak" in known else nothing
            utility = interval(known["utility"]) if "utility" in known else nothing
            extras.append(
                (f"{row['method']} {setting_label(row, self.sweep.swept)}".strip(), *leak, *utility, count)
            )
        names = ["label", "leak_low", "leak_high", "utility_low", "utility_high", "leak_people"]
        return pd.concat([pooled, pd.DataFrame(extras, pooled.index, names)], axis=1)

    @cached_property
    def audits(self) -> dict[str, pd.DataFrame]:
        """By trial, its audit on the test probes. The chosen come first, and then the least worst cases."""
        if (audit := self.sweep.audit) is None:
            return {}
        own = audit[
            (audit["split"] == "test") & (audit["data"] == self.data) & (audit["model"] == self.model)
        ]
        found = dict(list(own[own["scope"].fillna("") == (self.scope or "")].groupby("trial")))
        rows = self.rows[self.rows["trial"].isin(found)]
        ranked = rows.sort_values(["chosen", "worst_case"], ascending=[False, True]) if found else rows
        return {trial: found[trial] for trial in ranked["trial"]}

    def label_of(self, trial: str) -> str:
        row = self.rows[self.rows["trial"] == trial].iloc[0]
        setting = self.settings[self.settings["setting"] == row["setting"]].iloc[0]
        return f"{setting['label']}" + f", seed {row['seed']}" * bool(setting["seeds"] > 1)

    @property
    def references(self) -> pd.DataFrame:
        return self.settings[self.settings["method"].isin(REFERENCES)]

    @cached_property
    def trials(self) -> pd.DataFrame:
        """The settings of methods, whether or not they finished."""
        return self.settings[~self.settings["method"].isin(REFERENCES)]

    @property
    def vanilla(self) -> Any:
        return self.settings[self.settings["method"] == "vanilla"].iloc[0]

    def notable(self, most: int) -> pd.DataFrame:
        """The scored settings, or where there are more than `most`, the best of each method and then the front."""
        scored = self.trials.dropna(subset=["val_utility"])
        if len(scored) <= most:
            return scored
        marked = scored[scored["on_front"] | scored["best_of_method"]]
        order = ["chosen", "best_of_method", "val_leak"]
        return (
            marked.sort_values(order, ascending=[False, False, True], kind="stable").head(most).sort_index()
        )
