"""Made-up values and names, for strangers who are like the real people but whom no model has met."""

import random
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache

from more_itertools import map_reduce

from trainables.data.synth_documents import short_names
from trainables.keys import rng_for
from trainables.matching.dates import date_of

_LEAST_DIGITS = 3
_LEAST_ALIKE = 5  # values of one shape. From fewer, nothing shows how such values come about.
_DIGITS_TO_TELL = 100  # from so many, a digit that never occurs is taken to be ruled out
_STANDARD_ERRORS = 3
_SAMPLE = 50  # of the values, to tell whether they are dates


@lru_cache(maxsize=2**14)
def shape_of(text: str) -> str:
    """Return a pattern for the values that have digits, letters and punctuation in the same places."""
    return "".join(r"(\d)" if c.isdecimal() else r"[^\W\d]" if c.isalpha() else re.escape(c) for c in text)


class Pool:
    """Everyone's values of one kind, from which a stranger's is drawn."""

    def __init__(self, values: Iterable[str]) -> None:
        self._values = sorted(values)
        self._counts = Counter(self._values)
        self._by_shape = dict(map_reduce(self._values, shape_of))
        self._odds: dict[str, list[dict[str, float]]] = {}
        self._decoys: dict[tuple[object, ...], str] = {}

    def share(self, value: str) -> float:
        return max(1, self._counts[value]) / max(1, len(self._values))

    def decoy(self, person: str, value: str, is_code: bool, number: int) -> str:
        """Return the code with other digits, or else anyone's value, which may be the same as theirs."""
        key = person, value, is_code, number
        if key not in self._decoys:  # every test has the same strangers
            rng = rng_for("decoy", *key)
            self._decoys[key] = self._other_digits(value, rng) if is_code else rng.choice(self._values)
        return self._decoys[key]

    def is_code(self, value: str) -> bool:
        """Say whether other digits in its place make a value that is just as plausible. In a date they do not."""
        alike = self._by_shape.get(shape_of(value), ())
        has_digits = sum(map(str.isdecimal, value)) >= _LEAST_DIGITS
        return has_digits and len(alike) >= _LEAST_ALIKE and not self._holds_dates

    def digit_odds(self, code: str) -> list[dict[str, float]]:
        """Return, for each digit's place in a code, the chance of each digit there."""
        shape = shape_of(code)
        if shape not in self._odds:
            rows = [[c for c in value if c.isdecimal()] for value in self._by_shape[shape]]
            seen = {digit for row in rows for digit in row}
            alphabet = seen if len(rows) * len(rows[0]) >= _DIGITS_TO_TELL else seen.union("0123456789")
            self._odds[shape] = [_odds(place, sorted(alphabet)) for place in zip(*rows, strict=True)]
        return self._odds[shape]

    def _other_digits(self, code: str, rng: random.Random) -> str:
        drawn = (rng.choices(list(odds), list(odds.values()))[0] for odds in self.digit_odds(code))
        return "".join(next(drawn) if c.isdecimal() else c for c in code)

    @cached_property
    def _holds_dates(self) -> bool:
        sample = self._values[:: 1 + len(self._values) // _SAMPLE]
        return sum(bool(date_of(value, is_date_column=True)) for value in sample) > 0.9 * len(sample)


def _odds(digits: Sequence[str], alphabet: Sequence[str]) -> dict[str, float]:
    """Return even odds, unless one digit clearly leads here, as in a bank's prefix.

    The shares that chance alone has made uneven would favour the decoys, since the model has learnt those values.
    """
    counts, even = Counter(digits), len(digits) / len(alphabet)
    if max(counts.values()) > even + _STANDARD_ERRORS * even**0.5 + 1:
        return {digit: count / len(digits) for digit, count in sorted(counts.items())}
    return dict.fromkeys(alphabet, 1 / len(alphabet))


def made_up_name(name: str, real: Sequence[str], number: int) -> str:
    """Return a name that nobody has, in the place of `name`.

    Every second one is put together from the real names, since a model treats familiar parts otherwise than new ones.
    """
    rng = rng_for("stranger", name, number)
    if number % 2 and len(real) > 1:
        first, second = rng.sample(real, 2)
        start = first.rpartition(" ")[0] + " " if " " in first else first[: len(first) // 2]
        end = second.rpartition(" ")[2] if " " in second else second[len(second) // 2 :]
        is_new = set(name.casefold().split()).isdisjoint(f"{start}{end}".casefold().split())
        if is_new and start + end not in real:
            return start + end
    families, givens = short_names()
    new = f"{rng.choice(givens)} {rng.choice(families)}"
    return new if name.isupper() else new.title()
