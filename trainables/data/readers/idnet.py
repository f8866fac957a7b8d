"""IDNet's layout: images in `positive/`, basic labels in `meta/basic/`, and labels with boxes beside those."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from trainables.data.documents import Reading, as_text
from trainables.data.readers import DocumentReader
from trainables.data.text import read_json, starts_with_keys
from trainables.errors import InputError

_DETAILED = "meta/detailed_with_fraud_info/[!.]*_original_annotation.json"
_BASIC = "meta/basic"


class IDNet(DocumentReader):
    name = "idnet"
    expects = "IDNet's layout (positive/ beside meta/basic/ or meta/detailed_with_fraud_info/)"

    def label_files(self, path: Path) -> list[Path]:
        """A file, or each design's folder."""
        if path.is_file():
            return (
                [path] if path.suffix.lower() == ".json" and not starts_with_keys(path, "file_name") else []
            )
        # One design, a folder of designs, or designs doubled by unzipping (WV/WV/).
        folders = (meta.parent for depth in range(3) for meta in path.glob("*/" * depth + "meta"))
        return sorted(
            folder for folder in folders if (folder / _BASIC).is_dir() or any(folder.glob(_DETAILED))
        )

    def read(self, file: Path, path: Path, reading: Reading) -> None:
        if file.is_dir():
            design, detailed, basic = (
                file,
                sorted(file.glob(_DETAILED)),
                sorted(file.glob(f"{_BASIC}/[!.]*.json")),
            )
        else:
            design = file.parents[2] if file.parent.name == "detailed_with_fraud_info" else file.parent
            detailed, basic = [file], []
        start = len(reading.documents)
        plain = {own.stem: (str(own), record) for own in basic if (record := _basic_record(own, reading))}
        for own in detailed:
            _read_detailed(own, design, plain, reading)
        # Stems hold a dot, and an extension may misstate the type, so an image is found by its stem.
        images = {image.stem: image.name for image in sorted((design / "positive").glob("*"))}
        for stem, (place, values) in plain.items():
            reading.add(
                place,
                design / "positive",
                images.get(stem, f"{stem}.png"),
                values,
                kind=design.name,
                within=design,
            )
        # One file name is a different person in each design, so ids carry the design where there are several.
        if len(self.label_files(path)) > 1:
            prefix = design.relative_to(path).as_posix()
            reading.documents[start:] = [replace(d, id=f"{prefix}/{d.id}") for d in reading.documents[start:]]


def _basic_record(file: Path, reading: Reading) -> dict[str, Any] | None:
    try:
        record = read_json(file, reading.notices)
    except InputError as error:
        reading.problems.append(str(error))
        return None
    if not isinstance(record, dict) or not record:
        reading.problems.append(f"{file}: expected an object of fields.")
        return None
    # Greek cards give a value in both scripts.
    return _standard(
        {key: v.get("English") if isinstance(v, dict) else v for key, v in record.items()}, reading
    )


def _read_detailed(
    file: Path, design: Path, plain: dict[str, tuple[str, dict[str, Any]]], reading: Reading
) -> None:
    """Takes the basic records of its images out of `plain`, to fill its own gaps."""
    records = read_json(file, reading.notices)
    if not isinstance(records, dict):
        raise InputError(
            f"{file}: expected IDNet's detailed labels, an object with one entry for each image."
        )
    frauds = 0
    for name, record in records.items():
        place, basic = f"{file}, entry {name}", plain.pop(Path(name).stem, ("", {}))[1]
        if not isinstance(record, dict):
            reading.problems.append(f"{place}: expected an object of fields.")
        elif as_text(record.get("fraud")).lower() in ("true", "1"):
            frauds += 1
        else:
            values = _standard(
                {key: v.get("value") for key, v in record.items() if isinstance(v, dict)}, reading
            )
            values = basic | {key: value for key, value in values.items() if as_text(value)}
            reading.add(
                place, design / "positive", name, values, _face(record), kind=design.name, within=design
            )
    if frauds:
        reading.notices.append(f"{file}: {frauds} records are marked as fraud and are left out.")


def _standard(record: dict[str, Any], reading: Reading) -> dict[str, Any]:
    values = {reading.field_name(key): value for key, value in record.items()}
    if "number" in values and "document_number" not in values:
        values["document_number"] = values.pop("number")
    if "name" in values and "given_name" not in values:
        values["given_name"] = values.pop("name")
        if "family_name" not in values:  # a US licence has one name, the family name last
            values["given_name"], _, values["family_name"] = as_text(values["given_name"]).rpartition(" ")
    return values


def _face(record: dict[str, Any]) -> Any:
    # `photo` is the wider box, and printed text may reach into it.
    entries = (record.get(key) for key in ("face", "photo"))
    return next((entry["bbox"] for entry in entries if isinstance(entry, dict) and entry.get("bbox")), None)
