"""Finds the parts of people's names in a row, and tells them from ordinary words and from strangers' names."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import regex

from trainables.data.chats import Person
from trainables.matching.hint import CLEAR, FEW, NOBODY, SLIGHT, STRONG, Hint, Owners, common_to
from trainables.matching.name_words import NameWords, Word, latin, word_pattern
from trainables.matching.vocabulary import calendar_words, is_ordinary

_REACH = 9  # words and gaps on either side of a word that say how it is used
_BOTH = "family name, with given name or initial"
_NAME = r"[\p{L}\p{M}]+"
_TITLES = frozenset(
    "mr mrs ms miss mx dr prof sir madam herr herrn frau mme mlle monsieur madame sr sra señor señora sig "
    "signor signora pan pani dhr mevrouw".split()
)
_JOINS = frozenset([" ", "  ", ", ", ",", ". ", ".", "_", "-", "\n"])  # between the words of a name
_THEN_NAME = regex.compile(rf" (?:\p{{Lu}}\. |(?:van|von|de|der|del|di|da|la|al) )*(\p{{Lu}}{_NAME})")
_OPENS = regex.compile(r"""(?r)(?:^|[\n.!?])[\s"'*#(-]*$""")
_AS_SUBJECT = re.compile(r"['’]s\b|,| (?:is|was|has|had|said|paid|[a-z]{2,}(?:ed|[^si]s))\b")
_IN_ADDRESS = re.compile(r"[\w.+-]*(?:@|\.(?:png|jpe?g|webp|heic|tiff?|pdf|docx?|txt)\b|/)", re.IGNORECASE)
_DATE_BEFORE = re.compile(r"(?:\b(?:in|on|since|until|by|from|next|last|this|early|late)|\d\w{0,2}\W?) $")
_DATE_AFTER = re.compile(r"\W{1,2}\d")
# A form's label, which is not that of a closing tag, then markup of any kind, and then its value.
_FIELD = (
    r"(?:{})(?<!</\w{{0,40}})(?![a-z])(?:[\s\"'*]*[:=|>]|</\w+>)"
    r"(?:[\s\"'*|:={{\[]|</?\w+>|(?:value|text)\W+)*([^\W\d_]+(?:[ -][^\W\d_]+)?)"
)
_GIVEN = regex.compile(_FIELD.format("(?:given|first|fore|vor)[ _-]?names?|given|first|pr[eé]nom"))
_FAMILY = regex.compile(_FIELD.format("(?:family|last|sur|nach)[ _-]?name|family|last|apellidos?"))


class _Use(NamedTuple):
    """A word at one place in a text."""

    written: str
    word: Word
    pieces: list[str]  # the text's gaps and words, in turn
    at: int

    @property
    def before(self) -> str:
        return "".join(self.pieces[max(self.at - _REACH, 0) : self.at])

    @property
    def after(self) -> str:
        return "".join(self.pieces[self.at + 1 : self.at + 1 + _REACH])

    def neighbour(self, side: int) -> str:
        """Return the word before (-1) or after (1) this one, if both may belong to one name."""
        at = self.at + 2 * side
        return self.pieces[at] if 0 < at < len(self.pieces) and self.pieces[at - side] in _JOINS else ""


class _Form(NamedTuple):
    """The words that a row labels as given and as family names."""

    given: set[str]
    family: set[str]


class NameHints:
    def __init__(self, people: Iterable[Person]) -> None:
        self.words = NameWords(people)

    def within(self, text: str, about: Owners) -> list[Hint]:
        """Return the hints in a row's text. `about` has the people whose row it surely is."""
        pieces = word_pattern(text).split(text)
        words = enumerate(map(self.words.look_up, pieces[1::2]))
        uses = [_Use(pieces[2 * number + 1], word, pieces, 2 * number + 1) for number, word in words if word]
        if not uses:
            return []
        form = _form_in(text)
        # After "Samira Patel", Samira alone is she too.
        strangers = {use.written for use in uses if self._is_strangers_given_name(use, form)}
        hints = [hint for use in uses for hint in self._hints(use, form, use.written in strangers, about)]
        return list(_unexplained(hints, about))

    def _hints(self, use: _Use, form: _Form | None, is_strangers: bool, about: Owners) -> Iterator[Hint]:
        word = use.word
        beside, has_title = self._beside(use), _has_title(use)
        if beside:
            yield Hint(_BOTH, beside, STRONG)
        elif not has_title and not about.isdisjoint(word.given):
            return  # Thomas, in a Thomas's own row, is not Mr Thomas
        is_labelled = form is not None and word.letters in form.given | form.family
        if form and is_labelled and not has_title:
            is_given = word.letters in form.given
            if both := NOBODY if is_given else common_to(word.any_family, self._called(form.given)):
                yield Hint(_BOTH, both, STRONG)
            # A form gives a person's real name, so Kevin Kline is not Robert Kline. Sepp may well be Josef.
            elif is_given or all(map(self.words.is_given_name, form.given)):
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
        if alike := word.any_family if has_title and not word.family else word.near_family:
            weight = SLIGHT if may_be_common else CLEAR
            yield Hint("like their family name", alike, weight, letters, may_be_common)
        if word.near_given and not is_strangers and not use.written.islower():
            yield Hint("like their given name", word.near_given, SLIGHT, letters, may_be_common)

    def _called(self, words: Iterable[str]) -> Owners:
        found = [word.given or word.near_given for word in map(self.words.look_up, words) if word]
        return found[0] if len(found) == 1 else NOBODY.union(*found)

    def _beside(self, use: _Use) -> Owners:
        """Return those whose family name the word is or resembles, and whose given name or initial it has."""
        word, found = use.word, NOBODY
        for side in (-1, 1):
            neighbour = use.neighbour(side)
            if len(neighbour) == 1:
                # "I will" and "a price" hold no initial.
                has_mark = use.pieces[use.at + 2 * side + 1][:1] in (".", "_")
                if has_mark or (neighbour not in "AIai" and not use.written.islower()):
                    named = word.family or word.near_family or word.given
                    found = found or common_to(named, self.words.with_initial(neighbour))
            elif other := self.words.look_up(neighbour):
                is_prose = side == 1 and other.is_ordinary and neighbour.islower()  # "the price will"
                if not is_prose and other.letters != word.letters:
                    found = found or common_to(word.any_family, other.given or other.near_given)
        return found

    def _is_strangers_given_name(self, use: _Use, form: _Form | None) -> bool:
        """Return whether a given name has a family name with it. If that is anyone's, it is a hint by itself."""
        if not use.word.given and not use.word.near_given:
            return False
        if form and use.word.letters in form.given:
            return True
        if use.written.islower():
            return False
        if after := _THEN_NAME.match(use.after):
            is_known = self.words.is_family_name(after[1])
            is_shouted = after[1].isupper() and use.written.isupper()
            return is_known or not (is_shouted or is_ordinary(latin(after[1])[0]))
        before = use.neighbour(-1)  # as in "Patel, Samira"
        if not before or use.pieces[use.at - 1] != ", " or before.islower():
            return False
        return self.words.is_family_name(before) and not is_ordinary(latin(before)[0])


def _has_title(use: _Use) -> bool:
    return use.neighbour(-1).lower() in _TITLES and "," not in use.pieces[use.at - 1]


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
    """Return whether a word is written as only a name is, so that it counts in however many rows it stands."""
    if use.written.islower():
        return not use.word.is_ordinary and bool(_IN_ADDRESS.match(use.after))
    if not use.word.is_ordinary or _AS_SUBJECT.match(use.after):
        return True
    # Amid a sentence, a capital makes a name of Green. In "Price: 12" and "Best Price" it does not.
    is_amid_sentence = use.neighbour(-1).islower() and use.pieces[use.at - 1] == " "
    return is_amid_sentence and use.word.letters not in calendar_words() and not use.neighbour(1).istitle()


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
