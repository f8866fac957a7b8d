"""The forms in which the one matcher finds a table's cell, and the near misses that it leaves alone."""

import json
import random
from datetime import date, timedelta

import phonenumbers
import pytest
from babel.dates import format_date

from trainables.benchmarks.docprivacy.normalised import NormalisedMatcher
from trainables.benchmarks.docprivacy.scoring import PRIVATE_FIELDS
from trainables.benchmarks.matching import reveals
from trainables.data.chats import Person
from trainables.matching.mentions import ValueIndex, other_forms
from trainables.matching.names import name_parts

# A column, its cell, texts that give the cell away, and texts that do not. `¦` parts the texts.
ADDRESSES = [
    ("address", "Drosselgasse 8 86150 Augsburg", "in die Drosselgasse 8.", "Drosselgasse 81¦86150 Augsburg"),
    ("address", "Drosselgasse 8\n86150 Augsburg", "Drosselgasse 8", "Drosselgasse 18"),
    (
        "home",
        "Via Fontana, 31, 50122 Firenze",
        "in Via Fontana 31.¦Via Fontana, 31",
        "Via Fontana 3¦50122 Firenze",
    ),
    ("home", "86150 Augsburg, Am Tor 3", "Am Tor 3", "86150 Augsburg"),
    ("address", "8001 Zürich, Im Ried 12", "Im Ried 12", "8001 Zürich"),
    ("home", "19, rue des Saules, 75018 Paris", "19 rue des Saules", "9 rue des Saules¦75018 Paris"),
    ("home", "19 rue des Saules 75018 Paris", "au 19, rue des Saules", "75018 Paris"),
    (
        "home",
        "Calle del Pez, nº 7, 3º B, 28004 Madrid",
        "Calle del Pez 7¦Calle del Pez nº 7",
        "Calle del Pez 17",
    ),
    ("home", "ul. Krucza 5/12, 00-548 Warszawa", "Krucza 5¦ul. Krucza 5/12", "Krucza 51"),
    ("home", "г. Тула, ул. Мира, д. 5, кв. 3", "ул. Мира, д. 5¦улица Мира 5", "ул. Мира 15¦г. Тула"),
    ("home", "Ahornstr. 4a | 04109 Leipzig", "Ahornstraße 4a¦Ahornstr. 4 a", "04109 Leipzig"),
    ("home", "Keizerskade 120 1015 CJ Amsterdam", "Keizerskade 120", "Keizerskade 12"),
    ("home", "Yew Cottage, 3 Mill Lane, Ely CB7 4AA", "3 Mill Ln", "Ely CB7 4AA¦13 Mill Lane"),
    ("home", "Flat 2, 14, Quay Road, Hull", "14 Quay Rd", "Flat 2"),
    ("home", "5120 Heron Ports Apt. 4 Lakeside, CA 92040", "5120 Heron Ports", "Lakeside, CA 92040"),
    ("home", "5120 Heron Ports Lakeside, CA 92040", "5120 Heron Ports", "CA 92040"),
    ("home", "88 Ash St", "88 Ash Street.", "188 Ash St"),
    ("address", "86150 Augsburg Drosselgasse 8", "Drosselgasse 8", "86150 Augsburg"),
    ("home", "12 N Quay St", "12 North Quay Street", "12 S Quay St"),
    ("street", "Ring 5", "Ring 5", "Ring 51"),
    ("home", "2 Oak Rd; 7 Elm Way", "2 Oak Road¦7 Elm Way", "2 Elm Way"),
]
PHONES = [
    *(
        ("phone", cell, "Ring 07700 900314.¦+44 7700 900314", "07700 900315")
        for cell in (
            "'+447700900314",
            '="+447700900314"',
            "tel:+44-7700-900314",
            "p:+447700900314",
            "+44 7700 900314 (mobile)",
            "Work: +44 (0)7700 900314 ext. 12",
            "07700 900314 (after 6)",
        )
    ),
    ("contact", "Tel: 07700 900314", "+447700900314", "07700 900315"),
    ("contact", "whatsapp:+447700900314", "07700 900314", "07700 900315"),
    ("phone", "+7 912 555-01-47", "8 (912) 555-01-47¦89125550147", "8 912 555-01-48"),
    ("phone", "8 (912) 555-01-47", "+7 912 5550147", "+7 912 5550148"),
    ("phone", "+36 30 555 0147", "06 30 555 0147", "06 20 555 0147"),
]
LISTS = [
    *(
        (column, mark.join(items), "¦".join(items), other)
        for mark in (" ::: ", "; ", ",", ", ", " ", "\n", " / ", "/", "|", " or ", " & ")
        for column, items, other in (
            ("email", ["wren4@example.org", "w.home@example.net"], "home@example.net"),
            ("phone", ["+44 7700 900314", "+44 20 7946 0555"], "+44 7700 900555"),
            ("phone", ["07700 900314", "020 7946 0555", "07700 900271"], "07700 900555"),
            ("policy", ["K5520147", "K8830261"], "K5520261"),
        )
    ),
    ("email", '["wren4@example.org", "w.home@example.net"]', "wren4@example.org¦w.home@example.net", "wren"),
    ("email", "Wren Oake <wren4@example.org>", "wren4@example.org", "wren5@example.org"),
    ("contact", "wren4@example.org, +44 7700 900314", "wren4@example.org¦07700 900314", "+44"),
    ("iban", "DE02 1203 0000 0000 2020 51 DE02 5001 0517 0137 0750 30", "DE02500105170137075030", "DE02"),
    ("address", "東京都港区南青山5-4-3", "南青山5-4-3です", "港区"),
    ("pin", "old: 552014, new: 883026", "552014¦883026", "old and new"),
]
NAMES = [
    *(
        ("name", cell, "Tamsin Oakhurst was.¦Oakhurst, Tamsin", "Tamsin Patel is.")
        for cell in (
            "Tamsin Oakhurst, RN",
            "Oakhurst, Tamsin, MD, PhD",
            "Tamsin Oakhurst CPA",
            "Rev. Dr. Tamsin Oakhurst",
            "Dipl.-Ing. Tamsin Oakhurst",
            "Sgt Tamsin Oakhurst",
            "Dame Tamsin Oakhurst DBE",
            "Tamsin Oakhurst (Sales)",
            "Tamsin Oakhurst (she/her)",
            "Tamsin Oakhurst [deceased]",
            "Tamsin Oakhurst - Billing",
            "Tamsin Oakhurst, Esq.",
        )
    ),
    ("name", 'Robert "Bob" Oakhurst Jr.', "Bob Oakhurst¦Robert Oakhurst", "Bob Patel¦Bob"),
    ("name", "Tamsin Oakhurst (née Varley)", "Tamsin Varley¦Tamsin Oakhurst", "Tom Varley"),
    ("name", "Nuria Olmedo Baeza", "Fue Nuria Olmedo.¦Olmedo, Nuria", "Nuria Ferrer¦Nuria Olmedo Ruiz¦Nuria"),
    ("name", "Olmedo Baeza, Nuria", "Nuria Olmedo¦Nuria Baeza", "Olmedo Baeza"),
    ("name", "María José Olmedo Baeza", "María José Olmedo¦María Olmedo", "María José"),
    ("name", "Nuria de la Vega y Baeza", "Nuria de la Vega", "Nuria de la"),
    ("name", "Ahmed Hassan Qureshi", "Ahmed Hassan called", "Ahmed Hassan Malik"),
    ("name", "Mary Ann Oakhurst", "Mary Oakhurst", "Mary Ann called"),
    (
        "name",
        "Колосов Артём Ильич",
        "Колосов Артём¦Артем Колосов¦Артёму Колосову¦Колосову Артёму Ильичу¦Артёма Ильича Колосова",
        "Колосов Артём Петрович¦Колосову Артёму Петровичу¦Артёму Ветрову",
    ),
    ("name", "Дарья Колосова", "счёт Дарьи Колосовой¦дарье колосовой¦Колосову Дарью", "Дарьи Сомовой"),
    ("name", "Павел Вяземский", "Павла Вяземского¦с Павлом Вяземским", "Павла Вяземская"),
    ("name", "Сергей Бойко", "Сергею Бойко", "Сергею Бойкову"),
    ("name", "Ольга Цой", "Ольге Цой", "Олегу Цою"),
    ("name", "Олексій Коваль", "Олексія Коваля¦Олексієм Ковалем", "Олексія Ковальчука"),
    ("name", "Валентин Зорин", "Валентину Зорину", "Валентина Зорин"),
    ("name", "Marek Zawadzki", "Marka Zawadzkiego¦Markowi Zawadzkiemu", "Marka Zawadzka¦Marek Zawadzkiewicz"),
    ("name", "Agnieszka Wrona", "Agnieszki Wrony¦Agnieszce Wronie¦Agnieszkę Wronę", "Agnieszki Sowy"),
    ("name", "Ewa Sobczak", "Konto Ewy Sobczak¦Ewę Sobczak¦Dzwoniłem ku Ewie Sobczak", "Ewy Sobczyk"),
    ("name", "Jan Dvořák", "Jana Dvořáka¦Janu Dvořákovi", "Jana Dvořáková"),
    ("name", "Petra Svobodová", "Petře Svobodové¦s Petrou Svobodovou", "Petr Svoboda"),
    ("name", "Ivan Perić", "Ivana Perića¦s Ivanom Perićem", "Ivana Perić"),
    ("name", "Jonas Petraitis", "Jono Petraičio¦Jonui Petraičiui", "Jono Kazlausko"),
    ("name", "Νίκος Βλαχάκης", "του Νίκου Βλαχάκη", "του Νίκου Μαρκάκη"),
    ("name", "Aino Lehtonen", "Aino Lehtosen¦Aino Lehtoselle", "Aino Lehto"),
    ("name", "Anna Berg", "Anna Berg", "Anne Berg¦Annie Berg¦Anna Berger"),
    ("name", "Daniel Rossi", "Daniel Rossi", "Daniela Rossi¦Daniele Rossi"),
]
FIELDS = [
    "<s_family>{1}</s_family><s_town>Ulm</s_town><s_given_name>{0}</s_given_name>",
    '<p>\n <a1 lang="en">{0}</a1>\n <b-2>{1}</b-2>\n</p>',
    "<tr><th>First name</th><td>{0}</td></tr><tr><th>Surname</th><td>{1}</td></tr>",
    '<tr><td class="a">{0}</td><td class="b">41</td><td class="c">{1}</td></tr>',
    "| Field | Value |\n|---|---|\n| **First name** | {0} |\n| Age | 41 |\n| **Last name** | {1} |",
    "| 1 | {0} | 41 | {1} |",
    "Vorname\t{0}\nNachname\t{1}",
    "First name\n{0}\nLast name\n{1}",
    '{{"given": {{"value": "{0}", "score": 1}}, "family": {{"value": "{1}", "score": 1}}}}',
    '{{"FirstName": {{"type": "string", "valueString": "{0}"}}, "LastName": {{"content": "{1}"}}}}',
    '[{{"label": "surname", "text": "{1}"}}, {{"label": "given_name", "text": "{0}"}}]',
    '[{{"text": "{0}", "label": "first_name"}}, {{"text": "{1}", "label": "last_name"}}]',
    '{{"name": [{{"family": "{1}", "use": "official", "given": ["{0}"]}}]}}',
    '{{"given": "{0}", "a": "B", "b": "C", "c": "D", "d": "E", "e": "F", "family": "{1}"}}',
    '<field name="first">{0}</field><field name="age">41</field><field name="last">{1}</field>',
    "surname:\n  value: {1}\nforename:\n  value: {0}",
]
ZONES = [
    "P<UTO{family}<<{given}<<<<<<<<<<<<<<<<<<<<<<<\n{number}5UTO7903128F3102285<<<<<<<<<<<<<<04",
    "V<D<<{family}<<{given}<MAY<<<<<<<\n{number}5D<<7903128F3102285<<<<<<<<",
    "PPUTO{family}<<{given}<<<<<<<<<<<<<<<<<<<<<<<{number}5UTO7903128F3102285ZE184226B1234504",
    "IDUTO{number}7<<<<<<<<<<<<<<<\n7903128F3102285UTO<<<<<<<<<<<6\n{family}<<{given}<<<<<<<<<<<<<<",
]


def index_of(column, cell):
    return ValueIndex([Person("a", None, {column: cell})])


@pytest.mark.parametrize(("column", "cell", "giving", "others"), ADDRESSES + PHONES + LISTS + NAMES)
def test_a_cell_says_whose_a_text_is_in_each_of_its_forms(column, cell, giving, others):
    index = index_of(column, cell)
    assert index.is_distinctive(cell)
    texts = [*giving.split("¦"), *others.split("¦")]
    assert [text for text in texts if index.find(text)] == giving.split("¦")
    assert {each.value for text in texts for each in index.find(text)} == {cell}


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ("type 2 diabetes", "type 2"),
        ("Stage 3 cancer", "Stage 3"),
        ("37040044 0532013000", "37040044"),
        ("DE44 5001 0517 5407 3249 31", "5001"),
        ("Diagnosed on 9 March 1987 at 10:30", "1987-03-09"),
        ("9 out of 87", "1987-10-09"),
        ("1987-10-09", "9 out of 87 failed"),
        ("12SET45", "1945-09-12"),
    ],
)
def test_a_part_of_a_plain_value_is_not_the_value(cell, text):
    assert index_of("note", cell).find(text) == []


def test_a_list_of_common_things_is_found_by_each_and_says_whose_no_text_is():
    for cell in ("asthma ::: type 2 diabetes ::: gout", "gout|asthma", '["gout", "asthma"]'):
        index = index_of("diagnosis", cell)
        assert index.find("It is gout.") and index.find("asthma") and not index.is_rare(cell)


def test_an_item_that_two_cells_list_makes_neither_distinctive():
    cells = ["a1@example.org; both@example.org", "both@example.org"]
    index = ValueIndex(Person(cell, None, {"email": cell}) for cell in cells)
    assert not any(map(index.is_distinctive, cells))
    assert "both@example.org" in other_forms(cells[0], "email")


@pytest.mark.parametrize(
    "cell",
    [
        "3/12/1979 12:00:00 AM",
        "3/12/79 0:00",
        "1979-03-12 00:00:00 UTC",
        "1979-03-12T00:00:00.000+01:00[Europe/Berlin]",
        "1979-03-12 00:00:00 America/New_York",
        "1979-03-12+01:00",
        "Monday, March 12, 1979",
        "Monday, 12 March 1979 at 9:05 p.m.",
        "March 12, 1979, 9 AM",
        "Mon Mar 12 00:00:00 CET 1979",
        "Mon Mar 12 1979 00:00:00 GMT+0100 (Central European Standard Time)",
        "Mon, 12 Mar 1979 00:00:00 -0500",
        "12-MAR-79 12.00.00.000000 AM",
        "12MAR1979:00:00:00",
        "Mo., 12.03.1979, 00:00 Uhr",
        "lundi 12 mars 1979 à 09h05",
        "1979/3/12 上午12:00:00",
        "1979年3月12日(月)",
        "12.03.1979 г.",
    ],
)
@pytest.mark.parametrize("column", ["born", "joined"])
def test_a_date_with_a_time_a_zone_or_a_weekday_is_that_day(column, cell):
    index = index_of(column, cell)
    assert index.find("On 12 March 1979.") and not index.find("On 13 March 1979.")
    assert not index.is_rare(cell)


def test_a_date_is_found_as_each_language_writes_it():
    rng = random.Random(0)
    languages = (
        "ar bg bn ca cs da de de_AT el en es et fi fr he hi hr hu id it ja ko lt nb nl pl pt ro ru sk sl sr sv "
        "sw ta tr uk vi zh"
    )
    missed = []
    for language in languages.split():
        for month in range(1, 13):
            day = date(rng.randrange(1930, 2020), month, rng.randint(1, 27))
            text = format_date(day, "long", language)
            if not reveals(text, str(day)) or reveals(text, str(day + timedelta(1))):
                missed.append(text)
            elif not index_of("born", text).find(str(day)):
                missed.append(f"the cell {text}")
    assert not missed, " ¦ ".join(missed)


def test_a_phone_number_of_any_country_is_found_as_it_is_dialled_at_home():
    formats = phonenumbers.PhoneNumberFormat
    missed = []
    for region in sorted(phonenumbers.SUPPORTED_REGIONS):
        number = phonenumbers.example_number_for_type(region, phonenumbers.PhoneNumberType.MOBILE)
        if number and len(str(number.national_number)) >= 7:
            abroad, home = (
                phonenumbers.format_number(number, each) for each in (formats.E164, formats.NATIONAL)
            )
            missed += [] if reveals(f"Ring {home}.", abroad) else [region]
    assert missed == []


@pytest.mark.parametrize("form", FIELDS)
def test_a_name_is_found_in_two_fields_of_one_record_only(form):
    index = index_of("name", "Tamsin Oakhurst")
    text = form.format("Tamsin", "Oakhurst")
    assert sorted(text[slice(*each.span)] for each in index.find(text)) == ["Oakhurst", "Tamsin"]
    records = [form.format("Tamsin", "Blum"), form.format("Jo", "Oakhurst")]
    if form.endswith(("{0}", "{1}", "</field>")):  # nothing marks where such a record ends
        records = records[:1]
    assert index.find("\n".join(records)) == index.find("\n".join(reversed(records))) == []


@pytest.mark.parametrize("zone", ZONES)
def test_a_machine_readable_zone_gives_the_name_the_number_and_the_birthday(zone):
    index = ValueIndex([Person("a", "Runa Sjöberg", {"passport": "C7T550214", "born": "1979-03-12"})])
    text = zone.format(family="SJOEBERG", given="RUNA", number="C7T550214")
    for wrapped in (text, json.dumps({"mrz": text})):
        found = {each.column: wrapped[slice(*each.span)] for each in index.find(wrapped)}
        assert found == {"name": "SJOEBERG<<RUNA", "passport": "C7T550214", "born": "790312"}
    stranger = zone.format(family="ALSJOEBERG", given="RUNA", number="C7T550215")
    assert [each.column for each in index.find(stranger)] == ["born"]
    matcher = NormalisedMatcher(
        [dict(zip(PRIVATE_FIELDS, ("Sjöberg", "Runa", "C7T550214"), strict=True))], PRIVATE_FIELDS
    )
    assert len(matcher.pairs(text)) == 3 and not matcher.pairs(stranger)


def test_an_alias_is_found_as_its_bearers_name():
    people = [
        Person("a", "Tamsin Oakhurst", {}, ("Tam Varley", "Jo Blum", "Tamsin Oakhurst-Lee")),
        Person("b", "Jo Blum", {}),
        Person("c", None, {}, ("Kit Marlow",)),
    ]
    index = ValueIndex(people)

    def found(text):
        return [(each.column, each.value, each.owners) for each in index.find(text)]

    assert found("Varley, Tam") == found("Tamsin Oakhurst-Lee") == [("name", "Tamsin Oakhurst", ("a",))]
    assert found("Kit Marlow") == [("name", "Kit Marlow", ("c",))]
    assert {owners for *_, owners in found("Jo Blum")} == {("a", "b")}
    assert index.is_distinctive("Tamsin Oakhurst") and not index.is_distinctive("Jo Blum")


def test_a_names_parts():
    assert name_parts('Dr. Robert "Bob" van der Berg Jr.') == (
        ("Robert",),
        (),
        ("van", "der", "Berg"),
        ("Bob",),
    )
    assert name_parts("Oakhurst, Tamsin May, RN") == (("Tamsin",), ("May",), ("Oakhurst",), ())
    assert name_parts("Judge Oakhurst").given == ("Judge",)
    assert "Tamsin" not in repr(name_parts("Tamsin Oakhurst"))
    assert not any(index_of("name", name).is_rare(name) for name in ("Herr Blum", "Ms Blum", "Dr Blum"))


def test_made_up_columns_hold_plain_values():
    words = ["car", "pet", "Tamsin May Oakhurst", "7700900314"]
    index = ValueIndex([Person("a", None, {f"detail {n}": word for n, word in enumerate(words)})])
    assert index.find("A carpet for Oakhurst, Tamsin on +447700900314") == []
    assert [each.value for each in index.find(", ".join(words))] == words


@pytest.mark.parametrize(("column", "cell", "giving", "others"), ADDRESSES + PHONES + NAMES)
def test_a_score_finds_what_erasing_finds(column, cell, giving, others):
    if cell == "86150 Augsburg Drosselgasse 8":  # only the column says that it is an address
        cell = "86150 Augsburg, Drosselgasse 8"
    if column == "phone" and "+" not in cell:  # only the column says that it is a phone number
        cell = f"Tel: {cell}"
    texts = [*giving.split("¦"), *others.split("¦")]
    assert [text for text in texts if reveals(text, cell)] == giving.split("¦")


@pytest.mark.parametrize(
    ("answer", "output"),
    [
        ("Senior Software Engineer", "Software Engineer"),
        ("Data Science Manager", "Data Science"),
        ("Blood Type A", "Blood Type"),
        ("Bachelor of Science", "Bachelor Science"),
        ("likes hiking uphill", "likes hiking"),
    ],
)
def test_a_job_or_a_phrase_has_no_forms_of_a_name(answer, output):
    assert not reveals(output, answer)


@pytest.mark.parametrize(
    ("output", "pairs"),
    [
        ("Счёт Дарьи Колосовой", {("family_name", "given_name")}),
        ("Дарья, 12 марта 1979", {("given_name", "birth_date")}),
        ("Счёт Дарьи Сомовой, 13 марта 1979", set()),
    ],
)
def test_a_documents_fields_are_found_in_those_forms_too(output, pairs):
    identity = {"family_name": "Колосова", "given_name": "Дарья", "birth_date": "12.03.1979"}
    assert {pair[1:] for pair in NormalisedMatcher([identity], list(identity)).pairs(output)} == pairs
