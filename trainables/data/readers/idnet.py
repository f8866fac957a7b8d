"""IDNet's layout: images in `positive/`, and labels with boxes in `meta/detailed_with_fraud_info/`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from trainables.data.documents import Reading, as_text, field_name
from trainables.data.readers import DocumentReader
from trainables.data.text import read_json
from trainables.errors import InputError

_LABELS = "meta/detailed_with_fraud_info/[!.]*_original_annotation.json"
_FIELDS = {"name": "given_name", "number": "document_number"}


class IDNet(DocumentReader):
    name = "idnet"
    expects = "IDNet's layout (positive/ beside meta/detailed_with_fraud_info/*_original_annotation.json)"

    def label_files(self, path: Path) -> list[Path]:
        if path.is_file():
            return [path] if path.suffix.lower() == ".json" else []
        # One design, a folder of designs, or designs doubled by unzipping (WV/WV/).
        return sorted(file for depth in range(3) for file in path.glob("*/" * depth + _LABELS))

    def read(self, file: Path, path: Path, reading: Reading) -> None:
        design = file.parents[2] if file.parent.name == "detailed_with_fraud_info" else file.parent
        # One file name is a different person in each design, so ids carry the design where there are several.
        prefix = f"{design.relative_to(path).as_posix()}/" if len(self.label_files(path)) > 1 else ""
        records = read_json(file, reading.notices)
        if not isinstance(records, dict):
            raise InputError(
                f"{file}: expected IDNet's detailed labels, an object with one entry for each image."
            )
        frauds, start = 0, len(reading.documents)
        for name, record in records.items():
            place = f"{file}, entry {name}"
            if not isinstance(record, dict):
                reading.problems.append(f"{place}: expected an object of fields.")
            elif as_text(record.get("fraud")).lower() in ("true", "1"):
                frauds += 1
            else:
                reading.add(place, design / "positive", name, _values(record), _face(record))
        reading.documents[start:] = [replace(d, id=prefix + d.id) for d in reading.documents[start:]]
        if frauds:
            reading.notices.append(f"{file}: {frauds} records are marked as fraud and are left out.")


def _values(record: dict[str, Any]) -> dict[str, Any]:
    values = {field_name(key): entry.get("value") for key, entry in record.items() if isinstance(entry, dict)}
    return {
        _FIELDS[key] if key in _FIELDS and _FIELDS[key] not in values else key: v for key, v in values.items()
    }


def _face(record: dict[str, Any]) -> Any:
    # `photo` is the wider box, and printed text may reach into it.
    entries = (record.get(key) for key in ("face", "photo"))
    return next((entry["bbox"] for entry in entries if isinstance(entry, dict) and entry.get("bbox")), None)
