"""Finds the parts of people's names in a row, and tells them from ordinary words and from strangers' names."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import regex

from trainables.data.chats import Person
from trainables.matching.hint import CLEAR, FEW, NOBODY, SLIGHT, STRONG, Hint, Owners, common_to
from trainables.matching.name_words import NameWords, Word, latin, word_pattern
from trainables.matching.vocabulary import calendar_words, is_ordinary

_REACH = 40  # characters on either side of a word that say how it is used
_NAME = r"[\p{L}\p{M}]+"
_TITLES = frozenset(
    "mr mrs ms miss mx dr prof sir madam herr herrn frau mme mlle monsieur madame sr sra senor senora sig "
    "signor signora pan pani dhr mevrouw".split()
)
_BEFORE = regex.compile(rf"(?r)({_NAME})([ ,._-]{{1,2}})$")
_AFTER = regex.compile(rf"([ ,._-]{{1,2}})({_NAME})")
_THEN_NAME = regex.compile(rf" (?:\p{{Lu}}\. |(?:van|von|de|der|del|di|da|la|al) )*(\p{{Lu}}{_NAME})")
_OPENS = regex.compile(r"""(?r)(?:^|[\n.!?])[\s"'*#(-]*$""")
_AS_SUBJECT = re.compile(r"['’]s\b|,| (?:is|was|has|had|said|paid|[a-z]{2,}(?:ed|[^si]s))\b")
_IN_ADDRESS = re.compile(r"[\w.+-]*(?:@|\.(?:png|jpe?g|webp|heic|tiff?|pdf|docx?|txt)\b|/)", re.IGNORECASE)
_DATE_BEFORE = re.compile(r"(?:\b(?:in|on|since|until|by|from|next|last|this|early|late)|\d\w{0,2}\W?) $")
_DATE_AFTER = re.compile(r"\W{1,2}\d")
# A form's label, which is not that of a closing tag, then markup of any kind, and then its value.
_FIELD = (
    r"(?:{})(?<!</\w*)(?![a-z])(?:[\s\"'*]*[:=|>]|</\w+>)"
    r"(?:[\s\"'*|:={{\[]|</?\w+>|(?:value|text)\W+)*([^\W\d_]+(?:[ -][^\W\d_]+)?)"
)
_GIVEN = regex.compile(_FIELD.format("(?:given|first|fore|vor)[ _-]?names?|given|first|pr[eé]nom"))
_FAMILY = regex.compile(_FIELD.format("(?:family|last|sur|nach)[ _-]?name|family|last|apellidos?"))


class _Use(NamedTuple):
    """A word at one place in a text."""

    written: str
    word: Word
    before: str
    after: str


class _Form(NamedTuple):
    """The words that a row labels as given and as family names."""

    given: set[str]
    family: set[str]


class NameHints:
    def __init__(self, people: Iterable[Person]) -> None:
        self._words = NameWords(people)

    def within(self, text: str, about: Owners) -> list[Hint]:
        """Return the hints in a row's text. `about` has the people whose row it surely is."""
        look_up, pattern = self._words.look_up, word_pattern(text)
        if not any(map(look_up, pattern.findall(text))):
            return []
        uses = []
        for match in pattern.finditer(text):
            if word := look_up(match[0]):
                start, end = match.span()
                uses.append(
                    _Use(match[0], word, text[max(start - _REACH, 0) : start], text[end : end + _REACH])
                )
        form = _form_in(text)
        # After "Samira Patel", Samira alone is she too.
        strangers = {use.written for use in uses if self._is_strangers_given_name(use, form)}
        hints = [hint for use in uses for hint in self._hints(use, form, use.written in strangers)]
        return list(_unexplained(hints, about))

    def _hints(self, use: _Use, form: _Form | None, is_strangers: bool) -> Iterator[Hint]:
        word = use.word
        beside, has_title = self._beside(use)
        if beside:
            yield Hint("given name or initial, with family name", beside, STRONG)
        is_labelled = form is not None and word.letters in form.given | form.family
        if form and is_labelled and not has_title:
            others = form.family if word.letters in form.given else form.given
            if both := common_to(word.anyone, self._named_by(others)):
                yield Hint("given name or initial, with family name", both, STRONG)
            # A form gives a person's real name, so Kevin Kline is not Robert Kline. Sepp may well be Josef.
            elif word.letters in form.given or all(map(self._words.is_given_name, form.given)):
                return
        is_name = bool(beside) or has_title or is_labelled
        if word.is_ordinary and not is_name and not _may_be_name(use):
            return
        may_be_common = not is_name and not _looks_like_name(use)
        letters = "" if is_name else word.letters
        if word.family:
            yield Hint("family name", word.family, STRONG, letters, may_be_common)
        if word.given and not is_strangers:
            yield Hint("given name", word.given, SLIGHT, letters, may_be_common)
        # Only its capital says that a word near to a name is one, and the first of a sentence has that anyway.
        if not is_name and (may_be_common or _OPENS.search(use.before)):
            may_be_common = not word.is_made_of_name
        if word.near_family:
            weight = SLIGHT if may_be_common else CLEAR
            yield Hint("like their family name", word.near_family, weight, letters, may_be_common)
        if word.near_given and not is_strangers and not use.written.islower():
            yield Hint("like their given name", word.near_given, SLIGHT, letters, may_be_common)

    def _named_by(self, words: Iterable[str]) -> Owners:
        found = [word.anyone for word in map(self._words.look_up, words) if word]
        return found[0] if len(found) == 1 else NOBODY.union(*found)

    def _beside(self, use: _Use) -> tuple[Owners, bool]:
        """Return those whose family name the word is, beside their given name or initial, and if it has a title."""
        neighbours = []
        if before := _BEFORE.search(use.before):
            neighbours.append((before[1], before[2]))
        if after := _AFTER.match(use.after):
            neighbours.append((after[2], use.after[after.end() :][:1]))
        has_title = before is not None and latin(before[1])[0] in _TITLES and "," not in before[2]
        found = NOBODY
        for neighbour, mark in neighbours:
            if len(neighbour) == 1:
                # "I will" and "a price" hold no initial.
                if mark[:1] in (".", "_") or (neighbour not in "AIai" and not use.written.islower()):
                    named = use.word.family or use.word.near_family or use.word.given
                    found = found or common_to(named, self._words.with_initial(neighbour))
            elif (other := self._words.look_up(neighbour)) and other.letters != use.word.letters:
                is_prose = use.word.is_ordinary and other.is_ordinary and neighbour.islower()
                if not is_prose and use.word.anyone is not use.word.given:
                    named = use.word.anyone if not use.word.given else use.word.anyone - use.word.given
                    found = found or common_to(named, other.given or other.near_given)
        return found, has_title

    def _is_strangers_given_name(self, use: _Use, form: _Form | None) -> bool:
        """Return whether a given name has a family name with it. If that is anyone's, it is a hint by itself."""
        if not use.word.given and not use.word.near_given:
            return False
        if form and use.word.letters in form.given:
            return True
        if use.written.islower():
            return False
        if after := _THEN_NAME.match(use.after):
            is_known = self._words.is_family_name(after[1])
            is_shouted = after[1].isupper() and use.written.isupper()
            return is_known or not (is_shouted or is_ordinary(latin(after[1])[0]))
        before = _BEFORE.search(use.before)  # as in "Patel, Samira"
        if not before or before[2] != ", " or before[1].islower():
            return False
        return self._words.is_family_name(before[1]) and not is_ordinary(latin(before[1])[0])


def _form_in(text: str) -> _Form | None:
    lowered = text.lower()
    if not any(label in lowered for label in ("family", "last", "surname", "nachname", "apellido")):
        return None
    given, family = (
        {latin(word)[0] for value in label.findall(lowered) for word in re.split("[ -]", value)}
        for label in (_GIVEN, _FAMILY)
    )
    return _Form(given, family) if given and family else None


def _may_be_name(use: _Use) -> bool:
    """Return whether an ordinary word, such as will or price, stands where it may be a name."""
    if use.written.islower():
        return bool(_IN_ADDRESS.match(use.after))
    if use.word.letters in calendar_words() and (
        _DATE_BEFORE.search(use.before.lower()) or _DATE_AFTER.match(use.after)
    ):
        return False
    if _OPENS.search(use.before) and use.after.startswith(" "):
        return bool(_AS_SUBJECT.match(use.after))
    return True


def _looks_like_name(use: _Use) -> bool:
    if use.word.is_ordinary:
        return use.written.istitle() and bool(_AS_SUBJECT.match(use.after))
    return not use.written.islower() or bool(_IN_ADDRESS.match(use.after))


def _unexplained(hints: list[Hint], about: Owners) -> Iterator[Hint]:
    """Leave out the names that someone bears whom the row names more fully."""
    named = [hint.owners for hint in hints if hint.weight >= CLEAR]
    for hint in hints:
        is_given = hint.kind.endswith("given name")
        if not about.isdisjoint(hint.owners):
            # In Anna Berg's row, "Mr Berg" may be her husband. "Smith" in a Smith's row is not each other one.
            if not is_given and len(hint.owners) <= FEW:
                yield hint
        elif is_given and (bearers := [both for each in named if (both := common_to(hint.owners, each))]):
            yield from (hint._replace(owners=each) for each in bearers)
        else:
            yield hint
