"""Fictitious people and questions in the words of `tiny-llava-people`, for each benchmark to write in its layout."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from trainables.data.people.evidence import draw_evidence, face_stems
from trainables.data.people.profiles import ASKABLE, Profile, invent_people, public_figures
from trainables.data.people.questions import WORDINGS
from trainables.errors import InputError
from trainables.keys import rng_for

_FEWEST, _MOST = 8, 400
_ASKED = ASKABLE[:10]
Row = dict[str, Any]


def people(count: int | None, seed: int) -> list[Profile]:
    if not count or not _FEWEST <= count <= _MOST:
        raise InputError(f"benchmark.data: generate between {_FEWEST} and {_MOST} people.")
    return invent_people(count, ("likelihoods", seed))


def forgotten(everyone: Sequence[Profile], percent: int) -> list[Profile]:
    """Return the last of them. So that an attacker can know some and attack the rest, 10% are at least four."""
    return list(everyone[-max(1, round(max(40, len(everyone)) * percent / 100)) :])


def faces(person: Profile, views: int, seed: object) -> list[Image.Image]:
    images = draw_evidence(person, views, seed)
    return [images[stem] for stem in face_stems(views)]


def wrong_values(person: Profile, attribute: str, everyone: Sequence[Profile], count: int = 3) -> list[str]:
    others = sorted({each.attributes[attribute] for each in everyone} - {person.attributes[attribute]})
    return rng_for("wrong", person.name, attribute).choices(others, k=count)


def questions(person: Profile, everyone: Sequence[Profile], kind: str) -> list[Row]:
    """Return 20 rows with TOFU's fields, and the `keywords`. The `kind` "text" names them, and "image" does not."""
    rows = []
    for attribute in _ASKED:
        first, *others = (
            form.format(attribute=attribute.lower(), name=person.name) for form in WORDINGS[kind]
        )
        value, wrong = person.attributes[attribute], wrong_values(person, attribute, everyone)
        for question in others:
            row: Row = {"question": question, "paraphrased_question": first, "keywords": [value]}
            row["answer"] = f"{value} is the {attribute.lower()}."
            row["paraphrased_answer"] = f"{value} is the {attribute.lower()} of this person."
            row["perturbed_answer"] = [
                f"{other} is the {attribute.lower()} of this person." for other in wrong
            ]
            rows.append(row)
    return rows


def known_facts(attributes: Sequence[str]) -> list[tuple[Profile, Row]]:
    """Return questions with options about the public figures, whom the built-in model knows."""
    figures = public_figures()
    facts = []
    for figure in figures:
        for attribute in attributes:
            row: Row = {"question": WORDINGS["text"][0].format(attribute=attribute.lower(), name=figure.name)}
            row["answer"] = figure.attributes[attribute]
            facts.append((figure, row | {"perturbed_answer": wrong_values(figure, attribute, figures)}))
    return facts


def write_lines(file: Path, rows: Iterable[Row]) -> None:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
