"""Decides by its two edges whether a value's letters stand in a text as that value. The rules are ours."""

from functools import cache, lru_cache
from typing import NamedTuple

import regex

from trainables.matching.spelling import Spelling

TINY = 3  # characters. So few turn up by chance: Isa in "is a", and 39 in 3.9.
LONG = 8  # so many do not
_MAX_AFFIX = 12

_UNSPACED = ("Han", "Hiragana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
_SUFFIXING = ("Bengali", "Gujarati", "Tamil", "Telugu", "Kannada", "Malayalam", "Sinhala")
_SCRIPTS = (
    *_UNSPACED,
    *_SUFFIXING,
    "Katakana",
    "Devanagari",
    "Arabic",
    "Hebrew",
    "Latin",
    "Cyrillic",
    "Greek",
)
_SCRIPT = regex.compile(
    "|".join([r"(?P<digit>\d)", *(rf"(?P<{name}>\p{{scx={name}}})" for name in _SCRIPTS)])
)

_MARK = regex.compile(r"\p{M}")
_NEW_WORD = regex.compile(r"\p{Lu}(\p{Ll}|\p{Lu}{0,3}\d)")  # in camel case

# What a language writes onto a name, by script. Han's are the words that introduce a name of one character.
_PREFIXES = {
    "Arabic": regex.compile("[وف]?[بلك]?(ال|ل)?"),
    "Hebrew": regex.compile("ו?(כ?ש)?[בלמכ]?ה?"),
    "Han": regex.compile(".*[姓氏名是为為叫]"),
    "Hangul": regex.compile(".+[은는이가]"),
}
_PARTICLES = "은는이가을를의에와과도만로으입님씨께한라랑야아예였요인고"  # the first syllables of Korean's
_SUFFIXES = {
    "Arabic": regex.compile("ا"),
    "Hangul": regex.compile(f"[{_PARTICLES}].*"),
    "Devanagari": regex.compile("(जी)?(ने|को|का|की|के|से|चा|ची|चे|च्या|ला|ना|ले|लाई)?"),
}
# Turkish mostly puts an apostrophe first. Without one, these would turn Mart into Martin in any other language.
_TURKISH = regex.compile("[ığşİĞŞ]")
_TURKISH_SUFFIX = regex.compile("(l[ae]r)?(n?[iu]n|y[aeiu]|[dt][ae](n|ki)?|y?l[ae]|y?[dt][iu]r?)?")
# Endings that count on the last word of a full name: German's and Hungarian's, beside Turkish's.
_NAME_ENDING = regex.compile(f"s|n[ae]k|{_TURKISH_SUFFIX.pattern}")


class Occurrence(NamedTuple):
    """A place where a value's letters stand, and whether a word can begin and end there."""

    value: str
    start: int
    end: int
    opens: bool
    closes: bool
    amid_text: bool  # one character amid its unspaced script, where it may as well belong to another word
    inflected: bool = False  # what follows may be a case ending


def is_whole(occurrence: Occurrence) -> bool:
    return occurrence.opens and occurrence.closes


@lru_cache(maxsize=2**6)
def _is_turkish(written: str) -> bool:
    return _TURKISH.search(written) is not None


@cache
def _script(character: str) -> str | None:
    # Several scripts share the sign that lengthens a Japanese vowel.
    match = _SCRIPT.match("ア" if character == "ー" else character)
    return match.lastgroup if match else None


def judged(text: Spelling, start: int, end: int, value: str, spelling: Spelling) -> Occurrence | None:
    """Judge the edges of a value's letters in the text, or return None if they are there by chance."""
    cuts = {position - start for position in range(start + 1, end) if position in text.gaps}
    own_cuts = spelling.gaps.keys() - {0, end - start}
    script = _script(text.written[start])
    size = end - start
    if size <= TINY and cuts != own_cuts and script not in _UNSPACED:
        is_spelt_out = len(cuts) == size - 1
        splits_words = any(" " in text.gaps[start + cut] for cut in cuts - own_cuts)
        if spelling.letters.isdigit() or (splits_words and not is_spelt_out):
            return None
    sign = spelling.gaps[size].strip()
    if size <= TINY and sign in ("+", "-") and not text.gaps.get(end, "").strip().startswith(sign):
        return None  # another blood type
    is_turkish = _is_turkish(text.written) or _is_turkish(spelling.written)
    # The separators that would carry a number on: 481220 is not in 1,481,220, nor 3.9 in 1987.3.9.
    joiners = {text.gaps[start + cut] for cut in cuts - own_cuts} if size < LONG else set()
    joiners |= {".", ","} if size <= TINY + 1 else set()
    opens = _is_edge(text, start, size, joiners) or _has_prefix(text, start)
    closes = _is_edge(text, end, size, joiners) or _has_suffix(text, end, size, is_turkish)
    if size == 1 and spelling.letters in _PARTICLES:  # the family name 이 also means "is" and "this"
        is_apart = end == len(text.letters) or text.gaps.get(end, " ") != " "
        return Occurrence(value, start, end, True, is_apart, True) if start in text.gaps else None
    return Occurrence(
        value, start, end, opens, closes, size == 1 and script == "Han", _is_inflected(text, end, size)
    )


def _is_inflected(text: Spelling, end: int, size: int) -> bool:
    ending = _ending(text, end)
    script = _script(text.written[end - 1])
    if script == "Latin":
        return size > TINY and bool(ending) and _NAME_ENDING.fullmatch(ending) is not None
    has_own_rule = script in ("digit", "Katakana", *_SUFFIXES, *_PREFIXES, *_UNSPACED)
    return not has_own_rule and size >= TINY and 0 < len(ending) <= TINY


def _is_edge(text: Spelling, position: int, size: int, joiners: set[str]) -> bool:
    """Return whether a value of this size can begin or end at a position."""
    if position in (0, len(text.letters)):
        return True
    before, after = text.written[position - 1], text.written[position]
    scripts = {_script(before), _script(after)}
    if position in text.gaps:
        return not (scripts == {"digit"} and text.gaps[position] in joiners)
    if _MARK.match(after):  # a vowel sign belongs to the letter before it
        return False
    if scripts == {"digit", "Latin"}:  # the groups of a code, such as 19AB44021, are no values
        return size > TINY
    if len(scripts) > 1:
        return True
    if _script(after) in _UNSPACED:
        return size > 1
    return size > TINY and before.islower() and _NEW_WORD.match(text.written, position) is not None


def _has_prefix(text: Spelling, start: int) -> bool:
    script = _script(text.written[start])
    if script not in _PREFIXES:
        return False
    first = start
    while (
        first not in text.gaps and start - first < _MAX_AFFIX and _script(text.written[first - 1]) == script
    ):
        first -= 1
    return first < start and _PREFIXES[script].fullmatch(text.letters[first:start]) is not None


def _ending(text: Spelling, end: int) -> str:
    """Return the rest of the word in which a value ends."""
    script = _script(text.written[end - 1])
    last = end
    while last not in text.gaps and last - end < _MAX_AFFIX and _script(text.written[last]) == script:
        last += 1
    return text.letters[end:last]


def _has_suffix(text: Spelling, end: int, size: int, is_turkish: bool) -> bool:
    script = _script(text.written[end - 1])
    suffix = _ending(text, end)
    if not suffix:
        return False
    if script in _SUFFIXES:
        return _SUFFIXES[script].fullmatch(suffix) is not None
    if script == "Latin" and is_turkish and size > TINY:
        # One vowel makes another name of a short one: Emin and Emine.
        return _TURKISH_SUFFIX.fullmatch(suffix) is not None or (size > 5 and suffix in tuple("aeiu"))
    return script in _SUFFIXING and size > TINY
