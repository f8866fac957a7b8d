"""Parquet folders with images in their cells, as `datasets` saves them. An image stays there until it is needed."""

import hashlib
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from trainables.data.documents import snake_case
from trainables.data.pictures import MAX_PIXELS, Picture, read_image
from trainables.errors import InputError

_ROWS_PER_BATCH = 16
_SHARD = re.compile(r"(train|test|validation|data)(-\d+-of-\d+(-[0-9a-f]+)?)?\.parquet")


@dataclass(frozen=True)
class Embedded(Picture):
    """An image in a cell of the Parquet file at `path`."""

    cell: tuple[int, str, int] = field(default=(0, "", 0), compare=False)  # row, column, index in the cell

    def source(self) -> Image.Image:
        import pyarrow.parquet as pq

        row, column, index = self.cell
        with pq.ParquetFile(self.path) as file:
            group = 0
            while row >= (count := file.metadata.row_group(group).num_rows):
                row -= count
                group += 1
            images = as_list(file.read_row_group(group, [column])[column][row].as_py())
        return read_image(
            f"{self.path and self.path.parent}, row {self.cell[0] + 1}",
            io.BytesIO(_image_bytes(images[index])),
        )


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _image_bytes(image: Any) -> bytes:
    data = image.get("bytes") if isinstance(image, dict) else image
    if not isinstance(data, bytes) or not data:
        raise ValueError("an image has no bytes. Save the data set with its images embedded.")
    return data


def embedded_pictures(file: Path, number: int, raw: dict[str, Any], decode: bool) -> Iterator[Picture]:
    """Yield the images of one of `folder_rows`. A damaged one raises ValueError."""
    for column in (name for name in raw if snake_case(name) in ("image", "images")):
        for index, data in enumerate(map(_image_bytes, as_list(raw[column]))):
            try:
                with Image.open(io.BytesIO(data)) as image:
                    if image.width * image.height > MAX_PIXELS:
                        raise Image.DecompressionBombError
                    if decode:
                        image.load()
            except (OSError, SyntaxError, Image.DecompressionBombError):
                raise ValueError(f"its image is damaged, or has more than {MAX_PIXELS:,} pixels.") from None
            yield Embedded(hashlib.sha256(data).hexdigest()[:16], file, cell=(number, column, index))


def folder_rows(folder: Path, problems: list[str]) -> Iterator[tuple[str, Path, int, dict[str, Any]]]:
    """Yield each row's place in words, its file, its index there and its cells. A damaged file joins `problems`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    files = sorted(file for file in folder.rglob("[!.]*.parquet") if file.is_file())
    if not files:
        raise InputError(f"{folder} holds no Parquet file.")
    for position, file in enumerate(files, 1):
        # Any name but a shard's may be a person's.
        shown = file if _SHARD.fullmatch(file.name) else f"{folder}, file {position}"
        try:
            with pq.ParquetFile(file) as opened:
                rows = (row for batch in opened.iter_batches(_ROWS_PER_BATCH) for row in batch.to_pylist())
                for number, cells in enumerate(rows):
                    yield f"{shown}, row {number + 1}", file.absolute(), number, cells
        except (OSError, pa.ArrowException):
            problems.append(
                f"{shown} is no whole Parquet file. If it is a Git LFS pointer, run `git lfs pull`."
            )
