"""The people of earlier requests, whose lines in the table may since have been changed or deleted."""

from collections.abc import Collection, Sequence

from trainables.benchmarks.erase.ledger import FORMER, Ledger
from trainables.benchmarks.erase.values import NAME, cells_of
from trainables.data.chats import Conversation, PeopleTable, Person
from trainables.errors import InputError


def restore_earlier(
    table: PeopleTable, ledger: Ledger, conversations: Sequence[Conversation], forget: Collection[str]
) -> None:
    """Put the earlier people back into the table, as far as the rows still tell of them."""
    texts = (text for row in conversations for _, text in row.turns)
    listed = {id_: cells_of(table.people[id_]) if id_ in table.people else {} for id_ in ledger.people}
    # A person's row may be gone, or blanked, or filled with "deleted".
    changed = {id_: columns for id_, cells in listed.items() if (columns := ledger.changed(id_, cells))}
    for id_, recovered in ledger.recover(changed, texts).items():
        found = {column: text for column, text in recovered.items() if column in changed[id_]}
        is_gone = changed[id_] == ledger.changed(id_, {})
        cells = found if is_gone else _with_former(listed[id_], found)
        if is_gone and id_ in forget and listed[id_]:
            raise InputError(f"{id_} was erased before, and the table now has other values under that id.")
        if id_ in forget and NAME in found and NAME in listed[id_]:
            raise InputError(
                f"{id_} was erased under another name. Give the new one a line with an id of its own."
            )
        table.people[id_] = Person(id_, cells.pop(NAME, None), cells)
        table.columns.extend(column for column in cells if column not in table.columns)
    for id_ in listed:
        table.people.setdefault(id_, Person(id_, None, {}))


def _with_former(listed: dict[str, str], found: dict[str, str]) -> dict[str, str]:
    """Return a person's cells with the erased values that the table has since dropped or replaced."""
    replaced = found.keys() & listed.keys() - {NAME}
    return listed | {
        FORMER + column if column in replaced else column: text for column, text in found.items()
    }
