"""Undoes the case endings of names, in the languages that decline them. The table of endings is ours."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from trainables.matching.spelling import letters_of

# By language, each ending of the nominative with what stands in its place in the other cases.
# "-" is a name that ends in a consonant. "ek>k" is an ending that loses its vowel before those of "-".
_ENDINGS = {
    "Russian, Ukrainian and Serbian": (
        "-: а у ом ем е ым им і ові еві; ел>л; ец>ц; ок>к; ёк>ьк; ев>ьв; ець>ц; ь: я ю ем ём е и ью еві; "
        "й: я ю ем е и єм єві ї; о: а у ом ові; ий: ого ому им ом его ему; ый: ого ому ым ом; ой: ого ому ым им ом; "
        "а: ы и е у ой ою ей і ої ій ом; я: и е ю ей ёй ею і ї єю; ая: ой ую ей юю"
    ),
    "Polish": (
        "-: a owi em iem ie u; ek>k; eł>ł; ec>c; r: rze; t: cie; d: dzie; i: iego iemu im; y: ego emu ym; "
        "o: i ce ę ą; a: y i ie e ę ą iej ej; ka: ce; ra: rze; ta: cie; da: dzie; ga: dze"
    ),
    "Czech and Slovak": (
        "-: a e ovi em om u i; ek>k; el>l; ec>c; er>r; ý: ého ému ým ém; í: ího ímu ím; á: é ou ej ú; "
        "a: y ě e u ou ovi; e: i í; ka: ce; ra: ře"
    ),
    "Croatian and Slovene": "-: a u om em; ar>r; ec>c; ac>c; o: a u om; e: a u om; a: e i u om",
    "Lithuanian": (
        "as: o ui ą u e ai; is: io iui į iu; tis: čio čiui čiu; ys: io iui į iu; us: aus ui ų umi; "
        "a: os ai ą; ė: ės ei ę e"
    ),
    "Latvian": "s: a am u; š: a am u; is: a im i; a: as ai u; e: es ei i",
    "Greek": "ος: ου ο ε; ης: η; ας: α; α: ας; η: ης",
}
# These decline only the last word of a name.
_LAST_WORD_ENDINGS = {
    "Finnish": "nen: sen sta selle sella sellä selta seltä sesta sestä seen; la: lan laa; lä: län lää; mäki: mäen; "
    "-: lle lla llä lta ltä sta stä ille illa ilta ista",
    "Hungarian": "-: nak nek val vel hoz hez höz tól től ról ről nál nél ért",
}
_MIN_STEM = 2
_MIN_WORD = 3
_VOWELS = "aeiouyаеиоуыэюяіαεηιουω"
_NEVER_DECLINED = re.compile("([оеиуюэoeiu]|[ыи]х)$")
_DECLINING_LETTERS = re.compile("[ąćęłńśźżčďěňřšťůžđėįųāēīūģķļņ\u0370-\u04ff]", re.IGNORECASE)


class Nominative(NamedTuple):
    letters: str
    language: str = ""  # empty for the word as it stands
    is_feminine: bool = False
    is_telling: bool = False  # the ending would hardly make another name, as it does in Anna and Anne


def _rules() -> dict[str, list[tuple[str, str]]]:
    """Return, by each ending of a case, the languages that have it and the nominative's ending."""
    rules = defaultdict(list)
    for language, table in (_ENDINGS | _LAST_WORD_ENDINGS).items():
        rows = table.split("; ")
        cases = {row.split(": ")[0]: row.split()[1:] for row in rows if ": " in row}
        for own, stem in (row.split(">") for row in rows if ">" in row):
            cases[own] = [stem + ending for ending in cases["-"]]
        for own, endings in cases.items():
            for ending in endings:
                rules[ending].append((language, own.strip("-")))
    return dict(rules)


_RULES = _rules()
_LONGEST = max(map(len, _RULES))


@lru_cache(maxsize=2**16)
def nominatives(word: str) -> list[Nominative]:
    """Return the word as it stands, and each name of which it may be a case."""
    found = [Nominative(letters) for letters in letters_of(word)]
    word = word.lower().replace("ς", "σ")
    for cut in range(max(_MIN_STEM, len(word) - _LONGEST), len(word)):
        stem, ending = word[:cut], word[cut:]
        for language, own in _rules_for(ending):
            letters = letters_of(stem + own)[0]
            if len(letters) < _MIN_WORD:
                continue
            if own or letters[-1] not in _VOWELS or language in _LAST_WORD_ENDINGS:
                is_telling = ending == "y" or len(ending) > 2
                found.append(Nominative(letters, language, letters[-1] in "aаяαη", is_telling))
    return found


def _rules_for(ending: str) -> list[tuple[str, str]]:
    # A Greek name may have its accent on the ending.
    is_greek = "\u0370" <= ending[0] <= "\u03ff"
    return _RULES.get(letters_of(ending)[0].replace("σ", "ς") if is_greek else ending, [])


def agree(first: Nominative, second: Nominative, text: str) -> bool:
    """Return whether two words of a text are one name in another case than the nominative."""
    if second.language in _LAST_WORD_ENDINGS or first.language in _LAST_WORD_ENDINGS:
        return not first.language
    if first.language and second.language:
        return first.language == second.language
    changed, same = (first, second) if first.language else (second, first)
    if not changed.language or not (changed.is_telling or _DECLINING_LETTERS.search(text)):
        return False
    if changed.is_feminine:  # a woman's family name stays as it is, unless it ends as her given name does
        return same.letters[-1:] not in "aая"
    return _NEVER_DECLINED.search(same.letters) is not None
