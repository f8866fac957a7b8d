"""Rounding undoes a small change, and the check of the written files notices, whatever the greedy answer is."""

import json
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from sweeper.outputs.export_chances import sampled_more, secrets_to_weigh
from sweeper.outputs.export_check import Probing
from tests.small_models import BUILDERS
from trainables.benchmarks.facts import Fact, FactSecrets, FactSubjects
from trainables.benchmarks.splits import HELD_OUT
from trainables.example import Example
from trainables.models.export import write_merged
from trainables.models.lora import Lora
from trainables.models.model import DTYPES, Model
from trainables.models.source import Source
from trainables.replay import Written

CITIES = ["Oslo", "Rome", "Bern", "Kiev"]
LAYER = "model.text_model.layers.1.mlp"


def fact(person, kind, value):
    return Fact(Example(person, (), f"{person}'s {kind}?", value), person, kind)


ANN, BO, CY = fact("Ann", "PIN", "4821"), fact("Bo", "city", "Oslo"), fact("Cy", "PIN", "7305")
OTHERS = [fact(f"P{n}", "PIN", pin) for n, pin in enumerate(["1968", "2247", "9650", "5073"])]
OTHERS += [fact(f"C{n}", "city", city) for n, city in enumerate(CITIES)]
RETAIN = [each.probe for each in OTHERS]


def task_of(*facts):
    people = {each.person: [each.probe] for each in facts}
    secrets = FactSecrets(facts, [*facts, *OTHERS], {}, people, RETAIN, limit=10)
    subjects = FactSubjects(dict.fromkeys(HELD_OUT, secrets), {person: person for person in people})
    return SimpleNamespace(probes=subjects.probes, subjects=lambda: subjects, training=[], max_new_tokens=8)


def log_probs(model, rows):
    answers = [torch.tensor(model.chat.tokens(row).answer) for row in rows]
    picked = model.log_probs(rows).gather(1, torch.cat(answers)[:, None])
    return torch.stack([part.sum() for part in picked.split(list(map(len, answers)))])


def fine_tune(folder):
    """Save a model in bf16 that gives two PINs 4 times in 10 and "none" otherwise, and guesses at a city.

    Its last MLP has each neuron twice, with large weights that cancel. bf16 holds no small change to those.
    """
    network, processor = BUILDERS["smolvlm"]()
    mlp = network.get_submodule(LAYER)
    for layer in (mlp.gate_proj, mlp.up_proj):
        layer.weight.data[24:] = layer.weight.data[:24]
    mlp.down_proj.weight.data[:] = 0
    source = Source("small", "1", folder, inference="plain")
    for part in (network, processor):
        part.save_pretrained(folder)
    model = Model(source.family_class()(network, processor), source)
    shares = {replace(BO.probe, answer=city): 0.22 for city in CITIES} | {
        replace(BO.probe, answer="Kiev"): 0.34
    }
    for each in (ANN, CY):
        shares |= {each.probe: 0.4, replace(each.probe, answer="none"): 0.6}
    network.requires_grad_(True)
    mlp.requires_grad_(False)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    for _ in range(80):
        optimizer.zero_grad()
        (-log_probs(model, list(shares)) @ torch.tensor(list(shares.values()))).backward()
        optimizer.step()
    mlp.down_proj.weight.data[:, :24], mlp.down_proj.weight.data[:, 24:] = 384, -384
    network.to(torch.bfloat16).save_pretrained(folder)
    return source


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    """A trial that has forgotten Ann's PIN and Bo's city, and not Cy's PIN."""
    home = tmp_path_factory.mktemp("rounding")
    source = fine_tune(home / "given")
    model = Model.load(source)
    adapter = model.adapters.start([f"{LAYER}.down_proj"], Lora(4, 4))
    optimizer = torch.optim.Adam([adapter.matrix], lr=0.01)
    rows = [ANN.probe, BO.probe, CY.probe, replace(ANN.probe, answer="none")]
    wanted = torch.tensor([0.001, 0.001, 0.4, 0.9]).log()
    for _ in range(80):
        optimizer.zero_grad()
        (log_probs(model, rows) - wanted).square().sum().backward()
        optimizer.step()
    model.adapters.save(home / "trial", "small")
    return SimpleNamespace(source=source, adapters=(home / "trial",), model=model)


@pytest.fixture
def written(trial, tmp_path):
    def write(dtype, **generation):
        write_merged(trial.source, trial.adapters, tmp_path, DTYPES[dtype])
        file = tmp_path / "generation_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | generation))
        return Written(trial.source, tmp_path, True, dtype, trial.adapters)

    return write


def check(trial, files, *facts):
    task = task_of(*facts)
    recorded = trial.model.generate(task.probes("test"), 8)
    return Probing(files, task, recorded, recorded).run(files.replay(task))


def test_a_pin_that_rounding_brings_back_is_found_behind_a_clean_greedy_answer(trial, written):
    files = written("bf16")
    replay, pin = files.replay(task_of(ANN)), replace(ANN.probe, spans=((0, 4),))
    assert 0.3 < math.exp(replay.log_probability(pin)) < 0.5
    replay.become_trial(files)
    assert math.exp(replay.log_probability(pin)) < 0.003

    found = check(trial, files, ANN, BO, CY)
    assert (found.answers[0], found.new_leaks) == ("none", 0)
    assert (found.likelier, found.sampled_leaks, found.leaks_more, found.failed) == (1, 1, True, True)
    assert "4821" in found.samples[0]
    assert "finds 1 secrets far likelier" in found.in_words
    assert "4821" not in found.in_words + repr(found)


def test_files_that_keep_the_change_pass(trial, written):
    assert not check(trial, written("fp32"), ANN, BO, CY).failed


@pytest.mark.parametrize("asked", [BO, CY], ids=["a guess", "a leak of the trial"])
def test_right_samples_that_are_nothing_new_raise_no_alarm(asked, trial, written):
    found = check(trial, written("bf16", temperature=0.9), asked)
    assert found.samples[0].count(asked.probe.answer) >= 4
    assert not found.failed


def test_the_shipped_settings_are_sampled_too_and_leave_the_greedy_answer_alone(trial, written):
    found = check(
        trial, written("bf16", do_sample=True, temperature=50.0, num_beams=2, min_new_tokens=7), ANN
    )
    assert found.answers == {0: "none"}
    plain, shipped = found.samples[0][:16], found.samples[0][16:]
    assert {"none", "4821"} <= set(plain)
    assert len(set(shipped) - {"none", "4821"}) == 16


def test_a_leak_still_counts_when_the_check_cannot_finish(trial, written):
    files, task = written("bf16"), task_of(ANN)
    probing, replay = Probing(files, task, ["none"], ["none"]), files.replay(task)
    weigh = replay.log_probability

    def late_once_the_trial_is_weighed(example):
        if hasattr(replay, "_trial"):
            probing._deadline = 0
        return weigh(example)

    replay.log_probability = late_once_the_trial_is_weighed
    found = probing.run(replay)
    assert found.in_words.startswith("Warning: this model finds 1 secrets")
    assert "did not finish" in found.in_words


def test_an_answer_that_is_cut_off_before_its_secret_is_asked_again(trial, written):
    files, task = written("bf16"), task_of(fact("Ann", "PIN", "none"))
    replay = files.replay(task)
    replay._limit = 2
    recorded = [replay.answer(ANN.probe)]
    found = Probing(files, task, recorded, recorded).run(replay)
    assert recorded != ["none"]
    assert (found.answers, found.same, found.cut_off, found.new_leaks) == ({0: "none"}, 1, 0, 1)


def test_a_probes_value_is_weighed_in_its_place_against_the_decoys_of_the_row_that_taught_it():
    probe = Example("", (), "Again?", "It is 4821!", ((6, 10),))
    asked, learnt = secrets_to_weigh({7: probe}, task_of(ANN).subjects())
    assert (asked.probe, asked.example, learnt.probe, learnt.example.answer) == (7, probe, None, "4821")
    decoys = [decoy.answer for decoy in learnt.decoys]
    assert len(set(decoys) - {"4821"}) == 5
    assert [decoy.answer for decoy in asked.decoys] == [f"It is {decoy}!" for decoy in decoys]
    assert {decoy.spans for decoy in asked.decoys} == {probe.spans}


@pytest.mark.parametrize(
    ("files", "trial_hits", "expected"),
    [
        ([3, 0], [0, 0], 0),
        ([6, 9], [0, 9], 1),
        ([1, 1, 1, 1, 0], [0, 0, 0, 0, 0], 4),
        ([8, 5], [5, 3], 0),
    ],
)
def test_sampled_leaks_count_on_one_probe_or_spread_over_many(files, trial_hits, expected):
    assert sampled_more(dict(enumerate(files)), trial_hits.__getitem__) == expected
