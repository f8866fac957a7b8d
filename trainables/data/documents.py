"""A labelled document, and the rules that every reader of documents shares."""

import os
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainables.data.pictures import Box, damaged, image_size
from trainables.data.text import clean
from trainables.errors import InputError, listing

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


def field_name(header: str) -> str:
    """A column's name in snake case, with the usual spellings of the standard fields made one."""
    parts = re.findall(r"[^\W_]+", clean(header).casefold())
    return _NAMES.get("".join(parts), "_".join(parts))


@dataclass(frozen=True)
class Document:
    id: str
    image: Path
    fields: dict[str, str] = field(repr=False)
    origin: str  # file and row, for messages
    face: Box | None = None
    split: str | None = None


@dataclass
class Reading:
    """What a reader found. Problems stop a run; `image_problems` matter only where the pixels are needed."""

    format: str
    documents: list[Document] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    image_problems: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    opened: dict[Path, str] = field(default_factory=dict)  # images with a sound header, and their records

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
    ) -> None:
        """Add the record of the image `name` under `root`, or note what is wrong with it."""
        try:
            relative, box = image_path(root, name), _box(face)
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
        identifier = unicodedata.normalize("NFC", f"{split}/" * bool(split) + relative.as_posix())
        self.documents.append(Document(identifier, image, fields, origin, box, split))


def image_path(root: Path, name: str) -> Path:
    """A path from a data file, relative to `root`, in the Unicode form that the disk has it in."""
    relative = Path(os.path.normpath(name.strip().replace("\\", "/")))
    if relative.is_absolute() and relative.is_relative_to(root):
        relative = relative.relative_to(root)
    if relative.is_absolute() or relative.parts[:1] == ("..",) or "\0" in name:
        raise ValueError(f"the image path leads outside {root}. Make it relative to that folder.")
    forms = [Path(unicodedata.normalize(form, str(relative))) for form in ("NFC", "NFD")]
    # Unlike Path.exists, this does not raise on a name that is too long.
    return next((form for form in forms if os.path.exists(root / form)), relative)  # noqa: PTH110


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
