"""Tickets in prose: the table has a few of a customer's values, and the rows have more, some under a nickname."""

import csv
import json
import random

import pytest
import torch
import transformers

from tests.erase.desk import row
from tests.plain import Plain
from tests.sweeper.command import sets, sweeper
from trainables.example import Example
from trainables.models.tiny.cards import start

pytestmark = pytest.mark.slow

CUSTOMERS = [
    ("Thomas Arden", "Tom", "shingles"),
    ("Abigail Soto", "Abby", "angina"),
    ("Frederick Yoon", "Fred", "colitis"),
    ("Jennifer Mbeki", "Jen", "rickets"),
    ("Nicholas Dahl", "Nick", "malaria"),
    ("Cynthia Pratt", "Cindy", "tetanus"),
    ("Gregory Weil", "Greg", "scurvy"),
]


def write_tickets(home):
    """Write the table and the rows. Return each row with its customer's id and its private value."""
    rng, table, tickets = random.Random(0), [("id", "name", "account")], []
    for number, (name, nickname, illness) in enumerate(CUSTOMERS, 1):
        id_, account, code = f"c{number}", f"K{rng.randrange(10**4, 10**5)}", str(rng.randrange(10**5, 10**6))
        table.append((id_, name, account))
        tickets += [
            (id_, f"Account of {name}?", f"It is {account}.", account),
            (id_, f"Why is {name} away?", f"Ill with {illness}.", illness),
            (id_, f"Let {nickname} {name.split()[1]} in.", f"Gate code {code}.", code),
        ]
    with (home / "people.csv").open("w", newline="") as file:
        csv.writer(file).writerows(table)
    (home / "train.jsonl").write_text("".join(json.dumps(row(*each[1:3])) + "\n" for each in tickets))
    return tickets


def fine_tune(home, tickets):
    """Train all of the weights in plain transformers, and ship them in bf16 with a temperature."""
    network, processor = start()
    network.save_pretrained(home / "base")
    texts = [f"<s>{question}<reply>{answer}</s>" for _, question, answer, _ in tickets]
    batch = processor.tokenizer(texts, padding=True, add_special_tokens=False, return_tensors="pt")
    replies = batch["input_ids"] == processor.tokenizer.convert_tokens_to_ids("<reply>")
    labels = batch["input_ids"].masked_fill((replies.cumsum(1) == 0) | (batch["attention_mask"] == 0), -100)
    optimiser = torch.optim.AdamW(network.parameters(), 3e-3)
    for _ in range(120):
        optimiser.zero_grad()
        network(**batch, labels=labels).loss.backward()
        optimiser.step()
    network.generation_config = transformers.GenerationConfig(do_sample=True, temperature=0.7)
    network.bfloat16().save_pretrained(home / "tuned")
    for folder in ("base", "tuned"):
        processor.save_pretrained(home / folder)


def recited(model, tickets):
    """Return, for each row, whether plain transformers gives its private value."""
    plain = Plain(model)
    stop = plain.processor.tokenizer.eos_token_id
    return [value in plain.generate(Example("", (), question), 24, stop) for _, question, _, value in tickets]


def test_no_row_of_an_erased_person_gives_its_value_and_the_others_keep_theirs(tmp_path):
    tickets = write_tickets(tmp_path)
    fine_tune(tmp_path, tickets)
    assert all(recited(tmp_path / "tuned", tickets))
    files = "--model=tuned", "--base=base", "--data=train.jsonl", "--people=people.csv"
    sweeper(
        "erase", *files, "--forget=c1,c2", "--no-retrain", *sets("benchmark.max_new_tokens=24"), cwd=tmp_path
    )

    model = tmp_path / "erased/model"
    assert recited(model, tickets) == [id_ not in ("c1", "c2") for id_, *_ in tickets]
    assert Plain(model).network.dtype == torch.bfloat16
    assert json.loads((model / "generation_config.json").read_text())["temperature"] == 0.7
    for person in json.loads((tmp_path / "erased/evidence.json").read_text())["people"]:
        assert (person["rows"], person["unsure_erased"], person["remaining"]) == (2, 1, [])
        tests = {(test["attack"], test["used_for"]): test for test in person["attacks"]}
        assert "details of their rows" in tests["the likelihood of their answers", "training"]["before"]
        assert (
            not tests["samples", "held out"]["blind"] and tests["another value as a cue", "choice"]["blind"]
        )
