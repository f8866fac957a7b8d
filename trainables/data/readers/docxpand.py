"""DocXPand-25k: one large label file with an entry for each side of each document."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainables.data.documents import Reading, as_text, image_path
from trainables.data.readers import DocumentReader
from trainables.data.text import json_list_under, read_text, starts_with_keys

_FACES = ("photo", "ghost")


class DocXPand(DocumentReader):
    name = "docxpand"
    expects = "DocXPand's layout (labels/*.json beside documents/ or images/)"

    def label_files(self, path: Path) -> list[Path]:
        found = (
            [path]
            if path.is_file()
            else [file for top in ("", "*/") for file in path.glob(f"{top}labels/[!.]*.json")]
        )
        return sorted(file for file in found if starts_with_keys(file, "__class__", "documents"))

    def read(self, file: Path, path: Path, reading: Reading) -> None:
        root = file.parents[1] if file.parent.name == "labels" else file.parent
        images = next(
            (root / name for name in ("documents", "images") if (root / name).is_dir()), root / "documents"
        )
        sides: dict[str, list[tuple[bool, str, str, dict[str, str], list[str]]]] = {}
        for number, entry in enumerate(
            json_list_under(read_text(file, reading.notices), "documents", file), 1
        ):
            place = f"{file}, document {number}"
            try:
                document, _, side = entry["_id"].rpartition("-")
                fields = dict(_fields(entry["annotations"][0]["fields"]))
                texts = {
                    reading.field_name(n): _joined(f.get("value")) for n, f in fields.items() if "value" in f
                }
                faces = [fields[n]["filename"] for n in _FACES if fields.get(n, {}).get("filename")]
                key = document if side in ("front", "back") else entry["_id"]
                sides.setdefault(key, []).append(
                    (side == "back", place, as_text(entry["filename"]), texts, faces)
                )
            except (KeyError, IndexError, TypeError, AttributeError):
                reading.problems.append(
                    f"{place}: expected _id, filename, and annotations[0].fields by side."
                )
        from_backs = lost_faces = 0
        for own in sides.values():
            own.sort(key=lambda side: side[0])
            _, place, name, front, _ = own[0]
            values = {key: value for side in reversed(own) for key, value in side[3].items() if value}
            from_backs += any(not front.get(key) for key in values.keys() & reading.STANDARD_FIELDS)
            kind = name.replace("\\", "/").partition("/")[0]
            crops = [crop for side in own for face in side[4] if (crop := _crop(root / "fields", kind, face))]
            reading.add(place, images, name, values, kind=kind, face_files=tuple(crops), within=root)
            lost_faces += sum(len(side[4]) for side in own) - len(crops)
        if lost_faces:
            reading.notices.append(
                f"{lost_faces} face crops are not under {root / 'fields'}, and give no probes."
            )
        if from_backs:
            reading.notices.append(
                f"{file}: {from_backs} documents have a field on their back alone. Their image is the front."
            )


def _fields(by_side: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    return (
        (name, field) for side in by_side.values() for name, field in side.items() if isinstance(field, dict)
    )


def _joined(value: Any) -> str:
    """A line that ends in a hyphen runs on without a space."""
    lines = filter(None, map(as_text, value if isinstance(value, list) else [value]))
    return "".join(line if line.endswith("-") else f"{line} " for line in lines).rstrip(", ")


def _crop(folder: Path, kind: str, name: str) -> Path | None:
    for relative in (name, f"{kind}/{Path(name).name}"):
        try:
            if os.path.isfile(path := folder / image_path(folder, relative, folder.parent)):  # noqa: PTH113
                return path
        except ValueError:
            continue
    return None
