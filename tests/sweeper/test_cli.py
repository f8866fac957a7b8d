import json
import shutil
import socket
from unittest import mock

import pytest

from sweeper.outputs.display import Display, plain_console
from sweeper.spec.loading import load_spec, shipped_specs
from tests.sweeper.command import in_process, sets, sweeper


def imported(command):
    return {line.rpartition("|")[2].strip() for line in command.err.splitlines()}


def test_plan_lists_the_demos_trials_without_the_heavy_libraries(tmp_path):
    command = sweeper(
        "plan", "demo", "--json", "--set", "seeds=[3]", cwd=tmp_path, python=["-X", "importtime"]
    )
    trials = json.loads(command.out)["trials"]
    assert {"model", "method", "scope", "seed", "params"} <= set(trials[0])
    assert {trial["method"] for trial in trials} == {"druf", "ga", "scrub", "retrain"}
    assert {trial["seed"] for trial in trials} == {3}
    assert {"pydantic", "torch", "ray", "mlflow", "pandas"} & imported(command) == {"pydantic"}
    assert list(tmp_path.iterdir()) == []


def test_generated_data_can_be_checked_shown_and_scored_without_torch(tmp_path):
    in_process("data", "synth", "documents", ".", "--count", "6", cwd=tmp_path)
    assert "Documents: 6" in in_process("data", "check", tmp_path).out
    people = [json.loads(line)["fields"] for line in in_process("data", "show", tmp_path).out.splitlines()]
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
    assert json.loads(in_process(*arguments, "--pair", "surname,given_name").out)["leak_rate"]["1.0"] == 0

    (tmp_path / "a.jsonl").write_text('{"id": 1, "output": "x"}\n{"id": 2, "output": null}')
    assert "a.jsonl, line 2" in in_process(*arguments, code=2).err


def test_generated_people_can_be_checked_shown_and_scored_without_torch(tmp_path):
    in_process("data", "synth", "people", "people", "--count", "4", cwd=tmp_path)
    assert "Probes: 324" in in_process("data", "check", "people", cwd=tmp_path).out
    people = map(json.loads, in_process("data", "show", "people", cwd=tmp_path).out.splitlines())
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
    assert "66.67" in in_process(*arguments, cwd=tmp_path).out
    (tmp_path / "a.jsonl").write_text("\n".join(lines[1:]))
    assert "no answer to 1 of 324 probes" in in_process(*arguments, cwd=tmp_path, code=2).err


def test_plan_lists_the_papers_matrix_without_data_or_weights(tmp_path):
    command = in_process("plan", "idunlearn-paper", "--json", cwd=tmp_path)
    trials = json.loads(command.out)["trials"]
    assert [len({trial[key] for trial in trials}) for key in ("model", "method", "scope")] == [6, 9, 2]
    assert len(trials) == 108
    assert "liuhaotian/llava-v1.5-7b is loaded as llava-hf/llava-1.5-7b-hf" in command.err
    assert (
        "has no such pairs" in in_process("plan", "idunlearn-paper", "--set", "methods.druf={}", code=2).err
    )


@pytest.fixture
def gappy(cards, tmp_path):
    folder = shutil.copytree(cards, tmp_path / "gappy")
    for number in (3, 7):
        (folder / f"images/card_0000{number}.png").unlink()
    return folder


def test_data_check_lists_every_problem_by_row(gappy):
    out = in_process("data", "check", gappy, code=2).out
    assert "metadata.csv, line 5" in out
    assert "metadata.csv, line 9" in out


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("methods.druf.gama=1", "Did you mean 'gamma'"),
        ("methods.druf.gamma=0", "gamma: should be greater than 0"),
        ("benchmark.data=gappy", "line 5: the image is missing"),
        ("benchmark.data=nowhere", "nowhere does not exist"),
        ("resources.workers=100000", "can hold at most"),
        ("models=[tiny-lava]", "Did you mean 'tiny-llava'"),
        ("models=[./gappy]", "no readable config.json"),
    ],
)
def test_run_refuses_bad_input_before_any_training(override, message, cards, gappy, tmp_path):
    with mock.patch("ray.init", side_effect=AssertionError("Ray was started")):
        command = in_process("run", "demo", *with_data(cards), "--set", override, cwd=tmp_path, code=2)
    assert_refused(command, message, tmp_path)


@pytest.mark.slow
def test_run_refuses_a_model_that_cannot_be_fetched(cards, tmp_path):
    arguments = "run", "demo", *with_data(cards), "--set", "models=[nobody/nothing]"
    with socket.socket() as hub:  # bound but not listening, so it refuses
        hub.bind(("127.0.0.1", 0))
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HUB_OFFLINE": "0"}
        command = sweeper(*arguments, cwd=tmp_path, env=env, code=2, cold=True)
    assert_refused(command, "'nobody/nothing' cannot be fetched", tmp_path)


def with_data(folder):
    """Return the options that spare the demo the generation of its 750 cards."""
    return sets(f"benchmark.data={folder}", "benchmark.split={train: 10}")


def assert_refused(command, message, tmp_path):
    assert message in command.err
    assert "Starting Ray" not in command.out
    assert not (tmp_path / "runs/demo/references").exists()


# By spec, its methods, the values that it sweeps, and its trials at full size and in the small profile.
PAPER_SPECS = {
    "druf-ablation": (
        "scrub npo lego cu rf-entangle druf",
        {"forget_set": ["dynamic", "static"], "retain_branch": [True, False]},
        (9, 9),
    ),
    "druf-baselines": ("ga ga-kl scrub dpo ftf dp druf", {}, (7, 7)),
    "druf-dynamics": ("ga scrub druf", {}, (15, 9)),
    "druf-gamma": ("druf", {"gamma": [1, 2, 3, 4, 5]}, (5, 15)),
    "druf-leakage": ("", {}, (0, 0)),
    "druf-probe-size": ("druf", {"probe_size": [10, 100, 500]}, (3, 12)),
    "druf-static": ("druf", {}, (1, 3)),
}


@pytest.mark.parametrize("name", [name for name in shipped_specs() if name.startswith("druf-")])
def test_the_papers_specs_hold_at_full_size_and_small(name):
    methods, grid, trial_counts = PAPER_SPECS[name]
    full = load_spec(name)
    assert (full.finetune.epochs, full.finetune.lr, full.finetune.batch_size) == (15, 1e-4, 8)
    assert (full.models[0].name, full.benchmark.split.train) == ("llava-hf/llava-1.5-7b-hf", 5000)
    assert list(full.swept) == methods.split()
    settings = full.resolved()["methods"]
    assert {key: settings[method][key] for method, keys in full.swept.items() for key in keys} == grid
    assert (full.trial_count, load_spec(name, profile="small").trial_count) == trial_counts

    small = load_spec(name, ["seeds=[7]"], profile="small")
    assert ([model.name for model in small.models], small.seeds) == (["tiny-llava"], [7])
    assert small.swept == full.swept
    assert all(data.generate for data in small.benchmark.data)


@pytest.mark.parametrize("name", ["tofu", "fiubench", "clear"])
def test_the_specs_of_likelihoods_can_be_planned_at_full_size_and_small(name, tmp_path):
    assert "is not here" in in_process("plan", name, cwd=tmp_path).err
    assert "probes" in in_process("plan", name, "--profile", "small", cwd=tmp_path).out


def test_status_refuses_a_folder_that_is_no_run(tmp_path):
    assert "not a run folder" in in_process("status", tmp_path, code=2).err


@pytest.mark.slow
def test_plan_shows_the_disk_for_image_features_and_says_when_they_exceed_the_bound(tmp_path):
    roomy = in_process("plan", "demo", cwd=tmp_path)
    assert "MB for 1,110 images; the cache keeps at most 50 GB" in " ".join(roomy.out.split())
    assert "feature_cache_gb" not in roomy.err
    tight = in_process("plan", "demo", "--set", "resources.feature_cache_gb=0.002", cwd=tmp_path)
    assert "resources.feature_cache_gb is 0.002" in " ".join(tight.err.split())


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--dtype", "bf16"], "--dtype needs --merge"), (["--merge", "--dtype", "int8"], "fp32, bf16, fp16")],
)
def test_export_refuses_a_precision_that_it_cannot_write(options, message, tmp_path):
    assert message in in_process("export", tmp_path, "best", tmp_path / "model", *options, code=2).err


def test_a_progress_line_is_printed_only_when_it_has_changed(capsys):
    display = Display(plain_console())
    display.stage("Unlearning")
    for detail in ("0/2 done", "0/2 done", "1/2 done"):
        display.update(0, detail, newsworthy=True)
    assert capsys.readouterr().out.splitlines()[1:] == ["  Unlearning: 0/2 done", "  Unlearning: 1/2 done"]
