"""What an image that stands in several rows says of whose they are."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from trainables.data.chats import Conversation
from trainables.matching.hint import CLEAR, FAINT, SLIGHT, Hint

# An image that more people's rows show, or more rows of nobody's, may be a logo or a blank form.
_PEOPLE = 3
_ROWS = 50
# It is one if it stands in the rows of most people, or of more than these.
_CROWD = 20


class SharedImages:
    def __init__(self, rows: Sequence[Conversation], known: Sequence[set[str]]) -> None:
        """`known` has the people whom each row names."""
        self._contents = [_contents(row) for row in rows]
        self._owners: dict[str, set[str]] = defaultdict(set)
        self._unowned: Counter[str] = Counter()
        most: Counter[str] = Counter()  # the most people whom one row names, as under a group photo
        for contents, ids in zip(self._contents, known, strict=True):
            for content in contents:
                self._owners[content] |= ids
                self._unowned[content] += not ids
                most[content] = max(most[content], len(ids))
        spread = {content for content, ids in self._owners.items() if len(ids) > max(_PEOPLE, most[content])}
        crowd = min(_CROWD, len(set().union(*known)) / 2)
        self._logos = {content for content in spread if len(self._owners[content]) > crowd}
        self._doubtful = spread.union(content for content, count in self._unowned.items() if count > _ROWS)

    def people_of(self, row: Conversation) -> set[str]:
        """Return the people in whose rows one of this row's images stands, if it surely is no logo."""
        return set().union(*(self._owners[content] for content in _contents(row) - self._doubtful))

    def with_their_hints(self, hints: Sequence[tuple[Hint, ...]]) -> list[tuple[Hint, ...]]:
        """Return each row's hints, with those of the other rows that show one of its images."""
        shown: dict[str, dict[Hint, None]] = defaultdict(dict)
        for content in self._doubtful - self._logos:
            if self._owners[content]:
                shown[content][Hint("image", frozenset(self._owners[content]), CLEAR)] = None
        rows = Counter(content for contents in self._contents for content in contents)
        for contents, found in zip(self._contents, hints, strict=True):
            for content in contents - self._logos if found else ():
                if rows[content] > 1:
                    shown[content] |= dict.fromkeys(self._passed_on(found, content))
        # Hints of a crowd show a logo as well as its names do.
        passed = {content: tuple(found) for content, found in shown.items() if len(found) <= _CROWD}
        return [
            (*found, *_new(found, [hint for content in contents for hint in passed.get(content, ())]))
            for contents, found in zip(self._contents, hints, strict=True)
        ]

    def _passed_on(self, hints: Sequence[Hint], content: str) -> list[Hint]:
        if content in self._doubtful:  # one stray name must not have all the rows of a form erased
            return [Hint("image", hint.owners, FAINT) for hint in hints if hint.weight >= CLEAR]
        return [Hint("image", hint.owners, hint.weight) for hint in hints if hint.weight >= SLIGHT]

    def notices(self) -> list[str]:
        if not self._logos:
            return []
        count = len(self._logos)
        return [f"{count} images stand in many people's rows, as a logo does, and say of no row whose it is."]


def _contents(row: Conversation) -> set[str]:
    return {picture.content for picture in row.pictures}


def _new(own: Sequence[Hint], passed: Sequence[Hint]) -> list[Hint]:
    groups = {hint.owners for hint in own} if passed else set()
    return [hint for hint in dict.fromkeys(passed) if hint.owners not in groups]
