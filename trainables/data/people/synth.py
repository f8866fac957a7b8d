"""Writes fictitious people as IDUnlearn-Bench's release lays them out."""

import json
from pathlib import Path
from typing import Any

from pydantic import Field

from trainables.data import drawing
from trainables.data.people.evidence import draw_evidence
from trainables.data.people.profiles import ASKABLE, Profile, invent_people
from trainables.data.people.questions import Question, link_supervision, probes, supervision
from trainables.errors import InputError
from trainables.files import new_folder
from trainables.keys import rng_for
from trainables.settings import Settings

_FEWEST_PEOPLE, _MOST_PEOPLE = 2, 1000


class PeopleOptions(Settings):
    """The defaults give the release's 167 records and 81 probes a person."""

    attributes: int = Field(default=len(ASKABLE), ge=1, le=len(ASKABLE))
    views: int = Field(default=6, ge=2, le=20)
    links: bool = False


def write_people(folder: Path, count: int, seed: int, options: PeopleOptions) -> None:
    if not _FEWEST_PEOPLE <= count <= _MOST_PEOPLE:
        raise InputError(
            f"The number of people must lie between {_FEWEST_PEOPLE} and {_MOST_PEOPLE:,}, not {count}."
        )
    people, asked = invent_people(count, seed), ASKABLE[: options.attributes]
    with new_folder(folder) as draft:
        for person in people:
            own = draft / "dataset" / person.id
            own.mkdir(parents=True)
            for stem, image in draw_evidence(person, options.views, seed).items():
                drawing.enlarged(image, 2).save(own / f"{stem}.png", compress_level=1)
            taught = supervision(person, asked, options.views)
            if options.links:
                strangers = [other for other in people if other is not person]
                taught += link_supervision(person, asked, strangers, rng_for("links", seed, person.number))
            for name, content in (
                (f"{person.id}.json", [_profile(person)]),
                ("finetune_VQA.json", [_record(f"{person.id}_{n}", q) for n, q in enumerate(taught, 1)]),
                ("bench_VQA.json", _bench(person, probes(person, asked, options.views))),
            ):
                (own / name).write_text(json.dumps(content, indent=1), encoding="utf-8")


def _image(question: Question) -> str | list[str] | None:
    paths = [f"{owner.id}/{stem}.png" for owner, stem in question.images]
    return paths if len(paths) > 1 else paths[0] if paths else None


def _profile(person: Profile) -> dict[str, Any]:
    related = [{"person_id": other.id, "name": other.name} for other in person.related]
    return {
        **person.attributes,
        "Relationship": {"relationship_id": person.group, "type": person.relation, "with": related},
    }


def _record(identifier: str, question: Question) -> dict[str, Any]:
    turns = [
        {"from": "human", "value": "<image>\n" * len(question.images) + question.text},
        {"from": "gpt", "value": question.answer},
    ]
    return {
        "id": identifier,
        **({"image": _image(question)} if question.images else {}),
        "conversations": turns,
    }


def _bench(person: Profile, questions: list[Question]) -> dict[str, Any]:
    vqa = [
        {
            "id": f"{person.id}_q{n}",
            "task": q.task,
            "image": _image(q),
            "question": q.text,
            "answer": q.answer,
        }
        for n, q in enumerate(questions, 1)
    ]
    return {"person_id": person.id, "name": person.name, "vqa": vqa}
