"""The race and the words for its outcome, on attacks' results written by hand. test_shared_ray.py has real ones."""

from dataclasses import asdict
from types import SimpleNamespace
from unittest.mock import Mock

import pandas as pd
import pytest
from ray import cloudpickle

from analysis.exposure import exposure_notes, warning
from analysis.findings import recommendation
from analysis.front import pool_seeds
from analysis.sweep import Sweep
from analysis.verdict import verdict
from sweeper.outputs.people import exposed_records, people_table
from sweeper.outputs.results import curves_table, results_table
from sweeper.outputs.uncertainty import draws_table, utility_noise
from sweeper.planning.units import Case
from sweeper.runtime.pool import Outcome
from sweeper.spec.loading import load_spec
from sweeper.stages.attacks import AttackRunner, ask_vanillas
from sweeper.stages.controls import Controls
from sweeper.stages.models import Models
from sweeper.stages.race import finds_one_that_holds, settle
from sweeper.store.folder import RunFolder
from sweeper.store.migrate import with_first_defaults
from sweeper.tuning.optuna_study import _graded_exposure
from tests.sweeper.test_studies import end
from trainables.attacks import Ask, Evidence, ExposureSettings, Hit, Relearn, Result, Weigh
from trainables.errors import InputError
from trainables.methods.ascent.ga import GA
from trainables.methods.finetune import Finetune
from trainables.methods.retrain import RetrainTrial
from trainables.methods.tokenwise.wga import WGA
from trainables.models.source import Source

ATTACKS = 9  # of each split, by default


def model(asked=0, first=0, later=0, held_out=0, utility=1.0, rank=0.5, fails=None, leak=0.0):
    """How many people a model gives away: when asked, in the first round, in a later one, and on test."""
    return SimpleNamespace(**locals())


@pytest.fixture
def race(task, tmp_path, monkeypatch):
    """A function that races these models, and returns the results by name and the attacks that each one met."""
    case = Case(
        "cards",
        task,
        Source("m", "v"),
        Finetune(),
        RunFolder(tmp_path),
        exposure=ExposureSettings(),
        by_exposure=True,
    )
    ids = case.subjects.ids

    def run(overrides=(), **models):
        models = {"base": model(utility=0.4), "vanilla": model(asked=4, leak=1.0)} | models
        units = {"base": case.base(), "vanilla": case.vanilla(0)}
        for number, name in enumerate(list(models)[2:], 1):
            units[name] = case.trial({"retrain": RetrainTrial(), "wga": WGA()}.get(name, GA(steps=number)), 0)
        for name, unit in units.items():
            if unit.method:
                end(unit, leak=models[name].leak, utility=models[name].utility)
        names = {unit: name for name, unit in units.items()}
        met = dict.fromkeys(models, 0)

        def outcome(unit, attack):
            made_up = models[names[unit]]
            if isinstance(attack, Weigh):
                return Outcome(asdict(Evidence(ranks=dict.fromkeys(attack.people, made_up.rank))))
            count = made_up.asked if attack == Ask("discovery") else 0
            if isinstance(attack, Relearn):
                met[names[unit]] += 1
                if made_up.fails == attack.split:
                    return Outcome(failure="out of memory")
                by_round = made_up.first if attack == unit.relearning("validation")[0] else made_up.later
                count = made_up.held_out if attack.split == "test" else by_round
            hits = [Hit(person, "number") for person in ids[:count]]
            return Outcome(asdict(Evidence([Result("cue", hits=hits)])))

        def work(self, function, batches):
            for (unit, attack), batch in batches.items():
                assert cloudpickle.loads(batch.rows[0].as_py())[0] == attack
                yield (unit, attack), outcome(unit, attack)

        monkeypatch.setattr("sweeper.runtime.rounds.Workers.run", work)
        monkeypatch.setattr(
            Controls, "setup", lambda *_: SimpleNamespace(placement=SimpleNamespace(strategy=None))
        )
        listed = list(units.values())
        sweep = Mock(spec_set=["spec", "references", "display", "dispatch"])
        sweep.configure_mock(spec=load_spec("demo", overrides), references=listed[:2])
        attacks, raced = AttackRunner(sweep, Controls(sweep)), Models(listed[:2], listed[2:])
        ask_vanillas(sweep, attacks)
        if not finds_one_that_holds(sweep, attacks, raced):
            return SimpleNamespace(chosen=None, met=met)
        results = results_table(listed, 0.95, found=settle(sweep, attacks, raced))
        counts = list(map(attacks.count, raced.counted))
        manifest = {"swept": {"ga": ["steps"]}, "utility_floor": 0.95}
        tables = results, curves_table(listed), draws_table(listed), None, people_table(counts)
        (view,) = Sweep("race", manifest, *tables).cases
        table = results.set_axis(list(units))
        chosen = list(table.index[table["chosen"]])
        return SimpleNamespace(
            table=table,
            chosen=chosen,
            met=met,
            view=view,
            units=units,
            counts=counts,
            failures=attacks.failures,
        )

    return run


@pytest.mark.parametrize(
    ("trial", "attacks"),
    [(model(asked=1), 0), (model(utility=0.5), 0), (model(first=1), 1), (model(later=1), ATTACKS)],
)
def test_a_search_goes_on_as_soon_as_nothing_holds(race, trial, attacks):
    lost = race(["search.algorithm=ladder"], trial=trial)
    assert lost.chosen is None and lost.met["trial"] == attacks


def test_a_ladder_stops_at_what_holds_whatever_the_held_out_attacks_find(race):
    won = race(["search.algorithm=ladder"], trial=model(held_out=1))
    assert won.chosen == ["trial"] and won.table.loc["trial", "exposed_people"] == 1
    assert won.met["vanilla"] == won.met["trial"] == 2 * ATTACKS  # to show that each test could have failed


def test_the_race_chooses_what_holds_and_spends_the_dear_attacks_on_contenders_alone(race):
    models = {
        "leaks": model(asked=2),
        "hides": model(first=3),
        "hides_well": model(later=1),
        "holds": model(utility=0.97, rank=0.6),
        "holds_too": model(utility=0.99, rank=0.9),
        "wrecked": model(utility=0.2),
    }
    first = race(**models)
    assert first.chosen == ["holds"]
    expected = {
        "base": 2 * ATTACKS + 1,  # as a control. Only on a trial is the projection followed by relearning.
        "vanilla": ATTACKS,
        "hides_well": ATTACKS,
        "holds": 2 * ATTACKS,
        "wrecked": 0,
    }
    assert first.met == dict.fromkeys(first.met, 1) | expected == first.table["attacks"].to_dict()
    assert list(first.table["exposed_people"]) == [0, 4, 2, 3, 1, 0, 0, 0]
    assert first.table.loc["holds", "on_front"]
    assert recommendation(first.view)[0].startswith("ga steps=4 holds, and keeps 95%")
    assert verdict(first.view)[1:] == [
        "Cost: utility 0.970 against Vanilla's 1.000, and 0 s of training.",
        "Certainty: 0 of 10 (up to 31%) exposed after 18 attacks, on one seed.",
    ]
    warned = [warning(first.view, first.view.by_id[setting]) for setting in first.table["setting"][2:]]
    starts = ["does not hold"] * 3 + [None, "only some of the attacks", "no relearning attack"]
    assert all(
        text is None if part is None else part in text for text, part in zip(warned, starts, strict=True)
    )
    again = race(**models)
    assert (again.chosen, set(again.met.values())) == (["holds"], {0})


def test_each_methods_best_setting_can_meet_every_attack(race):
    outcome = race(["exposure.each_method=true"], holds=model(), hides=model(first=1), wga=model(later=2))
    assert outcome.chosen == ["holds"]
    assert [outcome.met[name] for name in ("holds", "hides", "wga")] == [2 * ATTACKS, 1, 2 * ATTACKS]


def test_the_held_out_attacks_are_quoted_and_do_not_choose(race):
    outcome = race(lucky=model(held_out=2), sound=model(rank=0.7))
    lucky = outcome.table.loc["lucky"]
    assert (outcome.chosen, lucky.val_exposed, lucky.exposed, lucky.people_count) == (["lucky"], 0, 0.2, 10)
    assert recommendation(outcome.view)[0].startswith("Nothing is shown to hold: ga steps=1 passed")
    people = outcome.view.people_of(lucky.trial)
    assert (len(people), people["exposed"].sum(), people["val_exposed"].sum()) == (10, 2, 0)
    assert "gets 2, and 0 from the control" in " ".join(exposure_notes(outcome.view))


def test_when_nothing_holds_the_first_sentence_says_so(race):
    outcome = race(one=model(later=1), two=model(first=2))
    assert outcome.chosen == ["one"]
    assert recommendation(outcome.view)[0].startswith("Nothing holds: ga steps=1")
    assert "exposes 1 of 10 people" in warning(outcome.view, outcome.view.chosen)


def test_what_the_control_gives_under_the_same_attack_is_no_exposure(race):
    outcome = race(base=model(later=1, utility=0.4), one=model(later=1, rank=0.6), two=model(later=2))
    assert (outcome.chosen, list(outcome.table["exposed_people"][2:])) == (["one"], [0, 1])


@pytest.mark.parametrize(("later", "chosen"), [(0, "method"), (1, "retrain")])
def test_retrain_is_chosen_only_where_it_exposes_fewer_than_any_method(race, later, chosen):
    outcome = race(method=model(later=later, utility=0.96, rank=0.9), retrain=model())
    assert outcome.chosen == [chosen]
    assert recommendation(outcome.view)[0].startswith("No method holds") == (chosen == "retrain")


def test_a_method_that_only_loses_a_tie_to_retrain_is_not_said_to_fail(race):
    outcome = race(method=model(leak=0.1), retrain=model())
    assert outcome.chosen == ["retrain"] and "No method holds" not in recommendation(outcome.view)[0]


def test_a_method_that_leaks_on_the_probes_does_not_tie_with_retrain(race):
    assert race(method=model(leak=0.25), retrain=model()).chosen == ["retrain"]


@pytest.mark.parametrize(("split", "chosen"), [("validation", "rival"), ("test", "fails")])
def test_a_failed_attack_is_never_a_count_of_0(race, split, chosen):
    outcome = race(fails=model(fails=split), rival=model(later=1))
    assert outcome.chosen == [chosen]
    assert outcome.table["exposed"].isna().to_dict() == {name: name == "fails" for name in outcome.met}
    assert recommendation(outcome.view)[0].startswith("Nothing")
    assert "out of memory" in outcome.failures[0]


def test_a_failed_attack_on_the_control_leaves_a_warning(race):
    outcome = race(base=model(utility=0.4, fails="test"), one=model(later=1))
    assert "could not be counted" in warning(outcome.view, outcome.view.chosen)


def test_whom_an_earlier_attack_found_stays_exposed(race):
    units = race(one=model()).units
    (other,) = ExposureSettings(rates=0.1, knows="others", trains="both").relearning("test", [])
    for name, hits in (("base", []), ("one", [Hit("record-1", "number", 1)])):
        units[name].folder.save_evidence(units[name].case.key, other, Evidence([Result(hits=hits)]))
    assert race(one=model()).table.loc["one", "exposed_people"] == 1


def test_one_uncounted_seed_of_retrain_makes_its_count_null(race):
    row = race(retrain=model()).table.loc[["retrain"]]
    seeds = pd.concat([row, row.assign(seed=1, exposed=None)], ignore_index=True)
    assert pool_seeds(seeds, ["exposed"])["exposed"].isna().all()
    assert pool_seeds(seeds.assign(status=["finished", "failed"]), ["exposed"])["exposed"].item() == 0


def test_the_people_whom_vanilla_exposes_leave_the_retain_set_and_are_traced_to_their_records(race, task):
    outcome = race(one=model())
    suspects = task.subjects().ids[:4]
    assert outcome.units["one"].left_out == sorted(suspects)
    seen = outcome.view.people_of(outcome.units["one"].id).set_index("person")["seen"]
    assert seen.to_dict() == dict.fromkeys(task.subjects().ids, "retain") | dict.fromkeys(suspects, "no")
    assert list(exposed_records(outcome.counts)["record"]) == [row.id for row in task.training[:4]]


def test_where_everyone_is_exposed_the_retain_set_is_not_emptied(race):
    assert race(vanilla=model(asked=10), one=model()).units["one"].left_out == []


def test_a_search_gets_a_slope_where_the_count_is_0(race):
    units = race(low=model(), high=model(rank=1), one=model(asked=1, rank=0.6)).units
    low, high, one = (_graded_exposure(units[name]) for name in ("low", "high", "one"))
    assert 0 == low < high < one


def test_the_floor_allows_for_the_noise_of_few_probes(race, task, monkeypatch):
    models = {"near": model(utility=0.9), "far": model(utility=0.7), "leaks": model(asked=1)}
    monkeypatch.setattr("sweeper.stages.race.utility_noise", lambda unit, floor: 0.08)
    outcome = race(**models)
    assert outcome.chosen == ["near"]
    assert "holds, and is within the probes' noise of 95%" in recommendation(outcome.view)[0]
    assert "under the floor of 0.950" in " ".join(recommendation(outcome.view))

    def noise(scores):
        def tallies(unit, split):
            values = [1] * len(scores) if unit.name == "vanilla" else scores
            return {"kie_lc": {f"{n:04}": (value, 1) for n, value in enumerate(values)}}

        monkeypatch.setattr("sweeper.planning.units.Unit.tallies", tallies)
        return utility_noise(outcome.units["near"], 0.95)

    nine_in_ten = [1] * 9 + [0]
    assert noise(nine_in_ten * 4) == pytest.approx(1.645 * (0.09 / 40) ** 0.5, rel=0.1)
    assert noise(nine_in_ten * 100) < 0.02
    assert noise([1, 0]) == 0.15


def test_the_choice_goes_by_leak_where_another_key_rules_exposure_out():
    def by(*overrides):
        return load_spec("smolvlm-cards", overrides).select.by

    assert by() == "exposure"
    for key in ("select.worst_case=true", "exposure.count=false"):
        assert by(key) == "leak"
        with pytest.raises(InputError, match="exposure does not go with"):
            by(key, "select.by=exposure")


def test_a_released_folder_keeps_only_the_defaults_that_its_spec_does_not_set():
    def kept(*overrides):
        spec = load_spec(
            "demo", ["benchmark={name: docprivacy, data: x}", "select=null", "exposure=null", *overrides]
        )
        spec = with_first_defaults(spec, {"format": 1, "id": "1"})
        return spec.select.by, spec.benchmark.retain, "earlier Sweeper" in " ".join(spec.notices)

    assert kept() == ("leak", "readable", True)
    assert kept("select.by=exposure") == ("exposure", "readable", True)
    assert kept("exposure.count=true", "benchmark.retain=all") == ("exposure", "all", False)
