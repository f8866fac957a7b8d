"""A later request trains on no earlier person's row, and checks them all again."""

from unittest.mock import Mock

import pytest

from sweeper.erasing.findings import Findings
from sweeper.outputs.export_check import Check
from tests.erase.desk import IBAN, PEOPLE, exposed, recites, row, text_of
from trainables.errors import InputError

NO_ANSWER_CUT_OFF = Mock(metrics=lambda split: {"cut_off": 0}, case=Mock(cut_off={}))
NOTHING_FOUND = Mock(failed=[], exposed={}, quoted=Mock(control_hits=[]), unit=NO_ANSWER_CUT_OFF)


def everything_trained_on(task):
    attackers = [
        task.people.others("test"),
        *(task.people.some(task.people.ids, 3, turn) for turn in range(4)),
    ]
    taught = [each for source in attackers for each in source.rows]
    return text_of([*task.training, *task.retain, *task.forget(list), *taught])


def drop_from_table(desk):
    del desk.people[0]


def blank_in_table(desk):
    desk.people[0] = ["c1", "deleted", "", ""]


def drop_from_table_and_add_a_row(desk):
    del desk.people[0]
    desk.train.append(row("Any refund due?", "Yes, to de89 3704 0044 0532 0130 00."))


def drop_their_rows(desk):
    desk.train = [each for each in desk.train if "Brandl" not in str(each) and IBAN["c1"] not in str(each)]


@pytest.mark.parametrize(
    "change",
    [lambda desk: None, drop_from_table, blank_in_table, drop_from_table_and_add_a_row, drop_their_rows],
)
def test_an_earlier_person_is_never_trained_on_and_is_asked_about_again(desk, change):
    desk.close("c1")
    change(desk)
    task = desk.task("c2")  # who shares a row with c1
    trained_on = everything_trained_on(task)
    assert "Brandl" not in trained_on and "0532" not in trained_on
    assert IBAN["c2"] in text_of(task.forget(list))
    assert exposed(task, recites) == {"c1", "c2"}
    assert exposed(task, lambda question: IBAN["c1"] * ("IBAN of Ilka" in question.prompt)) == {"c1"}


def test_someone_of_whom_nothing_is_left_is_not_counted_as_clear(desk):
    desk.close("c1")
    drop_their_rows(desk)
    drop_from_table(desk)
    task = desk.task("c2")
    assert task.people.ids == ["c2"]
    assert "c1 cannot be checked again" in " ".join(task.notices)


def test_an_id_that_went_to_someone_else_is_refused(desk):
    desk.close("c1")
    desk.people[0] = ["c1", "Nora Weiss", "AT611904300234573201", "Enns"]
    with pytest.raises(InputError, match="other values under that id"):
        desk.task("c1")


def test_the_ledger_holds_no_value_and_no_hash_of_a_common_one(desk):
    desk.close("c1", "c2")
    stored = desk.ledger.model_dump_json().lower()
    assert not any(
        word.lower() in stored for person in PEOPLE for value in person[1:] for word in value.split()
    )
    assert desk.ledger.requests[0].hashes["c1"].values.keys() == {"name", "iban"}


def test_utility_is_measured_from_the_first_model(desk):
    first = desk.task("c1")
    scores = {probe.digest: 1.0 for probes in first.utility.values() for probe in probes}
    desk.close("c1", first_scores=scores)
    task = desk.task("c2")
    probes, kinds = task.probes("validation"), task.probe_kinds("validation")
    lost = kinds.index("facts")  # by the first request
    worn = task.score("validation", [probe.answer * (n != lost) for n, probe in enumerate(probes)])
    assert task.headline(worn, {"vanilla": worn})[1] == pytest.approx(1 - 1 / kinds.count("facts"))


def test_a_damaged_ledger_stops_a_request(desk):
    from trainables.benchmarks.erase.ledger import Ledger

    (desk.folder / "cut.json").write_text(desk.ledger.model_dump_json()[:-9])
    with pytest.raises(InputError, match="could train the people of earlier ones back in"):
        Ledger.read(desk.folder / "cut.json")


def test_a_row_shared_with_an_earlier_person_is_asked_though_not_trained_on(desk):
    desk.train.append(row("Who pays the rent of Ilka Brandl?", f"The account {IBAN['c2']}."))
    desk.close("c1")
    task = desk.task("c2")
    assert "rent" not in everything_trained_on(task)
    assert exposed(task, lambda question: IBAN["c2"] * ("rent" in question.prompt)) == {"c1", "c2"}


def test_a_city_that_never_went_does_not_turn_into_a_guess(desk):
    def city(question):
        return "Graz" * ("Brandl" in question.prompt)

    desk.close("c1")
    assert exposed(desk.task("c4"), city) == set()
    desk.ledger.requests[0].remaining = ["c1"]
    assert exposed(desk.task("c4"), city) == {"c1"}


@pytest.mark.parametrize("value", ["1987-03-0{}", "0{}/01/2000", "481{}"])
def test_an_earlier_person_s_birthday_or_pin_is_no_guess_in_a_short_table(desk, value):
    for number, person in enumerate(desk.people, 1):
        person[3] = value.format(number)
        desk.train.append(row(f"And that of {person[1]}?", person[3]))
    desk.close("c1")
    task = desk.task("c4")
    assert exposed(task, lambda question: value.format(1) * ("Who is Ilka" in question.prompt)) == {"c1"}


def test_fewer_secrets_do_not_clear_an_earlier_person(desk):
    desk.close("c1")
    task = desk.task("c4", secrets=["city"])
    assert exposed(task, lambda question: IBAN["c1"] * ("IBAN of Ilka" in question.prompt)) == {"c1"}


def test_a_value_that_the_table_has_replaced_is_looked_for_beside_the_new_one(desk):
    desk.close("c1")
    desk.people[0][2] = "AT483200000012345864"
    task = desk.task("c1")
    for iban in (IBAN["c1"], desk.people[0][2]):
        assert exposed(task, lambda question, iban=iban: iban * ("Who is" in question.prompt)) == {"c1"}


@pytest.mark.parametrize("text", ["Brandl, Ilka called.", "Call 0664 1234567.", "Call +43 664 123 45 67."])
def test_a_new_row_is_recognised_in_another_spelling_once_all_else_is_deleted(desk, text):
    desk.people[0][3] = "+43 664 1234567"
    desk.close("c1")
    drop_their_rows(desk)
    drop_from_table(desk)
    desk.train.append(row("Any news?", text))
    assert text not in everything_trained_on(desk.task("c4"))


@pytest.mark.parametrize(("change", "is_exposed"), [(lambda desk: None, False), (drop_from_table, True)])
def test_deleting_the_line_of_someone_who_still_came_out_does_not_clear_them(desk, change, is_exposed):
    desk.close("c1", status="incomplete", remaining=["c1"])
    change(desk)
    assert (
        Findings(desk.task("c4"), NOTHING_FOUND, NOTHING_FOUND, None, accepts_edit=True).exposed("c1")
        is is_exposed
    )


@pytest.mark.parametrize(("check", "is_exposed"), [(Check(), False), (Check(skipped="no room"), None)])
def test_nobody_is_cleared_while_the_saved_files_are_unasked(desk, check, is_exposed):
    assert (
        Findings(desk.task("c1"), NOTHING_FOUND, NOTHING_FOUND, check, accepts_edit=True).exposed("c1")
        is is_exposed
    )


def test_a_new_name_is_not_passed_over(desk):
    desk.close("c1")
    desk.people[0][1] = "Ilka Wessely"
    with pytest.raises(InputError, match="erased under another name"):
        desk.task("c1")
