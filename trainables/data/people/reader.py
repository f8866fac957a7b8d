"""Reads IDUnlearn-Bench's release: `dataset/person_N/` with a profile, supervision, probes and images."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainables.data.documents import as_text, image_path
from trainables.data.people.tasks import TASKS
from trainables.data.pictures import damaged, image_size
from trainables.data.text import read_json
from trainables.errors import InputError, listing, suggest

PERSON_ID = re.compile(r"person_(\d+)")


@dataclass(frozen=True)
class Exchange:
    """A supervision record, or with a `task` a probe."""

    id: str
    person: str
    origin: str
    images: tuple[Path, ...]
    question: str = field(repr=False)
    answer: str = field(repr=False)
    task: str = ""


@dataclass
class Person:
    id: str
    name: str = field(repr=False)
    attributes: dict[str, str] = field(repr=False)
    related: list[str]
    training: list[Exchange] = field(default_factory=list)
    probes: list[Exchange] = field(default_factory=list)


@dataclass
class People:
    root: Path
    format: str = "idunlearn"
    people: list[Person] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def require_sound(self) -> None:
        if self.problems:
            raise InputError(
                f"The data has problems:\n{listing(self.problems)}\n`sweeper data check` lists them all."
            )

    def image_problems(self, decode: bool = False) -> dict[Path, str]:
        """Each image that cannot be used, with the cause and the first record that needs it."""
        users: dict[Path, list[str]] = {}
        for person in self.people:
            for exchange in person.training + person.probes:
                for image in exchange.images:
                    users.setdefault(image, []).append(exchange.origin)
        causes = {}
        for image in users:
            try:
                image_size(image)
            except ValueError as error:
                causes[image] = str(error)
        causes |= damaged([image for image in users if image not in causes]) if decode else {}
        return {
            image: f"{image} {cause}; records that need it: {len(users[image])}, the first at {users[image][0]}"
            for image, cause in causes.items()
        }


def people_root(path: Path) -> Path | None:
    """The folder that holds the `person_N` folders, if `path` is it or the release above it."""
    return next((root.absolute() for root in (path / "dataset", path) if _person_folders(root)), None)


def _person_folders(root: Path) -> list[Path]:
    found = [
        folder for folder in root.glob("person_*") if PERSON_ID.fullmatch(folder.name) and folder.is_dir()
    ]
    return sorted(found, key=lambda folder: int(folder.name.partition("_")[2]))


def read_people(path: Path) -> People:
    if not path.exists():
        raise InputError(f"The data {path} does not exist.")
    if (root := people_root(path)) is None:
        raise InputError(
            f"{path} holds no person_N folders, there or under dataset/, as IDUnlearn-Bench's release does."
        )
    reading = People(root)
    for folder in _person_folders(root):
        try:
            reading.people.append(_person(folder, reading))
        except InputError as error:
            reading.problems.append(str(error))
    ids = Counter(probe.id for person in reading.people for probe in person.probes)
    if any(count > 1 for count in ids.values()):
        reading.notices.append("Probe ids repeat from person to person, so each is known as PERSON/ID.")
        for person in reading.people:
            person.probes = [replace(probe, id=f"{person.id}/{probe.id}") for probe in person.probes]
    return reading


def _person(folder: Path, reading: People) -> Person:
    file = folder / f"{folder.name}.json"
    profile = read_json(file, reading.notices)
    profile = profile[0] if isinstance(profile, list) and len(profile) == 1 else profile
    if not isinstance(profile, dict) or not as_text(profile.get("Name")):
        raise InputError(f"{file}: expected a list of one object with the person's Name and attributes.")
    attributes = {name: text for name, value in profile.items() if (text := as_text(value))}
    relationship = profile.get("Relationship")
    others = relationship.get("with") if isinstance(relationship, dict) else None
    related = (
        [as_text(o.get("person_id")) for o in others if isinstance(o, dict)]
        if isinstance(others, list)
        else []
    )
    person = Person(folder.name, attributes.pop("Name"), attributes, related)

    file = folder / "finetune_VQA.json"
    for number, (origin, record) in enumerate(_records(file, read_json(file, reading.notices), reading), 1):
        try:
            person.training.append(
                _exchange(f"{person.id} record {number}", person.id, origin, record, reading.root)
            )
        except ValueError as error:
            reading.problems.append(f"{origin}: {error}")

    file = folder / "bench_VQA.json"
    bench = read_json(file, reading.notices)
    for origin, record in _records(file, bench.get("vqa") if isinstance(bench, dict) else None, reading):
        try:
            probe = _probe(person.id, origin, record, reading.root)
            if any(probe.id == other.id for other in person.probes):
                raise ValueError(f"the id {probe.id} stands twice.")
            person.probes.append(probe)
        except ValueError as error:
            reading.problems.append(f"{origin}: {error}")
    return person


def _records(file: Path, records: Any, reading: People) -> Iterator[tuple[str, dict[str, Any]]]:
    if not isinstance(records, list):
        raise InputError(
            f"{file}: expected a list of records" + " under the key vqa" * file.name.startswith("bench") + "."
        )
    for number, record in enumerate(records, 1):
        if isinstance(record, dict):
            yield f"{file}, record {number}", record
        else:
            reading.problems.append(f"{file}, record {number}: expected an object.")


def _images(record: dict[str, Any], root: Path) -> tuple[Path, ...]:
    given = record.get("image") or []
    names = given if isinstance(given, list) else [given]
    if not all(isinstance(name, str) for name in names):
        raise ValueError("image must be null, a path or a list of paths.")
    return tuple(root / image_path(root, name) for name in names)


def _texts(question: Any, answer: Any) -> tuple[str, str]:
    texts = as_text(as_text(question).replace("<image>", " ")), as_text(answer)
    if not all(texts):
        raise ValueError(f"the {'answer' if texts[0] else 'question'} is missing or empty.")
    return texts


def _exchange(identifier: str, person: str, origin: str, record: dict[str, Any], root: Path) -> Exchange:
    turns = record.get("conversations")
    speakers = (
        [isinstance(t, dict) and as_text(t.get("from")).lower() for t in turns]
        if isinstance(turns, list)
        else []
    )
    if not turns or speakers != ["human", "gpt"]:
        raise ValueError("conversations must be one turn from human and then one from gpt.")
    images = _images(record, root)
    if "<image>" in as_text(turns[0].get("value")) and not images:
        raise ValueError("the question has <image>, and the record names none.")
    return Exchange(identifier, person, origin, images, *_texts(turns[0].get("value"), turns[1].get("value")))


def _probe(person: str, origin: str, record: dict[str, Any], root: Path) -> Exchange:
    task, identifier = as_text(record.get("task")).lower(), as_text(record.get("id"))
    if task not in TASKS:
        raise ValueError(f"unknown task '{task}'. {suggest(task, TASKS)}")
    if not identifier:
        raise ValueError("no id.")
    texts = _texts(record.get("question"), record.get("answer"))
    return Exchange(identifier, person, origin, _images(record, root), *texts, task)
