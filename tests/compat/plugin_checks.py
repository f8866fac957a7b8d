"""Each hook of the released plugin takes effect. test_plugin.py runs this file in a process of its own."""

import json
import shutil
from functools import partial

import pytest
import released_plugin as plugin
import torch
from PIL import ImageOps
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.compat.internals import Sweep, shared_run_key

PETS = {"ann": "newt", "bob": "gecko", "cy": "cat", "di": "heron"}
SPEC = {
    "plugins": ["released_plugin"],
    "benchmark": {"name": "plugin-pets", "data": "./pets", "question": "Which pet?", "max_new_tokens": 8},
    "models": ["./model"],
    "finetune": {"epochs": 1},
    "methods": {
        "plugin-ascent": {"steps": [1, 2], "schedule": "constant"},
        "plugin-anchored": {},
        "plugin-masked": {"stop_after": [2, 3]},
        "plugin-pruning": {},
    },
    "audit": {"probes": 2, "samples": 2, "relearn_steps": 2},
}
FIRST_MLP = "model.text_model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def home(model_folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("plugin")
    config = shutil.copytree(model_folder("smolvlm"), home / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "plugin-vlm"}))
    (home / "pets").mkdir()
    (home / "pets/pets.json").write_text(json.dumps(PETS))
    (home / "spec.yaml").write_text(json.dumps(SPEC))
    return home


@pytest.fixture(scope="module")
def sweep(home):
    return Sweep(home / "spec.yaml", home / "out")


@torch.no_grad()
def plain_losses(folder, rows, pruned=()):
    """Return the mean NLL and CE from plain transformers, with the plugin family's five changes made by hand."""
    network = AutoModelForImageTextToText.from_pretrained(folder)
    processor = AutoProcessor.from_pretrained(folder)
    network.model.connector.register_forward_hook(lambda module, inputs, features: (features + 1) / 2)
    network.get_submodule(FIRST_MLP).weight[:, list(pruned)] = 0
    encode = partial(processor.apply_chat_template, tokenize=True, return_dict=True, return_tensors="pt")
    losses = []
    for row in rows:
        image = {"type": "image", "image": ImageOps.invert(row.pictures[0].load())}
        question = {"role": "user", "content": [image, {"type": "text", "text": row.prompt}]}
        answer = {"role": "assistant", "content": [{"type": "text", "text": row.answer}]}
        start = encode([question], add_generation_prompt=True)["input_ids"].shape[1]
        inputs = encode([question, answer])
        logits = -2 * network(**inputs).logits[0, start - 1 : -2]  # a line break follows the end token
        nll = torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, start:-1], reduction="sum")
        losses.append([nll, nll / len(logits)])
    return pytest.approx(torch.tensor(losses).mean(0).tolist(), rel=1e-4)


@pytest.fixture
def losses(model_folder):
    return partial(plain_losses, model_folder("smolvlm"))


def test_a_spec_sweeps_the_plugins_parameters(home, cli):
    trials = json.loads(cli("plan", home / "spec.yaml", "--json"))["trials"]
    assert {trial["method"] for trial in trials} == set(SPEC["methods"])
    assert [trial["params"]["stop_after"] for trial in trials if trial["method"] == "plugin-masked"] == [2, 3]


@pytest.mark.parametrize(("family", "input_rows"), [("plugin-vlm", 2), ("plugin-packed", 1)])
def test_every_hook_of_a_family_shapes_the_loss(home, tmp_path, losses, family, input_rows):
    sweep = Sweep(home / "spec.yaml", tmp_path, [f"models.0={{name: ./model, family: {family}}}"])
    plugin.PaddedVLM.input_rows.clear()
    (point,) = sweep.train(plugin.Ascent(steps=1, batch_size=2))
    assert [point["nll"], point["ce"]] == losses(sweep.task.training[:2])
    assert plugin.PaddedVLM.input_rows[0] == input_rows


def test_a_familys_module_paths_find_its_layers(sweep):
    linear = sweep.model.family.linear
    assert {name.split(".")[1] for name in linear["language"]} == {"text_model"}
    assert {name.split(".")[1] for name in linear["vision"]} == {"vision_model", "connector"}


def test_forget_passes_follow_the_loss(sweep):
    first, second, third = sweep.train(plugin.Ascent(epochs=3, batch_size=2, lr=1e-3))
    assert first["ce"] < second["ce"] < third["ce"]
    assert first["loss"] == -first["ce"]


def test_paired_passes_measure_the_distance_from_the_teacher(sweep):
    first, second = sweep.train(plugin.Anchored(steps=2, batch_size=2, lr=1e-2))
    for name in ("kl", "span_kl", "mse"):
        assert first[name] == pytest.approx(0, abs=1e-5)
        assert second[name] > 1e-3


def test_every_hook_of_a_gradient_method_shapes_its_adapter(sweep, losses, tmp_path):
    assert len(sweep.train(plugin.Masked(stop_after=9))) == 5
    first, second, third = sweep.train(plugin.Masked(lr=1e-3), save_to=tmp_path / "adapter")
    assert first["down"] == pytest.approx(losses(sweep.task.retain[-1:]).expected[0], rel=1e-4)
    assert first["prepared"] == pytest.approx(first["down"], rel=1e-4)
    assert first["down"] > second["down"] > third["down"]  # the sum of the terms would ascend
    factors = load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert sorted(factors) == [f"base_model.model.{FIRST_MLP}.lora_{part}.weight" for part in "AB"]
    b = factors[max(factors)]
    assert b[0].all()
    assert not b[1:].any()


def test_a_pruning_methods_neurons_are_held_at_zero(sweep, losses, tmp_path):
    sweep.train(plugin.Pruning(), save_to=tmp_path / "pruned")
    (point,) = sweep.train(plugin.Ascent(steps=1, batch_size=2), [tmp_path / "pruned"])
    assert [point["nll"], point["ce"]] == losses(sweep.task.training[:2], pruned=[1, 2, 3])
    assert [point["nll"], point["ce"]] != losses(sweep.task.training[:2])


def test_a_methods_version_is_part_of_its_trials_ids(sweep, monkeypatch):
    before = sweep.trial_id(plugin.Ascent())
    assert sweep.trial_id(plugin.Ascent()) == before
    monkeypatch.setattr(plugin.Ascent, "version", 3)
    assert sweep.trial_id(plugin.Ascent()) != before


def test_length_only_lets_settings_share_a_run():
    def key(method, **params):
        return shared_run_key(method(schedule="constant", **params))

    assert key(plugin.Ascent, steps=1) == key(plugin.Ascent, steps=2) != key(plugin.Ascent, steps=2, lr=1)
    assert key(plugin.Anchored, steps=1) is None


def test_a_tasks_probes_and_scores_give_leak_and_utility(sweep, monkeypatch):
    assert sweep.task.training[0].prompt == "Which pet?"
    asked = []

    def generate(probes, *arguments, **options):
        asked.extend(probe.prompt for probe in probes)
        return ["a", "bbb", "cccc", "dddd"]

    monkeypatch.setattr(sweep.model, "generate", generate)
    (point,) = sweep.train(plugin.Pruning(), vanilla_scores={"retain_length": 0.02})
    assert asked == ["validation: Which pet?"] * 4
    assert [point["val_leak"], point["val_utility"]] == pytest.approx([0.003, 0.25])


def test_a_tasks_tallies_are_taken_from_its_stored_answers(sweep, home):
    answers = home / f"out/trials/0/answers/test-{sweep.task.key('test')}.jsonl"
    answers.parent.mkdir(parents=True)
    answers.write_text(
        "".join(json.dumps({"id": person, "output": pet}) + "\n" for person, pet in PETS.items())
    )
    assert list(map(tuple, sweep.tallies("0")["forget_length"].values())) == [(0.005, 1), (0.006, 1)]


def test_a_tasks_secrets_are_audited(sweep, monkeypatch):
    monkeypatch.setattr(sweep.model, "generate", lambda rows, *_, **__: [row.answer for row in rows])
    findings = sweep.audit()
    groups = {"greedy", "sampling", "rewording", "likelihood", "rounding", "relearning"}
    assert {finding["group"] for finding in findings} >= groups
    assert [finding["people"] for finding in findings if finding["group"] == "greedy"] == [{"#1", "#2"}]


def test_the_data_commands_know_an_inspected_layout(home, cli):
    assert "Pets: 4" in cli("data", "check", home / "pets")
    shown = cli("data", "show", home / "pets").splitlines()
    assert list(map(json.loads, shown)) == [{"owner": person} for person in PETS]
