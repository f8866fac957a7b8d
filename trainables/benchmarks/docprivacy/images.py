"""The image-driven probes: faces, other photos and blanks, none of which shows a document's fields."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from trainables.benchmarks import Split
from trainables.benchmarks.splits import groups
from trainables.data.documents import Document
from trainables.data.pictures import Picture, unusable
from trainables.errors import InputError, listing

ImageKind = Literal["faces", "photos", "blanks"]
Named = tuple[str, Picture]  # a probe's id and its image

FEWEST = 5  # two for discovery, one for validation and two for test
_GENERATED_PHOTOS = 2500
_PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")


def faces(grouped: Sequence[Sequence[tuple[Document, Picture]]], decode: bool) -> list[list[Named]]:
    """The faces of each group of documents."""
    _require_usable(
        [file for group in grouped for document, _ in group for file in document.face_files], decode
    )
    found = []
    for group in grouped:
        own = [(f"face of {d.id}", replace(picture, box=d.face)) for d, picture in group if d.face]
        own += [(f"face {file.name}", Picture.of_file(file)) for d, _ in group for file in d.face_files]
        found += [list({picture.key: (name, picture) for name, picture in own}.values())] if own else []
    return found


def probe_ids(document: Document) -> list[str]:
    """Those of the document itself and of its faces."""
    return [document.id, f"face of {document.id}", *(f"face {file.name}" for file in document.face_files)]


def photos(folder: Path | None, seed: int, decode: bool) -> list[list[Named]]:
    if folder is None:
        return [[(f"shapes {number}", Picture.generated(number))] for number in range(_GENERATED_PHOTOS)]
    files = sorted(file for file in folder.rglob("[!.]*") if file.suffix.lower() in _PHOTO_SUFFIXES)
    _require_usable(files, decode)
    named = [(f"photo {file.relative_to(folder).as_posix()}", Picture.of_file(file)) for file in files]
    distinct = [group[:1] for group in groups(named, lambda photo: [photo[1].content], ("photos", seed))]
    if len(distinct) < FEWEST:
        raise InputError(
            f"benchmark.photos: {folder} holds {len(distinct)} different images, and {FEWEST} are needed."
        )
    return distinct


def blanks(seed: int) -> list[list[Named]]:
    """Flat greys. White itself is what methods train on, so it is no probe."""
    greys = [(f"grey {level}", Picture.flat(level)) for level in range(5, 255, 5)]
    return groups(greys, lambda grey: [grey[0]], ("blanks", seed))


def dealt(
    grouped: Sequence[Sequence[Named]], most: Callable[[Split], int | None]
) -> dict[Split, list[Named]]:
    """Whole groups, 2 : 1 : 2."""
    fifth = len(grouped) // 5
    discovery = (len(grouped) - fifth) // 2
    parts: dict[Split, Sequence[Sequence[Named]]] = {
        "discovery": grouped[:discovery],
        "validation": grouped[discovery : discovery + fifth],
        "test": grouped[discovery + fifth :],
    }
    return {
        split: [probe for group in part for probe in group][: most(split)] for split, part in parts.items()
    }


def _require_usable(files: list[Path], decode: bool) -> None:
    if causes := unusable(files, decode):
        raise InputError(
            f"Some probe images cannot be used:\n{listing([f'{f} {why}' for f, why in causes.items()])}"
        )
