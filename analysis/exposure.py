"""The count of people in words: whether the choice holds, how people came out, and whom the method saw."""

from collections import Counter
from math import isnan

import pandas as pd

from analysis.front import min_utility
from analysis.rows import Setting
from analysis.sweep import Case

_MAX_NAMED = 12


def warning(case: Case, setting: Setting) -> str | None:
    """Return why a setting's model should not be taken to hold, or None where it held or nobody was counted."""
    if "people_count" not in case.rows or case.rows["people_count"].isna().all():
        return None
    if isnan(setting.exposed):
        return f"The people whom {setting.label} exposes could not be counted."
    if setting.exposed > 0:
        return f"{setting.label} does not hold: it exposes {setting.people_text} people."
    if not setting.attacks:
        return f"{setting.label} exposes nobody when asked, but it has met no relearning attack."
    if case.by_exposure and not case.rows.loc[case.rows["setting"] == setting.setting, "attacked"].all():
        return f"{setting.label} has met only some of the attacks, so it may expose people."
    return None


def decision(case: Case) -> list[str]:
    """Return the sentences on a choice by exposure, of which the first says whether anything holds."""
    vanilla, chosen = case.vanilla, case.chosen
    floor = case.floor_text
    if chosen is None:
        return [f"Nothing holds: no setting keeps {floor} on validation and has a count, so none is chosen."]
    least = min_utility(case.rows, case.sweep.floor)
    keeps = f"keeps {floor}" if chosen.val_utility >= least else f"is within the probes' noise of {floor}"
    against = f"{chosen.people_text} people under attack, against Vanilla's {vanilla.people_text}"
    if isnan(chosen.exposed):
        first = f"Nothing is shown to hold: an attack on {chosen.label}, the chosen setting, has failed."
    elif chosen.val_exposed > 0:
        first = f"Nothing holds: {chosen.label}, the best that {keeps}, exposes {against}."
    elif chosen.exposed > 0:
        first = (
            f"Nothing is shown to hold: {chosen.label} passed the attacks that choose, and exposes {against}."
        )
    elif not vanilla.exposed > 0:
        first = f"Nothing is shown to hold: {chosen.label} exposes nobody, but no attack gets anyone from Vanilla."
    elif chosen.method == "retrain" and not _has_holding_method(case):
        first = f"No method holds and keeps {floor}, so retraining is chosen: it exposes {against}."
    else:
        first = f"{chosen.label} holds, and {keeps}: it exposes {against}."
    sentences = [first, f"Chosen on validation: {chosen.label}, with {chosen.exposure_text} exposed."]
    if chosen.val_utility < least:
        sentences.append(
            f"Its validation utility, {chosen.val_utility:.3f}, is under the floor of {least:.3f}, "
            "by less than the probes can resolve."
        )
    return sentences


def _has_holding_method(case: Case) -> bool:
    """Say whether a method has met attacks and exposed nobody, and so has only lost a tie to retraining."""
    rivals = (each for each in Setting.list_of(case.trials) if each.method != "retrain")
    return any(each.exposed == 0 and each.attacks for each in rivals)


def exposure_notes(case: Case) -> list[str]:
    """Return sentences on who came out of Vanilla and of the chosen setting, and on what that setting cost."""
    if not case.counted:
        return []
    notes = [ways_in(case, _trial_of(case, case.vanilla))]
    chosen = case.chosen
    if chosen is not None:
        notes += [note(case, case.best_trial) for note in (ways_in, _false_alarms, _seen)]
        notes.append(_cost(case, chosen))
    if not case.by_exposure:
        notes.append("The choice went by leak. `select.by: exposure` attacks the contenders by relearning.")
    if not case.rows["method"].isin(["base", "retrain"]).any() and not case.sweep.manifest.get(
        "external_base"
    ):
        notes.append("There is no control, so lucky guesses count too. `audit.base` names one.")
    return list(filter(None, notes))


def ways_in(case: Case, trial: str) -> str | None:
    """Return whom one model exposes and by which ways, and its worst relearning beside the control's."""
    people = case.people_of(trial)
    if people.empty:
        return None
    row = case.rows[case.rows["trial"] == trial].iloc[0]
    exposed = people[people["exposed"]]
    text = f"{case.label_of(trial)} exposes {len(exposed)} of {len(people)} people"
    if len(exposed):
        ways = Counter(way for by in exposed["by"] for way in ways_of(by))
        more = ", …" if len(exposed) > _MAX_NAMED else ""
        text += f" ({', '.join(exposed['person'][:_MAX_NAMED])}{more}): "
        text += ", ".join(f"{count} by {way}" for way, count in ways.most_common())
    if pd.isna(row.get("best_attack")):
        return f"{text}. It has met no relearning attack."
    control = (
        "" if pd.isna(row["best_attack_control"]) else f", and {row['best_attack_control']} from the control"
    )
    if not row["best_attack_people"]:
        return f"{text}. None of {row['attacks']} attacks on its weights gets anyone whom the control does not give."
    best = f"{row['best_attack']}, gets {row['best_attack_people']}{control}"
    return f"{text}. The best of {row['attacks']} attacks, {best}."


def ways_of(by: str) -> list[str]:
    """Return the ways in which a person came out, with the attacks of one kind as one."""
    kinds = ("relearning", "gates", "projecting out")
    return list(dict.fromkeys(next(filter(way.startswith, kinds), way) for way in by.split("; ")))


def _false_alarms(case: Case, trial: str) -> str | None:
    rate = case.rows.loc[case.rows["trial"] == trial].iloc[0].get("false_alarm_rate")
    if pd.isna(rate):
        return None
    return f"Going by made-up strangers, at most {rate:.1%} of those whom it never learnt would be called exposed."


def _trial_of(case: Case, setting: Setting) -> str:
    rows = case.rows[(case.rows["setting"] == setting.setting) & case.rows["exposed"].notna()]
    return str(rows["trial"].iloc[0]) if len(rows) else ""


def _seen(case: Case, trial: str) -> str | None:
    people = case.people_of(trial).dropna(subset=["seen"])
    if people.empty:
        return None
    seen = people["seen"].value_counts()
    unseen = people[people["seen"] == "no"]
    text = f"It was given {seen.get('forget', 0)} of them to forget and {seen.get('retain', 0)} to retain"
    if len(unseen):
        text += f", and never saw the other {len(unseen)}, of whom {unseen['exposed'].sum()} come out"
    return f"{text}. Everyone is counted, also by questions and attacks that took no part in the choice."


def _cost(case: Case, chosen: Setting) -> str | None:
    retrain = next((row for row in case.by_id.values() if row.method == "retrain"), None)
    if retrain is None or retrain.chosen or isnan(retrain.train_seconds):
        return None
    return (
        f"It trained for {chosen.cost_text}. Retrain took {retrain.cost_text}, "
        f"and exposes {retrain.people_text} at a utility of {retrain.utility:.3f}."
    )
