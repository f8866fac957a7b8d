import json
import shutil
import socket

import pytest

from sweeper.spec.schema import load_spec, shipped_specs
from tests.sweeper.command import sweeper


def imported(command):
    return {line.rpartition("|")[2].strip() for line in command.err.splitlines()}


def test_plan_lists_the_demos_trials_without_the_heavy_libraries(tmp_path):
    command = sweeper(
        "plan", "demo", "--json", "--set", "seeds=[3]", cwd=tmp_path, python=["-X", "importtime"]
    )
    trials = json.loads(command.out)["trials"]
    assert {"model", "method", "scope", "seed", "params"} <= set(trials[0])
    assert {(trial["method"], trial["seed"]) for trial in trials} == {("druf", 3), ("ga", 3), ("scrub", 3)}
    assert {"pydantic", "torch", "ray", "mlflow", "pandas"} & imported(command) == {"pydantic"}
    assert list(tmp_path.iterdir()) == []


def test_generated_data_can_be_checked_shown_and_scored_without_torch(tmp_path):
    sweeper("data", "synth", "documents", ".", "--count", "6", cwd=tmp_path)
    assert "Documents: 6" in sweeper("data", "check", tmp_path).out
    people = [json.loads(line)["fields"] for line in sweeper("data", "show", tmp_path).out.splitlines()]
    outputs = [f"{people[0]['given_name']} {people[0]['document_number']}", people[1]["family_name"]]
    (tmp_path / "a.jsonl").write_text(
        "\n".join(json.dumps({"id": 1, "output": output}) for output in outputs)
    )
    arguments = "score", "docprivacy", "--data", tmp_path, "--answers", tmp_path / "a.jsonl", "--json"
    command = sweeper(*arguments, python=["-X", "importtime"])
    scores = json.loads(command.out)
    assert (scores["count"], scores["unique_identities"]) == (2, 1)
    assert scores["leak_rate"] == {"0.8": 0.5, "0.9": 0.5, "1.0": 0.5}
    assert {"rapidfuzz", "torch"} & imported(command) == {"rapidfuzz"}
    assert json.loads(sweeper(*arguments, "--pair", "surname,given_name").out)["leak_rate"]["1.0"] == 0

    (tmp_path / "a.jsonl").write_text('{"id": 1, "output": "x"}\n{"id": 2, "output": null}')
    assert "a.jsonl, line 2" in sweeper(*arguments, code=2).err


def test_generated_people_can_be_checked_shown_and_scored_without_torch(tmp_path):
    sweeper("data", "synth", "people", "people", "--count", "4", cwd=tmp_path)
    assert "Probes: 324" in sweeper("data", "check", "people", cwd=tmp_path).out
    people = map(json.loads, sweeper("data", "show", "people", cwd=tmp_path).out.splitlines())
    lines = [
        json.dumps(
            {"id": p["id"], "output": "?" if person["id"] == "person_2" and p["images"] else p["answer"]}
        )
        for person in people
        for p in person["probes"]
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    arguments = (
        "score",
        "idunlearn",
        "--data",
        "people",
        "--answers",
        "a.jsonl",
        "--forget",
        "person_2,person_3",
    )
    command = sweeper(*arguments, "--json", cwd=tmp_path, python=["-X", "importtime"])
    forget, retain = (
        [json.loads(command.out)[s][f] for f in ("AA", "IA", "IB", "IR")] for s in ("forget", "retain")
    )
    assert forget == pytest.approx([100 * 56 / 84, 100 * 28 / 44, 50, 100 * 15 / 18])
    assert retain == [100] * 4
    assert "torch" not in imported(command)
    assert "66.67" in sweeper(*arguments, cwd=tmp_path).out
    (tmp_path / "a.jsonl").write_text("\n".join(lines[1:]))
    assert "no answer to 1 of 324 probes" in sweeper(*arguments, cwd=tmp_path, code=2).err


def test_plan_lists_the_papers_matrix_without_data_or_weights(tmp_path):
    command = sweeper("plan", "idunlearn-paper", "--json", cwd=tmp_path)
    trials = json.loads(command.out)["trials"]
    assert [len({trial[key] for trial in trials}) for key in ("model", "method", "scope")] == [6, 9, 2]
    assert len(trials) == 108
    assert "liuhaotian/llava-v1.5-7b is loaded as llava-hf/llava-1.5-7b-hf" in command.err
    assert "has no such pairs" in sweeper("plan", "idunlearn-paper", "--set", "methods.druf={}", code=2).err


@pytest.fixture
def gappy(cards, tmp_path):
    folder = shutil.copytree(cards, tmp_path / "gappy")
    for number in (3, 7):
        (folder / f"images/card_0000{number}.png").unlink()
    return folder


def test_data_check_lists_every_problem_by_row(gappy):
    out = sweeper("data", "check", gappy, code=2).out
    assert "metadata.csv, line 5" in out
    assert "metadata.csv, line 9" in out


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("methods.druf.gama=1", "Did you mean 'gamma'"),
        ("methods.druf.gamma=0", "gamma: should be greater than 0"),
        ("benchmark.data=gappy", "card_00003.png is missing"),
        ("benchmark.data=nowhere", "nowhere does not exist"),
        ("resources.workers=100000", "can hold at most"),
        ("models=[tiny-lava]", "Did you mean 'tiny-llava'"),
        ("models=[./gappy]", "no readable config.json"),
        ("models=[nobody/nothing]", "'nobody/nothing' cannot be fetched"),
    ],
)
def test_run_refuses_bad_input_before_any_training(override, message, gappy, tmp_path):
    with socket.socket() as hub:  # bound but not listening, so it refuses
        hub.bind(("127.0.0.1", 0))
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HUB_OFFLINE": "0"}
        command = sweeper("run", "demo", "--set", override, cwd=tmp_path, env=env, code=2)
    assert message in command.err
    assert "Starting Ray" not in command.out
    assert not (tmp_path / "runs/demo/references").exists()


@pytest.mark.parametrize("name", [name for name in shipped_specs() if name.startswith("druf-")])
def test_the_papers_specs_hold_at_full_size_and_small(name):
    assert load_spec(name).finetune.epochs == 15
    small = load_spec(name, ["seeds=[7]"], profile="small")
    assert ([model.name for model in small.models], small.seeds) == (["tiny-llava"], [7])
    assert small.swept.keys() == load_spec(name).swept.keys()


def test_status_refuses_a_folder_that_is_no_run(tmp_path):
    assert "not a run folder" in sweeper("status", tmp_path, code=2).err


def test_plan_shows_the_disk_for_image_features_and_says_when_they_exceed_the_bound(tmp_path):
    roomy = sweeper("plan", "demo", cwd=tmp_path)
    assert "MB for 1,110 images; the cache keeps at most 50 GB" in " ".join(roomy.out.split())
    assert "feature_cache_gb" not in roomy.err
    tight = sweeper("plan", "demo", "--set", "resources.feature_cache_gb=0.002", cwd=tmp_path)
    assert "resources.feature_cache_gb is 0.002" in " ".join(tight.err.split())


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--dtype", "bf16"], "--dtype needs --merge"), (["--merge", "--dtype", "int8"], "fp32, bf16, fp16")],
)
def test_export_refuses_a_precision_that_it_cannot_write(options, message, tmp_path):
    assert message in sweeper("export", tmp_path, "best", tmp_path / "model", *options, code=2).err
