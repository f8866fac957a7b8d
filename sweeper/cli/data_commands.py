"""`sweeper data check` and `sweeper data show`."""

import json
from collections import Counter
from pathlib import Path

from sweeper.cli.people_commands import check_people, show_people
from trainables.benchmarks import Inspection, benchmarks
from trainables.benchmarks.docprivacy.benchmark import usual_fields
from trainables.benchmarks.docprivacy.scoring import PRIVATE_FIELDS
from trainables.data.people.reader import holds_people
from trainables.data.pictures import unusable
from trainables.data.readers import read_documents
from trainables.errors import InputError, listing


def _inspected(path: Path) -> Inspection | None:
    return next(filter(None, (kind.inspected(path) for kind in benchmarks().values())), None)


def check_data(path: Path, columns: dict[str, str]) -> bool:
    """Print what the data holds and all that is wrong with it, without its values. True if a sweep can use it."""
    if own := _inspected(path):
        print(*(f"{name}: {value}" for name, value in own.facts.items()), sep="\n")
        notices, problems = own.notices, own.problems
    else:
        notices, problems = (check_people if holds_people(path) else _check_documents)(path, columns)
    for title, lines in (("Note", notices), ("Problem", problems)):
        for line in lines:
            print(f"{title}: {line}")
    print(f"{len(problems)} problem{'s' * (len(problems) != 1)} found." if problems else "No problems found.")
    return not problems


def _check_documents(path: Path, columns: dict[str, str]) -> tuple[list[str], list[str]]:
    reading = read_documents(path, columns)
    documents = reading.documents
    print(f"Format: {reading.format}")
    faces = sum(bool(document.face or document.face_files) for document in documents)
    print(f"Documents: {len(documents)}, of which {faces} have a labelled face")
    if splits := Counter(document.split for document in documents if document.split):
        print("Splits:", ", ".join(f"{name} ({count})" for name, count in splits.items()))
    if kinds := Counter(document.kind for document in documents if document.kind):
        print("Kinds:", ", ".join(f"{name} ({count})" for name, count in sorted(kinds.items())))
    fields = Counter(name for document in documents for name in document.fields)
    print("Fields:", ", ".join(f"{name} ({count})" for name, count in fields.items()))

    notices = list(reading.notices)
    for name in dict.fromkeys([*PRIVATE_FIELDS, *usual_fields(documents)]):
        if name not in fields:
            notices.append(f"No record has {name}, so a spec must set benchmark.private_fields or columns.")
        else:
            notices += [
                f"{d.origin}: no {name}, so by default it is left out."
                for d in documents
                if name not in d.fields
            ]
    reading.decode_images()
    crops = unusable([file for document in documents for file in document.face_files], decode=True)
    return notices, reading.problems + reading.image_problems + [
        f"{file} {cause}." for file, cause in crops.items()
    ]


def show_data(path: Path, columns: dict[str, str]) -> list[str]:
    """Print each record, and return the notices."""
    if own := _inspected(path):
        for shown in own.records:
            print(json.dumps(shown, ensure_ascii=False))
        if own.problems:
            raise InputError(f"The data has problems:\n{listing(own.problems)}")
        return own.notices
    if holds_people(path):
        return show_people(path, columns)
    reading = read_documents(path, columns)
    for document in reading.documents:
        extras = {
            "face_box": document.face,
            "face_files": list(map(str, document.face_files)),
            "split": document.split,
            "kind": document.kind,
        }
        record = {
            "id": document.id,
            "image": str(document.image),
            "fields": dict(sorted(document.fields.items())),
        }
        print(
            json.dumps(record | {name: value for name, value in extras.items() if value}, ensure_ascii=False)
        )
    reading.require_sound(images=False)
    if count := len(reading.image_problems):
        return [*reading.notices, f"{count} images are missing or unusable. `sweeper data check` lists them."]
    return reading.notices
