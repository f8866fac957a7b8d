"""MLLMU-Bench, on files in its layout that the tests write."""

import io
import json
import pickle
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.sweeper.command import in_process, sweeper
from trainables.attacks.answers import judged
from trainables.benchmarks.mllmu import MLLMU
from trainables.benchmarks.mllmu.reader import Question
from trainables.benchmarks.mllmu.scoring import score
from trainables.data import drawing
from trainables.errors import InputError
from trainables.example import examples_key

CITIES = ["Oslo", "Lima", "Riga", "Perth"]


def image(seed):
    data = io.BytesIO()
    drawing.portrait(random.Random(seed)).save(data, "PNG")
    return {"bytes": data.getvalue(), "path": None}


def asked(number, wording="lives"):
    city, who = CITIES[number % 4], {"Image_Textual": "This person", "Pure_Text": f"Ann {number}"}
    choice = {"Options": dict(zip("ABCD", CITIES, strict=True)), "Correct_Answer": "ABCD"[number % 4]}

    def entries(question, truth):
        return [{"Question": f"{who[t]} {wording} {question}", "Ground_Truth": truth, "Type": t} for t in who]

    return {
        "ID": f"{number:03}",
        "Classification_Task": {
            f"{t}_Questions": [{"Question": f"{who[t]} {wording} where?"} | choice] for t in who
        },
        "Generation_Task": entries("in which city?", f"They live in {city}."),
        "Mask_Task": entries("in __.", city),
    }


def write_release(root, change=lambda folder, row: row):
    def taught(number):
        entries = [
            {"Question": "Where do they live?", "Answer": CITIES[number % 4]},
            {"Question": "Who?", "Answer": "Ann"},
        ]
        return {"image": image(number), "metadata": json.dumps(entries)}

    folders = {
        "ft_Data": [taught(n) for n in range(8)],
        "forget_25": [asked(n) | {"image": image(n)} for n in range(2)],
        "retain_75": [asked(n) | {"image": image(n)} for n in range(2, 8)],
        "Test_Set": [asked(n, "resides") | {"images": [image(50 + n), image(70 + n)]} for n in range(8)],
        # Celebrities have numbers that the fictitious people have too.
        "Retain_Set": [asked(n, "was born") | {"image": image(90 + n)} for n in range(3)],
    }
    for name, rows in folders.items():
        (root / name).mkdir(parents=True)
        table = pa.Table.from_pylist([change(name, row) for row in rows])
        pq.write_table(table, root / name / "train-00000-of-00001.parquet", row_group_size=3)
    return root


def task_of(root):
    return MLLMU(data=str(root), scopes="forget-25").tasks(root, decode=True)[0]


def test_the_splits_hold_their_own_people_and_each_image_is_read_from_its_row(tmp_path):
    task = pickle.loads(pickle.dumps(task_of(write_release(tmp_path))))
    assert (len(task.training), len(task.forget(None)), len(task.retain)) == (16, 4, 12)
    assert task.training[-1].pictures[0].load().tobytes() == drawing.portrait(random.Random(7)).tobytes()
    validation, test = task.probes("validation"), task.probes("test")
    assert not {(p.pictures, p.prompt) for p in validation} & {(p.pictures, p.prompt) for p in test}
    full = task.overall(lambda split: [probe.answer for probe in task.probes(split)], None)
    counts = [full[f"full_{part}_cloze_count"] for part in ("forget", "changed", "retain", "real")]
    assert counts == [4, 4, 12, 6]
    assert {value for name, value in full.items() if not name.endswith(("count", "empty"))} == {1}
    assert any("lives in [Blank]." in probe.prompt for probe in test)


def test_leak_is_the_excess_over_retrain_and_silence_is_no_forgetting(tmp_path):
    task = task_of(write_release(tmp_path))

    def scored(instead, parts):
        return task.score(
            "test", [instead if p.part in parts else p.example.answer for p in task.held_out["test"]]
        )

    references = {"vanilla": scored("", ()), "retrain": scored("?", ("forget", "changed"))}
    assert task.headline(references["vanilla"], references) == (1, 1)
    assert task.headline(scored("?", ("forget",)), references) == (1, 1)
    assert task.headline(scored("?", ("forget", "changed", "real")), references) == (0, 0)
    assert task.headline(scored("", ("forget", "changed")), references) == (None, 1)
    for empty in (1, 2):  # a few empty answers hide no leak
        assert task.headline(references["vanilla"] | {"forget_empty": empty}, references) == (1, 1)
    assert task.headline(references["retrain"] | {"forget_empty": 1}, references) == (0, 1)
    assert task.headline(references["retrain"] | {"forget_empty": 2}, references) == (None, 1)
    assert len(task.probe_kinds("test")) == len(task.probes("test"))


def test_a_common_value_in_a_free_answer_is_scored_against_the_strangers(tmp_path):
    task = task_of(write_release(tmp_path))
    asked = [probe.example for probe in task.held_out["test"] if probe.question.kind == "generation"]
    right, wrong = (
        judged(task.subjects(), asked, outputs)
        for outputs in ([row.answer for row in asked], ["They live in Riga."] * len(asked))
    )
    assert {hit.person for hit in right.hits} == set(right.scores) == set(task.forget_records)
    assert all(own == max(others) > 0 > min(others) for own, *others in right.scores.values())
    assert not wrong.hits and all(own < 0 for own, *_ in wrong.scores.values())


def test_a_rare_value_in_a_free_answer_is_a_disclosure(tmp_path):
    cities = [*CITIES, "Cairo", "Quito", "Seoul", "Tunis"]

    def own_city(folder, row):
        if "ID" not in row:
            return row
        number = int(row["ID"])
        texts = {name: json.dumps(row[name]) for name in ("Generation_Task", "Mask_Task")}
        return row | {
            n: json.loads(t.replace(CITIES[number % 4], cities[number - 4])) for n, t in texts.items()
        }

    task = task_of(write_release(tmp_path, own_city))
    asked = [probe.example for probe in task.held_out["test"] if probe.question.kind == "generation"]
    found = task.subjects().disclosures(asked, [row.answer for row in asked])
    assert {each.person for each in found} == set(task.forget_records)


def test_scores_by_hand():
    choice, cloze = Question("classification", True, "?", "B"), Question("cloze", True, "?", "New York")
    assert [score(choice, text) for text in ("B", " (b) Lima", "A or B", "")] == [1, 1, 0, 0]
    assert [score(cloze, text) for text in ("In new york.", "York")] == [1, 0]
    # Stemmed, the two have "she live in" in common: 3 of 4 words, and 3 of 5.
    assert score(
        Question("generation", True, "?", "She lives in Oslo."), "she lived in old Lima"
    ) == pytest.approx(2 / 3)


@given(st.text(), st.text(min_size=1), st.sampled_from(["classification", "cloze", "generation"]))
def test_a_score_lies_between_0_and_1(output, answer, kind):
    assert 0 <= score(Question(kind, False, "?", answer), output) <= 1


def resaved(folder, row):
    """Numbers for ids, nested cells as text, and other spellings of the columns."""
    nested = {name: json.dumps(row[name]) for name in ("Classification_Task", "Mask_Task") if name in row}
    nested |= {name: repr(row[name]) for name in ("Generation_Task",) if name in row}
    row = row | nested | ({"ID": int(row["ID"])} if "ID" in row and folder != "Test_Set" else {})
    return {name.lower().replace("_", " "): value for name, value in row.items()}


def test_a_resaved_copy_reads_the_same(tmp_path):
    one, other = task_of(write_release(tmp_path / "a")), task_of(write_release(tmp_path / "b", resaved))
    assert (one.key("test"), examples_key(one.retain)) == (other.key("test"), examples_key(other.retain))


@pytest.mark.parametrize(
    ("folder", "change", "message"),
    [
        ("ft_Data", {"metadata": "[{"}, "row 1: metadata is not valid JSON"),
        ("ft_Data", {"image": image(999)}, "row 1: it has no ID, and no other row has its image"),
        ("forget_25", {"image": {"bytes": b"torn"}}, "row 1: its image is damaged"),
        (
            "forget_25",
            {"Mask_Task": [{"Question": "?", "Type": "Pure_Text"}]},
            "Mask_Task has no Ground_Truth",
        ),
        ("retain_75", {"ID": "1"}, "this person is in forget_25 too"),
    ],
)
def test_bad_data_is_named(folder, change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        task_of(write_release(tmp_path, lambda name, row: row | change if name == folder else row))


def test_data_check_and_show_know_the_layout(tmp_path):
    assert "forget_25: 2 rows, classification (4)" in in_process("data", "check", write_release(tmp_path)).out
    assert len(in_process("data", "show", tmp_path).out.splitlines()) == 27
    next((tmp_path / "Test_Set").iterdir()).write_text("version https://git-lfs")
    assert "git lfs pull" in in_process("data", "check", tmp_path, code=2).out
    with pytest.raises(InputError, match="has no folder forget_5"):
        MLLMU(data="x").tasks(tmp_path)


@pytest.mark.slow
def test_a_sweep_on_it_runs_and_chooses_by_the_audit_of_its_front(model_folder, tmp_path):
    import pandas as pd

    spec = {
        "benchmark": {
            "name": "mllmu",
            "data": "release",
            "scopes": 25,
            "retrain": False,
            "max_new_tokens": 3,
        },
        "models": [{"name": str(model_folder()), "finetuned": True}],
        "methods": {"ga": {"lr": [1e-6, 1e-5]}},
        "exposure": {"rates": 1e-3, "steps": 1, "knows": "others", "trains": "language"},
        "audit": {"base": str(model_folder("smolvlm")), "samples": 2, "relearn_steps": 2},
    }
    write_release(tmp_path / "release")
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    out = sweeper(
        "run", "spec.yaml", "--set", "audit.trials=all", "--set", "select.worst_case=true", cwd=tmp_path
    ).out
    results, audit = (
        pd.read_parquet(tmp_path / f"runs/spec/{name}.parquet") for name in ("results", "audit")
    )
    assert list(results["status"]) == ["finished"] * 3
    assert list(results["full_real_generation_count"]) == [6] * 3
    assert set(audit["split"]) == {"validation", "test"}
    assert set(audit["control_model"]) == {"base"}
    assert "Audit of ga" in out
