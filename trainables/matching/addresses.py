"""Finds the street with its number in a table's address, since that alone gives the address away."""

import re
from functools import lru_cache

_COLUMN = re.compile(
    r"(?<!mail_)(?<!mail)(?<!ip_)(?<!mac_)(ad+res|addr|street|stra(ss|ß)e|anschrift)|indirizzo|direcci|адрес"
)
_SHORT = {"street": "st", "road": "rd", "avenue": "ave", "drive": "dr", "lane": "ln", "boulevard": "blvd"}
_SHORT |= {
    "court": "ct",
    "place": "pl",
    "square": "sq",
    "terrace": "ter",
    "circle": "cir",
    "crescent": "cres",
}
_SHORT |= {"parkway": "pkwy", "highway": "hwy", "trail": "trl", "strasse": "str"}
_OTHER_WORD = _SHORT | {short: word for word, short in _SHORT.items()}
_HAS_OTHER_WORD = re.compile(rf"\b(?:{'|'.join(_OTHER_WORD)})\b|str(?:asse|aße)?\b", re.IGNORECASE)

# The words for a street: those that follow its name, those before it, and those written onto it.
_AFTER = "|".join([*_OTHER_WORD, "way", "close", "row", "walk", "gardens", "grove", "mews"])
_BEFORE = (
    "rue|avenue|boulevard|chemin|impasse|allée|quai|via|viale|corso|piazza|vicolo|calle|carrer|avenida|avda|av"
    "|paseo|plaza|rua|travessa|ulica|ul|aleja|strada|улица|ул|вул|проспект|переулок|пер"
)
_ONTO = (
    "stra(?:ss|ß)e|str|gasse|weg|platz|allee|damm|ufer|straat|laan|gracht|plein|gatan|vägen|gade|vej|veien|katu"
    "|utca|sokak|caddesi"
)
_STREET_WORD = re.compile(rf"\b(?:{_BEFORE})\b\.? ?\w|(?:{_ONTO})\b", re.IGNORECASE)
_NUMBER = r"\d{1,5}(?:[a-z]| bis| [a-z](?= *$| \d))?\b"
_ENGLISH = re.compile(rf"(?<![\w-])\d+\w?(?:-\d+)? (?:\S+ ){{1,4}}?(?:{_AFTER})\b", re.IGNORECASE)
_NUMBER_FIRST = re.compile(rf"(?P<number>{_NUMBER}) (?P<name>\D{{3,}}?)(?= \d{{4}}|$)", re.IGNORECASE)
_SIGN = r"(?:n[or]\.?|n\.?[º°]|д\.|дом|#)"
_NUMBER_LAST = re.compile(
    rf"(?P<name>\D*?[^\W\d]{{3}}\D*?)(?: {_SIGN} ?| |(?<=\.))(?P<number>{_NUMBER})", re.IGNORECASE
)
# These are found amid other words too: a street of one word, and what follows the district in China and Japan.
_ONE_WORD = re.compile(rf"\b[^\W\d]{{2,30}}(?:{_ONTO})\.? ?\d{{1,4}}[a-z]?\b|\b\d+ Broadway\b", re.IGNORECASE)
_AFTER_DISTRICT = re.compile(r"(?<=[区區市县縣])[^区區市县縣\d\s]{2,}\d[\d-]*")
_COMPASS = {"north": "N", "south": "S", "east": "E", "west": "W"}
_COMPASS |= {short.lower(): word for word, short in _COMPASS.items()}
_AFTER_NUMBER = re.compile(rf"(?<=\d )(?:{'|'.join(_COMPASS)})\b(?=\.? \S+ \S)", re.IGNORECASE)
_DROPPED_WORD = re.compile(r"^(?:ul|ulica|ул|улица|вул|calle|c/)\b\.? ?", re.IGNORECASE)

_FLAT = re.compile(
    r"\b(?:flat|apartment|apt|suite|ste|unit|room|floor|building|studio|кв)\b\W+(?:\w*\d\w*|\w)\b",
    re.IGNORECASE,
)
_COMMA_AFTER_NUMBER = re.compile(rf"(^\d+\w?|, \d{{1,3}}\w?(?=, [^,\d]*\b(?:{_AFTER})\b)),", re.IGNORECASE)
_COMMA_BEFORE_NUMBER = re.compile(
    rf"(?<!\d), ?(?=(?:{_SIGN} ?)?\d{{1,4}}\w? ?(?:$|[,/-]| \d))", re.IGNORECASE
)
_LINE_END = re.compile(r"[;|,\n]|:{2,}| [/–-] ")
_POSTCODE = re.compile(
    r"[\d,] (?:\d{4,6}|\d\d-\d{3}) [A-ZÀ-Þ]|^\d{4,5} [A-ZÀ-Þ]\D+, \D+ \d"  # before its town
    r"|\b[A-Z]{2} \d{5}\b|\b[A-Z]{1,2}\d\w? \d[A-Z]{2}\b"  # American and British
)
_TWO_WORDS = re.compile(r"\d+\w?(?: [A-Z][a-zA-Z]{2,}){2}\b")
_HOUSE_DIGITS = 3  # a longer number may be a postcode


def streets(value: str, column: str) -> list[str]:
    """Return the ways to write the street and number of an address, or nothing if the value is no address."""
    is_address = _is_address_column(column) or _POSTCODE.search(value)
    if not is_address and value.islower():  # "4 wheel drive"
        return []
    forms: list[str] = []
    guesses = []  # lines with a number and no word for a street
    for position, line in enumerate(_lines(value)):
        if english := _ENGLISH.search(line):
            forms += [english[0], _AFTER_NUMBER.sub(lambda word: _COMPASS[word[0].lower()], english[0])]
        elif match := _NUMBER_FIRST.match(line) or _NUMBER_LAST.match(line):
            if _STREET_WORD.search(match["name"]):
                forms += _forms(match)
            elif is_address and (position == 0 or not _may_be_postcode(match)):
                guesses.append(match)
    forms += _AFTER_DISTRICT.findall(value) if is_address and not value.isascii() else []
    if is_address and not any(form.count(" ") == 1 for form in forms):
        forms += _ONE_WORD.findall(value)
    if guesses and not forms:
        forms = _forms(min(guesses, key=_may_be_postcode))
    return list(dict.fromkeys(forms + [_HAS_OTHER_WORD.sub(_other_word, form) for form in forms]))


@lru_cache(maxsize=2**6)
def _is_address_column(column: str) -> bool:
    return _COLUMN.search(column) is not None


def _lines(address: str) -> list[str]:
    """Return an address's lines without the flat. In "Via Lanterna, 27" and "27, rue Cler" no line ends."""
    address = _COMMA_AFTER_NUMBER.sub(r"\1", _FLAT.sub(",", address))
    address = _COMMA_BEFORE_NUMBER.sub(" ", address)
    return list(filter(None, map(str.strip, _LINE_END.split(address))))


def _may_be_postcode(line: re.Match[str]) -> bool:
    return sum(map(str.isdigit, line["number"])) > _HOUSE_DIGITS


def _forms(street: re.Match[str]) -> list[str]:
    name, number = street["name"], street["number"]
    if street.re is _NUMBER_LAST:
        number = number.split()[0]  # a letter that stands apart may be the staircase
        return [street[0], f"{name} {number}", f"{number} {name}", f"{_DROPPED_WORD.sub('', name)} {number}"]
    # The town may follow without a comma, where the cell had two lines.
    start = _TWO_WORDS.match(street[0])
    return [street[0], start[0]] if start else [street[0]]


def _other_word(word: re.Match[str]) -> str:
    return _OTHER_WORD.get(word[0].casefold(), word[0])
