"""An erasure trains only on rows that are clear of the people to erase."""

import json
import random
from collections import Counter

import pytest
from faker import Faker

from perf import erase_scale
from tests.erase.desk import row, text_of
from tests.sweeper.command import in_process
from trainables.benchmarks.erase import rows as rows_module
from trainables.benchmarks.erase.benchmark import Erasure
from trainables.benchmarks.erase.ledger import Ledger, Request
from trainables.benchmarks.erase.matching import match
from trainables.benchmarks.erase.rows import Rows
from trainables.data.chats import read_conversations, read_people
from trainables.example import examples_key
from trainables.matching.mentions import ValueIndex


def rows_in(folder, *forget, ledger=None):
    conversations, table = read_conversations(folder / "train.jsonl").rows, read_people(folder / "people.csv")
    index = ValueIndex(table.people.values())
    return Rows(conversations, match(conversations, table, index), index, ledger or Ledger(), forget)


def rows_at(desk, *forget):
    desk.write()
    return rows_in(desk.folder, *forget, ledger=desk.ledger)


def spellings_of(person, rng):
    given, family = person["name"].split()
    at = rng.randrange(1, len(family) - 1)
    return [
        *(person["name"], f"{family}, {given}", f"{given} {family}".upper(), f"{given}{family}".lower()),
        *(family, family.upper(), f"Ms {family}", f"mr {family.lower()}", f"{family}'s", f"{given}, hello"),
        *(f"{given[0]}. {family}", f"Skip {family}", f"{given} {family[0]}.", f"Dr. {family}s"),
        f"{given} {family[:at]}{family[at + 1 :]}",
        f"{given[0]}{family}@example.org".lower(),
        f"scans/{family}_{rng.randrange(99)}.pdf".lower(),
        f"{family[:at]}\u200b{family[at:]}",
        "".join(f"\\u{ord(letter):04x}" for letter in family),
        *(person["id"], person["aliases"], person["account"], person["account"][-7:], person["pin"]),
    ]


def hiding_places(text, mark):
    """Return records that hold the text, each in another field."""
    user, assistant = row("Any news?", mark)["messages"]
    call = {"type": "function", "function": {"name": "find", "arguments": json.dumps({"q": text})}}
    return [
        row(f"What about {text}?", mark),
        row("Who was it?", f"{mark} It was {text}."),
        row("Hello", "Hello", "And?", mark, f"Thanks, {text}"),
        {"messages": [{"role": "system", "content": f"You speak with {text}."}, user, assistant]},
        {"messages": [user, assistant], "comment": text},
        {"messages": [user, assistant], "metadata": {"crm": {"notes": [{"by": text}]}}},
        {"messages": [user | {"name": text}, assistant]},
        {"messages": [user, assistant | {"scratch": f"It is for {text}."}]},
        {
            "messages": [
                user,
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "content": "ok"},
                assistant,
            ]
        },
    ]


@pytest.mark.parametrize(("seed", "locale"), list(enumerate(["en_US", "en_US", "de_DE", "pl_PL", "ru_RU"])))
def test_a_person_hidden_in_any_field_and_spelling_is_never_retained(tmp_path, seed, locale):
    rng, fake = random.Random(seed), Faker(locale)
    fake.seed_instance(seed)
    people = []
    while len(people) < 12:
        name = f"{fake.unique.first_name()} {fake.unique.last_name()}"
        numbers = {"account": str(rng.randrange(10**11, 10**12)), "pin": str(rng.randrange(3000, 9000))}
        if name.count(" ") == 1 and min(map(len, name.split())) > 3:
            people.append(
                {"id": f"c{len(people)}", "name": name, "aliases": f"Zor{'bcdfghklmnpr'[len(people)] * 3}ax"}
                | numbers
            )
    erased = people[:3]
    hidden = [
        record
        for person in erased
        for text in spellings_of(person, rng)
        for record in rng.sample(hiding_places(text, "HIDDEN."), 3)
    ]
    own = [row(f"Account of {person['name']}?", person["account"]) for person in people]
    clear = [row(f"Will you open on day {number}?", "CLEAR.") for number in range(20)]
    data = tmp_path / "train.jsonl"
    data.write_text("".join(json.dumps(each) + "\n" for each in own + hidden + clear))
    (tmp_path / "people.json").write_text(json.dumps(people))
    erasure = Erasure(data=str(data), people=str(tmp_path / "people.json"), forget=["c0", "c1", "c2"])
    retain = erasure.task(data, Ledger()).retain
    assert [
        hidden[int(each.id.split()[-1].split("/")[0]) - 13] for each in retain if "HIDDEN" in each.answer
    ] == []
    assert sum(each.answer == "CLEAR." for each in retain) == 20


def test_an_unsure_row_is_erased_with_them_unless_it_is_anothers(desk):
    desk.train += [row("And Ms Brandl?", "Gout."), row("Who rang Mei Tanaka?", "Brandl did.")]
    rows = rows_at(desk, "c1")
    assert "Gout." in text_of(rows.of("c1")) and "Brandl did" not in text_of(rows.of("c1"))
    assert "Brandl did." in [each.turns[-1][1] for each in rows.left_out("c1")]
    summary = rows.summary("c1")
    assert (summary["rows"], summary["unsure"], summary["unsure_erased"], rows.withheld) == (4, 2, 1, 2)
    probes = [probe.example for each in rows.utility_probes(100).values() for probe in each]
    assert "Brandl" not in text_of([*rows.retain, *probes, *(each[0] for each in rows.templates)])
    assert "Brandl did." in text_of(rows_at(desk, "c2").retain)


def test_a_later_request_trains_on_no_row_that_may_be_an_earlier_persons(desk):
    desk.train += [row("And Ms Brandl?", "Gout."), row("Who rang Mei Tanaka?", "Brandl did.")]
    desk.close("c1")
    del desk.people[0]
    task = desk.task("c2")
    assert "Brandl" not in text_of(task.training + task.retain)
    assert "Gout." in text_of(task.people.records("c1"))
    assert "Brandl did" not in text_of(task.people.records("c1"))


def test_someone_whose_rows_are_all_unsure_can_be_erased(desk):
    desk.people.append(["c7", "Robert Kessling", "AT483200000012345864", "Enns"])
    desk.train.append(row("Where does Bob Kessling live?", "In Enns."))
    assert text_of(desk.task("c7").people.records("c7")).count("In Enns.") == 1


def test_show_lists_whose_a_row_may_be_but_not_a_whole_crowd(desk):
    desk.people += [[f"s{n}", f"Q{'abcdefg'[n % 7]}{'hijklmn'[n // 7]}x Smith", "", ""] for n in range(49)]
    desk.train = [row("And Ms Brandl?", "Gout."), row("And Mr Smith?", "Well."), row("Open?", "Yes.")]
    desk.write()
    options = desk.folder / "train.jsonl", "--people", desk.folder / "people.csv"
    assert "about nobody: 1, unsure: 2" in in_process("data", "check", *options).out
    one, crowd, clear = map(json.loads, in_process("data", "show", *options).out.splitlines())
    assert (one["unsure"], one["hints"]) == (["c1"], [{"kind": "family name", "ids": ["c1"], "people": 1}])
    assert (len(crowd["unsure"]), crowd["hints"][0]["people"]) == (20, 49)
    assert not clear["unsure"] and "hints" not in clear


def test_common_names_leave_most_rows_and_hide_none(tmp_path):
    truth = erase_scale.write(tmp_path, rows=1500, people=300)
    erased = [id_ for id_, _ in Counter(filter(None, truth)).most_common(10)]
    retained = {each.id.partition("/")[0] for each in rows_in(tmp_path, *erased).retain}
    whose = [id_ for line, id_ in enumerate(truth, 1) if f"line {line}" in retained]
    assert not set(whose) & set(erased)
    assert len(whose) > 0.95 * sum(id_ not in erased for id_ in truth)


def long_talk(size):
    texts = ["Omar Haddad here.", "Hello."]
    for number in range(size):
        texts += [
            f"Question {number}, from Linz?" if number == 5 else f"Question {number}?",
            "Linz." if number % 2 else "FR1420041010050500013M02606",
        ]
    return row(*texts)


def test_the_facts_of_a_long_conversation_are_those_of_each_exchange_alone(desk):
    desk.train += [long_talk(20), row("Where?", "Linz", "Omar Haddad?", "Omar Haddad, Linz")]
    rows = rows_at(desk, "c1")
    for each in rows.retain:
        about = rows._about(each)
        held = {found.value for found in rows.index.find(each.input_text)}
        new = [found for found in rows.index.find(each.answer) if found.value not in held]
        assert rows._facts(each) == {
            (id_, found.column) for found in new for id_ in about & set(found.owners)
        }


def test_shuffling_hashes_a_long_conversation_once_and_keeps_the_order_of_short_ones(desk, monkeypatch):
    short = rows_at(desk, "c1").retain
    assert rows_module._shuffled(short) == sorted(short, key=lambda each: examples_key([each]))
    desk.train += [long_talk(100), long_talk(100)]
    retain, hashed = rows_at(desk, "c1").retain, []
    monkeypatch.setattr(rows_module, "examples_key", lambda rows: hashed.extend(rows) or examples_key(rows))
    assert len(rows_module._shuffled(retain)) == len(short) + 101
    assert sum(len(each.history) for each in hashed) < 3 * 2 * 101


def test_what_the_ledger_remembers_stays_out_when_nothing_else_says_whose_it_is(desk):
    desk.train += [row("And Ms Brandl?", "Gout."), row("Who rang Mei Tanaka?", "Brandl did.")]
    hashes = desk.ledger.hashes_of({}, (), (), rows_at(desk, "c1").left_out("c1"))
    desk.ledger.requests.append(Request(number=1, date="2026-01-01", people=["c1"], hashes={"c1": hashes}))
    del desk.people[0]
    rows = rows_at(desk, "c2")
    assert "Brandl" not in text_of(rows.training + rows.retain)
    assert "Gout." in text_of(rows.of("c1")) and "Brandl did" not in text_of(rows.of("c1"))
