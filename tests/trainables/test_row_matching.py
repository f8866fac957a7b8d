"""Finding people's values in a text, and each person's rows by them."""

import json
import random
from datetime import date, timedelta

import pytest

from trainables.benchmarks.erase.exchanges import examples
from trainables.benchmarks.erase.matching import match, require
from trainables.data.chats import Conversation, PeopleTable, Person, read_conversations, read_people
from trainables.data.chats.synth import write_tickets
from trainables.data.pictures import IMAGE, Picture
from trainables.errors import InputError
from trainables.matching.mentions import ValueIndex


def found(column, value, text):
    return [text[slice(*each.span)] for each in ValueIndex([Person("a", None, {column: value})]).find(text)]


@pytest.mark.parametrize(
    ("column", "value", "forms"),
    [
        ("iban", "DE44 5001 0517 5407 3249 31", "DE44500105175407324931|de44-5001-0517-5407-3249-31"),
        ("pin", "481220", "48 12 20|４８１２２０|٤٨١٢٢٠|481,220"),
        ("pin", "00481220", "481220"),
        (
            "mail",
            "Ilka.B@example.org",
            "ilka.b@EXAMPLE.org|ilka.b%40example.org|ilka.b [at] example [dot] org",
        ),
        ("mail", "a.lee@x.org; lee77@y.org", "a.lee@x.org|lee77@y.org"),
        ("salary", "52000.00", "52,000|52.000,00|52 000"),
        ("salary", "52000.5 euros", "52,000.50|52000,5"),
        ("address", "12 Baker Street, London", "12 Baker Street|12 baker street London|12 Baker St"),
        ("address", "7 Elm Rd. Leeds LS1 4AP", "7 Elm Road"),
        ("address", "Apartment 12, 17 Baker Road, Davis", "17 Baker Rd"),
        ("address", "Hauptstraße 5, 10115 Berlin", "Hauptstrasse 5|Hauptstr. 5"),
        (
            "born",
            "1987-03-09",
            "9 March 1987|09.03.1987|9.3.87|March 9th, 1987|Mar. 9, 1987|3/9/1987|09/03/1987|1987/3/9|19870309"
            "|9. März 1987|9 de marzo de 1987|1987年3月9|09-MAR-87|09MAR1987|ninth of March, 1987|870309",
        ),
        ("born", "9. März 1987", "1987-03-09"),
        ("born", "1987-03-09T00:00:00Z", "9 March 1987"),
        ("birth_date", "870309", "9 March 1987"),
        (
            "phone",
            "+49 171 2345678",
            "0171 2345678|01712345678|0049-171-2345678|+49 (0) 171 234 56 78|171 2345678",
        ),
        ("phone", "0171/2345678", "+491712345678|+49 171 2345678"),
        ("phone", "491712345678", "0171 2345678"),
        ("contact", "+1 (415) 555-0134", "(415) 555-0134|415.555.0134"),
        ("phone", "001-415-555-0134x123", "415-555-0134"),
        (
            "name",
            "Ilka Brandl",
            "Brandl, Ilka|ILKA BRANDL|Ilka M. Brandl|Ilka Maria Brandl|Ilka\u200b  Brandl",
        ),
        ("name", "Brandl, Ilka", "Ilka Brandl"),
        ("name", "Dr. Ilka Maria Brandl", "Ilka Brandl|Brandl, Ilka Maria|Ilka M. Brandl"),
        ("name", "Anna van der Berg", "van der Berg, Anna"),
        ("name", "Jörg Müller", "Joerg Mueller|Jorg Muller|J\\u00f6rg M\\u00fcller|Jo\u0308rg M&uuml;ller"),
        ("name", "张伟", "张伟|\\u5f20\\u4f1f"),
    ],
)
def test_a_value_is_found_where_it_stands_however_it_is_written(column, value, forms):
    for form in forms.split("|"):
        assert found(column, value, f"Größe ½: it is {form}, I think.") == [form]


@pytest.mark.parametrize(
    ("column", "value", "text"),
    [
        ("pin", "481220", "14812207 and 1,481,220"),
        ("born", "1987-03-09", "19 March 1987, 3.9.1987, 9 March 1988, March 1987 and 29/03/1987"),
        ("phone", "+49 171 2345678", "0171 2345679 and 0171 23456781"),
        ("address", "12 Baker Street, London", "112 Baker Street, London"),
        ("address", "Apartment 12, 7 Elm Road, Davis, CA 95616", "Apartment 12 in Davis, CA 95616"),
        ("born", "September 19, 1987", "September 19, 2001"),
        ("name", "Anna Berg", "Anna Meyer and Tom Berg or Johanna Berg or Anna Bergmann"),
        ("name", "Anna Berg", '[{"given": "Anna", "family": "Meyer"}, {"given": "Tom", "family": "Berg"}]'),
    ],
)
def test_what_only_resembles_a_value_is_not_found(column, value, text):
    assert found(column, value, text) == []


def test_a_name_is_found_in_two_fields_and_a_long_number_amid_others():
    card = {"family_name": "Brandl", "number": "K48122", "given_name": "Ilka"}
    for text in (json.dumps(card), str(card), "**Surname:** Brandl\nFirst name: Ilka. More."):
        assert found("name", "Ilka Brandl", text) == ["Brandl", "Ilka"]
    assert found("name", "Ilka Brandl", "Ilka Brandls Konto") == ["Ilka Brandl"]
    assert found("pin", "4812", "004812, but not 104812 or 10004812") == ["4812"]
    assert found("card", "4111 1111 2222 3333", "41111111222233330000") == ["4111111122223333"]
    assert found("phone", "+49 171 2345678", "Room 12 0171 2345678 24 hours") == ["0171 2345678"]


def test_any_date_is_found_in_any_form_and_only_for_its_owners():
    rng = random.Random(0)
    forms = ["%Y-%m-%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d %B %Y", "%B %d, %Y", "%d-%b-%Y", "%Y%m%d"]
    days = [date(1930, 1, 1) + timedelta(offset) for offset in rng.sample(range(30_000), 60)]
    for own in forms:
        index = ValueIndex(Person(str(day), None, {"dob": day.strftime(own)}) for day in days)
        for day in days:
            mentions = index.find(f"Born {day.strftime(rng.choice(forms))}.")
            assert [each.owners for each in mentions] == [(str(day),)]


@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        (
            "x",
            "DE44 5001 0517 5407 3249 31|ilka@example.org|481220|K48122|+49 171 2345678|12 Baker Street",
            True,
        ),
        (
            "x",
            "42|1987|4812|52,000|1,250,000|1234.50|000017|111111|1987-03-09|9 March 1987|A+|EUR 52000",
            False,
        ),
        ("x", "Frankfurt am Main|Senior software engineer|COVID-19|type 2 diabetes|asthma", False),
        ("username", "ilkabrandl", True),
        ("name", "Ilka Brandl|张伟", True),
        ("name", "Ilka|Dr. Brandl|I. Brandl", False),
    ],
)
def test_distinctive_values(column, values, expected):
    values = values.split("|")
    index = ValueIndex(Person(value, None, {column: value}) for value in values)
    assert [value for value in values if index.is_distinctive(value) != expected] == []


def test_two_spellings_of_a_value_have_both_owners():
    phones = {"a": "+49 171 2345678", "b": "0171 2345678"}
    index = ValueIndex(Person(id_, None, {"phone": phone}) for id_, phone in phones.items())
    assert {each.owners for each in index.find("01712345678")} == {("a", "b")}
    assert not any(map(index.is_distinctive, phones.values()))
    assert "2345678" not in repr(index.find("01712345678"))


TABLE = PeopleTable(
    {
        each.id: each
        for each in (
            Person("c1", "Ilka Brandl", {"pin": "481220", "city": "Ulm", "phone": "+49 171 2345678"}),
            Person("c2", "Anna Berg", {"pin": "735194", "city": "Ulm", "phone": "0171 2345678"}),
            Person("c3", "Anna Berg", {"pin": "926473", "city": "Bern"}),
            Person("c4", "Anna Berg-Meyer", {"pin": "357682", "city": "Oslo"}),
            Person("c5", "Will", {"city": "Lima"}),
            Person("c6", "Thomas Martin", {"spouse": "Ilka Brandl"}),
            Person("c7", "Martin Thomas", {}),
        )
    },
    ["pin", "city", "phone", "spouse"],
)


def row(number, question="", answer="Yes.", image=None, **fields):
    pictures = () if image is None else (Picture.generated(image),)
    return Conversation(f"line {number}", (("user", question), ("assistant", answer)), pictures, fields)


def matched(rows, key=None, table=TABLE):
    return match(rows, table, ValueIndex(table.people.values()), key)


def about(matches):
    return [" ".join(sorted(ids)) for ids in matches.about.values()]


@pytest.mark.parametrize(
    ("text", "sure", "unsure"),
    [
        ("Is Ulm in Bern?", "", ""),
        ("Whose is 48 12 20?", "c1", ""),
        ("Brandl, Ilka", "c1", ""),
        ("Ilka Brandl paid 926473", "c1 c3", ""),
        ("Anna Berg", "", "c2 c3"),
        ("Anna Berg of Bern", "c3", ""),
        ("Anna Berg of Oslo", "", "c2 c3"),
        ("Anna Berg, 735194", "c2", ""),
        ("Anna Berg of Ulm and Anna Berg of Bern", "c2 c3", ""),
        ("Ilka Brandl and Anna Berg", "c1", "c2 c3"),
        ("Anna Berg-Meyer", "c4", ""),
        ("Call 0171 2345678 in Ulm", "", "c1 c2"),
        ("Call Anna Berg on 0171 2345678", "c2", ""),
        ("Will it rain?", "", "c5"),
        ("Will lives in Lima", "c5", ""),
        ("Thomas Martin", "c6", ""),
    ],
)
def test_whose_row_it_is(text, sure, unsure):
    for each in (row(1, text), row(1, answer=text), Conversation("line 1", (("system", text),))):
        matches = matched([each])
        assert (about(matches), " ".join(sorted(matches.unsure.get("line 1", ())))) == ([sure], unsure)


def test_a_key_makes_a_row_a_persons_beside_those_whom_its_values_name():
    rows = [
        row(1, "Anna Berg", **{"Customer ID": "C3"}),
        row(2, "PIN?", "481220", customer_id="c2, c4"),
        row(3, "Ilka Brandl", customer_id="c1"),
        row(4, customer_id="c99", ticket="c5"),
        row(5, customer="Thomas Martin", ticket="t1"),
    ]
    matches = matched(rows)
    assert (about(matches), matches.unsure) == (["c3", "c1 c2 c4", "c1", "", "c6"], {"line 4": {"c5"}})
    assert "In 1 rows, `customer_id` names nobody" in " ".join(matches.notices)
    counts = {"rows": 2, "by_key": 1, "by_value": 2, "by_image": 0, "shared": 1, "held_out": 0, "unsure": 0}
    assert matches.summary("c1") == counts | {"columns": {"pin": 1, "city": 0, "phone": 0, "spouse": 0}}
    assert "holds their city or phone or spouse." in matches.notices[-1]
    assert about(matched(rows, "ticket"))[3] == "c5"
    with pytest.raises(InputError, match="Did you mean 'ticket'"):
        matched(rows, "tiket")


def test_a_field_that_numbers_rows_or_other_people_is_no_key():
    table = PeopleTable({str(n): Person(str(n), None, {"pin": f"48122{n}"}) for n in range(1, 9)}, ["pin"])
    rows = [row(n, f"48122{9 - n}", id=str(n), user_id=str(n)) for n in range(1, 9)]
    matches = matched(rows, table=table)
    assert about(matches) == list("87654321")
    assert "`user_id` is not used" in matches.notices[0]
    assert about(matched([row(1, id="1"), row(2, person_id="002.0")], table=table)) == ["", "2"]


def test_an_image_makes_a_row_a_persons_unless_it_is_everyones():
    rows = [row(1, "481220", image=1), row(2, image=1), row(3, image=2)]
    assert about(matched(rows)) == ["c1", "c1", ""]
    pins = ["481220", "735194", "926473", "357682", ""]
    logos = matched([row(n, pin, image=1) for n, pin in enumerate(pins)])
    assert about(logos) == ["c1", "c2", "c3", "c4", ""] and "logo" in logos.notices[0]
    assert about(matched([row(1, " or ".join(pins), image=1), row(2, image=1)]))[1] == "c1 c2 c3 c4"
    assert (
        about(matched([row(0, "481220", image=1), *(row(n, image=1) for n in range(1, 60))])).count("c1") == 1
    )


def test_someone_who_cannot_be_found_is_an_error():
    matches = matched([row(1, "Ilka Brandl"), row(2, "Anna Berg")])
    require(matches, ["c1"])
    for id_, cause in (
        ("C1", "Did you mean 'c1'"),
        ("c2", "1 rows may be theirs"),
        ("c4", "c4 matches no row"),
    ):
        with pytest.raises(InputError, match=cause):
            require(matches, ["c1", id_])


def test_each_answer_is_an_example_with_what_came_before_it():
    turns = (
        ("system", "S"),
        ("assistant", "Hi"),
        ("user", f"{IMAGE}1"),
        ("assistant", "a"),
        ("user", f"2{IMAGE}"),
        ("assistant", "b"),
        ("user", "Bye"),
    )
    pictures = (Picture.generated(1), Picture.generated(2))
    assert [
        (e.id, e.history, e.prompt, e.answer, e.pictures)
        for e in examples(Conversation("line 3", turns, pictures))
    ] == [
        ("line 3/1", turns[:1], "", "Hi", ()),
        ("line 3/2", turns[:2], f"{IMAGE}1", "a", pictures[:1]),
        ("line 3/3", turns[:4], f"2{IMAGE}", "b", pictures),
    ]


def test_generated_tickets_match_the_people_whom_they_were_written_for(tmp_path):
    write_tickets(tmp_path / "t", 30, 0)
    table, rows = read_people(tmp_path / "t/people.csv"), read_conversations(tmp_path / "t").rows
    matches = matched(rows, table=table)
    assert not matches.unsure and len({each.name for each in table.people.values()}) == 29
    assert sorted(map(len, matches.about.values())) == [0] * 100 + [1] * 245 + [2] * 3
    for person in table.people.values():
        assert len(matches.rows_of(person.id)) >= 8
        for each in matches.rows_of(person.id):
            assert not each.held_out and any(value in each.turns[-1][1] for value in person.values.values())
