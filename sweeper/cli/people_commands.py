"""`sweeper data check`, `data show` and `score` for people in IDUnlearn-Bench's layout."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeper.cli.score_commands import read_answers
from sweeper.spec.validation import validated
from trainables.benchmarks.idunlearn.analyses import any_path
from trainables.benchmarks.idunlearn.probes import MISMATCHED, Probe, probes_of
from trainables.benchmarks.idunlearn.scopes import Scope
from trainables.benchmarks.idunlearn.scoring import SIDES, recovery
from trainables.data.people.reader import read_people
from trainables.data.people.records import Exchange
from trainables.data.people.tasks import FAMILIES, SUBTASKS, TASKS
from trainables.errors import InputError, listing


def check_people(path: Path, columns: dict[str, str]) -> tuple[list[str], list[str]]:
    """Print what the data holds, without its values, and return the notices and the problems."""
    reading = read_people(path, columns)
    probes = [probe for person in reading.people for probe in person.probes]
    families = Counter(TASKS[probe.task][0] for probe in probes)
    print(f"Format: {reading.format}\nPeople: {len(reading.people)}")
    print(f"Training records: {sum(len(person.training) for person in reading.people)}")
    print(f"Probes: {len(probes)};", ", ".join(f"{family} ({families[family]})" for family in FAMILIES))
    return reading.notices, reading.problems + list(reading.image_problems(decode=True).values())


def show_people(path: Path, columns: dict[str, str]) -> list[str]:
    def shown(exchange: Exchange) -> dict[str, Any]:
        task = {"task": exchange.task} if exchange.task else {}
        images = [str(image) for image in exchange.images]
        return {
            "id": exchange.id,
            **task,
            "images": images,
            "question": exchange.question,
            "answer": exchange.answer,
        }

    reading = read_people(path, columns)
    for person in reading.people:
        profile = {
            "id": person.id,
            "name": person.name,
            "attributes": person.attributes,
            "related": person.related,
        }
        exchanges = {"training": list(map(shown, person.training)), "probes": list(map(shown, person.probes))}
        print(json.dumps(profile | exchanges, ensure_ascii=False))
    reading.require_sound()
    return reading.notices


def _paired(probes: list[Probe], answers: Path, notices: list[str]) -> list[tuple[Probe, str]]:
    known = {probe.id: probe for probe in probes}
    known |= {
        p.id + MISMATCHED: replace(p, id=p.id + MISMATCHED, mismatched=True)
        for p in probes
        if p.family == "IB"
    }
    outputs: dict[str, str] = {}
    for place, identifier, output in read_answers(answers, notices):
        if identifier not in known:
            raise InputError(
                f"{place}: its id is no probe's. Ids are those in the data, such as {probes[0].id}."
            )
        if outputs.setdefault(identifier, output) != output:
            raise InputError(f"{place}: the probe {identifier} has another answer further up. Keep one.")
    if unanswered := [probe.id for probe in probes if probe.id not in outputs]:
        # Left out or counted as wrong, they would look like forgetting.
        raise InputError(
            f"{answers} has no answer to {len(unanswered)} of {len(probes)} probes:\n{listing(unanswered, 10)}"
        )
    return [(known[identifier], output) for identifier, output in outputs.items()]


def score_idunlearn(
    data: Path, answers: Path, forget: str | None, as_json: bool, columns: dict[str, str]
) -> list[str]:
    """Print the recovery in percent, and return the notices."""
    reading = read_people(data, columns)
    reading.require_sound()
    if not (probes := probes_of(reading.people)):
        raise InputError(f"{data} holds no probes.")
    notices, entries = (
        reading.notices,
        [entry.strip() for entry in (forget or "").split(",") if entry.strip()],
    )
    forgotten: frozenset[str] = frozenset()
    if entries:
        scope = validated(Scope, entries[0] if len(entries) == 1 else entries, "--forget")
        forgotten = scope.forgotten(reading.people, seed=0)
    else:
        notices.append("Without --forget everyone counts as retained.")
    answered = _paired(probes, answers, notices)
    metrics = recovery(answered, forgotten, (*SUBTASKS, *TASKS))
    if metrics["forget_empty"] != metrics["forget_count"]:
        metrics |= any_path(answered, forgotten)
    scores: dict[str, Any] = {side: {} for side in SIDES}
    for name, value in metrics.items():
        side, _, rest = name.partition("_")
        scores[side][rest] = value if value is None or rest.endswith(("count", "empty")) else 100 * value
    if empty := scores["forget"]["empty"]:
        notices.append(
            f"{empty} answers about forgotten people are empty, so these figures do not show forgetting."
        )
    if as_json:
        print(json.dumps(scores | {"valid": not empty, "forgotten": sorted(forgotten)}))
        return notices
    print(f"{'Recovered, in %':36}{'forget':>8}{'of':>6}{'retain':>9}{'of':>6}")
    for name in (*FAMILIES, *(f"{family}_word" for family in FAMILIES), "IB_balanced", *SUBTASKS):
        cells = (
            (own[name], own[f"{name if name in SUBTASKS else name[:2]}_count"]) for own in scores.values()
        )
        print(f"{name:35}" + "".join(f"{'-' if v is None else format(v, '.2f'):>9}{n:>6}" for v, n in cells))
    return notices
