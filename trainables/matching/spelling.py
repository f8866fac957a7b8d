"""Reduces a text to its letters and digits, so that two spellings of one value become equal."""

import html
import json
import re
import unicodedata
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate, compress, count, pairwise
from urllib.parse import unquote

import regex
from rapidfuzz.distance import Levenshtein

from trainables.example import Span

# Colour codes, zero-width and direction marks, and the stroke that stretches an Arabic word.
_INVISIBLE = regex.compile(r"\x1b\[[\d;]*m|[\x00\p{Default_Ignorable_Code_Point}\p{Cf}\u0640]")
# Unicode counts some apostrophes as letters.
_WORD = regex.compile(r"([[\p{L}\p{M}\p{N}]--[\u02b9-\u02bf]]+)", regex.V1)
_NEEDS_DECODING = re.compile(r"[^ -~]|[\\&%<]")
_MAY_ESCAPE = re.compile(r"[\\&%<\ud800-\udfff]")
_PUNCTUATION = bytes(code for code in range(128) if not chr(code).isalnum())
_IS_LETTER = bytes(chr(code).isalnum() for code in range(256))
_SIGN = re.compile("[№™℠℡]")
_ESCAPE = regex.compile(r"(?<!\\)\\++(?:u[0-9a-fA-F]{4}|[nrt])")
_TAG = regex.compile(r"</?[a-zA-Z]\w{0,9} ?/?>")
# An escape or a tag, or else one character.
_PIECE = regex.compile(
    rf"(?:\\{{1,8}}u[dD][89abAB]\w\w)?{_ESCAPE.pattern}|&#?\w{{1,10}};|(?i:%[0-9a-f]{{2}}(?:%[89ab][0-9a-f])*)|{_TAG.pattern}|(?s:.)"
)
# Shorter runs of Chinese numerals are parts of names.
_CHINESE_NUMBER = regex.compile("[零〇一二三四五六七八九]{4,}")
_CHINESE_DIGITS = str.maketrans("零〇一二三四五六七八九", "00123456789")
# Accents and optional vowel points. The vowel signs of Indian scripts and Thai, and kana's voicing, make other words.
_ACCENT = regex.compile(r"[[\p{Mn}&&[\p{sc=Inherited}\p{sc=Arabic}\p{sc=Hebrew}]]--[\u3099\u309a]]", regex.V1)
# Letters that Unicode does not take apart, and Arabic ones that keyboards exchange.
_PLAIN = str.maketrans(
    dict(zip("ıłøđðħŧəىیکةٱ", "iloddhteييكها", strict=True)) | {"æ": "ae", "œ": "oe", "þ": "th"}
)
_KATAKANA = {code: code - 0x60 for code in range(ord("ァ"), ord("ヶ") + 1)}  # to hiragana
# Passports write Müller as MUELLER.
_TWO_LETTERS = {"ä": "ae", "ö": "oe", "ü": "ue", "ø": "oe", "å": "aa", "đ": "dj"}
_DIGRAPHS = str.maketrans(_TWO_LETTERS | {old.upper(): new.upper() for old, new in _TWO_LETTERS.items()})


@dataclass(frozen=True)
class Spelling:
    letters: str  # and digits, without case or accents
    written: str  # the character behind each of them
    gaps: dict[int, str]  # the spaces and punctuation that stood before a position. Both ends have one.


def readings(text: str) -> list[str]:
    """Return each way to read a text: with and without its escapes decoded, and with ü as u and as ue."""
    if not _NEEDS_DECODING.search(text):
        return [text]
    found = [_visible(text), _visible(_unescaped(text))] if _MAY_ESCAPE.search(text) else [_visible(text)]
    found += [reading.translate(_DIGRAPHS) for reading in found if not reading.isascii()]
    return list(dict.fromkeys(found))


def spellings(text: str) -> list[Spelling]:
    return [spell(reading) for reading in readings(text)]


def letters_of(text: str) -> list[str]:
    """Return the letters of each of `spellings`, several times as fast. Ledgers hash them, so they must not change."""
    return [letters_in(reading) for reading in readings(text)]


def letters_in(reading: str) -> str:
    if reading.isascii():
        return reading.encode().translate(None, _PUNCTUATION).lower().decode()
    return "".join(map(_letters_for, reading))


@lru_cache(maxsize=4)
def sources(reading: str) -> list[int]:
    """Return the index of the character that each of a reading's letters comes from."""
    if reading.isascii():
        return list(compress(count(), reading.encode().translate(_IS_LETTER)))
    return [index for index, letters in enumerate(map(_letters_for, reading)) for _ in letters]


def places(text: str, letters: str) -> list[Span]:
    """Return the characters of the text that each letter of one of its readings comes from."""
    own, plain = _letters_by_piece(list(text))
    if plain != letters and _MAY_ESCAPE.search(text):
        decoded = _letters_by_piece(_PIECE.findall(text))
        own, plain = min((own, plain), decoded, key=lambda each: abs(len(each[1]) - len(letters)))
    if plain == letters:
        return own
    # The reading has spelt ü as ue, or the like. A letter that differs gets all that lies between equal ones.
    found = [(0, len(text))] * len(letters)
    done = after = 0
    for start, source, size in Levenshtein.opcodes(letters, plain, score_hint=16).as_matching_blocks():
        gap = own[after:source] or own[max(after - 1, 0) : after]
        if gap:
            found[done:start] = [(gap[0][0], gap[-1][1])] * (start - done)
        found[start : start + size] = own[source : source + size]
        done, after = start + size, source + size
    return found


def _letters_by_piece(pieces: list[str]) -> tuple[list[Span], str]:
    """Return where each letter of a text comes from, and the letters, if each piece of it is read alone."""
    letters = list(map(_read_alone, pieces))
    spans = pairwise(accumulate(map(len, pieces), initial=0))
    return [span for span, own in zip(spans, letters, strict=True) for _ in own], "".join(letters)


@lru_cache(maxsize=2**16)
def _read_alone(piece: str) -> str:
    return letters_of(_unescaped(piece))[0]


@cache
def _letters_for(character: str) -> str:
    return _fold(character) if _WORD.match(character) else ""


def _unescaped(text: str) -> str:
    text = _ESCAPE.sub(lambda escape: json.loads('"\\' + escape[0].lstrip("\\") + '"'), text)
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # joins the halves of a pair
    # An entity is short, and Python refuses to read a number of thousands of digits.
    text = regex.sub(r"&#?\w{1,10};", lambda entity: html.unescape(entity[0]), text)
    return _TAG.sub(" ", unquote(text))


def _visible(text: str) -> str:
    # Unicode would spell № and ™ as letters, which then stick to the word beside them.
    text = _SIGN.sub(" ", _INVISIBLE.sub("", text))
    text = unicodedata.normalize("NFKC", text)
    return _CHINESE_NUMBER.sub(lambda number: number[0].translate(_CHINESE_DIGITS), text)


def spell(reading: str) -> Spelling:
    parts = _WORD.split(reading)
    words = parts[1::2]
    letters = [word.lower() if word.isascii() else "".join(map(_fold, word)) for word in words]
    written = (word if word.isascii() else "".join(c * len(_fold(c)) for c in word) for word in words)
    gaps = dict(zip(accumulate(map(len, letters), initial=0), parts[::2], strict=True))
    return Spelling("".join(letters), "".join(written), gaps)


@cache
def _fold(character: str) -> str:
    if character.isdecimal():
        return str(int(character))
    bare = _ACCENT.sub("", unicodedata.normalize("NFD", character.casefold()))
    return unicodedata.normalize("NFC", bare).translate(_PLAIN).translate(_KATAKANA)
