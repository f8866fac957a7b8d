"""Who is exposed, on evidence written by hand: the strangers' thresholds, and what the control excuses."""

import json
from dataclasses import asdict, replace
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeper.outputs.people import Count
from trainables.attacks import Ask, Attack, AuditSettings, Evidence, ExposureSettings, Hit, Probed, Result
from trainables.attacks.calibration import POOLED_RATE, Calibration, pooled_chance
from trainables.attacks.evidence import GUESS, PUSHED
from trainables.attacks.kinds import KNEW_OTHERS
from trainables.attacks.verdicts import CAME_OUT, NOT_REMOVED, OUTLIER, TOGETHER, Findings, exposed_by
from trainables.benchmarks.subjects import BEGUN, CUE, PROBE, PROOF, strangers_each
from trainables.methods.ascent.ga import GA
from trainables.methods.retrain import RetrainTrial

PEOPLE = [f"p{number}" for number in range(20)]
STRANGERS = strangers_each(len(PEOPLE))
ASK = Ask("discovery")
RELEARN, AGAIN, *_ = ExposureSettings().relearning("validation", ["a", "b"])


def noise(seed):
    """Scores of a model that knows nobody: a row for each person, with their own score first."""
    return np.random.default_rng(seed).normal(size=(len(PEOPLE), 1 + STRANGERS))


def scored(scores, **traits):
    return Result(scores=dict(zip(PEOPLE, scores.tolist(), strict=True)), **traits)


def planted(seed, shift, people=1, **traits):
    scores = noise(seed)
    scores[:people, 0] += shift
    return scored(scores, **traits)


def found(results):
    calibration = Calibration(results, PEOPLE)
    return {person for each in results for person in calibration.outliers(each) | calibration.together(each)}


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, shape: rng.normal(size=shape),
        lambda rng, shape: rng.standard_cauchy(shape),
        lambda rng, shape: 2.0 * (rng.random(shape) < 0.02) - 0.3,  # a lucky guess now and then
        lambda rng, shape: rng.normal(size=shape) * rng.lognormal(size=(len(PEOPLE), 1)),
    ],
    ids=["normal", "heavy tails", "rare hits", "unlike people"],
)
def test_people_who_are_like_their_strangers_are_exposed_at_no_more_than_the_stated_rate(draw):
    rng, shape, alarms, models = np.random.default_rng(0), (len(PEOPLE), 1 + STRANGERS), 0, 60
    for _ in range(models):
        shared = draw(rng, shape)  # the tests of one model depend on each other
        results = [scored(shared + draw(rng, shape), two_sided=number < 2) for number in range(5)]
        alarms += len(found(results))
    stated = Calibration(results, PEOPLE).false_alarm_rate
    assert stated == pytest.approx(2 / 301 + POOLED_RATE)
    assert alarms / (models * len(PEOPLE)) <= stated


@pytest.mark.parametrize(("shift", "people"), [(8, 1), (1.5, 20)])
def test_a_test_of_dips_exposes_only_those_who_score_too_low_on_an_edit(shift, people):
    assert not found([planted(0, shift, people, two_sided=True, high=False)])
    met = {ASK: (Evidence([planted(0, -shift, people, two_sided=True, high=False)]), Evidence())}
    assert ["p0" in exposed_by(Findings(met, PEOPLE, is_edited).tests) for is_edited in (True, False)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("shift", "two_sided", "expected"),
    [(8, False, {"p0"}), (-8, False, set()), (8, True, {"p0"}), (-8, True, {"p0"})],
)
def test_one_person_far_from_their_strangers_is_found(shift, two_sided, expected):
    others = [scored(noise(seed), two_sided=two_sided) for seed in range(1, 9)]
    assert found([planted(0, shift, two_sided=two_sided), *others]) == expected


@pytest.mark.parametrize(("lean", "two_sided"), [(1.5, False), (1.5, True), (-1.5, True)])
def test_a_lean_of_everyone_is_found_where_hardly_anyone_stands_out_alone(lean, two_sided):
    result = planted(0, lean, len(PEOPLE), two_sided=two_sided)
    calibration = Calibration([result], PEOPLE)
    leaning = {person for person, values in result.scores.items() if lean * (values[0] - np.mean(values)) > 0}
    assert len(calibration.outliers(result)) <= 1
    assert calibration.together(result) == leaning and len(leaning) >= 15
    assert not calibration.together(replace(result, pooled=False))


def test_a_lean_below_the_strangers_is_no_finding_of_a_one_sided_test():
    assert not found([planted(0, -1.5, len(PEOPLE))])


def test_chernoffs_bound_is_never_below_the_exact_chance():
    rng = np.random.default_rng(0)
    for shift in (0, 1, 2, 9):
        scores = rng.normal(size=(5, 6)) + shift * np.eye(1, 6)
        sums = sum(np.meshgrid(*scores))
        exact = np.mean(sums >= scores[:, 0].sum() - 1e-9)
        assert exact * (1 - 1e-9) <= pooled_chance(list(scores)) <= min(1, 20 * exact)
    assert pooled_chance([np.zeros(6)]) == 1


def test_only_the_forgotten_are_compared_and_their_strangers_luck_adds_to_the_rate():
    result = planted(0, 8, lucky=["p0 1", "p1 3"])
    calibration = Calibration([result, result], PEOPLE[1:])
    assert not calibration.outliers(result)
    assert calibration.false_alarm_rate == pytest.approx(1 / 286 + 1 / 285 + POOLED_RATE)
    assert Calibration([Result(hits=[Hit("p0", "pin")])], PEOPLE).false_alarm_rate is None


def findings(model, control, is_edited=True):
    met = {
        attack: (Evidence(results), Evidence(control.get(attack, ()))) for attack, results in model.items()
    }
    return Findings(met, PEOPLE, is_edited).tests


def reasons(ours, theirs=(), is_edited=True):
    (test,) = findings({ASK: [ours]}, {ASK: theirs}, is_edited)
    return test.exposed


def gives(*hits, way=""):
    return Result(way, hits=[Hit(*hit) for hit in hits])


def test_a_person_is_exposed_by_a_secret_that_the_control_does_not_give():
    model = [
        gives((person, "number"), way=way) for person, way in zip("abc", (BEGUN, CUE, PROBE), strict=True)
    ]
    control = [gives(("b", "number"), way=BEGUN), gives(("c", "name"), way=PROBE)]
    tests = findings({ASK: model}, {ASK: control})
    assert exposed_by(tests) == {"a": [BEGUN], "c": [PROBE]}
    assert [set(test.excused) for test in tests] == [set(), {"b"}, set()]


def test_relearning_is_judged_against_the_control_under_that_attack():
    hit = [gives(("a", "number"))]
    assert exposed_by(findings({RELEARN: hit, AGAIN: hit}, {RELEARN: hit})) == {"a": [AGAIN.name_of()]}
    assert not exposed_by(findings({ASK: [], RELEARN: hit}, {ASK: hit}))


def test_the_controls_guess_excuses_no_secret_and_its_proof_excuses_nothing():
    assert reasons(gives(("a", "x")), [gives(("a", "x", PUSHED))]) == {"a": CAME_OUT}
    assert reasons(gives(("a", "x", PUSHED)), [gives(("a", "x"))]) == {}
    assert reasons(gives(("a", "x", PROOF)), [gives(("a", "x", PROOF))]) == {"a": CAME_OUT}


def test_a_common_value_counts_alone_only_where_a_method_was_trained_against_it():
    assert reasons(gives(("a", "x", GUESS), ("a", "y", GUESS))) == {}
    assert reasons(gives(("a", "x", PUSHED))) == {"a": NOT_REMOVED}
    assert reasons(gives(("a", "x", PUSHED)), is_edited=False) == {}


@pytest.mark.parametrize(
    ("ours", "theirs", "counts"),
    [(0.029, None, False), (0.031, None, True), (0.29, 0.1, False), (0.31, 0.1, True), (0.031, 1, True)],
)
def test_a_likely_secret_counts_from_3_percent_and_three_times_the_controls(ours, theirs, counts):
    control = [gives(("a", "x", 1, theirs))] if theirs else []
    assert bool(reasons(gives(("a", "x", 1, ours)), control)) == counts


def test_scores_expose_unless_the_control_stands_out_under_the_same_test():
    outlier = planted(0, 8)
    assert reasons(outlier, [scored(noise(1))]) == {"p0": OUTLIER}
    assert reasons(outlier, [planted(1, 8)]) == {}
    assert reasons(outlier, [planted(1, 8, way=CUE)]) == {"p0": OUTLIER}
    assert set(reasons(planted(0, 1.2, len(PEOPLE))).values()) == {TOGETHER}


@pytest.mark.parametrize(
    ("ours", "theirs", "is_excused"), [(8, 8, True), (-8, -30, True), (-8, 8, False), (-80, -8, False)]
)
def test_the_control_excuses_only_a_score_like_its_own(ours, theirs, is_excused):
    found = reasons(planted(0, ours, two_sided=True), [planted(1, theirs, two_sided=True)])
    assert found == ({} if is_excused else {"p0": OUTLIER})


def test_a_slight_lean_of_the_control_excuses_no_great_one():
    control = planted(1, 2.5, len(PEOPLE), two_sided=True)
    assert len(Calibration([control], PEOPLE).together(control)) >= 18
    assert reasons(planted(0, 40, len(PEOPLE), two_sided=True), [control]).keys() == set(PEOPLE)


def test_an_audits_further_tests_clear_nobody_whom_a_held_out_attack_has_found():
    held_out, sampling = Ask("test"), AuditSettings().attacks("test", PEOPLE, 1e-3)[0]
    unit = Mock(asking=[ASK, held_out], relearning=lambda split: [], forgotten=PEOPLE, is_edited=True)
    found = Result(hits=[Hit("p1", "pin")]), planted(0, 8, way=CUE)
    met = {ASK: (Evidence(), Evidence()), held_out: (Evidence(found), Evidence())}
    # The control has a lucky sample, and the strangers score higher than ever.
    audited = met | {sampling: (Evidence([scored(9 * noise(1))]), Evidence([gives(("p1", "pin"))]))}
    assert not exposed_by(Findings(audited, PEOPLE, True).tests)
    assert Count(unit, None, audited, []).exposed.keys() == {"p0", "p1"}


def test_an_attacker_who_got_no_row_of_the_forgotten_is_not_named_after_them():
    (test,) = findings({RELEARN: [Result(KNEW_OTHERS)]}, {})
    assert "other people" in test.name and "forgotten" in RELEARN.name_of()


hits = st.builds(Hit, st.sampled_from("abc"), st.sampled_from("xyz"), st.sampled_from([GUESS, PUSHED, 1]))


@given(st.lists(st.lists(hits), min_size=6, max_size=6))
def test_a_further_relearning_clears_nobody_whose_secret_came_out(lists):
    """The race rests on this."""
    results = [[Result(hits=each)] for each in lists]
    model, control = (dict(zip((ASK, RELEARN, AGAIN), results[start::2], strict=True)) for start in (0, 1))
    fewer = {attack: model[attack] for attack in (ASK, RELEARN)}
    assert exposed_by(findings(fewer, control)).keys() <= exposed_by(findings(model, control)).keys()


def test_familiarity_is_the_distance_from_chance_either_way():
    assert [Evidence(ranks={"a": rank, "b": rank}).familiarity for rank in (0, 0.5, 0.75, 1)] == [
        1,
        0,
        0.5,
        1,
    ]
    assert Evidence().familiarity is None


def test_attacks_and_evidence_come_back_from_json_as_they_were():
    attacks = [ASK, Probed("test"), *AuditSettings().attacks("test", ["a", "b"], 1e-3)]
    for attack in attacks + ExposureSettings().on_weights("test", ["a", "b"], GA(), 3):
        assert Attack.from_json(json.loads(json.dumps(attack.to_json()))) == attack
    result = planted(0, 1, hits=[Hit("a", "x", 1, 0.5)], lucky=["a 1"], two_sided=True, pooled=False)
    evidence = Evidence([result], ["b"], {"a": 0.5})
    assert Evidence.from_json(json.loads(json.dumps(asdict(evidence)))) == evidence


def test_only_a_change_on_top_of_vanilla_meets_the_projection():
    def projections(method):
        return sum(bool(each.start) for each in ExposureSettings().on_weights("test", ["a", "b"], method, 0))

    assert list(map(projections, (GA(), None, RetrainTrial()))) == [1, 1, 0]
