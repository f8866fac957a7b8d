"""The two papers' figures, for the rows of a sweep that repeat their settings."""

from collections.abc import Mapping
from importlib import resources
from typing import Any

import pandas as pd

from analysis.rows import Setting
from analysis.sweep import Case

Published = tuple[dict[str, float], str]  # by result column, and the source

_PEOPLE_LORA = {"lora_rank": 16, "lora_alpha": 16, "lora_dropout": 0.05}
_PEOPLE_FINETUNE = {"epochs": 10, "lr": 5e-5, "batch_size": 1, **_PEOPLE_LORA}
_ONE_PASS = {"epochs": 1, "batch_size": 1, "steps": None, "schedule": "linear"}
_PEOPLE_METHODS: dict[str, dict[str, Any]] = {
    **{name: _ONE_PASS | {"lr": 2e-5} for name in ("ga", "kl-min")},
    **{f"mmun-{part}": _ONE_PASS | {"lr": 1e-5, "masked": "all"} for part in ("lang", "vis", "both")},
    "ga-diff": _ONE_PASS | {"lr": 2e-5, "retain_weight": 1},
    "npo": _ONE_PASS | {"lr": 2e-5, "beta": 0.4, "reference": "retrain"},
    "r2mu": _ONE_PASS | {"text_only": True},
}
_DOCUMENT_FINETUNE = {"epochs": 15, "lr": 1e-4, "batch_size": 8}
_DRUF = {"gamma": 3, "probe_size": 100, "probe_interval": 500, "retain_branch": True}
_DRUF_SOURCES = {table: f"arXiv 2608.12911, table {table}" for table in (1, 2, 3, 4, 5)}
# Its Base Model is not that of table 2: it leaks otherwise, and has a KIE LC of 0.999 for 0.852.
_DRUF_SOURCES[5] += ", on a model and data that it does not name"


def _rows(name: str, **wanted: object) -> pd.DataFrame:
    with (resources.files(__package__) / f"{name}.csv").open() as file:
        table = pd.read_csv(file)
    return table[(table[list(wanted)] == list(wanted.values())).all(axis=1)]


def _has(values: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    found = {name: None if pd.isna(values.get(name)) else values.get(name) for name in wanted}
    return found == wanted


def published(case: Case, setting: Setting) -> list[Published]:
    """Return what the papers' tables report for this model, data, fine-tuning and method."""
    if case.facts.get("generated") or case.facts.get("given"):
        return []
    return (_on_people if case.facts.get("format") == "idunlearn" else _on_documents)(case, setting)


def published_likelihoods(benchmark: str, scope: str | None) -> list[dict[str, Any]]:
    """Return the published rows of TOFU, FIUBench or CLEAR under this scope, each with its model and source."""
    return _rows("likelihoods", benchmark=benchmark, scope=scope).to_dict("records")


def _on_people(case: Case, setting: Setting) -> list[Published]:
    if case.facts.get("people") != 60 or not _has(case.facts["finetune"], _PEOPLE_FINETUNE):
        return []
    rows = _rows("idunlearn", model=case.model, scope=case.scope, method=setting.method)
    if rows.empty or not _has(setting.columns, _PEOPLE_METHODS.get(setting.method, {})):
        return []
    row = rows.iloc[0]
    return [((row.filter(like="full_") / 100).to_dict(), f"arXiv 2609.33481, table {row['table']}")]


def _on_documents(case: Case, setting: Setting) -> list[Published]:
    facts = case.facts
    if not 5000 <= facts.get("training", 0) < 5050 or not _has(facts["finetune"], _DOCUMENT_FINETUNE):
        return []
    method = setting.method
    if method == "druf":
        if not _has(setting.columns, _DRUF):
            return []
        method = "druf static" if setting.columns["forget_set"] == "static" else "druf"
    # Tables 2 and 5 count one pair, and the others any two of three fields.
    pair = frozenset({"given_name", "document_number"})
    tables = {pair: [2], pair | {"family_name"}: [1, 3, 4]}.get(frozenset(facts["private"]), [])
    data = f"{facts['format']} with noise" if facts["noisy"] else facts["format"]
    rows = _rows("druf", model=case.model, data=data, method=method)
    rows = rows[rows["table"].isin(tables)]
    if tables == [2] and _is_ablation(case):
        rows = pd.concat([rows, _rows("druf", table=5, method=method)])
    if facts.get("generated_photos"):  # table 3's are real photos
        rows = rows[rows["probes"] != "photos"]
    if case.rows.filter(["photos_lc", "blanks_lc"]).notna().any(axis=None):  # the paper's are faces alone
        rows = rows[rows["probes"] != "image"]
    return [(_by_column(table), _DRUF_SOURCES[table["table"].iloc[0]]) for _, table in rows.groupby("table")]


def _is_ablation(case: Case) -> bool:
    """Return whether the case tries any of what table 5 has and table 2 lacks."""
    static = "forget_set" in case.rows and (case.rows["forget_set"] == "static").any()
    return bool(static or case.rows["method"].isin(["npo", "lego", "cu", "rf-entangle"]).any())


def _by_column(rows: pd.DataFrame) -> dict[str, float]:
    return {
        f"{row['probes']}_{name}": float(value)
        for _, row in rows.iterrows()
        for name, value in row.iloc[5:].dropna().items()
    }
