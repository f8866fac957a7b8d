"""`rows.csv`: where the rows stand that the user must delete."""

import csv
import io
from collections.abc import Mapping, Sequence

from analysis.formats import spreadsheet_text
from trainables.benchmarks.erase.rows import LeftOut

ROWS = "rows.csv"


def row_list(left_out: Mapping[str, Sequence[LeftOut]]) -> bytes:
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(["person", "file", "place", "match", "also_about"])
    for id_, rows in left_out.items():
        for row in rows:
            match = "sure" if row.is_sure else "unsure"
            writer.writerow(map(spreadsheet_text, [id_, row.file, row.place, match, ";".join(row.others)]))
    return table.getvalue().encode(errors="backslashreplace")  # a file's name need not be UTF-8
