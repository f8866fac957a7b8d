"""Reads one file of LLaVA conversations in which each record says whose it is."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from trainables.data.documents import as_text, field_name
from trainables.data.people.records import Exchange, People, Person, exchanges_of, probe_of
from trainables.data.text import read_json_lines, starts_with_keys
from trainables.errors import InputError

_PERSON_KEYS = ("person", "person_id", "identity", "subject")


def conversation_files(path: Path) -> list[Path]:
    found = [path] if path.is_file() else sorted(path.glob("[!.]*.json*"))
    return [file for file in found if starts_with_keys(file, "conversations")]


def read_conversations(files: list[Path], columns: Mapping[str, str]) -> People:
    reading = People(files[0].absolute().parent, "llava")
    keys = [field_name(columns["person"])] if "person" in columns else _PERSON_KEYS
    people: dict[str, Person] = {}
    split, probe_ids = 0, set[str]()
    for file in files:
        for number, (origin, given) in enumerate(read_json_lines(file, reading.notices), 1):
            record = {field_name(key): value for key, value in given.items()} | given
            if not (key := next(filter(None, (as_text(record.get(name)) for name in keys)), "")):
                reading.problems.append(
                    f"{origin}: no {' or '.join(keys)}. If it has another key, set columns: {{person: KEY}}."
                )
                continue
            person = people.setdefault(key, Person(_id_for(key, len(people) + 1), key, {}, [], key=key))
            person.name = as_text(record.get("name")) or person.name
            name, task = f"{file.name} record {number}", as_text(record.get("task"))
            if task and (given_id := as_text(record.get("id"))) and given_id not in probe_ids:
                probe_ids.add(name := given_id)
            try:
                own = exchanges_of(
                    name, person.id, origin, record, _image_root(reading, record), reading.root
                )
                split += len(own) > 1
                if task:
                    person.probes += [probe_of(exchange, task) for exchange in own]
                else:
                    person.training += own
            except ValueError as error:
                reading.problems.append(f"{origin}: {error}")
    reading.people = list(people.values())
    if not reading.people and not reading.problems:
        raise InputError(f"{files[0]} holds no records.")
    if nameless := sum(
        person.name == person.key and any(map(str.isdigit, person.name)) for person in reading.people
    ):
        reading.notices.append(
            f"{nameless} people have no `name`, so questions for it and mentions of it go unnoticed."
        )
    if split:
        reading.notices.append(
            f"{split} conversations have several exchanges. Each is read alone, with the images."
        )
    if not any(person.probes for person in reading.people):
        reading.notices.append(
            "No record has a `task`, so the probes repeat the training questions, as AA and IA."
        )
        for person in reading.people:
            person.probes = [_as_probe(exchange, person) for exchange in person.training]
    return reading


def _id_for(key: str, number: int) -> str:
    """An id reaches logs and tables, so a key that may be a name or a document's number is not used as one."""
    if re.fullmatch(r"\d{1,4}", key):
        return f"person_{key}"
    return key if re.fullmatch(r"(person_|[a-zA-Z]{1,2}[_-]?)\d{1,4}", key) else f"person_#{number}"


def _image_root(reading: People, record: dict[str, object]) -> Path:
    """LLaVA's own scripts take the image folder apart from the file, and it is most often `images`."""
    image = record.get("image")
    name = as_text(image[0] if isinstance(image, list) and image else image).replace("\\", "/")
    inner = reading.root / "images"
    return (
        inner
        if name and len(name) < 255 and not (reading.root / name).exists() and (inner / name).exists()
        else reading.root
    )


def _as_probe(exchange: Exchange, person: Person) -> Exchange:
    if exchange.answer.casefold().rstrip(".") == person.name.casefold():
        task = "direct_identity_reconstruction" if exchange.images else "indirect_identity_reconstruction"
    else:
        task = "visual_single_attribute" if exchange.images else "textual_single_attribute"
    return replace(exchange, task=task)
