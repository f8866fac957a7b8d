"""Says whose name a word may be a part of: as it is, inflected, joined to another word, or misspelt."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import filterfalse
from typing import NamedTuple

import regex
from anyascii import anyascii
from rapidfuzz.distance import OSA

from trainables.data.chats import Person
from trainables.matching.hint import NOBODY, Owners
from trainables.matching.names import name_parts
from trainables.matching.spelling import letters_of
from trainables.matching.vocabulary import is_ordinary, known_names, nicknames_of

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_IS_UNSPACED = regex.compile(f"[{_UNSPACED}]")
_WORD = regex.compile(rf"([{_UNSPACED}]+|[[\p{{L}}\p{{M}}]--[{_UNSPACED}\u02b9-\u02bf]]+)", regex.V1)
_ASCII_WORD = re.compile("([A-Za-z]+)")
_CAMEL = regex.compile(r"\p{Lu}?\p{Ll}+|\p{Lu}+(?!\p{Ll})")
_PARTICLES = frozenset("van von der den de del della di da dos das du la al el bin ibn zu ter ten".split())
# A family name of one character is a name only beside one of these.
_POLITE = [
    f"{{}}{title}" for title in "先生 女士 小姐 太太 老师 医生 经理 总 某 さん 様 氏 씨 님 선생 고객".split()
]
_POLITE += ["老{}", "小{}", "姓{}"]
_PATRONYMIC = ("vich", "vych", "vna")
_VOWELS = "aeiouyj"
_MIN_NEAR = 5  # letters. Shorter names lie one letter from many words.
_MAX_WORD = 64


class Word(NamedTuple):
    """The people whom a word may name."""

    letters: str
    family: Owners  # or an alias, or their only name
    given: Owners  # or a nickname
    near_family: Owners
    near_given: Owners
    any_family: (
        Owners  # also those whose family name it resembles only enough to count beside their given name
    )
    is_ordinary: bool
    is_made_of_name: bool  # as ibrandl and Веретенниковой are. No word of a language looks so by chance.

    def __repr__(self) -> str:  # it reaches tracebacks and logs
        return "Word(...)"


def word_pattern(text: str) -> re.Pattern[str]:
    return _ASCII_WORD if text.isascii() else _WORD


@lru_cache(maxsize=2**16)
def latin(word: str) -> tuple[str, ...]:
    """Return a word's letters in the Latin script and in lower case: muller and mueller for Müller."""
    if word.isascii():
        return (word.lower(),)
    readings = [anyascii(each).lower() for each in (*letters_of(word), word)]
    return tuple(dict.fromkeys(re.sub("[^a-z]", "", each) for each in readings))


class _Names:
    """Everyone's names of one kind."""

    def __init__(self, owners: dict[str, set[str]]) -> None:
        self.owners = {name: frozenset(ids) for name, ids in owners.items()}
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        self._by_deletion: dict[str, list[str]] = defaultdict(list)
        for name in filterfalse(_IS_UNSPACED.match, owners):
            for stem in _stems(name):
                self._by_stem[stem].append(name)
            for shorter in _deletions(name[:_MAX_WORD]):
                self._by_deletion[shorter].append(name)

    def bearers(self, names: Iterable[str]) -> Owners:
        found = [self.owners[name] for name in set(names) if name in self.owners]
        return found[0] if len(found) == 1 else NOBODY.union(*found)

    def inflected(self, word: str) -> list[str]:
        cuts = range(max(len(word) - 5, 3), len(word) + 1)
        stems = (word[:cut] for cut in cuts if _is_ending(word[cut:], cut))
        return [name for stem in stems for name in self._by_stem.get(stem, ())]

    def misspelt(self, word: str) -> list[str]:
        alike = {name for shorter in _deletions(word) for name in self._by_deletion.get(shorter, ())}
        return [name for name in alike if len(name) > 2 and OSA.distance(word, name) == 1]


def _stems(name: str) -> set[str]:
    """Return what may be left of a name before a case ending: Kowalsk(i), Papadopoul(os), Virta(nen)."""
    cut = [name[:-size] for size in (2, 3) if len(name) - size >= _MIN_NEAR]
    return {name, name.rstrip(_VOWELS), *cut}


def _is_ending(ending: str, stem_size: int) -> bool:
    if stem_size >= _MIN_NEAR:
        return len(ending) <= 3 or ending[0] in _VOWELS or ending[0] == "s"
    return ending == "s" or (0 < len(ending) < stem_size and ending[0] in _VOWELS)


def _deletions(word: str) -> set[str]:
    """Return the word, and it without each letter. Two words that are one slip apart share one of these."""
    return {word, *(word[:cut] + word[cut + 1 :] for cut in range(len(word)))}


class NameWords:
    def __init__(self, people: Iterable[Person]) -> None:
        family: dict[str, set[str]] = defaultdict(set)
        given: dict[str, set[str]] = defaultdict(set)
        initials: dict[str, set[str]] = defaultdict(set)
        for person in people:
            for name in filter(None, [person.name, *person.aliases]):
                for word, is_family in _words_of(name):
                    (family if is_family else given)[word].add(person.id)
                    initials[word[0]].add(person.id)
        self._formal = known_names()[0].union(given)
        self._called = {word: frozenset(ids) for word, ids in given.items()}
        for word, ids in self._called.items():
            for nickname in nicknames_of(word):
                given[nickname] |= ids
        self._family, self._given = _Names(family), _Names(given)
        self._initials = {letter: frozenset(ids) for letter, ids in initials.items()}
        self._sizes = {len(name) for name in (*family, *given) if _IS_UNSPACED.match(name)}
        self.look_up = cache(self._look_up)

    def with_initial(self, letter: str) -> Owners:
        return self._initials.get(latin(letter)[0][:1], NOBODY)

    def nicknamed(self, name: str) -> Owners:
        """Return those who may be called by another person's full name, as Jennifer Hall is by Jenny Hall."""
        words = [latin(word)[0] for word in word_pattern(name).findall(name)]
        family = self._family.bearers(words[-1:])
        if len(words) != 2 or len(family) < 2:
            return NOBODY
        return NOBODY.union(*(family & self._called.get(each, NOBODY) for each in nicknames_of(words[0])))

    def is_given_name(self, word: str) -> bool:
        return latin(word)[0] in self._formal

    def is_family_name(self, word: str) -> bool:
        return latin(word)[0] in self._family.owners or latin(word)[0] in known_names()[1]

    def _look_up(self, written: str) -> Word | None:
        if _IS_UNSPACED.match(written):
            return self._within_unspaced(written)
        if not 1 < len(written) <= _MAX_WORD:
            return None
        forms = latin(written)
        letters = forms[0]
        family, given = self._family.bearers(forms), self._given.bearers(forms)
        ordinary = len(letters) < 3 or is_ordinary(letters)
        misspelt = self._family.misspelt(letters)
        if not written.isascii():  # one Cyrillic letter may be four Latin ones
            misspelt += self._family.misspelt(letters_of(written)[0])
        inflected = [] if ordinary or letters in self._formal else self._family.inflected(letters)
        # Веретенникова is also the genitive of her husband's name, but Osborn is no form of Osborne.
        if family:
            inflected = [name for name in inflected if name != letters and letters.startswith(name)]
        near_family = self._family.bearers(inflected)
        joined = near_given = NOBODY
        if not (ordinary or family or given):
            joined = self._joined(written, letters)
            near_family |= joined | self._family.bearers(each for each in misspelt if len(each) >= _MIN_NEAR)
            if letters not in self._formal:
                slips = [each for each in self._given.misspelt(letters) if len(each) >= _MIN_NEAR]
                near_given = self._given.bearers(
                    self._formal.intersection(slips + self._given.inflected(letters))
                )
        groups = [each for each in (family, near_family) if each]
        if misspelt and (not ordinary or not written.islower()):
            groups.append(self._family.bearers(misspelt))
        if not (groups or given or near_given):
            return None
        any_family = groups[0] if len(groups) == 1 else NOBODY.union(*groups)
        is_made = bool(joined) or any(len(name) > _MIN_NEAR + 1 for name in inflected)
        return Word(letters, family, given, near_family, near_given, any_family, ordinary, is_made)

    def _joined(self, written: str, letters: str) -> Owners:
        """Return those whose family name is a part of the word, as in MsBerg, aberg, bobkline or UTOHALVORSEN."""
        pieces = _CAMEL.findall(written)
        named = [latin(each)[0] for each in pieces] if len(pieces) > 1 else []
        named = [each for each in named if len(each) > 2 and not is_ordinary(each)]
        found = self._family.bearers(named) or self._given.bearers(named)
        for start in range(len(letters) - 2):
            for end in range(start + 3, len(letters) + 1):
                name = letters[start:end]
                if name not in self._family.owners:
                    continue
                owners, rest = self._family.owners[name], letters[:start] + letters[end:]
                at_edge = start == 0 or end == len(letters)
                if not is_ordinary(name) and len(name) >= _MIN_NEAR + (not at_edge):
                    found |= owners
                elif at_edge and len(rest) == 1 and len(name) > 3:
                    found |= owners & self.with_initial(rest)
                elif at_edge:
                    found |= owners & self._given.bearers([rest])
        return found

    def _within_unspaced(self, written: str) -> Word | None:
        letters = letters_of(written)[0]
        pieces = {letters[start : start + size] for size in self._sizes for start in range(len(letters))}
        family, given = self._family.bearers(pieces), self._given.bearers(pieces)
        if not family and not given:
            return None
        found = sorted(each for each in pieces if each in self._family.owners or each in self._given.owners)
        return Word(found[0], family, given, NOBODY, NOBODY, family, False, False)


def _words_of(name: str) -> Iterator[tuple[str, bool]]:
    """Yield the words to look for, each with whether it names a person by itself, as a family name does."""
    parts = name_parts(name)
    stands_alone = not parts.family
    for part in (*parts.given, *parts.nicknames):
        yield from _spellings(part, stands_alone)
    for part in parts.middle:  # Maria, or the first of two family names
        yield from _spellings(part, latin(part)[0] not in known_names()[0])
    for part in parts.family:
        yield from _spellings(part, True)
    if parts.given and parts.family and _is_family_first(parts.given[0], parts.family[-1]):
        yield from _spellings(parts.given[0], True)


def _is_family_first(first: str, last: str) -> bool:
    """Return whether a name may begin with the family name, though no comma says so: Kovács Anna, Zhang Wei."""
    given, family = known_names()
    first, last = latin(first)[0], latin(last)[0]
    return first not in given and (first in family or last in given or last.endswith(_PATRONYMIC))


@lru_cache(maxsize=2**16)
def _spellings(part: str, is_family: bool) -> list[tuple[str, bool]]:
    words = word_pattern(part).findall(part)
    found = []
    for word in dict.fromkeys([*words, "".join(words)]):  # Berg-Meyer, and O'Brien as obrien
        if _IS_UNSPACED.match(word):
            found += [*_unspaced_spellings(letters_of(word)[0]), *latin(word)]
        elif word.lower() not in _PARTICLES or word.istitle():
            found += [*latin(word), letters_of(word)[0]]
    return [(each, is_family) for each in dict.fromkeys(found) if len(each) > 1]


def _unspaced_spellings(word: str) -> list[str]:
    if len(word) == 1:
        return [form.format(word) for form in _POLITE]
    if regex.fullmatch(r"[\p{Han}\p{Hangul}]{3,}", word):  # a whole name, which the parser could not divide
        return [word[:2], word[-2:], *_unspaced_spellings(word[0]), *latin(word[0]), *latin(word[:2])]
    return [word]
