"""Reads the rows of CSV, Excel, JSON and Parquet files."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile
from pathlib import Path

from trainables.data.documents import Reading, UnknownLayout
from trainables.data.json_tables import Row, json_rows
from trainables.data.parquet import parquet_rows
from trainables.data.pictures import looks_like_image
from trainables.data.text import read_text
from trainables.data.workbooks import read_sheets
from trainables.errors import InputError

MAX_CELL_CHARACTERS = 1_000_000
_HEADER_WITHIN = 50  # rows


def read_rows(path: Path, reading: Reading) -> Iterable[Row]:
    """Return a table's rows. The header is the fullest row with the key column, so titles do no harm."""
    if path.suffix.lower() == ".parquet":
        return parquet_rows(path)
    if path.suffix.lower() in (".jsonl", ".json", ".ndjson"):
        return json_rows(path, reading)
    if path.suffix.lower() == ".xlsx":
        return _workbook_rows(path, reading)
    return _csv_rows(path, reading)


def is_row_numbers(cells: Sequence[str]) -> bool:
    """Return whether a column only counts the rows, as pandas' index does, and holds no PINs or the like."""
    if not all(re.fullmatch(r"0|[1-9]\d{0,8}", cell) for cell in cells):
        return False
    return max(map(int, cells), default=0) < 100 + 2 * len(cells)  # rows may have been filtered out


def _header_size(cells: list[str], reading: Reading) -> int:
    """Return how many columns the row would name as the header, or 0 if it cannot be that."""
    if reading.is_header:
        is_header = reading.is_header(cells)
    else:
        is_header = len(cells) > 1 and reading.key in map(reading.meaning, cells)
    # A record may have a cell that says `image`, but it also has its file's name.
    if not is_header or any(map(looks_like_image, cells)):
        return 0
    named = list(dropwhile(lambda cell: not cell.strip(), cells))
    has_index = len(named) < len(cells)  # pandas leaves that column unnamed
    return has_index + sum(bool(cell.strip()) for cell in named)


def _no_header(path: Path, reading: Reading) -> InputError:
    if reading.is_header:
        return UnknownLayout("no header row")
    column, advice = "a file_name column", "set columns: {file_name: NAME}"
    if reading.key != "file_name":
        column, advice = f"the column {reading.key}", "rename it"
    return InputError(
        f"{path} has no header row with {column} and at least one more. "
        f"If that column has another name, {advice}."
    )


def _find_header(path: Path, lines: list[str], reading: Reading) -> tuple[int, str]:
    """Return the index of the header's line, and the delimiter."""
    excel_sep = re.fullmatch(r'"?sep=(.)"?[\s,;]*', lines[0], re.IGNORECASE) if lines else None
    candidates = []
    for index, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in excel_sep[1] if excel_sep else ",;\t|":
            if size := _header_size(next(csv.reader([line[:65536]], delimiter=delimiter), []), reading):
                candidates.append((-size, index, delimiter))
    if not candidates:
        raise _no_header(path, reading)
    return min(candidates)[1:]  # a title row may say "File" too, but has fewer cells


def _csv_rows(path: Path, reading: Reading) -> Iterator[Row]:
    lines = list(io.StringIO(read_text(path, reading.notices, encoding=reading.encoding)))
    skipped, delimiter = _find_header(path, lines, reading)
    advice = f"Quote values that hold '{delimiter}'."
    return _under_header(_csv_cells(path, lines, skipped, delimiter), reading, advice)


def _csv_cells(path: Path, lines: list[str], skipped: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    # Strict, because an unclosed quote would otherwise swallow the rows below it.
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1  # where the next row begins
    former_limit = csv.field_size_limit(MAX_CELL_CHARACTERS)  # of the whole process
    try:
        for cells in reader:
            yield f"{path}, line {line}", cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        cause = f"a quote is not closed or is out of place ({error})"
        if "field limit" in str(error):
            cause = (
                f"a cell is longer than the limit of {MAX_CELL_CHARACTERS:,} characters, or its quote is open"
            )
        raise InputError(f"{path}, line {line}: {cause}.") from None
    finally:
        csv.field_size_limit(former_limit)


def _workbook_rows(path: Path, reading: Reading) -> Iterator[Row]:
    tables = []
    unread = []
    for number, rows in enumerate(read_sheets(path, reading.notices), 1):
        sizes = [_header_size(cells, reading) for cells in rows[:_HEADER_WITHIN]]
        if any(sizes):
            start = sizes.index(max(sizes))
            width = len(rows[start])  # a workbook does not store the empty cells that end a row
            tables.append(
                [
                    (f"{path}, sheet {number}, row {row}", cells + [""] * (width - len(cells)))
                    for row, cells in enumerate(rows[start:], start + 1)
                    if any(cells)
                ]
            )
        elif any(map(any, rows)):
            unread.append(f"{path}, sheet {number} has no known header row, and is not read.")
    if not tables:
        raise _no_header(path, reading)
    reading.notices += unread
    if len(tables) > 1:
        header = "known header row" if reading.is_header else f"{reading.key} column"
        reading.notices.append(f"{path}: {len(tables)} sheets have a {header}, and all are read.")
    for table in tables:
        yield from _under_header(iter(table), reading, "Give each column a name.")


def _under_header(rows: Iterator[tuple[str, list[str]]], reading: Reading, advice: str) -> Iterator[Row]:
    """Yield the rows after the first, which is the header. `advice` is for a row with too many cells."""
    place, cells = next(rows)
    header = [cell.strip() for cell in cells]
    for name, count in Counter(filter(None, header)).items():
        if count > 1:
            raise InputError(f"{place}: the column '{name}' stands twice. Rename one.")
    reading.headers.update(filter(None, header))
    width = max(index for index, name in enumerate(header) if name) + 1
    names = header
    if not all(header[:width]):
        records = [(at, cells) for at, cells in rows if [cell.strip() for cell in cells] != header]
        names = _with_names(place, header[:width], [cells for _, cells in records], reading)
        rows = iter(records)
    for place, cells in rows:
        stripped = [cell.strip() for cell in cells]
        if not any(stripped) or stripped == header:
            continue
        if any(stripped[width:]):
            reading.problems.append(f"{place}: more cells than columns. {advice}")
            continue
        if len(cells) < width:
            reading.notices.append(
                f"{place}: fewer cells than columns. Check that no value has moved to the left."
            )
        yield place, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _with_names(place: str, header: list[str], rows: list[list[str]], reading: Reading) -> list[str]:
    """Return the header with a name for each column that has values and none."""
    names = list(header)
    for index in (index for index, name in enumerate(header) if not name):
        values = [cells[index].strip() for cells in rows if index < len(cells) and cells[index].strip()]
        if not values:
            continue
        if index == 0 and is_row_numbers(values):
            reading.notices.append(f"{place}: column 1 has no name and counts the rows, so it is not read.")
            continue
        names[index] = f"column_{index + 1}"
        if names[index] in header:
            raise InputError(f"{place}: column {index + 1} has values and no name. Give it one.")
        reading.notices.append(f"{place}: column {index + 1} has no name, so it is read as {names[index]}.")
    return names
