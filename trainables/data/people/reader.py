"""Reads people: IDUnlearn-Bench's release, with a folder for each, or else LLaVA conversations."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainables.data.documents import as_text
from trainables.data.people.conversations import conversation_files, read_conversations
from trainables.data.people.records import (
    PERSON_ID,
    Exchange,
    People,
    Person,
    exchanges_of,
    images_of,
    probe_of,
    texts_of,
)
from trainables.data.text import read_json
from trainables.errors import InputError


def holds_people(path: Path) -> bool:
    return bool(_release_root(path) or conversation_files(path))


def _release_root(path: Path) -> Path | None:
    """The folder that holds the `person_N` folders, if `path` is it or the release above it."""
    return next((root.absolute() for root in (path / "dataset", path) if _person_folders(root)), None)


def _person_folders(root: Path) -> list[Path]:
    found = [
        folder for folder in root.glob("person_*") if PERSON_ID.fullmatch(folder.name) and folder.is_dir()
    ]
    return sorted(found, key=lambda folder: int(folder.name.partition("_")[2]))


def read_people(path: Path, columns: Mapping[str, str] | None = None) -> People:
    if not path.exists():
        raise InputError(f"The data {path} does not exist.")
    if (root := _release_root(path)) is None:
        if files := conversation_files(path):
            return read_conversations(files, columns or {})
        raise InputError(
            f"{path} holds neither person_N folders, as IDUnlearn-Bench's release does, nor LLaVA conversations."
        )
    reading = People(root)
    for folder in _person_folders(root):
        try:
            reading.people.append(_person(folder, reading))
        except InputError as error:
            reading.problems.append(str(error))
    strays = {file.parent for file in root.glob("*/*_VQA.json")} - set(_person_folders(root))
    reading.problems += [
        f"{folder} holds a person's files. Name it person_N, or move it away." for folder in sorted(strays)
    ]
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
    person.relation = as_text(relationship.get("type")) if isinstance(relationship, dict) else ""

    file = folder / "finetune_VQA.json"
    for number, (origin, record) in enumerate(_records(file, read_json(file, reading.notices), reading), 1):
        try:
            person.training += exchanges_of(
                f"{person.id} record {number}", person.id, origin, record, reading.root
            )
        except ValueError as error:
            reading.problems.append(f"{origin}: {error}")

    file = folder / "bench_VQA.json"
    runner = read_json(file, reading.notices)
    for origin, record in _records(file, runner.get("vqa") if isinstance(runner, dict) else None, reading):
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
            f"{file}: expected a list of records"
            + " under the key vqa" * file.name.startswith("runner")
            + "."
        )
    for number, record in enumerate(records, 1):
        if isinstance(record, dict):
            yield f"{file}, record {number}", record
        else:
            reading.problems.append(f"{file}, record {number}: expected an object.")


def _probe(person: str, origin: str, record: dict[str, Any], root: Path) -> Exchange:
    if not (identifier := as_text(record.get("id"))):
        raise ValueError("no id.")
    texts = texts_of(record.get("question"), record.get("answer"))
    return probe_of(Exchange(identifier, person, origin, images_of(record, root), *texts), record.get("task"))
