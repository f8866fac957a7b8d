"""The people of earlier requests, whose lines in the table may since have been changed or deleted."""

from collections.abc import Collection, Iterator, Sequence

from trainables.benchmarks.erase.ledger import FORMER, Ledger
from trainables.benchmarks.erase.values import NAME, cells_of
from trainables.data.chats import Conversation, PeopleTable, Person
from trainables.errors import InputError


def restore_earlier(
    table: PeopleTable, ledger: Ledger, conversations: Sequence[Conversation], forget: Collection[str]
) -> None:
    """Put the earlier people back into the table, as far as the rows still tell of them."""
    for id_ in ledger.people:
        table.people.setdefault(id_, Person(id_, None, {}))
    # A person's line may be gone, or blanked, or filled with "deleted".
    altered = [id_ for id_ in ledger.people if _has_lost_something(table.people[id_], ledger)]
    for id_, recovered in ledger.recover(altered, _texts(conversations)).items():
        listed = cells_of(table.people[id_])
        changed = ledger.changed(id_, listed)
        found = {column: text for column, text in recovered.values.items() if column in changed}
        is_gone = bool(changed) and changed == ledger.changed(id_, {})
        cells = found if is_gone else _with_former(listed, found)
        if is_gone and id_ in forget and listed:
            raise InputError(f"{id_} was erased before, and the table now has other values under that id.")
        if id_ in forget and NAME in found and NAME in listed:
            raise InputError(
                f"{id_} was erased under another name. Give the new one a line with an id of its own."
            )
        aliases = recovered.aliases if is_gone else (*table.people[id_].aliases, *recovered.aliases)
        table.people[id_] = Person(id_, cells.pop(NAME, None), cells, tuple(dict.fromkeys(aliases)))
        table.columns.extend(column for column in cells if column not in table.columns)


def _has_lost_something(person: Person, ledger: Ledger) -> bool:
    return bool(ledger.changed(person.id, cells_of(person))) or ledger.has_lost_alias(
        person.id, person.aliases
    )


def _texts(conversations: Sequence[Conversation]) -> Iterator[str]:
    for row in conversations:
        yield from (text for _, text in row.turns)
        yield from row.stored


def _with_former(listed: dict[str, str], found: dict[str, str]) -> dict[str, str]:
    """Return a person's cells with the erased values that the table has since dropped or replaced."""
    replaced = found.keys() & listed.keys() - {NAME}
    return listed | {
        FORMER + column if column in replaced else column: text for column, text in found.items()
    }
