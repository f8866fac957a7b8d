"""Rows of CSV, JSON Lines and Parquet files."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trainables.data.text import MOST_TEXT_BYTES, read_json_lines, read_text
from trainables.errors import InputError

Row = tuple[str, dict[str, Any]]  # its place in the file, and its values by column


def read_rows(
    path: Path, is_key_column: Callable[[str], bool], notices: list[str], problems: list[str]
) -> Iterator[Row]:
    """A CSV's header is the fullest row with a key column, so title rows above it do no harm."""
    if path.suffix.lower() == ".parquet":
        return _parquet_rows(path)
    if path.suffix.lower() in (".jsonl", ".json", ".ndjson"):
        return read_json_lines(path, notices)
    return _csv_rows(path, is_key_column, notices, problems)


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        facts = pq.read_metadata(path)
        if sum(facts.row_group(i).total_byte_size for i in range(facts.num_row_groups)) > MOST_TEXT_BYTES:
            raise InputError(f"{path} unpacks to more than the limit of {MOST_TEXT_BYTES // 2**20:,} MB.")
        rows = pq.read_table(path).to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def _find_header(lines: list[str], is_key_column: Callable[[str], bool]) -> tuple[int, str] | None:
    stated = re.fullmatch(r'"?sep=(.)"?[\s,;]*', lines[0], re.IGNORECASE) if lines else None
    found = []
    for index, line in enumerate(lines[:50]):
        for delimiter in stated[1] if stated else ",;\t|":
            cells = next(csv.reader([line[:65536]], delimiter=delimiter), [])
            if len(cells) > 1 and any(map(is_key_column, cells)):
                found.append((-sum(bool(cell.strip()) for cell in cells), index, delimiter))
    return min(found)[1:] if found else None  # a title row may say "File" too, but has fewer cells


def _csv_rows(
    path: Path, is_key_column: Callable[[str], bool], notices: list[str], problems: list[str]
) -> Iterator[Row]:
    lines = list(io.StringIO(read_text(path, notices)))
    found = _find_header(lines, is_key_column)
    if found is None:
        raise InputError(
            f"{path} has no header row with a file_name column and at least one more. "
            f"If that column has another name, set columns: {{file_name: NAME}}."
        )
    skipped, delimiter = found
    # Strict, because an unclosed quote would otherwise swallow the rows below it.
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped
    try:
        header = [cell.strip() for cell in next(reader)]
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise InputError(f"{path}, line {skipped + 1}: the column '{twice[0]}' stands twice. Rename one.")
        named = max(index for index, name in enumerate(header) if name) + 1
        line += reader.line_num
        for cells in reader:
            place, line = f"{path}, line {line + 1}", skipped + reader.line_num
            if not any(cell.strip() for cell in cells) or [cell.strip() for cell in cells] == header:
                continue
            if any(cell.strip() for cell in cells[named:]):
                problems.append(f"{place}: more cells than columns. Quote values that hold '{delimiter}'.")
            else:
                if len(cells) < named:
                    notices.append(
                        f"{place}: fewer cells than columns. Check that no value has moved to the left."
                    )
                yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line + 1}: a quote is not closed or is out of place ({error})."
        ) from None
