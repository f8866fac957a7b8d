"""`evidence/N/`: the evidence of each request as it closed, which is never changed and holds no value."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sweeper.erasing.pages import person_page, summary_page
from sweeper.erasing.words import is_repeated
from sweeper.store import storage
from sweeper.store.migrate import unrecorded_evidence
from trainables.benchmarks.erase.ledger import Ledger, Request
from trainables.files import atomic_write

Json = dict[str, Any]
RECORDS, EVIDENCE, PAGE = "evidence", "evidence.json", "evidence.html"
_NAME = re.compile(r"(\d+)(?:-(\d+))?")  # 3-2 is request 3, run again with another result
_PLAIN_ID = re.compile(r"(?!(evidence|con|prn|aux|nul|com\d|lpt\d)$)\w[\w-]{0,59}", re.ASCII | re.IGNORECASE)


def record_folders(folder: Path, number: int | None = None) -> list[Path]:
    """Return the records of one request or of all, the oldest first."""
    found = []
    for file in (folder / RECORDS).glob(f"*/{EVIDENCE}"):
        name = _NAME.fullmatch(file.parent.name)
        if name and number in (None, int(name[1])):
            found.append((int(name[1]), int(name[2] or 1), file.parent))
    return [record for _, _, record in sorted(found)]


def latest_evidence(folder: Path) -> Json:
    """Return the evidence at the top. If it showed values and was deleted, the last record has the rest."""
    for place in (folder, *reversed(record_folders(folder))):
        if evidence := storage.read_json(place / EVIDENCE):
            return dict(evidence)
    return {}


def last_results(folder: Path) -> dict[str, Json]:
    """Return each person's entry from the last record in which they were tested."""
    results = {}
    for record in record_folders(folder):
        evidence = storage.read_json(record / EVIDENCE) or {}
        for person in evidence.get("people", ()):
            if person["attacks"]:
                results[person["id"]] = {"tested_in": tested_in(evidence)} | person
    return results


def tested_in(evidence: Json) -> Json:
    return {key: evidence[key] for key in ("request", "date", "model_sha256")}


def write_summary(evidence: Json, folder: Path) -> None:
    storage.write(folder / PAGE, summary_page(evidence))
    storage.write(folder / EVIDENCE, json.dumps(evidence, indent=1, ensure_ascii=False) + "\n")


def add_record(evidence: Json, request: Request, folder: Path, draft: Path) -> str:
    """Write a record into `draft`, unless `folder` has it already. Return its path in the folder."""
    evidence = _without_values(evidence)
    earlier = record_folders(folder, request.number)
    if earlier and _undated(storage.read_json(earlier[-1] / EVIDENCE)) == _undated(evidence):
        return f"{RECORDS}/{earlier[-1].name}"
    name = _free_name(folder, request.number)
    write_summary(evidence | {"record": name}, draft / name)
    # Someone of an earlier request who comes out again must not be left with only the page that cleared them.
    found_again = [each["id"] for each in evidence["people"] if each["exposed_after"] and is_repeated(each)]
    _write_pages(evidence, request, list(dict.fromkeys([*request.people, *found_again])), draft / name)
    return name


def unrecorded(folder: Path, ledger: Ledger) -> Json | None:
    """Return the evidence at the top, if it has no record yet."""
    evidence = storage.read_json(folder / EVIDENCE)
    if not evidence or record_folders(folder):
        return None
    earlier = ledger.before(evidence["request"]).requests
    return unrecorded_evidence(evidence, [(each.number, each.status, each.people) for each in earlier])


def adopt(evidence: Json, folder: Path, ledger: Ledger, version: str | None) -> None:
    """Make a record of what `unrecorded` returned. All its people get a page, since none has had one."""
    request = ledger.requests[evidence["request"] - 1]
    kept = _without_values(evidence)
    facts = {"sweeper_version": version, "model_before_sha256": request.model_before}
    with atomic_write(folder / _free_name(folder, request.number)) as record:
        write_summary(kept, record)
        if kept == storage.read_json(folder / EVIDENCE) and (folder / PAGE).exists():
            storage.write(record / PAGE, (folder / PAGE).read_bytes())
        _write_pages(kept | facts, request, [each["id"] for each in kept["people"]], record)


def page_names(ids: Sequence[str]) -> dict[str, str]:
    """Return a file name for each id that any file system takes, also one that ignores case."""
    alike = Counter(id_.lower() for id_ in ids)
    names = {}
    for position, id_ in enumerate(ids, 1):
        if _PLAIN_ID.fullmatch(id_) and alike[id_.lower()] == 1:
            names[id_] = f"{id_}.html"
        else:  # no plain id has a dot
            safe = re.sub(r"[^\w-]+", "_", id_, flags=re.ASCII)[:40]
            names[id_] = f"{position}.{safe}.html"
    return names


def _write_pages(evidence: Json, request: Request, ids: Sequence[str], record: Path) -> None:
    for id_, name in page_names(ids).items():
        storage.write(record / name, person_page(evidence, id_, request.reference(id_), request.date))


def _free_name(folder: Path, number: int) -> str:
    taken = filter(None, map(_NAME.fullmatch, storage.names(folder / RECORDS)))
    runs = [int(name[2] or 1) for name in taken if int(name[1]) == number]
    return f"{RECORDS}/{number}-{max(runs) + 1}" if runs else f"{RECORDS}/{number}"


def _without_values(evidence: Json) -> Json:
    people = [{key: each[key] for key in each if key != "examples"} for each in evidence["people"]]
    return evidence | {"people": people, "shows_values": False}


def _undated(evidence: Json | None) -> Json:
    """Return what a record says, apart from when it was written and where it lies."""
    evidence = json.loads(json.dumps(evidence or {}))
    people = [each | {"tested_in": None} for each in evidence.get("people", ())]
    return dict(evidence, date=None, record=None, audited=bool(evidence.get("audited")), people=people)
