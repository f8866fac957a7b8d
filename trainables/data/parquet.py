"""Reads the rows of a Parquet file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainables.data.json_tables import Row
from trainables.data.text import MAX_TEXT_BYTES, Number, json_values
from trainables.data.workbooks import MAX_CELLS
from trainables.errors import InputError

_TEXTS = ("content", "value", "answer", "response", "output", "completion")
_PART_KEYS = {"type", "text", "image", "role"}


class Struct(dict[str, Any]):
    """An object that has the keys of all others in its column, with null for those that it lacked."""


def parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        metadata = pq.read_metadata(path)
        size = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
        if size > MAX_TEXT_BYTES:
            raise InputError(f"{path} unpacks to more than the limit of {MAX_TEXT_BYTES // 2**20:,} MB.")
        if metadata.num_rows * metadata.num_columns > MAX_CELLS:
            raise InputError(f"{path} has more than the limit of {MAX_CELLS:,} cells.")
        table = pq.read_table(path)
        rows = table.to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None
    shapes = {column.name: _shape(column.type) for column in table.schema}
    for number, row in enumerate(rows, 1):
        yield f"{path}, row {number}", {name: _value(name, cell, shapes[name]) for name, cell in row.items()}


def _shape(kind: Any) -> Any:
    """Return an Arrow type as a list or a dict of shapes, "json", "map", or None for a plain value."""
    import pyarrow as pa

    if isinstance(kind, pa.JsonType):
        return "json"
    if pa.types.is_map(kind):
        return "map"
    if pa.types.is_struct(kind):
        return {each.name: _shape(each.type) for each in kind}
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return [_shape(kind.value_type)]
    return None


def _value(key: str, cell: Any, shape: Any) -> Any:
    """Return a cell as JSON Lines would have it. `datasets` stores as JSON what differs from row to row."""
    if cell is None or shape is None:
        return cell
    if isinstance(shape, list):
        return [_value("", item, shape[0]) for item in cell]
    if isinstance(shape, dict):
        return Struct((name, _value(name, item, shape[name])) for name, item in cell.items())
    if shape == "map":
        return {str(name): item for name, item in cell}
    try:
        [(_, value)] = json_values(cell, "a cell", number=Number)
    except (InputError, ValueError):
        return cell
    # A text that is valid JSON, as many answers are, is stored without quotes around it.
    return cell if key in _TEXTS and not _is_content(value) else value


def _is_content(value: Any) -> bool:
    parts = value if isinstance(value, list) else [value]
    has_parts = any(isinstance(part, dict) and part.keys() & _PART_KEYS for part in parts)
    is_answer = (
        isinstance(value, dict) and value.keys() - _PART_KEYS
    )  # such as {"type": "passport", "name": ...}
    return value is None or isinstance(value, str) or (has_parts and not is_answer)
