"""What the names and values in one row say of whose it is."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from trainables.data.chats import Conversation, PeopleTable, Person
from trainables.matching.mentions import Mention, Span, ValueIndex
from trainables.matching.spelling import letters_of

Cell = tuple[str, str]  # a column and a value
_MIN_SECOND_VALUE = 3  # letters. A shorter one, such as "no" or 2, stands in any row.


@dataclass(slots=True, repr=False)
class Clues:
    sure: set[str] = field(
        default_factory=set
    )  # the owners of its distinctive values and unshared full names
    doubts: set[frozenset[str]] = field(default_factory=set)  # the owners of each other name or rare value
    answered: set[Cell] = field(default_factory=set)  # the values in its answers
    places: dict[Cell, set[tuple[int, Span]]] = field(
        default_factory=dict
    )  # by turn; kept if there are doubts

    def people(self, table: PeopleTable, keyed: set[str]) -> tuple[set[str], list[frozenset[str]]]:
        """Return the people whom the row's values name, and the doubts that neither they nor its key settle."""
        found, open_doubts = set(self.sure), []
        for owners in self.doubts:
            if not owners.isdisjoint(self.sure | keyed):
                continue
            places = {id_: self._second_values(table.people[id_]) for id_ in owners}
            claims = Counter(place for own in places.values() for place in own)
            told_apart = {id_ for id_, own in places.items() if any(claims[place] == 1 for place in own)}
            found |= told_apart
            open_doubts += [] if told_apart else [owners]
        return found, open_doubts

    def _second_values(self, person: Person) -> set[tuple[int, Span]]:
        """Return where the row holds a value of the person's that is no part of their name."""
        found = set()
        for column, value in self.places.keys() & person.values.items():
            letters = letters_of(value)[0]
            if len(letters) >= _MIN_SECOND_VALUE and letters not in letters_of(person.name or "")[0]:
                found |= self.places[column, value]
        return found


def clues_of(row: Conversation, index: ValueIndex) -> Clues:
    clues = Clues()
    for turn, (role, text) in enumerate(row.turns):
        mentions = index.find(text)
        for each in mentions:
            clues.places.setdefault((each.column, each.value), set()).add((turn, each.span))
            if role == "assistant":
                clues.answered.add((each.column, each.value))
        telling = [each for each in mentions if each.column == "name" or index.is_rare(each.value)]
        for rivals in _by_place(telling, text):
            owners = frozenset().union(*(each.owners for each in rivals))
            if len(owners) == 1 and index.is_rare(rivals[0].value):
                clues.sure |= owners
            else:
                clues.doubts.add(owners)
    if not clues.doubts:
        clues.places.clear()
    return clues


def _by_place(mentions: list[Mention], text: str) -> Iterator[list[Mention]]:
    """Yield the mentions that each place in the text may be."""
    places = defaultdict(list)
    for mention in mentions:
        places[mention.span].append(mention)
    reached: dict[str, int] = {}  # by column
    for start, end in sorted(places, key=lambda span: (span[0], -span[1])):
        # If the table has both, Anna Berg-Meyer is not Anna Berg,
        rivals = [each for each in places[start, end] if end > reached.get(each.column, 0)]
        reached |= {each.column: end for each in rivals}
        if len(rivals) > 1:
            # and Thomas Martin is not Martin Thomas.
            written = set(letters_of(text[start:end]))
            names = [each for each in rivals if each.column == "name"]
            exact = [each for each in names if written.intersection(letters_of(each.value))]
            # A name is its bearer's, though it may also stand in another's column, such as `spouse`.
            rivals = exact or names or rivals
        if rivals:
            yield rivals
