"""What makes a row unsure, and what does not."""

import random

import pytest
from rapidfuzz.distance import OSA

from trainables.benchmarks.erase.matching import match, require
from trainables.data.chats import Conversation, PeopleTable, Person
from trainables.data.pictures import Picture
from trainables.errors import InputError
from trainables.matching.mentions import ValueIndex
from trainables.matching.name_words import _Names

PEOPLE = [
    Person(
        "c17", "Ottilie Wendrich", {"iban": "DE44 5001 0517 5407 3249 31", "pin": "4812", "note": "lupus"}
    ),
    Person(
        "c18", "Robert Kessling", {"phone": "+44 7700 900461", "mail": "heron71@example.org"}, ("Magpie",)
    ),
    Person("7", "Will Price", {"city": "Ulm"}),
    Person("k-1", "May Tolliver", {}),
    Person("k-2", "Варвара Заболоцкая", {}),
    Person("k-3", "张小明", {}),
    Person("k-4", "Jörg Müßig-O'Dwyer", {}),
    Person("k-5", "김민준", {}),
    Person("k-7", "Szekeres Julia", {}),
    Person("k-6", "Anna van der Berg", {}),
]


def row(text, number=0, image=None, **more):
    pictures = () if image is None else (Picture.generated(image),)
    return Conversation(f"line {number}", (("user", text), ("assistant", "Yes.")), pictures, **more)


def matched(rows, people=PEOPLE):
    rows = [row(each, number) if isinstance(each, str) else each for number, each in enumerate(rows)]
    table = PeopleTable(
        {each.id: each for each in people}, sorted({c for each in people for c in each.values})
    )
    return match(rows, table, ValueIndex(people))


def may_be(matches, label="line 0"):
    return matches.about[label] | matches.unsure.get(label, frozenset())


def claimed(matches, id_, *others):
    return [each.label for each in matches.unsure.claimed_by(id_, {id_, *others})]


@pytest.mark.parametrize(
    ("id_", "texts"),
    [
        (
            "c17",
            "Ms Wendrich|O. Wendrich|ask wendrich|WENDRICH|Wendrichs Konto|Wendirch rang|W e n d r i c h",
        ),
        ("c17", "owendrich@example.org|scans/wendrich_2.png|MrsWendrich|Wend\u200brich|Вендрих Ottilie"),
        ("c17", "Ottilie, it is on its way|Hi Ottilie|Ottilie W. rang|Tell Ottilie That|scans\\nwendrich"),
        ("c17", "It is 4812|a case of lupus|ends in 324931|5001 0517 5407|****4931|Room 12 5407 3249 31"),
        ("c17", "c17|C-17|c17_front.png|customer=c017"),
        ("c18", "Bob Kessling|Bob, it is late|Skip Kessling|bobkessling|the magpie|heron71|900461"),
        ("c18", '{"first_name": "Bob", "last_name": "Kessling"}|First name: Sepp\nSurname: Kessling'),
        ("7", "Mr Price|mr price|W. Price|bill price|Price has gout|ask Will|Will, hello|price_scan.png"),
        ("7", "customer 7|patient no. 007|user_id=7|ID: 7|person_7/face.png"),
        ("k-1", "May is ill|Tell May|May's card|Toliver"),
        ("k-2", "Счёт Заболоцкой|Звонили Варваре|Zabolotskaya|Frau Zabolotskaja"),
        ("k-3", "张先生的电话|请问小明在吗|Mr Zhang"),
        ("k-4", "Herr Muessig|M\\u00fc\\u00dfig|M%C3%BC%C3%9Fig|M&uuml;&szlig;ig|odwyer|Joerg"),
        ("k-5", "민준이가 왔다|김 씨의 계좌"),
        ("k-7", "Szekeres Juci"),
        ("k-6", "aberg@example.org|Anna Borg|Frau Berg|Ms Borg"),
    ],
)
def test_a_hint_makes_a_row_theirs_to_erase(id_, texts):
    for text in texts.split("|"):
        matches = matched([text])
        assert may_be(matches) == {id_}, text
        assert matches.rows_of(id_) or claimed(matches, id_), text


@pytest.mark.parametrize(
    "text",
    [
        "Will it rain? It may, and at a price it will.",
        "May I pay in May, or on 3 May?",
        "Ottilie Marchand rang. Ottilie is new.",
        "Patel, Ottilie",
        "Стол Варвары Сомовой",
        "<s_surname>Blum</s_surname><s_given_name>Ottilie</s_given_name>",
        '{"family_name": "KESSLING", "given_name": "KEVIN"}',
        "07700 900002, +44 7700 900 002, 14812 and 4931",
        "7 days, c170 and abc17",
        "The van is in Ulm, by the iceberg.",
        "一张纸",
    ],
)
def test_an_ordinary_word_a_stranger_or_another_number_is_no_hint(text):
    assert not may_be(matched([text]))


def test_every_string_of_a_record_is_searched():
    sure = [
        row("Hi", 0, stored=("user", "Hi", "For Ottilie Wendrich")),
        row("Hi", 1, fields={"payee": "DE44500105175407324931"}),
        row("Hi", 2, fields={"first": "Ottilie", "size": "3", "last": "Wendrich"}),
    ]
    matches = matched([*sure, row("Hi", 3, stored=("Will", "x", "Price")), row("Hi", 4, fields={"id": "7"})])
    assert matches.rows_of("c17") == sure
    assert may_be(matches, "line 3") == {"7"} and not may_be(matches, "line 4")


def customers(count, family="Quarnby"):
    givens = "Adam Beth Carl Dora Eric Faye Glen Hugo Iris Joel Kurt Lena".split()
    return [Person(f"p{n}", f"{givens[n]} {family}", {"pin": f"58{n:02}"}) for n in range(count)]


def test_a_row_goes_with_whoever_fits_best_and_with_either_of_two():
    texts = ["Ms Quarnby", "B. Quarnby", "Quarnby, PIN 5800", "Adam Quarnby and Ms Quarnby", "Adam Quarnby"]
    matches = matched(texts, customers(2))
    assert (claimed(matches, "p0"), claimed(matches, "p1")) == (["line 0", "line 2"], ["line 0", "line 1"])
    assert matches.unsure.labels_for({"p1"}) == {"line 0", "line 1", "line 2", "line 3"}
    require(matches, ["p1"])
    with pytest.raises(InputError, match="1 rows may be theirs"):
        require(matched(texts[:1], customers(2)), ["p1"])
    require(matched(texts[:1], customers(2)), ["p0", "p1"])


def test_a_row_that_fits_a_crowd_is_left_out_and_not_erased():
    matches = matched(["Ms Quarnby", "Adam Quarnby. Thanks, Mr Quarnby."], customers(12))
    assert matches.unsure.labels_for({"p1"}) == {"line 0"}
    assert not claimed(matches, "p1")
    assert claimed(matches, *(f"p{n}" for n in range(12))) == ["line 0"]


def test_a_row_about_two_goes_with_both_and_a_nickname_may_be_anothers_name():
    matches = matched(["Bob Kessling asked for Ms Wendrich"])
    assert claimed(matches, "c17") == claimed(matches, "c18") == ["line 0"]
    matches = matched(["Bob Kessling"], [*PEOPLE, Person("b", "Bob Kessling", {})])
    assert (matches.about["line 0"], matches.unsure["line 0"]) == ({"b"}, {"c18"})


def test_a_word_in_everyones_rows_is_no_hint_but_a_name_in_many_rows_is():
    people = [*customers(12), *PEOPLE]
    signed = [f"{each.name}? Ask at Wendrich Motors, by the berg." for each in customers(12)]
    assert not matched(signed, people).unsure
    assert len(matched([f"Wendrich rang at {n}" for n in range(60)], people).unsure) == 60
    assert not matched([f"Lupus, lesson {n}" for n in range(60)], people).unsure


def test_a_number_that_thousands_could_hit_is_left_out_and_not_erased():
    people = [Person(f"p{n}", None, {"pin": str(1001 + 7 * n)}) for n in range(600)]
    matches = matched(["Order 1022"], people)
    assert may_be(matches) == {"p3"} and not claimed(matches, "p3")


def test_an_image_passes_a_hint_on_and_is_no_logo_for_being_in_many_rows():
    matches = matched(
        [row("Ms Wendrich", 0, image=1), row("Her illness?", 1, image=1), row("Hi", 2, image=2)]
    )
    assert claimed(matches, "c17") == ["line 0", "line 1"]
    album = matched([row("Ottilie Wendrich", 0, image=1), *(row("And?", n, image=1) for n in range(1, 60))])
    assert len(claimed(album, "c17")) == 59
    people = customers(12)
    for shown, unsure in ((4, {"p0", "p1", "p2", "p3"}), (12, set())):
        rows = [row(each.name, n + 1, image=1 if n < shown else None) for n, each in enumerate(people)]
        assert may_be(matched([row("Who?", 0, image=1), *rows], people)) == unsure


def test_the_index_of_slips_finds_what_comparing_each_name_finds():
    rng = random.Random(0)
    words = sorted({"".join(rng.choices("abc", k=rng.randint(3, 6))) for _ in range(200)})
    names = _Names({word: {word} for word in words[::2]})
    for word in words:
        assert sorted(names.misspelt(word)) == [each for each in words[::2] if OSA.distance(word, each) == 1]


def test_no_repr_holds_a_name():
    matches = matched(["Wendrich"])
    assert matches.unsure.hints("line 0") and "endrich" not in repr(matches.unsure.hints("line 0"))
