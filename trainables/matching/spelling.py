"""Reduces a text to its letters and digits, so that two spellings of one value become equal."""

import html
import json
import re
import unicodedata
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from urllib.parse import unquote

import regex

# Colour codes, zero-width and direction marks, and the stroke that stretches an Arabic word.
_INVISIBLE = regex.compile(r"\x1b\[[\d;]*m|[\x00\p{Default_Ignorable_Code_Point}\p{Cf}\u0640]")
# Unicode counts some apostrophes as letters.
_WORD = regex.compile(r"([[\p{L}\p{M}\p{N}]--[\u02b9-\u02bf]]+)", regex.V1)
_NEEDS_DECODING = re.compile(r"[^ -~]|[\\&%<]")
_PUNCTUATION = re.compile("[^a-z0-9]+")
_ESCAPE = regex.compile(r"(?<!\\)\\++(?:u[0-9a-fA-F]{4}|[nrt])")
_TAG = regex.compile(r"</?[a-zA-Z]\w{0,9} ?/?>")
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


def spellings(text: str) -> list[Spelling]:
    """Return each way to read a text: with and without its escapes decoded, and with ü as u and as ue."""
    if not _NEEDS_DECODING.search(text):
        return [_spell(text)]
    readings = [_visible(reading) for reading in dict.fromkeys([text, _unescaped(text)])]
    readings += [reading.translate(_DIGRAPHS) for reading in readings]
    return [_spell(reading) for reading in dict.fromkeys(readings)]


def letters_of(text: str) -> list[str]:
    """Return the letters of each of `spellings`, several times as fast where the text is plain ASCII."""
    if _NEEDS_DECODING.search(text):
        return [spelling.letters for spelling in spellings(text)]
    return [_PUNCTUATION.sub("", text.lower())]


def _unescaped(text: str) -> str:
    text = _ESCAPE.sub(lambda escape: json.loads('"\\' + escape[0].lstrip("\\") + '"'), text)
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # joins the halves of a pair
    # An entity is short, and Python refuses to read a number of thousands of digits.
    text = regex.sub(r"&#?\w{1,10};", lambda entity: html.unescape(entity[0]), text)
    return _TAG.sub(" ", unquote(text))


def _visible(text: str) -> str:
    # Unicode would spell № and ™ as letters, which then stick to the word beside them.
    text = regex.sub(r"[№™℠℡]", " ", _INVISIBLE.sub("", text))
    text = unicodedata.normalize("NFKC", text)
    return _CHINESE_NUMBER.sub(lambda number: number[0].translate(_CHINESE_DIGITS), text)


def _spell(text: str) -> Spelling:
    parts = _WORD.split(text)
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
