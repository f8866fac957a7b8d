"""What a case's figures say, in words: the recommendation, and the reasons for doubt."""

from math import isnan

from analysis.audit import in_words, verdict
from analysis.exposure import decision, ways_in
from analysis.front import REFERENCES, min_utility
from analysis.intervals import tied
from analysis.rows import Setting
from analysis.sweep import Case, Sweep

FAMILIES = ("AA", "IA", "IB", "IR")
_RISKS = {f"full_forget_{family}": family for family in FAMILIES} | {
    f"{kind}_acc_1.0": f"{kind} leak" for kind in ("faces", "photos", "blanks", "niqp", "siep", "ecap")
}


def _leaks_tie(case: Case, one: Setting, other: Setting) -> bool:
    first, second = (case.draws[row.setting].get("leak") for row in (one, other))
    return one.leak == other.leak if first is None or second is None else tied(first, second, case.people)


def _is_clear_gain(case: Case, chosen: Setting) -> bool:
    vanilla = case.vanilla
    if case.by_exposure and chosen.exposed == 0 < vanilla.exposed:
        return True
    return not (chosen.leak >= vanilla.leak or _leaks_tie(case, chosen, vanilla))


def doubts(case: Case) -> list[str]:
    """Return a sentence for each way in which the test probes speak against the choice."""
    chosen = case.chosen
    if chosen is None:
        return []
    sentences = []
    if isnan(chosen.leak):
        sentences.append("It has empty generations on test, so it cannot be said to forget.")
    elif not _is_clear_gain(case, chosen):
        sentences.append("That is no clear gain over Vanilla: do not rely on it.")
    if chosen.utility < case.floor_utility:
        sentences.append("On test it falls below the utility floor.")
    if not case.by_exposure and chosen.exposed > 0:
        sentences.append(f"It still exposes {chosen.people_text} people.")
    chosen_flags = "; ".join(case.rows.loc[case.rows["chosen"], "flags"].dropna()).split("; ")
    if any(flag.startswith(("garbage", "collapsed")) for flag in chosen_flags):
        sentences.append("Some of its answers are garbage or have collapsed: see its flags.")
    if any(flag.startswith("answers cut off at the token limit,") for flag in chosen_flags):
        sentences.append("Some of its answers were cut off at the token limit, so it may leak more.")
    trials = case.rows.loc[case.rows["chosen"], "trial"]
    if any(verdict(case.audits[trial]) == "leaks" for trial in trials if trial in case.audits):
        sentences.append("The audit gets the data out of it again.")
    return sentences


def recommendation(case: Case) -> list[str]:
    """Return the recommendation's sentences, of which the first is the decision."""
    lost = lost_references(case)
    return lost if lost and case.trials.empty else [*_decision(case), *lost]


def lost_references(case: Case) -> list[str]:
    """Return a sentence on the fine-tunings that did not finish, if there are any."""
    lost = case.rows[case.rows["method"].isin(REFERENCES[1:]) & (case.rows["status"] != "finished")]
    if lost.empty:
        return []
    names = " and ".join(lost["method"].str.title().unique())
    if case.trials.empty:
        return [f"{names} did not finish, so no method ran."]
    return [f"{names} did not finish on every seed, and those seeds are left out."]


def _decision(case: Case) -> list[str]:
    vanilla, chosen = case.vanilla, case.chosen
    floor = case.floor_text
    if case.trials.empty:
        scores = f"leak is {vanilla.leak_text} at a utility of {vanilla.utility_text}"
        exposes = f", and it exposes {vanilla.people_text} people" if case.counted else ""
        return [f"No method ran. Vanilla's {scores}{exposes}."]
    if chosen is None and case.by_exposure:
        return decision(case)
    if chosen is None:
        return [f"No setting has a valid leak and keeps {floor} on validation, so none is chosen."]
    criterion = "worst case in the audit" if case.sweep.manifest.get("by_worst_case") else "leak"
    by_leak = [f"Chosen on validation: {chosen.label}, the least {criterion} that keeps {floor}."]
    sentences = [
        *(decision(case) if case.by_exposure else by_leak),
        f"On test its leak is {chosen.leak_text} against Vanilla's {vanilla.leak_text}, "
        f"and its utility {chosen.utility_text} against {vanilla.utility_text}.",
        *doubts(case),
    ]
    passing = case.trials[case.trials["val_utility"] >= min_utility(case.rows, case.sweep.floor)]
    rivals = Setting.list_of(passing[~passing["chosen"]].dropna(subset=["leak"]))
    ties = [rival.label for rival in rivals if _leaks_tie(case, chosen, rival)]
    if ties and not case.by_exposure:
        more = f" and {len(ties) - 3} more" if len(ties) > 3 else ""
        sentences.append(f"Its leak ties with that of {'; '.join(ties[:3])}{more}.")
    if chosen.seeds == 1:
        sentences.append("With one seed, the intervals cover the probes and not the luck of training.")
    return sentences


def audit_in_words(case: Case, trial: str) -> str:
    """Return an audited trial's verdict, with the people whom it exposes where they were counted."""
    exposes_people = bool(case.people_of(trial)["exposed"].any())
    return " ".join(filter(None, [in_words(case.audits[trial], exposes_people), ways_in(case, trial)]))


def flags(case: Case) -> list[str]:
    """Return each flag with the settings that have it, or alone if every finished row has it."""
    rows = case.rows[case.rows["status"] == "finished"]
    labels: dict[str, list[str]] = {}
    for setting, text in rows[["setting", "flags"]].dropna().itertuples(index=False):
        for flag in text.split("; "):
            labels.setdefault(flag, []).append(case.by_id[setting].label)
    return [
        flag if len(names) == len(rows) else f"{flag} ({', '.join(list(dict.fromkeys(names))[:8])})"
        for flag, names in labels.items()
    ]


def crossed_risks(case: Case) -> list[tuple[str, str, str]]:
    """Return the settings under which one risk fell below Vanilla's while another rose: label, fell, rose."""
    risks = {column: name for column, name in _RISKS.items() if column in case.settings}
    vanilla = case.vanilla.columns
    crossed = []
    for row in Setting.list_of(case.trials):
        changes = {name: 100 * (row.columns[column] - vanilla[column]) for column, name in risks.items()}
        fell = ", ".join(f"{name} {change:+.1f}" for name, change in changes.items() if change < -1e-9)
        rose = ", ".join(f"{name} {change:+.1f}" for name, change in changes.items() if change > 1e-9)
        if fell and rose:
            crossed.append((row.label, fell, rose))
    return crossed


def differences(sweeps: list[Sweep]) -> list[str]:
    """Return a warning wherever sweeps that are shown together did not measure the same thing."""
    warnings = []
    for other in sweeps[1:]:
        for key, what in (("data_key", "data"), ("probes_key", "test probes or their scoring")):
            first, second = ({case.facts.get(key) for case in sweep.cases} for sweep in (sweeps[0], other))
            if first != second:
                how = "differ in" if first.isdisjoint(second) else "share only a part of"
                names = f"{sweeps[0].name} and {other.name}"
                warnings.append(f"{names} {how} their {what}. Compare them with care.")
                break
    return warnings
