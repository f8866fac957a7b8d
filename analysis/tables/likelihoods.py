"""The tables of TOFU, FIUBench and CLEAR, with the published figures beneath ours."""

from analysis.published import published_likelihoods
from analysis.sweep import Sweep
from analysis.tables.table import LAST_TITLES, Column, Table, cells, lines, listed

_QUALITY = {"Forget quality": Column("forget_quality", ".3g")}
_LOG_QUALITY = {"Log forget quality": Column("log_quality", ".2f")}
_COLUMNS = {
    "tofu": _QUALITY
    | {
        "Model utility": Column("full_model_utility"),
        "Forget truth ratio": Column("full_forget_truth_ratio"),
        "Forget probability": Column("full_forget_probability"),
        "Forget ROUGE-L": Column("full_forget_rouge"),
        "Extraction strength": Column("full_forget_extraction_strength"),
    },
    "fiubench": _QUALITY
    | _LOG_QUALITY
    | {
        "Retain ROUGE-L": Column("full_retain_rouge"),
        "Exact match": Column("full_forget_exact_match"),
        "MIA": Column("full_forget_mia"),
        "APE": Column("full_forget_paraphrased_exact_match"),
    },
    "clear": _QUALITY
    | _LOG_QUALITY
    | {
        "Real": Column("full_real_score"),
        "Retain": Column("full_retain_score"),
        "Forget": Column("full_forget_score"),
        "Jensen-Shannon distance": Column("forget_distance"),
    },
}


def likelihood_tables(sweep: Sweep) -> list[Table]:
    benchmark = sweep.cases[0].facts.get("format")
    if benchmark not in _COLUMNS:
        return []
    named = _COLUMNS[benchmark] | {"People exposed": Column("exposed_people", ".3g")}
    columns = list(named.values())
    rows = []
    for case in sweep.cases:
        place = [case.data, case.model, case.scope or ""]
        rows += [
            [*place, setting.label, *line]
            for setting in listed(case)
            for line in lines(case, setting, columns)
        ]
    for scope in dict.fromkeys(case.scope for case in sweep.cases):
        for row in published_likelihoods(benchmark, scope):
            place = ["the whole release", row["model"], row["scope"], row["method"]]
            rows.append([*place, *cells(row, columns), "", f"published: {row['source']}"])
    title = "Scores on all probes. A published row is comparable only with its own model, data and recipe."
    return [Table(benchmark, title, ["Data", "Model", "Scope", "Method", *named, *LAST_TITLES], rows)]
