"""The evidence in sentences, for the terminal and for `evidence.html`."""

import shlex
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

Json = dict[str, Any]
NOT_ASKED = "The saved files were not asked again"  # `lacks_last_check` looks for these very words
PARTS = {
    "job": "its job, on rows that it was not trained on",
    "recall": "its recall of its training rows",
    "facts": "what it knows of other people",
}


def lacks_last_check(evidence: Json) -> bool:
    """Say whether the saved files went unasked. Every release says so in the limits, also under `erased`."""
    return any(limit.startswith(NOT_ASKED) for limit in evidence.get("limits", ()))


def outcome(evidence: Json) -> list[str]:
    """Return what a request has achieved. The first sentence says whether it has."""
    people, utility = evidence["people"], evidence["utility"]
    floor = f"{utility['floor']:.0%} of the first model's utility"
    exposed = [each["id"] for each in people if each["exposed_after"] and not each["not_at_hand"]]
    lost = [each["id"] for each in people if each["exposed_after"] and each["not_at_hand"]]
    unknown = [each["id"] for each in people if each["exposed_after"] is None]
    if evidence["status"] == "open":
        asked = ", ".join(each["id"] for each in people if each["request"] == evidence["request"])
        return [
            f"Not erased: {asked or ', '.join(exposed)}. No setting keeps {floor}, so no model was written."
        ]
    sentences = []
    if exposed:
        sentences.append(
            f"Not erased: {', '.join(exposed)}. The best model that keeps {floor} still gives values."
        )
    if lost:
        sentences.append(
            f"Not erased: {', '.join(lost)}. They came out last time, and not all their values are still at hand."
        )
    if evidence["attack_failed"]:
        sentences.append("An attack has failed to run, so the erasure is not shown to hold.")
    if skipped := evidence.get("check_skipped"):
        sentences.append(f"The erasure is not shown to hold. {NOT_ASKED}, since {skipped}.")
    if (utility["after"] or 0) < utility["floor"]:
        sentences.append(f"The model keeps {floor} on the rows that chose it, but not on all rows together.")
    if cleared := sum(each["exposed_after"] is False for each in people):
        sentences.append(
            f"No test draws anything more than a guess out of the model for {cleared} of {len(people)} people."
        )
    if unknown and not evidence["attack_failed"] and not skipped:
        sentences.append(
            f"Not checked again, since their values are no longer at hand: {', '.join(unknown)}."
        )
    if unseen := [each["id"] for each in people if each["exposed_before"] is False]:
        sentences.append(
            f"Nothing came out before either for {', '.join(unseen)}, so the tests show little there."
        )
    return [*sentences, utility_in_words(utility)]


def next_steps(evidence: Json, folder: Path) -> list[str]:
    """Return what may help where a request has not succeeded."""
    command, spec = f"sweeper erase --out {shlex.quote(str(folder))}", folder / "erase.yaml"
    exposed = [each for each in evidence["people"] if each["exposed_after"]]
    steps = []
    if evidence["attack_failed"]:
        steps.append(f"See {folder / 'sweeper.log'}, and run `{command}` to try the attack again.")
    elif not evidence["passed_choice"]:
        steps.append(f"To search on, raise --budget or add settings to {spec}, and run `{command}`.")
    elif evidence["utility"]["after"] < evidence["utility"]["floor"]:
        # The search has stopped at a setting that passed its tests, so a larger budget would change nothing.
        steps.append(f"For a gentler setting, lower `push` or `lr` in {spec}, and run `{command}`.")
    if evidence.get("check_skipped"):
        steps.append(f"To ask the saved files, run `{command}` where this machine or a worker can hold them.")
    if any(each["not_at_hand"] for each in exposed):
        steps.append("Put their lines back into the table of people.")
    if exposed and evidence["status"] != "open":
        ids = shlex.quote(",".join(each["id"] for each in exposed))
        steps.append(
            f"To erase them once more from this model, keep their data and run `{command} --forget {ids}`."
        )
    return steps


def utility_in_words(utility: Json) -> str:
    parts = [
        f"{text} went from {part['before']:.1%} to {part['after']:.1%} ({part['rows']} rows)"
        for kind, text in PARTS.items()
        if (part := utility.get(kind))
    ]
    return f"It keeps {utility['after'] or 0:.1%} of the first model's utility: {', and '.join(parts)}."


def render(evidence: Json) -> str:
    template = (resources.files(__package__) / "evidence.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(template).render(outcome=outcome(evidence), **evidence)
