"""Whether the given data is all that the model was trained on.

A model that is trained again on a part of it keeps the utility floor all the same, since utility is measured on
that very part. So no test shows what it has lost, and only these signs can.
"""

from pathlib import Path
from typing import NamedTuple

from sweeper.erasing.trainer_record import TrainerRecord
from trainables.benchmarks.erase.ledger import Extent, Ledger
from trainables.benchmarks.erase.task import RowCounts

_SLACK = 0.02  # of the rows: a trainer's figures are rounded, and an unsure row may change sides
_WITHOUT_ROWS = 0.05  # of the table's people


class Coverage(NamedTuple):
    extent: Extent
    doubt: str | None = None  # what suggests that rows are missing


def coverage_of(counts: RowCounts, ledger: Ledger, is_said_whole: bool) -> Coverage:
    """`ledger` ends with the request at hand."""
    last = next(reversed(ledger.requests[:-1]), None)
    if last and last.clear_rows and _lacks_some(counts, last.clear_rows):
        return Coverage(
            "part", f"it has {counts.given:,} rows, and request {last.number} left {last.clear_rows:,}"
        )
    if is_said_whole or (last and (last.kind == "retrained" or last.data == "whole")):
        return Coverage("whole")
    if last and last.data == "part":
        return Coverage("part", f"request {last.number} had only a part")
    if not last:
        record = TrainerRecord.read(Path(ledger.first_model))
        if (rows := record.rows or record.least_rows) and _lacks_some(counts, rows):
            return Coverage(
                "part", f"it has {counts.given:,} rows, and the trainer has recorded {rows:,} or more"
            )
        if record.rows and record.rows >= (1 - _SLACK) * counts.given:
            return Coverage("whole")
    if counts.people_without_rows > _WITHOUT_ROWS * counts.people:
        lacking = f"{counts.people_without_rows:,} of the table's {counts.people:,} people"
        return Coverage("unknown", f"it has no row on {lacking}")
    return Coverage("unknown")


def _lacks_some(counts: RowCounts, expected: int) -> bool:
    return counts.given < (1 - _SLACK) * expected
