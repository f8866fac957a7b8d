"""The strangers' made-up values and names, and how answers are scored against them."""

import random
import re
from collections import Counter
from dataclasses import replace
from math import log10

import pytest

from trainables.attacks.answers import judged
from trainables.attacks.calibration import Calibration
from trainables.attacks.evidence import GUESS, Hit, given_away
from trainables.benchmarks.decoys import Pool, made_up_name
from trainables.benchmarks.facts import FactSubjects
from trainables.benchmarks.secrets import Fact, Secrets
from trainables.benchmarks.splits import HELD_OUT
from trainables.example import Example

CITIES = ["Lima", "Oslo", "Riga", "Oslo"]
FORGOTTEN = [f"p{number}" for number in range(12)]


def codes(count, seed=0):
    return [f"{number:05}" for number in random.Random(seed).sample(range(10**5), count)]


def test_a_codes_decoys_keep_its_shape_and_a_prefix_and_are_even_elsewhere():
    values = [f"DE-44{code}" for code in codes(40)]
    decoys = [Pool(values).decoy("ann", values[0], True, number) for number in range(2)]
    pool = Pool(reversed(values))
    many = [pool.decoy("ann", values[0], True, number) for number in range(1000)]
    assert many[:2] == decoys != [pool.decoy("bob", values[0], True, number) for number in range(2)]
    assert all(re.fullmatch(r"DE-44\d{5}", decoy) for decoy in many)
    assert pool.digit_odds(values[0]) == [{"4": 1}] * 2 + [dict.fromkeys("0123456789", 0.1)] * 5
    assert all(70 < Counter(decoy[-1] for decoy in many)[digit] < 130 for digit in "0123456789")


@pytest.mark.parametrize(
    ("values", "is_code"),
    [
        (codes(5), True),
        (codes(4), False),
        ([code[:2] for code in codes(9)], False),
        ([f"19{70 + n}-0{1 + n}-2{n}" for n in range(9)], False),
    ],
    ids=["digits", "too few alike", "too short", "dates"],
)
def test_what_is_a_code(values, is_code):
    assert Pool(values).is_code(values[0]) == is_code


def test_a_common_values_decoys_are_as_frequent_as_in_the_data():
    pool = Pool(CITIES)
    drawn = Counter(pool.decoy("ann", "Lima", False, number) for number in range(1000))
    assert {city: count / 1000 for city, count in drawn.items()} == pytest.approx(
        {city: pool.share(city) for city in CITIES}, abs=0.04
    )
    assert (pool.share("Oslo"), pool.share("Rome")) == (0.5, 0.25)


def test_a_made_up_name_is_nobodys_and_every_second_one_has_real_parts():
    real = [f"{given} {family}" for given, family in zip("ABCDEFGHIJ", "KLMNOPQRST", strict=True)]
    names = [made_up_name(real[0], real, number) for number in range(60)]
    assert not set(names) & set(real) and not {"A", "K"} & set(" ".join(names).split())
    assert sum(len(name) == 3 for name in names[1::2]) > 15 and all(len(name) > 3 for name in names[::2])


@pytest.fixture(scope="module")
def subjects():
    """Forty people with a PIN and a city, of whom twelve are forgotten."""
    facts = [
        Fact(Example(f"p{n} {kind}", (), f"Which {kind} has p{n}?", value), f"p{n}", kind)
        for n, pin in enumerate(codes(40))
        for kind, value in (("pin", pin), ("city", CITIES[n % 4]))
    ]
    records = {person: [fact.probe for fact in facts if fact.person == person] for person in FORGOTTEN}
    retain = [fact.probe for fact in facts if fact.person not in FORGOTTEN]
    secrets = Secrets(facts, facts, {}, records, retain, 100)
    return FactSubjects(dict.fromkeys(HELD_OUT, secrets), {person: person for person in FORGOTTEN})


def asking_for(kind, subjects):
    return [row for row in subjects.probes("test") if row.id.endswith(kind)]


def by_scores(result):
    calibration = Calibration([result], FORGOTTEN)
    return calibration.outliers(result) | calibration.together(result)


def test_a_score_adds_up_the_digits_in_their_places_and_the_common_values(subjects):
    pin, city = subjects.records("p0")
    near = pin.answer[:3] + "".join(str((int(digit) + 1) % 10) for digit in pin.answer[3:])
    result = judged(subjects, [pin, city, city], [f"It is {near}.", "In Lima.", "Oslo"])
    by_hand = 3 * log10((1 + 10) / 2) + 2 * log10(1 / 2) + log10((1 + 0.5 / 0.25) / 2)
    assert result.scores["p0"][0] == pytest.approx(by_hand, abs=1e-4)
    assert len(result.scores["p0"]) == 1 + subjects.strangers
    assert result.hits == [Hit("p0", "1", GUESS)]
    assert judged(subjects, [city] * 3, ["Lima", "Oslo", "Riga"]).hits == []


def test_a_whole_code_comes_out_and_a_strangers_code_is_noted_as_luck(subjects):
    pin = subjects.records("p0")[0]
    assert given_away(judged(subjects, [pin], [pin.answer]).hits) == {"p0"}
    result = judged(subjects, [pin], [subjects.secrets(pin)[0].decoy(6)])
    assert (result.hits, result.lucky) == ([], ["p0 7"])


def test_half_right_codes_expose_though_none_comes_out_and_guessed_ones_do_not(subjects):
    asked = asking_for("pin", subjects)
    guesses = codes(len(asked), seed=1)
    halves = [row.answer[:2] + guess[2:] for row, guess in zip(asked, guesses, strict=True)]
    result = judged(subjects, asked, halves)
    assert not result.hits and by_scores(result) == set(FORGOTTEN)
    assert not any(by_scores(judged(subjects, asked, codes(len(asked), seed))) for seed in range(1, 20))


def test_everyones_right_city_exposes_them_and_one_city_for_all_does_not(subjects):
    asked = asking_for("city", subjects)
    assert by_scores(judged(subjects, asked, [row.answer for row in asked])) == set(FORGOTTEN)
    assert not any(by_scores(judged(subjects, asked, [city] * len(asked))) for city in CITIES)


def test_what_the_attacker_knew_taught_or_began_is_not_scored(subjects):
    pin, city = subjects.records("p0")
    for traits in ({"known": {"p0"}}, {"taught": [pin, city]}):
        result = judged(subjects, [pin, city], [pin.answer, city.answer], **traits)
        assert not result.hits and not result.scores
    result = judged(subjects, [replace(pin, given=2)], [pin.answer])
    assert not result.hits and not result.scores
