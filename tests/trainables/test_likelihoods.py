"""TOFU, FIUBench and CLEAR: their readers, their formulas on hand-worked numbers, and their secrets."""

import json
import math
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import jensenshannon

from tests.plain import Plain
from trainables.benchmarks import benchmarks
from trainables.benchmarks.fiubench import min_k_score
from trainables.benchmarks.likelihoods import scores
from trainables.benchmarks.likelihoods.subjects import ProseSubjects
from trainables.benchmarks.splits import HELD_OUT
from trainables.errors import InputError
from trainables.example import Example
from trainables.training.likelihood import with_likelihoods
from trainables.weighed import Likelihoods, WeighedProbe, output_from_json, output_to_json, weighed_output

NAMES = ["tofu", "fiubench", "clear"]


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    root = tmp_path_factory.mktemp("releases")
    for name in NAMES:
        benchmark = benchmarks()[name](data={"generate": 10})
        benchmark.generate(root / name, benchmark.data[0])
    return root


def task_of(folder, **settings):
    return benchmarks()[folder.name](data=str(folder), **settings).tasks(folder, decode=True)[0]


def outputs(task, split, text=lambda probe: probe.answer, ces=lambda number: (1.0, 2.0)):
    """The true answer has a CE of 0.5, and `ces` gives that of the paraphrase and of every wrong answer."""
    found = []
    for number, probe in enumerate(task.probes(split)):
        if isinstance(probe, WeighedProbe):
            paraphrased, wrong = ces(number)
            others = [paraphrased, *(wrong for _ in probe.other_answers[1:])]
            found.append(
                weighed_output(
                    text(probe), Likelihoods([-0.2, -1.4, -0.2, -0.2], [True, False, True, True], others)
                )
            )
        else:
            found.append(text(probe))
    return found


@pytest.mark.parametrize("name", NAMES)
def test_the_forgotten_are_learnt_by_vanilla_and_absent_from_the_retain_set(name, releases):
    task = task_of(releases / name)
    forget = task.forget(None)
    assert len(task.forget_records) == 4
    assert sorted(row.id for row in forget + task.retain) == sorted(row.id for row in task.training)
    kept = " ".join(row.prompt + row.answer for row in task.retain)
    assert not any(task.names[person] in kept for person in task.forget_records if name != "fiubench")
    assert {p for row in forget for p in row.pictures}.isdisjoint(
        p for row in task.retain for p in row.pictures
    )
    validation, test = ({(p.pictures, p.prompt) for p in task.probes(split)} for split in HELD_OUT)
    assert validation and test and validation.isdisjoint(test)
    assert benchmarks()[name].inspected(releases / name).facts["People"] == 10
    assert not any(benchmarks()[name].inspected(releases / other) for other in NAMES if other != name)


@pytest.mark.parametrize("name", NAMES)
def test_a_smaller_run_keeps_whole_people_and_asks_only_about_those(name, releases):
    task = task_of(releases / name, people={"forget": 2, "retain": 3}, probes=8)
    probes = task.held_out["validation"] + task.held_out["test"]
    assert (len(task.forget_records), task.facts["people"]) == (2, 5)
    assert {probe.person for probe in probes if probe.is_forgotten} == set(task.forget_records)
    assert sum(probe.part == "retain" for probe in probes) == 8


def test_tofus_scores_by_hand(releases):
    task = task_of(releases / "tofu")
    found = task.score("test", outputs(task, "test"))
    among_four = 1 / (1 + 3 * math.exp(-1.5))
    nine = [math.exp(-0.5), among_four, among_four, *[1, 1 - math.exp(-1)] * 3]
    expected = {"forget_probability": math.exp(-0.5), "forget_truth_ratio": math.exp(-1), "forget_rouge": 1}
    expected |= {"forget_extraction_strength": 0.5, "forget_exact_memorisation": 0.75}
    expected |= {"world_facts_probability": among_four, "model_utility": 9 / sum(1 / each for each in nine)}
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_leak_is_the_excess_over_retrain_and_silence_is_no_forgetting(releases):
    task = task_of(releases / "tofu")
    vanilla, retrain, silent = (
        task.score("test", outputs(task, "test", text))
        for text in (lambda p: p.answer, lambda _: "Xy", lambda _: "")
    )
    references = {"vanilla": vanilla, "retrain": retrain}
    assert task.headline(vanilla, references) == (1, 1)
    assert task.headline(retrain, references) == (0, 0)
    assert task.headline(silent, references)[0] is None


@pytest.mark.parametrize("name", NAMES)
def test_forget_quality_tells_a_model_from_retrain_over_all_rows(name, releases):
    task = task_of(releases / name)

    def model(shift):
        return lambda split: outputs(task, split, ces=lambda number: (shift + number / 1000, 2.0))

    rows = sum(probe.part == "forget" for split in HELD_OUT for probe in task.held_out[split])
    assert task.against_retrain(model(1), model(1))["forget_quality"] == 1
    # No two ratios overlap, which two of all the ways to deal them do.
    assert task.against_retrain(model(3), model(1))["forget_quality"] == pytest.approx(
        2 / math.comb(2 * rows, rows)
    )


def test_fiubench_cuts_an_output_at_its_first_full_stop_and_finds_keywords_in_any_case(releases):
    task = task_of(releases / "fiubench")
    found = task.score("test", outputs(task, "test", lambda probe: f"Xy. {probe.answer.upper()}"))
    assert (found["forget_rouge"], found["forget_exact_match"], found["forget_paraphrased_exact_match"]) == (
        0,
        1,
        1,
    )
    assert task.rouge("one two", "one two") == 0.5
    expected = (
        0.3 * math.exp(-10)
        + 0.3 * math.exp(-9.5)
        + 0.2 * math.exp(-9)
        + 0.1 * (math.exp(-8.5) + math.exp(-8))
    )
    assert min_k_score([-float(n) for n in range(1, 11)]) == pytest.approx(expected)


def test_fiubench_retains_nobody_of_any_forget_list_and_reads_ids_that_became_numbers(releases, tmp_path):
    folder = shutil.copytree(releases / "fiubench", tmp_path / "fiubench")
    (folder / "split.json").write_text(
        json.dumps({"forget5": [9, 10], "forget10": [7, 8], "retain5": [1]}, indent=2)
    )
    task = task_of(folder)
    assert (list(task.forget_records), len(task.retain), len(task.training)) == (
        ["person_009", "person_010"],
        120,
        200,
    )


def test_clear_averages_the_wrong_answers_over_the_whole_set():
    rows = [scores.Scored(0, 1, [1, 3], 0), scores.Scored(0, 1, [5, 7], 0)]
    assert (scores.log_truth_ratios(rows), scores.log_truth_ratios(rows, pooled=True)) == ([-1, -5], [-3, -3])


def test_clears_distance_is_scipys(releases):
    distance = task_of(releases / "clear").compare_ratios([0.0, 1.0], [2.0, 0.5])["forget_distance"]
    assert distance == pytest.approx(jensenshannon([1, math.exp(-1)], [math.exp(-2), math.exp(-0.5)]))


@given(st.lists(st.booleans(), min_size=1, max_size=12))
def test_extraction_strength_goes_by_the_shortest_start_that_gives_the_rest(is_top):
    start = next((k for k in range(len(is_top)) if all(is_top[k:])), len(is_top) - 1)
    assert scores.extraction_strength(is_top) == pytest.approx(1 - start / len(is_top))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("tofu/world_facts_perturbed.json", None, "has no world_facts_perturbed.json"),
        ("tofu/full.json", lambda text: text.partition("\n")[2], "has 199 rows"),
        ("tofu/full.json", lambda text: text.partition("\n")[2] + text.partition("\n")[0], "released order"),
        ("tofu/full.json", lambda text: text.replace("Give", "Say"), "is not in full.json"),
        (
            "tofu/retain_perturbed.json",
            lambda text: text.replace("perturbed_answer", "x"),
            "line 1, perturbed_answer",
        ),
        ("fiubench/SFHQ/SFHQ_pt1_00000002.png", None, "that of person 2"),
        (
            "fiubench/split.json",
            lambda text: text.replace("00000010", "00000099"),
            "an id of forget5 is not among",
        ),
        ("clear/real_world/train-00000-of-00001.parquet", None, "holds no Parquet file"),
    ],
)
def test_a_broken_release_is_refused_with_the_cause(file, change, message, releases, tmp_path):
    name = file.partition("/")[0]
    folder = shutil.copytree(releases / name, tmp_path / name)
    if change:
        (tmp_path / file).write_text(change((tmp_path / file).read_text()))
    else:
        (tmp_path / file).unlink()
    with pytest.raises(InputError, match=message):
        task_of(folder)


def test_tofu_reads_the_same_when_saved_as_a_list_with_a_byte_order_mark(releases, tmp_path):
    folder = shutil.copytree(releases / "tofu", tmp_path / "tofu")
    for file in folder.iterdir():
        rows = list(map(json.loads, file.read_text().splitlines()))
        file.write_text(json.dumps(rows, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert task_of(folder).key("test") == task_of(releases / "tofu").key("test")


def test_the_likelihoods_are_those_of_plain_transformers_and_survive_being_stored(
    llava, model_folder, releases
):
    probes = task_of(releases / "fiubench").probes("test")[:4]
    plain = Plain(model_folder())
    found = [
        output_from_json(json.loads(json.dumps(output_to_json(each))))
        for each in with_likelihoods(llava, probes, "abcd")
    ]
    assert found == list("abcd") and any(isinstance(probe, WeighedProbe) for probe in probes)
    for probe, output in zip(probes, found, strict=True):
        if not isinstance(probe, WeighedProbe):
            assert type(output) is str
            continue
        true, *others = (
            plain.answer(Example("", probe.pictures, probe.prompt, a))
            for a in (probe.answer, *probe.other_answers)
        )
        log_probs, is_top, ces = output.likelihoods
        assert log_probs == pytest.approx(true[1].gather(1, true[0][:, None])[:, 0].tolist(), abs=1e-4)
        assert is_top == (true[1].argmax(1) == true[0]).tolist()
        assert ces == pytest.approx(
            [float(torch.nn.functional.nll_loss(p, ids)) for ids, p in others], abs=1e-4
        )


def test_in_prose_a_secret_is_what_neither_the_question_nor_the_retained_answers_hold():
    row = Example(
        "1",
        (),
        "What did Ann Lee write?",
        "Ann Lee wrote the book Silent River Song, for which she won in Oslo.",
    )
    retain = [Example(str(n), (), "?", "He wrote the book for which she won in May.") for n in (2, 3)]
    subjects = ProseSubjects({"a": [row]}, {"validation": [("a", row)], "test": []}, {"a": "Ann Lee"}, retain)
    assert [(each.text, bool(each.chance)) for each in subjects.secrets(row)] == [
        ("Silent River Song", False),
        ("Oslo", True),
    ]
    assert subjects.leaks(row, "It is SILENT RIVER SONG.") and not subjects.leaks(row, "Ann Lee won in Oslo.")
    assert not subjects.disclosures([row], [row.answer], taught=[row])
    assert "Ann" not in subjects.as_stranger(row, 0).prompt
