"""A labelled document, and the rules that every reader of documents shares."""

import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

from trainables.data.pictures import Box, damaged, image_size
from trainables.data.text import clean
from trainables.errors import InputError, listing, suggest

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


@lru_cache(maxsize=2**12)
def _folded(header: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", clean(header).casefold()))


def field_name(header: str) -> str:
    """A column's name in snake case, with the usual spellings of the standard fields made one."""
    return _NAMES.get(_folded(header).replace("_", ""), _folded(header))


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
    """What a reader found. Problems stop a run; `image_problems` matter only where the pixels are needed."""

    STANDARD_FIELDS: ClassVar = _SPELLINGS.keys() - {"file_name", "face_box"}

    format: str
    columns: Mapping[str, str] = field(default_factory=dict)  # by field, its column
    kinds: Sequence[str] | None = None  # the starts of the kinds that are read
    documents: list[Document] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    image_problems: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    opened: dict[Path, str] = field(default_factory=dict)  # images with a sound header, and their records
    headers: set[str] = field(default_factory=set)
    other_kinds: Counter[str] = field(default_factory=Counter)

    def field_name(self, header: str) -> str:
        """The field that a column holds. One whose field the mapping gives to another column is set aside."""
        self.headers.add(header)
        if not self.columns:
            return field_name(header)
        mapped = {_folded(column): field_name(name) for name, column in self.columns.items()}
        name = field_name(header)
        return mapped.get(_folded(header), f"other_{name}" if name in mapped.values() else name)

    def require_columns(self, path: Path) -> None:
        for name, column in self.columns.items():
            if _folded(column) not in map(_folded, self.headers):
                raise InputError(
                    f"columns.{name}: {path} has no column '{column}'. {suggest(column, self.headers)} "
                    "Write the field first and then the data's column."
                )

    def decode_images(self) -> None:
        for image, cause in damaged(list(self.opened)).items():
            self.image_problems.append(f"{self.opened[image]}: the image {image} {cause}.")

    def require_sound(self, images: bool = True) -> None:
        if problems := self.problems + (self.image_problems if images else []):
            raise InputError(
                f"The data has {len(problems)} problem{'s' * (len(problems) > 1)}:\n{listing(problems)}\n"
                "Mend or remove those records. `sweeper data check` lists them all."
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
        if self.kinds and not (kind or "").casefold().startswith(
            tuple(start.casefold() for start in self.kinds)
        ):
            self.other_kinds[kind or "no kind"] += 1
            return
        try:
            relative, box = image_path(root, name, within), _box(face)
        except ValueError as error:
            self.problems.append(f"{origin}: {error}")
            return
        image = root / relative
        try:
            width, height = image_size(image)
        except ValueError as error:
            self.image_problems.append(f"{origin}: the image {image} {error}.")
        else:
            self.opened[image] = origin
            if box and (box[0] >= width or box[1] >= height or min(box[2:]) <= 0):
                self.image_problems.append(f"{origin}: the face box lies outside the {width}×{height} image.")
        fields = {name: text for name, value in values.items() if (text := as_text(value))}
        identifier = unicodedata.normalize(
            "NFC", posixpath.normpath(f"{split}/" * bool(split) + relative.as_posix())
        )
        self.documents.append(Document(identifier, image, fields, origin, box, split, kind, face_files))


def image_path(root: Path, name: str, within: Path | None = None) -> Path:
    """A path from a data file, relative to `root`, in the Unicode form that the disk has it in.

    Neither it nor a link on its way may leave the folder `within`, which is `root` by default.
    """
    within, name = within or root, name.strip().replace("\\", "/")
    full = os.path.normpath(root / name)
    if not Path(full).is_relative_to(os.path.normpath(within)) or "\0" in name or re.match(r"\w+:/", name):
        raise ValueError(f"the image path leads outside {within}. Make it relative to {root}.")
    relative = os.path.relpath(full, root)
    forms = [relative, *(unicodedata.normalize(form, relative) for form in ("NFC", "NFD"))]
    # Unlike Path.exists, this does not raise on a name that is too long.
    relative = next((form for form in forms if os.path.exists(root / form)), relative)  # noqa: PTH110
    if not any(Path(os.path.realpath(root / relative)).is_relative_to(home) for home in _real_homes(within)):
        raise ValueError(f"the image path leads outside {within} through a link. Put the image itself there.")
    return Path(relative)


@lru_cache(maxsize=64)
def _real_homes(folder: Path) -> list[Path]:
    real = folder.resolve()
    # In Hugging Face's cache, every file of a snapshot is a link into the blobs beside the snapshots.
    return [real, *(parent.parent / "blobs" for parent in real.parents if parent.name == "snapshots")]


def as_text(value: Any) -> str:
    """A label as one line of text, or nothing for null and for structures."""
    if isinstance(value, list):
        return clean(" ".join(as_text(part) for part in value))
    if value is None or isinstance(value, dict | bytes) or value != value:  # NaN is Parquet's other null
        return ""
    if isinstance(value, float) and value.is_integer():  # pandas stores a column of integers with gaps so
        return str(int(value))
    return clean(str(value))


def _box(value: Any) -> Box | None:
    if not (text := as_text(value)) and not isinstance(value, dict):
        return None
    try:
        left, top, right, bottom = (round(float(part)) for part in re.findall(r"[^\s,;\[\]()]+", text))
    except (ValueError, OverflowError):
        raise ValueError(
            "the face box must be four numbers: left, top, right and bottom, in pixels."
        ) from None
    if right <= left or bottom <= top:
        raise ValueError("the face box is empty. Give left, top, right and bottom, in pixels.")
    return left, top, right, bottom
