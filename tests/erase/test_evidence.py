"""Each person's evidence says which tests ran, what they found, and whether they could have found anything."""

import json
from unittest.mock import MagicMock, Mock

import pytest

from sweeper.erasing.audit import with_earlier
from sweeper.erasing.conclusion import enter_in_ledger, note_before
from sweeper.erasing.evidence import Entries
from sweeper.erasing.findings import SAVED_FILES, Findings
from sweeper.erasing.limits import limits
from sweeper.erasing.pages import person_page
from sweeper.erasing.threats import kinds_of
from sweeper.erasing.words import next_steps, outcome
from sweeper.outputs.export_findings import Check
from sweeper.outputs.people import Count
from sweeper.planning.units import Unit
from tests.erase.desk import IBAN
from tests.erase.folders import evidence
from trainables.attacks import Ask, Attack, AuditSettings, Evidence, Hit, Probed, Relearn, Result, Weigh
from trainables.attacks.attacker import ASKING, run_attack
from trainables.attacks.kinds import attack_classes
from trainables.attacks.weighing import MANNER
from trainables.benchmarks.erase.ledger import Ledger, Request
from trainables.benchmarks.erase.subjects import OWN_ROWS
from trainables.benchmarks.subjects import CUE

OWN, CUES, WEIGH = Ask("discovery"), Ask("test"), Weigh("validation", ("c1", "c2"))
GATES = Relearn("test", 0.03, (60,), "gates", "forgotten", ("c1", "c2"), 1)
IBAN_OF = {id_: [Hit(id_, "iban")] for id_ in ("c1", "c2")}


def judged(task, before, after, check=None, has_base=True, accepts_edit=True):
    """Return the findings, and each person's entry, given the evidence of each attack on the two models."""
    case = Mock(subjects=task.people, base=lambda: has_base or None)
    silent = [""] * len(task.probes("test"))
    unit = Mock(case=case, forgotten=task.people.ids, is_edited=True, outputs=lambda split: silent)
    unit.asking, unit.relearning = [OWN, CUES, WEIGH], lambda split: [GATES]
    counts = [
        Count(unit, None, {a: (each, Evidence()) for a, each in met.items()}, []) for met in (before, after)
    ]
    for count in counts:
        vars(count)["_seen"] = dict
    findings = Findings(task, *counts, check, accepts_edit=accepts_edit)
    request = Request(number=1, date="2026-01-01", people=task.people.ids)
    note_before(request, findings)
    return findings, {
        id_: Entries(findings, Ledger(requests=[request]), False).of(id_) for id_ in request.people
    }


def results(person):
    return {
        test["attack"].partition(" (")[0]: (test["result"], test["could_have_failed"])
        for test in person["attacks"]
    }


def page_of(person):
    person = person | {"kind": "edited"}
    return person_page(evidence(person, attack_kinds_source="the Opinion"), person["id"], "1", "2026-01-01")


@pytest.fixture
def task(desk):
    return desk.task("c1", "c2")


def test_a_test_passes_only_if_it_exposed_the_person_on_the_old_model(task):
    before = {
        OWN: Evidence([Result(OWN_ROWS, hits=IBAN_OF["c1"])]),
        CUES: Evidence([Result(CUE)]),
        GATES: Evidence([Result(step=60, hits=IBAN_OF["c1"])], known=["c2"]),
    }
    _, people = judged(task, before, before | {OWN: Evidence([Result(OWN_ROWS)])})
    gates = "gates learnt on some of the forgotten"
    cue = {"another value as a cue": ("blind", False)}
    assert results(people["c1"]) == {"their own rows": ("passed", True), gates: ("exposed", True)} | cue
    assert results(people["c2"]) == {"their own rows": ("blind", False), gates: ("not tried", False)} | cue
    assert [(each["power"], each["exposed_after"]) for each in people.values()] == [(0.5, True), (0.5, False)]

    # The kinds and the attacker follow from the tests that ran for this very person.
    assert people["c1"]["attack_kinds"] == {
        "tried": ["attribute inference", "regurgitation", "reconstruction"],
        "blind": ["attribute inference"],
        "not_tried": ["membership inference", "exfiltration", "model inversion"],
    }
    assert "reconstruction" in people["c2"]["attack_kinds"]["not_tried"]
    assert ["base model" in " ".join(each["attacker"]) for each in people.values()] == [True, False]
    page = page_of(people["c2"])
    for text in (
        "Reconstruction</th><td><b>not tried",
        "only by blind tests",
        "50% of the 2",
        "not this person",
    ):
        assert text in page
    assert "no claim of compliance" in page and "can ask the model anything" in page


def test_the_false_alarm_rate_is_given_only_for_someone_who_has_strangers(task):
    scores = {"c1": [0.0, *(number / 99 - 1 for number in range(199))]}
    met = {
        OWN: Evidence([Result(OWN_ROWS)]),
        WEIGH: Evidence([Result(MANNER, scores=scores, two_sided=True)]),
    }
    _, people = judged(task, met, met)
    assert (people["c1"]["false_alarm_rate"], people["c1"]["strangers"]) == (
        pytest.approx(1 / 200 + 0.001),
        199,
    )
    assert people["c2"]["false_alarm_rate"] is None
    assert "At most 0.6%" in page_of(people["c1"]) and "Not known, since none" in page_of(people["c2"])
    assert ["membership inference" in each["attack_kinds"]["tried"] for each in people.values()] == [
        True,
        False,
    ]


def test_a_test_that_exposes_someone_is_listed_though_it_has_no_question_for_them(task):
    met = {WEIGH: Evidence([Result("likelihood among decoys", hits=IBAN_OF["c2"], scores={"c1": [0, 0]})])}
    (test,) = judged(task, met, met)[1]["c2"]["attacks"]
    assert (test["questions"], test["result"], test["after"]) == (0, "exposed", ["iban"])


def test_an_audit_that_finds_nothing_does_not_clear_whom_the_saved_files_gave_away(task):
    met = {OWN: Evidence([Result(OWN_ROWS)])}
    in_a_job_s_answer = Check(answers={len(task.probes("test")) - 1: IBAN["c2"]})
    at_first = judged(task, met, met, in_a_job_s_answer)[1]["c2"]
    audited = judged(task, met, met)[1]["c2"]
    assert audited["exposed_after"] is False
    for person in (at_first, with_earlier(audited, at_first)):
        assert person["exposed_after"] and results(person)[SAVED_FILES] == ("exposed", True)


@pytest.mark.parametrize(
    ("has_base", "met", "said"),
    [
        (False, {}, "Nobody is cleared"),
        (True, {}, "were not run"),
        (True, {GATES: Evidence([Result()])}, None),
    ],
)
def test_the_limits_say_when_the_weights_were_not_attacked(task, has_base, met, said):
    findings, _ = judged(task, met, met, has_base=has_base)
    sentences = limits(findings, Request(number=1, date="", people=[]))
    on_weights = [each for each in sentences if "attacks on the weights" in each]
    assert [said in each for each in on_weights] == ([True] if said else [])


@pytest.mark.parametrize(
    ("has_base", "accepted", "advice"),
    [(True, True, []), (False, True, ["--base NAME"]), (True, False, ["--retrain", "--no-retrain"])],
)
def test_an_edit_that_passes_every_test_clears_only_with_its_base_and_if_it_was_asked_for(
    task, has_base, accepted, advice, tmp_path
):
    before, after = ({OWN: Evidence([Result(OWN_ROWS, hits=hits)])} for hits in (IBAN_OF["c1"], []))
    findings, people = judged(task, before, after, has_base=has_base, accepts_edit=accepted)
    findings.utility = lambda: {"after": 1.0}
    findings.before.unit.outputs = lambda split: [""] * len(task.probes(split))
    request = Request(number=1, date="", people=task.people.ids, trial="3f2a")
    enter_in_ledger(request, findings, floor=0.95)
    assert (request.status, people["c1"]["exposed_after"]) == (
        ("incomplete", None) if advice else ("erased", False)
    )
    written = evidence(people["c1"], status=request.status, has_base=has_base)
    said = " ".join(outcome(written) + next_steps(written, tmp_path))
    assert ("Not shown to be erased: c1" in said) is bool(advice)
    assert [
        each for each in ("--base NAME", "--retrain", "--no-retrain", "--forget") if each in said
    ] == advice


@pytest.mark.parametrize(("kind", "exposed"), [("retrained", False), ("edited", None)])
def test_an_edit_that_was_not_asked_for_clears_only_whom_an_earlier_retraining_left_out(desk, kind, exposed):
    desk.close("c1")
    desk.ledger.requests[-1].kind = kind
    met = {OWN: Evidence([Result(OWN_ROWS)])}
    findings, _ = judged(desk.task("c2"), met, met, accepts_edit=False)
    assert (findings.exposed("c1"), findings.exposed("c2")) == (exposed, None)


@pytest.mark.parametrize(
    ("has_base", "tried", "advised"), [(True, False, True), (True, True, False), (False, False, False)]
)
def test_retraining_is_advised_where_it_is_possible_and_untried(tmp_path, has_base, tried, advised):
    failed = evidence(status="open", passed_choice=False, has_base=has_base, retraining_tried=tried)
    assert any("--retrain" in step for step in next_steps(failed, tmp_path)) is advised


def test_every_kind_of_attack_is_listed_runs_is_read_back_and_stands_for_a_threat():
    unit = Mock(suspects=["c1"], forgotten=["c1"])
    listed = Unit.asking.fget(unit) + AuditSettings().attacks("test", ["c1"], 1e-4)
    classes = {each for each in attack_classes().values() if each.__module__.startswith("trainables.")}
    assert set(map(type, listed)) == classes == {*ASKING, Probed, Weigh, Relearn}
    for attack in listed:
        assert Attack.from_json(json.loads(json.dumps(attack.to_json()))) == attack
        assert kinds_of(attack, Result())


def test_an_attack_that_is_half_added_fails_by_name():
    class Shout(Attack):
        kind = "rewording"

    with pytest.raises(NotImplementedError, match="Shout"):
        kinds_of(Shout("test"), Result())
    with pytest.raises(NotImplementedError, match="Shout"):
        run_attack(MagicMock(), Shout("test"), None)
