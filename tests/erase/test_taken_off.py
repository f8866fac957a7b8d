"""A user's plain PEFT adapter: an edit that can be taken off is found out, and training again takes its place."""

import json

import pytest
import torch
import yaml

from tests.erase.bank import Bank
from tests.erase.folders import contents
from tests.plain import Plain
from tests.sweeper.command import in_process, sets, sweeper
from tests.sweeper.servers import ray_cluster

pytestmark = pytest.mark.slow

ERASED = [f"c{number}" for number in range(1, 9)]
# The first rung of the last release, which put a second adapter on the one that leaks.
FADE = "{steps: 100, push: 0.2, keep: 1.0, lr: 0.003, batch_size: 4, retain_batch_size: 12, rest_weight: 0}"


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    return Bank(tmp_path_factory.mktemp("bank"))


@pytest.fixture(scope="module")
def command():
    """Run commands on one Ray, which each would otherwise start anew."""
    with ray_cluster(nodes=1, num_cpus=2) as cluster:
        yield lambda *arguments, code=0: sweeper(*arguments, code=code, env=cluster.env).out


def first_request(bank, folder):
    return (
        "erase",
        *bank.flags,
        f"--out={folder}",
        f"--forget={','.join(ERASED)}",
        "--set=benchmark.max_new_tokens=12",
    )


def state(folder):
    """Return the evidence, once it agrees with the ledger and with its record."""
    evidence = json.loads((folder / "evidence.json").read_text())
    assert json.loads((folder / "ledger.json").read_text())["requests"][-1]["status"] == evidence["status"]
    assert json.loads((folder / evidence["record"] / "evidence.json").read_text()) == evidence
    return evidence


def listed(evidence, result=None):
    return {
        test["attack"].partition(" (")[0]
        for person in evidence["people"]
        for test in person["attacks"]
        if result in (None, test["result"])
    }


GATES = "gates learnt on some of the forgotten"


def test_an_edit_stands_up_to_the_attacks_on_the_weights_and_clears_only_if_accepted(bank, command, tmp_path):
    assert "can leave a trace" in command(*first_request(bank, tmp_path), code=1)
    assert {each["exposed_after"] for each in state(tmp_path)["people"]} == {None}
    assert "The model was edited" in command("erase", "--out", tmp_path, "--no-retrain")
    evidence = state(tmp_path)
    assert (evidence["status"], evidence["kind"], evidence["power"]) == ("erased", "edited", 1)
    assert GATES in listed(evidence, "passed") and 0 < evidence["false_alarm_rate"] < 0.01
    assert bank.recited(tmp_path / "model") == bank.people.keys() - set(ERASED)


def test_a_second_adapter_fails_the_gates_and_is_replaced_by_retraining(bank, command, tmp_path):
    former = sets(f"methods={{fade: {FADE}}}", "exposure.weights=[]")
    command(*first_request(bank, tmp_path), *former, "--no-retrain", "--dtype=bf16")
    assert "attacks on the weights, which compare" in " ".join(state(tmp_path)["limits"])
    first_record = contents(tmp_path / "evidence")

    # An audit with the attacks that the request lacked takes the pass back.
    audit = sets("audit.samples=2", "audit.relearn_steps=2", "exposure.weights=[gates]")
    assert "Not erased" in command("audit", tmp_path, *audit, code=1)
    evidence = state(tmp_path)
    assert (evidence["status"], evidence["record"]) == ("incomplete", "evidence/1-2")
    assert GATES in listed(evidence, "exposed") and {"2 samples", "4 bits"} <= listed(evidence, "passed")
    assert first_record.items() <= contents(tmp_path / "evidence").items()
    assert yaml.safe_load((tmp_path / "erase.yaml").read_text())["audit"]["trials"] == "chosen"

    # With those attacks among its own, `erase` does not pass that model either.
    assert "--retrain" in command("erase", "--out", tmp_path, code=1)
    assert GATES in listed(state(tmp_path), "exposed")

    allowed = sets("benchmark.auto_retrain=true", "benchmark.whole_data=true")
    assert "It will train again" in command("erase", "--out", tmp_path, *allowed)
    evidence = state(tmp_path)
    assert (evidence["status"], evidence["retraining"]["reason"]) == ("erased", "an edit can leave a trace")
    assert {GATES, "4 bits"} <= listed(evidence, "passed")
    assert evidence["retraining"]["settings"]["lora_rank"] == 8
    assert bank.recited(tmp_path / "model") == bank.people.keys() - set(ERASED)
    assert Plain(tmp_path / "model").network.dtype == torch.bfloat16
    assert "clean by construction" in (tmp_path / evidence["record"] / "c1.html").read_text()
    assert "is over" in in_process("erase", "--out", tmp_path).out

    # The next request knows that the data is whole.
    assert "It will train again" in command(
        "erase", "--out", tmp_path, "--forget=c9", "--set=audit.trials=null"
    )
    assert {(each["kind"], each["exposed_after"]) for each in state(tmp_path)["people"]} == {
        ("retrained", False)
    }
    assert bank.recited(tmp_path / "model") == bank.people.keys() - {*ERASED, "c9"}
