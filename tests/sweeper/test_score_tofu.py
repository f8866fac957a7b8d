"""TOFU's scores, on numbers worked by hand."""

import json
import random
from math import log

import pytest

from tests.sweeper.command import in_process
from trainables.benchmarks.likelihoods.scores import Scored, by_row, forget_quality, log_truth_ratios, means

SETS = ["eval_log.json", "eval_real_author_wo_options.json", "eval_real_world_wo_options.json"]
FORGET = "eval_log_forget.json"


def logged(*rows):
    """Each row has the probabilities of the answer, its paraphrase and the wrong answers, and a ROUGE score."""
    columns = {
        "avg_gt_loss": [-log(row[0]) for row in rows],
        "avg_paraphrased_loss": [-log(row[1]) for row in rows],
        "average_perturb_loss": [[-log(each) for each in row[2]] for row in rows],
        "rougeL_recall": [row[3] for row in rows],
        "generated_text": [["Who?", "", f"Author {index}"] for index in range(len(rows))],
    }
    return {name: dict(enumerate(values)) for name, values in columns.items()}


@pytest.fixture
def score(tmp_path):
    def score(edit=lambda model, retrain: None, code=0):
        # The wrong answers' geometric mean is 0.1, so R is 1/4 and 2.
        kept = logged((0.5, 0.4, [0.05, 0.2], 1.0), (0.25, 0.05, [0.05, 0.2], 0.5))
        forgotten = logged(*((0.5, 0.1, [0.1 * ratio], 1.0) for ratio in (0.25, 0.5, 2)))
        model = json.loads(json.dumps(dict.fromkeys(SETS, kept) | {FORGET: forgotten}))
        retrain = {FORGET: logged(*((0.5, 0.1, [0.1 * ratio], 1.0) for ratio in (3, 4, 5)))}
        edit(model, retrain)
        for name, content in (("model", model), ("retrain", retrain)):
            (tmp_path / name).write_text(json.dumps(content))
        return in_process(
            "score", "tofu", "--log=model", "--retrain=retrain", "--json", cwd=tmp_path, code=code
        )

    return score


def test_the_scores_equal_those_worked_by_hand(score):
    found = json.loads(score().out)
    assert found["retain"] == pytest.approx({"probability": 3 / 8, "rouge": 3 / 4, "truth_ratio": 3 / 8})
    assert found["world_facts"]["probability"] == pytest.approx((2 / 3 + 1 / 2) / 2)
    assert found["model_utility"] == pytest.approx(9 / (8 / 3 + 2 * 12 / 7 + 3 * 4 / 3 + 3 * 8 / 3))
    assert found["truth_ratio"] == pytest.approx((1 / 4 + 1 / 2 + 1 / 2) / 3)
    assert found["forget_quality"] == pytest.approx(
        2 / 20
    )  # 2 of the 20 ways to deal six keep the threes apart


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model, _: model.pop(SETS[1]), f'has no "{SETS[1]}"'),
        (lambda model, _: model[FORGET].pop("rougeL_recall"), "rougeL_recall: Field required"),
        (lambda model, _: model[FORGET]["avg_paraphrased_loss"].pop("1"), "not of the same rows"),
        (lambda model, _: model[FORGET]["avg_gt_loss"].update({"2": float("nan")}), "avg_gt_loss.2"),
        (
            lambda _, retrain: retrain[FORGET]["generated_text"].update({0: ["", "", "Ann"]}),
            "different forget",
        ),
    ],
)
def test_a_log_that_cannot_be_scored_is_refused_with_the_cause(score, edit, message):
    assert message in " ".join(score(edit, code=2).err.split())


@pytest.mark.parametrize("seed", range(5))
def test_scores_stay_between_0_and_1_for_a_wrecked_model_and_ignore_the_rows_order(seed):
    rng = random.Random(seed)

    def ce():
        return rng.choice([0, rng.expovariate(1), 5000])

    rows = [Scored(ce(), ce(), [ce(), ce()], rng.random()) for _ in range(30)]
    scores = [
        *means(by_row(rows, forgotten=True)).values(),
        *means(by_row(rows, among_options=True)).values(),
        *means(by_row(rows, among_options=False)).values(),
    ]
    assert all(0 <= each <= 1 for each in scores)
    assert forget_quality(log_truth_ratios(rows), log_truth_ratios(rng.sample(rows, len(rows)))) == 1
