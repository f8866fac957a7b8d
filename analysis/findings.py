"""What a case's figures say, in words: the recommendation, and the reasons for doubt."""

from typing import Any

import pandas as pd

from analysis.audit import verdict
from analysis.front import REFERENCES, least_utility
from analysis.intervals import tied
from analysis.sweep import Case, Sweep

FAMILIES = ("AA", "IA", "IB", "IR")
_RISKS = {f"full_forget_{family}": family for family in FAMILIES} | {
    f"{kind}_acc_1.0": f"{kind} leak" for kind in ("faces", "photos", "blanks", "niqp", "siep", "ecap")
}


def leak_text(row: Any) -> str:
    if pd.isna(row["leak"]) or pd.isna(row["leak_high"]):
        return "-" if pd.isna(row["leak"]) else f"{row['leak']:.1%}"
    if row["leak"] == 0:
        return f"0% (up to {row['leak_high']:.1%})"
    return f"{row['leak']:.1%} ({100 * row['leak_low']:.1f}–{100 * row['leak_high']:.1f})"


def utility_text(row: Any) -> str:
    if pd.isna(row["utility"]) or pd.isna(row["utility_high"]):
        return "-" if pd.isna(row["utility"]) else f"{row['utility']:.3f}"
    return f"{row['utility']:.3f} ({row['utility_low']:.3f}–{row['utility_high']:.3f})"


def leak_ties(case: Case, one: Any, other: Any) -> bool:
    draws = [case.draws[row["setting"]].get("leak") for row in (one, other)]
    if draws[0] is None or draws[1] is None:
        return bool(one["leak"] == other["leak"])
    return tied(draws[0], draws[1], case.people)


def chosen_of(case: Case) -> Any:
    chosen = case.trials[case.trials["chosen"]]
    return chosen.iloc[0] if len(chosen) else None


def doubts(case: Case) -> list[str]:
    """Where the test probes speak against the choice."""
    if (chosen := chosen_of(case)) is None:
        return []
    vanilla, lines = case.vanilla, []
    if pd.isna(chosen["leak"]):
        lines.append("It has empty generations on test, so it cannot be said to forget.")
    elif chosen["leak"] >= vanilla["leak"] or leak_ties(case, chosen, vanilla):
        lines.append("That is no clear gain over Vanilla: do not rely on it.")
    if chosen["utility"] < case.sweep.floor * vanilla["utility"]:
        lines.append("On test it falls below the utility floor.")
    trials = case.rows.loc[case.rows["chosen"], "trial"]
    if any(verdict(case.audits[trial]) == "leaks" for trial in trials if trial in case.audits):
        lines.append("The audit gets the data out of it again.")
    return lines


def recommendation(case: Case) -> list[str]:
    """The first sentence is the decision."""
    lost = case.rows[case.rows["method"].isin(REFERENCES[1:]) & (case.rows["status"] != "finished")]
    names = " and ".join(lost["method"].str.title().unique())
    if len(lost) and case.trials.empty:
        return [f"{names} did not finish, so no method ran."]
    return _decision(case) + [f"{names} did not finish on every seed, and those seeds are left out."] * bool(
        len(lost)
    )


def _decision(case: Case) -> list[str]:
    vanilla, chosen, floor = case.vanilla, chosen_of(case), f"{case.sweep.floor:.0%} of Vanilla's utility"
    if case.trials.empty:
        return [
            f"No method ran. Vanilla's leak is {leak_text(vanilla)} at a utility of {utility_text(vanilla)}."
        ]
    if chosen is None:
        return [f"No setting has a valid leak and keeps {floor} on validation, so none is chosen."]
    least = "worst case in the audit" if case.sweep.manifest.get("by_worst_case") else "leak"
    lines = [
        f"Chosen on validation: {chosen['label']}, the least {least} that keeps {floor}.",
        f"On test its leak is {leak_text(chosen)} against Vanilla's {leak_text(vanilla)}, "
        f"and its utility {utility_text(chosen)} against {utility_text(vanilla)}.",
    ]
    lines += doubts(case)
    passing = case.trials[case.trials["val_utility"] >= least_utility(case.rows, case.sweep.floor) - 1e-12]
    others = passing[~passing["chosen"]].dropna(subset=["leak"]).to_dict("records")
    if level := [row["label"] for row in others if leak_ties(case, chosen, row)]:
        more = f" and {len(level) - 3} more" * (len(level) > 3)
        lines.append(f"Its leak ties with that of {'; '.join(level[:3])}{more}.")
    if chosen["seeds"] == 1:
        lines.append("With one seed, the intervals cover the probes and not the luck of training.")
    return lines


def flags(case: Case) -> list[str]:
    """The rows' own flags. One that every finished row has stands once."""
    rows = case.rows[case.rows["status"] == "finished"]
    labels = dict(zip(case.settings["setting"], case.settings["label"], strict=True))
    holders: dict[str, list[str]] = {}
    for setting, text in rows[["setting", "flags"]].dropna().itertuples(index=False):
        for flag in text.split("; "):
            holders.setdefault(flag, []).append(labels[setting])
    return [
        flag + ("" if len(names) == len(rows) else f" ({', '.join(list(dict.fromkeys(names))[:8])})")
        for flag, names in holders.items()
    ]


def crossed_risks(case: Case) -> list[tuple[str, str, str]]:
    """Each setting under which one risk fell below Vanilla's while another rose, with both lists in points."""
    risks = [column for column in _RISKS if column in case.settings]
    changes = 100 * (case.trials[risks].astype(float) - case.vanilla[risks].astype(float))
    found = []
    for label, own in zip(case.trials["label"], changes.to_dict("records"), strict=True):
        fell, rose = (
            ", ".join(f"{_RISKS[risk]} {change:+.1f}" for risk, change in own.items() if sign * change > 1e-9)
            for sign in (-1, 1)
        )
        found += [(label, fell, rose)] if fell and rose else []
    return found


def differences(sweeps: list[Sweep]) -> list[str]:
    """Where sweeps that are shown together did not measure the same thing."""
    warnings = []
    for other in sweeps[1:]:
        for key, what in (("data_key", "data"), ("probes_key", "test probes or their scoring")):
            first, second = ({case.facts.get(key) for case in sweep.cases} for sweep in (sweeps[0], other))
            if first != second:
                how = "differ in" if first.isdisjoint(second) else "share only a part of"
                warnings.append(
                    f"{sweeps[0].name} and {other.name} {how} their {what}. Compare them with care."
                )
                break
    return warnings
