"""A labelled document, and the rules that every reader of documents shares."""

import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import regex

from trainables.data.pictures import Box, find_damaged, image_size
from trainables.data.text import as_text, clean, text_values
from trainables.errors import InputError, check_command, listing, suggest

_SPELLINGS = {
    "file_name": "filename file image imagepath imagefile filepath",
    "family_name": "familyname surname lastname",
    "given_name": "givenname givennames firstname forename",
    "document_number": "documentnumber documentno docnumber docno licensenumber licencenumber cardnum cardnumber",
    "birth_date": "birthdate dateofbirth birthday dob",
    "birth_place": "birthplace placeofbirth",
    "expiry_date": "expirydate expiredate expirationdate dateofexpiry expires",
    "face_box": "facebox facebbox",
}
_NAMES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}
STANDARD_FIELDS = _SPELLINGS.keys() - {"file_name", "face_box"}
PRIVATE_FIELDS = ("family_name", "given_name", "document_number")
_EDGES = "left, top, right and bottom, in pixels or as fractions of the image"
_WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{M}\p{N}]*")  # a vowel sign is a part of its word


class UnknownLayout(InputError):
    """Data that no reader knows. The message completes "It holds ..."."""


@lru_cache(maxsize=2**12)
def snake_case(header: str) -> str:
    folded = clean(header).casefold().replace("i\u0307", "i")  # the Turkish İ folds to i and a second dot
    return "_".join(_WORD.findall(folded))


def field_name(header: str) -> str:
    """Return a column's name in snake case, or the standard field of which it is a usual spelling."""
    return _NAMES.get(snake_case(header).replace("_", ""), snake_case(header))


@dataclass(frozen=True)
class Document:
    id: str
    image: Path
    fields: dict[str, str] = field(repr=False)
    origin: str  # file and row, for messages
    face: Box | None = None
    split: str | None = None
    kind: str | None = None  # the class or design that its layout files it under
    face_files: tuple[Path, ...] = ()


@dataclass
class Reading:
    """The documents that a reader found. Problems stop a run; `image_problems` do where pixels are needed."""

    format: str
    columns: Mapping[str, str] = field(default_factory=dict)  # by field, its column
    kinds: Sequence[str] | None = None  # only the kinds with one of these prefixes are read
    documents: list[Document] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    image_problems: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    image_origins: dict[Path, str] = field(default_factory=dict)  # of the images with a valid header
    headers: set[str] = field(default_factory=set)
    skipped_kinds: Counter[str] = field(default_factory=Counter)
    path: Path = field(default_factory=Path)  # the folder or label file that was read
    encoding: str | None = None  # of the label files, where the user names it
    name_files: bool = False  # in messages; a file's name is often its person's
    fractional_boxes: int = 0
    key: str = "file_name"  # the column by which a table's header and its records are known
    is_header: Callable[[list[str]], bool] | None = None  # for tables that no one column tells

    def image_problem(self, origin: str, image: Path, cause: object) -> None:
        self.image_problems.append(f"{origin}: the image {f'{image} ' if self.name_files else ''}{cause}.")

    def field_name(self, header: str) -> str:
        """Return the field that a column holds, and note that the data has this column."""
        self.headers.add(header)
        return self.meaning(header)

    def meaning(self, header: str) -> str:
        """Return the field that a header would stand for, or `other_FIELD` if `columns` gives that to another."""
        mapped = {snake_case(column): field_name(name) for name, column in self.columns.items()}
        name = field_name(header)
        return mapped.get(snake_case(header), f"other_{name}" if name in mapped.values() else name)

    def require_columns(self, path: Path) -> None:
        for name, column in self.columns.items():
            if snake_case(column) not in map(snake_case, self.headers):
                raise InputError(
                    f"columns.{name}: {path} has no column '{column}'. {suggest(column, self.headers)} "
                    "Write the field first and then the data's column."
                )

    def decode_images(self) -> None:
        for image, cause in find_damaged(list(self.image_origins)).items():
            self.image_problem(self.image_origins[image], image, cause)

    def require_valid(self, images: bool = True) -> None:
        problems = self.problems + self.image_problems if images else self.problems
        if problems:
            noun = "problem" if len(problems) == 1 else "problems"
            raise InputError(
                f"The data has {len(problems)} {noun}:\n{listing(problems)}\n"
                f"Mend or remove those records. {check_command(self.path)} lists them all, with their files."
            )

    def add(
        self,
        origin: str,
        root: Path,
        name: str,
        values: Mapping[str, Any],
        face: Any = None,
        split: str | None = None,
        kind: str | None = None,
        face_files: tuple[Path, ...] = (),
        within: Path | None = None,
    ) -> None:
        """Add the record of the image `name` under `root`, or note what is wrong with it."""
        prefixes = tuple(prefix.casefold() for prefix in self.kinds or [""])
        if not (kind or "").casefold().startswith(prefixes):
            self.skipped_kinds[kind or "no kind"] += 1
            return
        try:
            relative = image_path(root, name, within)
            edges = _parse_box(face)
        except ValueError as error:
            self.problems.append(f"{origin}: {error}")
            return
        image = root / relative
        try:
            size = image_size(image)
        except ValueError as error:
            self.image_problem(origin, image, error)
            size = None
        else:
            self.image_origins[image] = origin
        box = self._in_pixels(origin, edges, size) if edges else None
        id_ = unicodedata.normalize("NFC", posixpath.normpath(Path(split or "", relative).as_posix()))
        self.documents.append(Document(id_, image, text_values(values), origin, box, split, kind, face_files))

    def _in_pixels(self, origin: str, edges: Sequence[float], size: tuple[int, int] | None) -> Box | None:
        if max(edges) < 1.5:  # no face is one pixel, and a detector's fraction may pass 1 a little
            if size is None:
                return None
            self.fractional_boxes += 1
            edges = [edge * side for edge, side in zip(edges, size * 2, strict=True)]
        left, top, right, bottom = map(round, edges)
        if right <= left or bottom <= top:
            self.problems.append(f"{origin}: the face box is empty. Give {_EDGES}.")
        elif size and (left >= size[0] or top >= size[1] or min(right, bottom) <= 0):
            self.image_problems.append(f"{origin}: the face box lies outside the {size[0]}×{size[1]} image.")
        return left, top, right, bottom


def image_path(root: Path, name: str, within: Path | None = None) -> Path:
    """Return a path from a data file, relative to `root`, in the Unicode form that the disk has it in.

    Neither it nor a link on its way may leave the folder `within`, which is `root` by default.
    """
    within = within or root
    name = name.strip().replace("\\", "/")
    full = os.path.normpath(root / name)
    if not Path(full).is_relative_to(os.path.normpath(within)) or "\0" in name or re.match(r"\w+:/", name):
        raise ValueError(f"the image path leads outside {within}. Make it relative to {root}.")
    relative = os.path.relpath(full, root)
    forms = [relative, *(unicodedata.normalize(form, relative) for form in ("NFC", "NFD"))]
    # Unlike Path.exists, this does not raise on a name that is too long.
    relative = next((form for form in forms if os.path.exists(root / form)), relative)  # noqa: PTH110
    target = Path(os.path.realpath(root / relative))
    if not any(target.is_relative_to(folder) for folder in _allowed_folders(within)):
        raise ValueError(f"the image path leads outside {within} through a link. Put the image itself there.")
    return Path(relative)


@lru_cache(maxsize=64)
def _allowed_folders(folder: Path) -> list[Path]:
    real = folder.resolve()
    # In Hugging Face's cache, every file of a snapshot is a link into the blobs beside the snapshots.
    return [real, *(parent.parent / "blobs" for parent in real.parents if parent.name == "snapshots")]


def _parse_box(value: Any) -> list[float] | None:
    text = as_text(value)
    if not text and not isinstance(value, dict):
        return None
    try:
        left, top, right, bottom = edges = [float(part) for part in re.findall(r"[^\s,;\[\]()]+", text)]
        if not all(abs(edge) < 2**31 for edge in edges):  # also infinity and NaN
            raise ValueError
    except ValueError:
        raise ValueError(f"the face box must be four numbers: {_EDGES}.") from None
    if right <= left or bottom <= top:
        raise ValueError(f"the face box is empty. Give {_EDGES}.")
    return edges
