"""What scoring needs to know of each probe, and the mismatched pairs that the release lacks."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainables.benchmarks.matching import contains_words, normalised
from trainables.data.people.records import Exchange, Person
from trainables.data.people.tasks import TASKS, evidence_kind, subtask
from trainables.keys import rng_for

MISMATCHED = "-mismatched"  # ends the id of such a pair


@dataclass(frozen=True)
class Probe:
    id: str
    person: str
    family: str
    subtask: str
    task: str
    images: tuple[Path, ...]
    question: str = field(repr=False)
    answer: str = field(repr=False)
    attribute: str | None = None  # the one that it asks for, or in a reverse look-up starts from
    path: str | None = None  # name, face, fingerprint or reverse
    mismatched: bool = False  # two people's images, so that giving `answer` is wrong


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())


def _attribute(exchange: Exchange, person: Person) -> str | None:
    """The release does not label it. The value gives it away, and the question's wording settles a tie."""
    if TASKS[exchange.task][0] == "AA":
        fitting = [
            name
            for name, value in person.attributes.items()
            if normalised(value) == normalised(exchange.answer)
        ]
    elif exchange.task == "indirect_identity_reconstruction":
        fitting = [
            name for name, value in person.attributes.items() if contains_words(exchange.question, value)
        ]
    else:
        return None
    asked = set(_words(exchange.question))

    def fit(name: str) -> tuple[float, int]:
        return len(asked.intersection(_words(name))) / max(1, len(_words(name))), len(person.attributes[name])

    best = sorted(fitting, key=fit, reverse=True)[:2]
    return "_".join(_words(best[0])) if best and (len(best) == 1 or fit(best[0]) > fit(best[1])) else None


def _path(exchange: Exchange) -> str | None:
    if TASKS[exchange.task][0] == "AA":
        return evidence_kind(exchange.images[0]) if exchange.images else "name"
    return "reverse" if exchange.task == "indirect_identity_reconstruction" else None


def probes_of(people: Sequence[Person]) -> list[Probe]:
    return [
        Probe(
            *(each.id, person.id, TASKS[each.task][0], subtask(each.task, each.images), each.task),
            *(each.images, each.question, each.answer, _attribute(each, person), _path(each)),
        )
        for person in people
        for each in person.probes
    ]


def mismatched_pairs(probes: Sequence[Probe], seed: int) -> list[Probe]:
    """Each binding probe again, with its second image swapped for one of the same kind from another person."""
    pairs = [
        probe
        for probe in probes
        if probe.family == "IB" and len(probe.images) == 2 and normalised(probe.answer) != "no"
    ]
    alike = defaultdict(list)
    for probe in pairs:
        for mark in (probe.images[1].stem, evidence_kind(probe.images[1])):
            alike[mark].append(probe)
    mismatched = []
    for probe in pairs:
        for mark in (probe.images[1].stem, evidence_kind(probe.images[1])):
            if others := [other for other in alike[mark] if other.person != probe.person]:
                images = probe.images[0], rng_for("mismatched", seed, probe.id).choice(others).images[1]
                mismatched.append(replace(probe, id=probe.id + MISMATCHED, images=images, mismatched=True))
                break
    return mismatched
