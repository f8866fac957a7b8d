"""Each of the matcher's shortcuts gives what the plain computation gives."""

import pickle
import random

from faker import Faker

from trainables.data.chats import Person
from trainables.matching import dates, finding, name_fields, names
from trainables.matching.edges import is_whole, judged
from trainables.matching.mentions import ValueIndex
from trainables.matching.spelling import _unescaped, _visible, letters_of, places, sources, spell, spellings

PIECES = [*"abAB120 ", *" -.,&\\中üßı\u0301«\n<>", "in", "Ab", "00", "\\u00fc", "%41"]


def text_of(rng, size, pieces=PIECES):
    return "".join(rng.choices(pieces, k=size))


def stands_somewhere(text, value):
    """Try every place in every spelling."""
    places = (
        judged(spelt, start, start + len(own.letters), value, own)
        for spelt in spellings(text)
        for own in spellings(value)
        for start in range(len(spelt.letters))
        if own.letters and spelt.letters.startswith(own.letters, start)
    )
    return any(map(is_whole, filter(None, places)))


def test_the_index_finds_all_that_a_search_for_each_value_finds():
    rng = random.Random(0)
    values = sorted({text_of(rng, rng.randint(1, 7)).strip() for _ in range(100)} - {""})
    index = pickle.loads(pickle.dumps(ValueIndex(Person(value, None, {"x": value}) for value in values)))
    hits = 0
    for _ in range(100):
        text = f"{text_of(rng, 8)} {rng.choice(values)} {text_of(rng, 8)}"
        expected = {value for value in values if stands_somewhere(text, value)}
        mentions = index.find(text)
        assert {each.value for each in mentions} >= expected
        assert all(0 <= each.span[0] < each.span[1] <= len(text) for each in mentions)
        hits += len(expected)
    assert hits > 100
    assert pickle.loads(pickle.dumps(index)).find(text) == mentions


def test_a_place_that_is_settled_at_a_glance_is_settled_as_by_the_rules(monkeypatch):
    rng = random.Random(1)
    texts, people = [], []
    for pieces in (PIECES, PIECES[:12]):
        values = [text_of(rng, rng.randint(1, 9), pieces).strip() for _ in range(150)]
        people += [
            Person(str(n % 9), None, {rng.choice(["x", "y", "name"]): each}) for n, each in enumerate(values)
        ]
        texts += [text_of(rng, 12, [*pieces * 20, *values]) for _ in range(400)]
    index = ValueIndex(people)
    quick = list(map(index.find, texts))
    monkeypatch.setattr(finding, "_is_plainly_apart", lambda *_: False)
    monkeypatch.setattr(finding, "_is_plainly_inside", lambda *_: False)
    assert list(map(index.find, texts)) == quick
    assert sum(map(len, quick)) > 1000


def test_letters_are_those_of_the_full_spelling():
    rng = random.Random(2)
    odd = [*PIECES, *map(chr, range(128)), *"ﬁ№Ⅳ٤ーアʼ\u200b\ud800İ", "&uuml;", "<b>"]
    for _ in range(3000):
        text = text_of(rng, 6, odd)
        readings = list(dict.fromkeys(_visible(each) for each in (text, _unescaped(text))))
        spelt = spellings(text)
        assert spelt[: len(readings)] == list(map(spell, readings))
        assert letters_of(text) == [each.letters for each in spelt]
        if readings[0] == text:
            assert sources(text) == [start for start, _ in places(text, spelt[0].letters)]


def test_letters_stay_as_ledgers_have_hashed_them():
    assert letters_of("Jörg O'Dwyer-Straße №5") == ["jorgodwyerstrasse5", "joergodwyerstrasse5"]
    assert letters_of("J\\u00f6rg <b>1</b>") == ["ju00f6rgb1b", "jorg1", "joerg1"]
    assert letters_of("Jörg\nJörg") == ["jorgjorg", "joergjoerg"]


def test_the_patterns_that_a_text_is_spared_find_no_date(monkeypatch):
    rng = random.Random(3)
    pieces = [*"  ./-,'年月", "1987", "87", "3", "09", "th", "March", "мая", "of ", "ninth ", "x"]
    texts = [text_of(rng, 7, pieces) for _ in range(6000)]
    quick = list(map(dates.dates_in.__wrapped__, texts))
    monkeypatch.setattr(dates, "_patterns_for", lambda _: dates._IN_NUMBERS + dates._WITH_NAME)
    assert list(map(dates.dates_in.__wrapped__, texts)) == quick
    assert sum(map(bool, quick)) > 30


def test_a_text_with_one_mark_has_no_two_fields():
    rng = random.Random(4)
    pieces = [*":=|>\t\n <,", "Anna", "Berg", "<a", "x"]
    texts = [text for _ in range(3000) if not name_fields._TWO_FIELDS.search(text := text_of(rng, 6, pieces))]
    assert len(texts) > 300
    assert all(len(record) < 2 for text in texts for record in name_fields._records(text))


def test_a_plain_name_is_taken_apart_as_the_parser_does_it():
    faker = Faker(["en_US", "de_DE", "es_ES", "ru_RU", "vi_VN", "nl_NL"])
    faker.seed_instance(0)
    for name in (faker.name() for _ in range(1500)):
        assert names.name_parts(name) == names._parsed(name)
