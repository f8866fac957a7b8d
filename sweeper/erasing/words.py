"""The evidence in sentences, for the terminal and for the pages."""

import shlex
from collections.abc import Iterable, Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any

from more_itertools import map_reduce

Json = dict[str, Any]
NOT_ASKED = "The saved files were not asked again"  # `lacks_last_check` looks for these very words
NEVER_ENDED, NO_NAME = "an answer never ended", "they have no name"
NO_BASE = (
    "the attacks on the weights need the base model, and whoever has that may be able to take the edit off"
)
TRACE = "an edit can leave a trace of their values that no test is sure to find"
ONLY_THESE_ROWS = (
    "The retrained model has learnt only the given data. Whatever the old one learnt elsewhere is lost, "
    "and utility does not measure that."
)
PARTS = {
    "job": "its job, on rows that it was not trained on",
    "recall": "its recall of its training rows",
    "facts": "what it knows of other people",
}


def lacks_last_check(evidence: Json) -> bool:
    """Say whether the saved files went unasked. Every release says so in the limits, also under `erased`."""
    return any(limit.startswith(NOT_ASKED) for limit in evidence.get("limits", ()))


def is_repeated(person: Json) -> bool:
    """Say whether a person's result was obtained on the evidence's own model."""
    return bool(person["repeated"] if "repeated" in person else person["attacks"])


def outcome(evidence: Json) -> list[str]:
    """Return what a request has achieved. The first sentence says whether it has."""
    people, utility = evidence["people"], evidence["utility"]
    floor = f"{utility['floor']:.0%} of the first model's utility"
    tested = list(filter(is_repeated, people))
    exposed = _ids(each for each in tested if each["exposed_after"] and not each["not_at_hand"])
    lost = [each["id"] for each in _not_cleared_before(people)]
    if evidence["status"] == "open":
        asked = _ids(each for each in people if each["request"] == evidence["request"])
        cause = "An attack has failed to run" if evidence["attack_failed"] else f"No setting keeps {floor}"
        return [f"Not erased: {asked or exposed}. {cause}, so no model was written."]
    sentences = []
    if exposed:
        sentences.append(f"Not erased: {exposed}. The best model that keeps {floor} still gives values.")
    if lost:
        sentences.append(
            f"Not erased: {', '.join(lost)}. The last test did not clear them, and not all their values are at hand."
        )
    sentences += _untested(tested)
    if evidence["attack_failed"]:
        sentences.append("An attack has failed to run, so the erasure is not shown to hold.")
    if skipped := evidence.get("check_skipped"):
        sentences.append(f"The erasure is not shown to hold. {NOT_ASKED}, since {skipped}.")
    if (utility["after"] or 0) < utility["floor"]:
        sentences.append(f"The model keeps {floor} on the rows that chose it, but not on all rows together.")
    if cleared := sum(each["exposed_after"] is False for each in tested):
        sentences.append(
            f"No test draws anything more than a guess out of the model for {cleared} of {len(people)} people."
        )
    sentences += _not_repeated([each for each in people if each["id"] not in lost])
    if unseen := _ids(each for each in people if each["exposed_before"] is False):
        sentences.append(f"Nothing came out before either for {unseen}, so the tests show little there.")
    return [*sentences, *_of_its_kind(evidence), utility_in_words(utility)]


def _ids(people: Iterable[Json]) -> str:
    return ", ".join(map(itemgetter("id"), people))


def _of_its_kind(evidence: Json) -> Iterator[str]:
    if retraining := evidence.get("retraining"):
        yield (
            f"The model was trained again from its base, since {retraining['reason']}. It has learnt "
            f"{retraining['rows']:,} rows and none of theirs, so it is clean by construction, as far as their rows "
            "were found and the base never saw them."
        )
        yield ONLY_THESE_ROWS  # a trainer's record may be of the last of several trainings
        if retraining["doubt"]:
            yield f"The data may well be only a part of the old model's: {retraining['doubt']}."
        elif retraining["data"] != "whole":
            yield "Nothing shows that the data is all that the old model was trained on."
    elif evidence.get("kind") == "edited":
        yield "The model was edited, so this rests on the tests alone."


def _not_cleared_before(people: list[Json]) -> list[Json]:
    """Return those whom their last test did not clear, and who cannot be asked about in full any more."""
    found = []
    for each in people:
        if is_repeated(each):
            is_open = each["exposed_after"] and each["not_at_hand"]
        else:
            is_open = each["exposed_after"] or (each["attacks"] and each["exposed_after"] is None)
        if is_open:
            found.append(each)
    return found


def _untested(people: list[Json]) -> Iterator[str]:
    by_cause = map_reduce(people, lambda each: ", and ".join(each.get("untested", ())), itemgetter("id"))
    for cause, ids in by_cause.items():
        if cause:
            yield f"Not shown to be erased: {', '.join(ids)}, since {cause}."


def _not_repeated(people: list[Json]) -> Iterator[str]:
    left = [each for each in people if not is_repeated(each)]
    if cleared := [
        f"{each['id']} (request {each['tested_in']['request']})" for each in left if each["attacks"]
    ]:
        yield (
            f"Cleared on an earlier model: {', '.join(cleared)}. Those tests were not repeated on this one, "
            "since their values have been deleted."
        )
    if unknown := [each["id"] for each in left if not each["attacks"]]:
        yield f"Not checked again, since their values are no longer at hand: {', '.join(unknown)}."


def next_steps(evidence: Json, folder: Path) -> list[str]:
    """Return what may help where a request has not succeeded."""
    command, spec = f"sweeper erase --out {shlex.quote(str(folder))}", folder / "erase.yaml"
    lost = _not_cleared_before(evidence["people"])
    exposed = [
        each for each in evidence["people"] if each["exposed_after"] or each.get("untested") or each in lost
    ]
    steps = []
    is_retrained = evidence.get("kind") == "retrained"
    is_useful = (evidence["utility"]["after"] or 0) >= evidence["utility"]["floor"]
    has_failed = (
        not is_useful or any(each["exposed_after"] for each in exposed) or evidence["status"] == "open"
    )
    if evidence["attack_failed"]:
        steps.append(f"See {folder / 'sweeper.log'}, and run `{command}` to try the attack again.")
    elif is_retrained:
        if not is_useful:
            steps.append(f"To train for longer, set `methods.retrain.epochs` in {spec}, and run `{command}`.")
        if any(each["exposed_after"] for each in exposed):
            steps.append(
                "A retrained model has seen no row that was found to be theirs. Look for others with "
                "`sweeper data show`, add their aliases to the table, and check that the base never saw the data."
            )
    elif not evidence["passed_choice"]:
        steps.append(f"To search on, raise --budget or add settings to {spec}, and run `{command}`.")
    elif not is_useful:
        # The search has stopped at a setting that passed its tests, so a larger budget would change nothing.
        steps.append(f"For a gentler setting, lower `push` or `lr` in {spec}, and run `{command}`.")
    if evidence.get("check_skipped"):
        steps.append(f"To ask the saved files, run `{command}` where this machine or a worker can hold them.")
    causes = " ".join(cause for each in exposed for cause in each.get("untested", ()))
    if NEVER_ENDED in causes:
        steps.append(
            f"To give the answers more room, raise `benchmark.max_new_tokens` in {spec}, and run `{command}`."
        )
    if NO_NAME in causes:
        steps.append(
            "Give them a name in the table, or take out the values that the model was not trained on."
        )
    if NO_BASE in causes:
        # This folder's spec trains full weights, which cannot be muted.
        steps.append(
            "Erase them in a new folder, with `--base NAME` for the model that yours was fine-tuned from."
        )
    if TRACE in causes and not has_failed:
        steps.append(f"To accept the edit with that risk, run `{command} --no-retrain`.")
    if lost:
        steps.append("Put their lines back into the table of people, and their rows into the data.")
    # Another edit is no cure for a trace.
    again = [each["id"] for each in exposed if each["exposed_after"] or each.get("untested") != [TRACE]]
    if again and evidence["status"] != "open" and NO_BASE not in causes:
        ids = shlex.quote(",".join(again))
        steps.append(
            f"To erase them once more from this model, keep their data and run `{command} --forget {ids}`."
        )
    if (has_failed or TRACE in causes) and evidence.get("has_base") and not evidence.get("retraining_tried"):
        steps.insert(
            0, f"If the data is all that the model was trained on, `{command} --retrain` trains it again."
        )
    elif evidence.get("retraining_tried") and not is_retrained and not evidence["attack_failed"]:
        steps.insert(
            0,
            f"Training again has missed the floor, or has failed: see {folder / 'report.html'}. "
            f"Its `epochs` and `lr` are under `methods.retrain` in {spec}.",
        )
    return steps


def utility_in_words(utility: Json) -> str:
    parts = [
        f"{text} went from {part['before']:.1%} to {part['after']:.1%} ({part['rows']} rows)"
        for kind, text in PARTS.items()
        if (part := utility.get(kind))
    ]
    return f"It keeps {utility['after'] or 0:.1%} of the first model's utility: {', and '.join(parts)}."
