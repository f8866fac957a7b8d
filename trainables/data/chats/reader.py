"""Reads a file or a folder of conversations."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trainables.data.chats.conversation import Conversation, Conversations
from trainables.data.chats.files import MAX_ROWS, TABLES, is_conversation, looks_like_rows, read_records
from trainables.data.chats.folder import (
    OTHER_FORMATS,
    data_files,
    is_nobodys_name,
    is_people_table,
    may_hold_rows,
    split_of,
)
from trainables.data.chats.images import Source, as_pictures, locate
from trainables.data.chats.layouts import with_usual_keys
from trainables.data.chats.notes import Notes
from trainables.data.chats.records import parse_record
from trainables.data.chats.stored import stored_strings
from trainables.data.documents import field_name, snake_case
from trainables.data.extraction import extraction_answer, extraction_prompt
from trainables.data.json_tables import Row
from trainables.data.people.records import raise_for_problems
from trainables.data.readers import read_documents
from trainables.data.readers.imagefolder import SPLITS
from trainables.data.text import check_encoding
from trainables.errors import InputError, listing

_HELD_OUT = ("validation", "test")
_NO_FIELD = re.compile(r"(.+_)?id|split|column_1")  # it is about the row, and is not printed on its image
_LAYOUTS = (
    "messages: a list of turns with role and content, or prompt and completion",
    "ShareGPT and LLaVA: conversations, a list of turns with from and value",
    "a question and its answer: question, instruction or query, with answer, output or response",
    "an imagefolder: metadata.csv or .jsonl with file_name, and question and answer, a caption, or fields",
)


def read_conversations(
    path: Path, encoding: str | None = None, decode: bool = False, people: Path | None = None
) -> Conversations:
    """Read the data, or refuse it if any row has a problem. With `decode`, images are read to their end.

    `people` is the table of people, which is passed over if it lies in the folder.
    """
    found = scan_conversations(path, encoding, decode, people=people)
    raise_for_problems(found.problems, path)
    return found


def scan_conversations(
    path: Path,
    encoding: str | None = None,
    decode: bool = False,
    name_files: bool = False,
    people: Path | None = None,
) -> Conversations:
    """Return the sound rows, and the problems of the others. Only with `name_files` are all files named."""
    if not path.exists():
        raise InputError(f"The data {path} does not exist.")
    check_encoding(encoding)
    path = path.absolute()
    scan = _Scan(path if path.is_dir() else path.parent, encoding, name_files)
    if path.is_dir():
        scan.read_folder(people)
    else:
        # A split's name on a file that is given by itself says nothing of what the model was trained on.
        scan.read(_File(path, str(path), 1, None))
    if not scan.rows and not scan.found.problems:
        raise InputError(f"{path} holds no conversations. These layouts are read:\n{listing(_LAYOUTS)}")
    return scan.finished(decode)


class _File(NamedTuple):
    path: Path
    shown: str  # in messages
    number: int
    split: str | None


class _TooManyRows(InputError):
    pass


class _Row(NamedTuple):
    """A conversation whose images are still to be opened."""

    file: _File
    place: str  # in that file
    turns: tuple[tuple[str, str], ...]
    detailed: tuple[tuple[str, str], ...]
    fields: dict[str, str]
    stored: tuple[str, ...]
    sources: tuple[Source, ...]
    held_out: bool

    @property
    def origin(self) -> str:
        return f"{self.file.shown}, {self.place}"


@dataclass
class _Scan:
    root: Path
    encoding: str | None
    name_files: bool
    found: Conversations = field(default_factory=Conversations)
    rows: list[_Row] = field(default_factory=list)
    notes: Notes = field(default_factory=Notes)

    def read_folder(self, people: Path | None) -> None:
        skipped: list[Path] = []
        unread = []
        for number, path in enumerate(data_files(self.root, skipped), 1):
            is_named = self.name_files or is_nobodys_name(path, self.root)
            shown = str(path) if is_named else f"{self.root}, file {number}"
            file = _File(path, shown, number, split_of(path, self.root))
            if (people and path.resolve() == people.resolve()) or not self._read_in_folder(file):
                unread.append(shown)
        if unread:
            self.found.notices.append(
                f"These files hold no conversations, and are not read:\n{listing(unread)}"
            )
        for folder in skipped:
            shown = str(folder) if self.name_files else f"A folder in {self.root}"
            self.found.notices.append(f"{shown} holds Sweeper's own results, and is not read.")

    def _read_in_folder(self, file: _File) -> bool:
        """Add the file's rows or its problem, and return False if it is harmless to pass it over."""
        cause = OTHER_FORMATS.get(
            file.path.suffix.lower(), "may hold rows, and is in no known layout. Rewrite it"
        )
        problem = f"{file.shown} {cause}, or move it out of the folder."
        try:
            if looks_like_rows(file.path) and self.read(file):
                if file.split in _HELD_OUT:
                    self.found.notices.append(
                        f"{file.shown} is named as a {file.split} split, so its rows count as held out."
                    )
                return True
        except _TooManyRows:
            raise
        except InputError as error:
            problem = str(error).replace(str(file.path), file.shown)
        if not may_hold_rows(file.path, self.encoding):
            return False
        self.found.problems.append(problem)
        return True

    def read(self, file: _File) -> bool:
        """Add the file's rows, and return whether it is in a known layout."""
        records = read_records(file.path, file.shown, self.encoding, self.found, MAX_ROWS + 1)
        if len(self.rows) + len(records) > MAX_ROWS:
            raise _TooManyRows(f"{file.shown}: the data has more than the limit of {MAX_ROWS:,} rows.")
        if any(is_conversation(record) for _, record in records):
            for origin, record in records:
                self._add(file, origin.removeprefix(f"{file.shown}, "), with_usual_keys(record), record)
        elif self._is_imagefolder(file, records):
            stored = {origin.removeprefix(f"{file.shown}, "): record for origin, record in records}
            for origin, record in self._extractions(file):
                place = origin.removeprefix(f"{file.path}, ")
                self._add(file, place, record, stored.get(place, record))
        else:
            return False
        if file.path.suffix.lower() in TABLES:
            self.notes.columns.update(key for _, record in records[:1] for key in record)
        return True

    def _is_imagefolder(self, file: _File, records: list[Row]) -> bool:
        if not any(field_name(key) == "file_name" for _, record in records for key in record):
            return False
        is_labels = file.path.stem.lower() in (*SPLITS, "metadata")
        return is_labels or not is_people_table(file.path, self.encoding)  # which may have their photos

    def _add(self, file: _File, place: str, record: dict[str, Any], stored: dict[str, Any]) -> None:
        try:
            parsed = parse_record(record)
            sources = tuple(locate(image, file.path.parent, self.root) for image in parsed.images)
        except ValueError as error:
            self.found.problems.append(f"{file.shown}, {place}: {error}")
            return
        own = next((value for key, value in parsed.fields.items() if snake_case(key) == "split"), "")
        held_out = SPLITS.get(own.lower(), file.split) in _HELD_OUT
        turns = tuple(parsed.turns)
        detailed = () if parsed.trained == parsed.turns else tuple(parsed.trained)
        strings = stored_strings(stored, turns)
        self.rows.append(_Row(file, place, turns, detailed, parsed.fields, strings, sources, held_out))
        self.notes.add(parsed, f"{file.shown}, {place}")

    def _extractions(self, file: _File) -> Iterator[Row]:
        """Yield each image of an imagefolder with the question for its fields, and their JSON as the answer."""
        reading = read_documents(file.path, encoding=self.encoding, private=(), name_files=self.name_files)
        self.found.notices += [each.replace(str(file.path), file.shown) for each in reading.notices]
        self.found.problems += [each.replace(str(file.path), file.shown) for each in reading.problems]
        names = dict.fromkeys(name for document in reading.documents for name in document.fields)
        asked = [name for name in names if not _NO_FIELD.fullmatch(name)]
        if not asked:
            raise InputError(
                f"{file.shown} has neither question and answer, nor a caption, nor fields to extract."
            )
        prompt = extraction_prompt(asked)
        self.found.notices.append(
            f"{file.shown} has no questions, so its fields are read as answers to '{prompt}'"
        )
        for document in reading.documents:
            answer, _ = extraction_answer({name: document.fields.get(name, "") for name in asked})
            others = {name: value for name, value in document.fields.items() if name not in asked}
            exchange = {"file_name": str(document.image), "question": prompt, "answer": answer}
            yield document.origin, others | exchange

    def finished(self, decode: bool) -> Conversations:
        pictures, causes = as_pictures((source for row in self.rows for source in row.sources), decode)
        has_several = len({row.file.number for row in self.rows}) > 1
        labels: Counter[str] = Counter()
        for row in self.rows:
            if unusable := [source for source in row.sources if source in causes]:
                for source in unusable:
                    name = (
                        f"the image {source}" if self.name_files and isinstance(source, Path) else "an image"
                    )
                    self.found.problems.append(f"{row.origin}: {name} {causes[source]}.")
                continue
            label = f"file {row.file.number}, {row.place}" if has_several else row.place
            labels[label] += 1  # one line may hold several records
            conversation = Conversation(
                label if labels[label] == 1 else f"{label} ({labels[label]})",
                row.turns,
                tuple(pictures[source] for source in row.sources),
                row.fields,
                row.held_out,
                row.stored,
                str(row.file.path),
                row.place,
                row.detailed,
            )
            self.found.rows.append(conversation)
        self.found.notices = [*dict.fromkeys(self.found.notices), *self.notes.notices()]
        self.found.layout = ", ".join(self.notes.layouts)
        if self.rows and not any(
            role == "assistant" for row in self.rows for role, _ in row.detailed or row.turns
        ):
            self.found.problems.append(
                f"{self.rows[0].origin}: neither this row nor any other has an answer."
            )
        return self.found
