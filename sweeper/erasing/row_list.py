"""`rows.csv`: where the rows stand that the user must delete."""

import csv
import io
from collections.abc import Mapping, Sequence

from analysis.formats import spreadsheet_text

ROWS = "rows.csv"


def row_list(left_out: Mapping[str, Sequence[tuple[str, str, bool]]]) -> bytes:
    """`left_out` has, by id, each row's file and place, and whether it is surely theirs."""
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(["person", "file", "place", "match"])
    for id_, rows in left_out.items():
        for file, place, is_sure in rows:
            writer.writerow(map(spreadsheet_text, [id_, file, place, "sure" if is_sure else "unsure"]))
    return table.getvalue().encode(errors="backslashreplace")  # a file's name need not be UTF-8
