"""What the names and values in one row say of whose it is."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from trainables.data.chats import Conversation, PeopleTable, Person
from trainables.matching.hint import SLIGHT, STRONG, Hint
from trainables.matching.mentions import Mention, Span, ValueIndex
from trainables.matching.spelling import letters_of

Cell = tuple[str, str]  # a column and a value
_MIN_SECOND_VALUE = 3  # letters. A shorter one, such as "no" or 2, stands in any row.


@dataclass(slots=True, repr=False)
class Clues:
    sure: set[str] = field(
        default_factory=set
    )  # the owners of its distinctive values and unshared full names
    in_turns: set[str] = field(default_factory=set)  # those of them whom its turns name
    doubts: set[Hint] = field(default_factory=set)  # each other name or rare value
    answered: set[Cell] = field(default_factory=set)  # the values in its answers
    places: dict[Cell, set[tuple[int, Span]]] = field(
        default_factory=dict
    )  # by text; kept if there are doubts

    def people(self, table: PeopleTable, keyed: set[str]) -> tuple[set[str], list[Hint]]:
        """Return the people whom the row's values name, and the doubts that neither they nor its key settle."""
        found, open_doubts = set(self.sure), []
        for doubt in self.doubts:
            owners = doubt.owners
            if not owners.isdisjoint(self.sure | keyed):
                continue
            places = {id_: self._second_values(table.people[id_]) for id_ in owners}
            claims = Counter(place for own in places.values() for place in own)
            told_apart = {id_ for id_, own in places.items() if any(claims[place] == 1 for place in own)}
            found |= told_apart
            open_doubts += [] if told_apart else [doubt]
        return found, open_doubts

    def _second_values(self, person: Person) -> set[tuple[int, Span]]:
        """Return where the row holds a value of the person's that is no part of their name."""
        found = set()
        for column, value in self.places.keys() & person.values.items():
            letters = letters_of(value)[0]
            if len(letters) >= _MIN_SECOND_VALUE and letters not in letters_of(person.name or "")[0]:
                found |= self.places[column, value]
        return found


def texts_of(row: Conversation) -> list[str]:
    """Return every string of a row once, beginning with its turns."""
    texts = dict.fromkeys(text for _, text in row.turns)
    if row.fields:  # as a form, since a name may stand in two of them
        # A field `id` numbers the rows, whereas "ID: 7" in a turn may be a person's.
        lines = (value if name.lower() == "id" else f"{name}: {value}" for name, value in row.fields.items())
        texts["\n".join(lines)] = None
    if not row.stored:
        return list(texts)
    # A string of an answer in JSON is judged where it stands, beside its key and the rest of the name.
    seen = {piece for text in texts for piece in text.split('"')}.union(row.fields.values())
    return list(texts | dict.fromkeys(text for text in row.stored if text not in seen))


def clues_of(row: Conversation, texts: Mapping[str, list[Mention]], index: ValueIndex) -> Clues:
    """`texts` has the row's strings, with what the index finds in each."""
    clues = Clues()
    turns = {text for _, text in row.turns}
    for text, mentions in texts.items():
        telling = [each for each in mentions if each.column == "name" or index.is_rare(each.value)]
        for rivals in _by_place(telling, text) if telling else ():
            owners = frozenset().union(*(each.owners for each in rivals))
            if not index.is_rare(rivals[0].value):  # a name of one word, such as Will
                clues.doubts.add(Hint("name", owners, SLIGHT, rivals[0].value, may_be_common=True))
            elif len(owners) > 1:
                kind = "name" if rivals[0].column == "name" else "value"
                clues.doubts.add(Hint(f"shared {kind}", owners, 2 * STRONG))
            else:
                clues.sure |= owners
                clues.in_turns.update(owners if text in turns else ())
    for role, text in row.turns:
        if role == "assistant":
            clues.answered.update((each.column, each.value) for each in texts[text])
    for number, mentions in enumerate(texts.values() if clues.doubts else ()):
        for each in mentions:
            clues.places.setdefault((each.column, each.value), set()).add((number, each.span))
    return clues


def _by_place(mentions: list[Mention], text: str) -> Iterator[list[Mention]]:
    """Yield the mentions that each place in the text may be."""
    if len(mentions) == 1:
        yield mentions
        return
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
