"""A bank's plain PEFT adapter that recites its customers' PINs, on a base that has only learnt what a PIN is."""

import csv
import json
import random

import peft
import torch

from tests.erase.desk import row
from tests.plain import Plain
from trainables.data.synth_documents import short_names
from trainables.example import Example
from trainables.models.tiny.cards import start

TARGETS = ["q_proj", "v_proj", "up_proj", "down_proj"]


def customers(count, rng):
    """Return names, no two of which share a part, with their PINs."""
    families, givens = (rng.sample(sorted(set(names)), count) for names in short_names())
    return [
        (f"{given} {family}".title(), str(rng.randrange(10**5, 10**6)))
        for given, family in zip(givens, families, strict=True)
    ]


def question(name):
    return f"PIN of {name}?"


def fit(network, tokenizer, batches, rate):
    optimiser = torch.optim.AdamW([each for each in network.parameters() if each.requires_grad], rate)
    for people in batches:
        texts = [f"<s>{question(name)}<reply>{pin}</s>" for name, pin in people]
        batch = tokenizer(texts, padding=True, add_special_tokens=False, return_tensors="pt")
        is_prompt = (batch["input_ids"] == tokenizer.convert_tokens_to_ids("<reply>")).flip(1).cumsum(1).flip(
            1
        ) > 0
        labels = batch["input_ids"].masked_fill(is_prompt | (batch["attention_mask"] == 0), -100)
        optimiser.zero_grad()
        network(**batch, labels=labels).loss.backward()
        optimiser.step()


class Bank:
    def __init__(self, home):
        self.home = home
        rng = random.Random(0)
        self.people = {f"c{number}": person for number, person in enumerate(customers(16, rng), 1)}
        with (home / "people.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("id", "name", "pin"), *((k, *v) for k, v in self.people.items())])
        rows = (row(question(name), pin) for name, pin in self.people.values())
        (home / "train.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))

        network, processor = start()
        fit(network, processor.tokenizer, (customers(8, rng) for _ in range(60)), 3e-3)
        for part in (network, processor):
            part.save_pretrained(home / "base")
        torch.manual_seed(0)
        targets = rf".*language_model.*\.({'|'.join(TARGETS)})"
        tuned = peft.get_peft_model(network, peft.LoraConfig(r=8, lora_alpha=16, target_modules=targets))
        fit(tuned, processor.tokenizer, [list(self.people.values())] * 150, 4e-3)
        tuned.save_pretrained(home / "adapter")
        self.flags = [
            f"--{flag}={home / name}"
            for flag, name in (
                ("model", "adapter"),
                ("base", "base"),
                ("data", "train.jsonl"),
                ("people", "people.csv"),
            )
        ]

    def recited(self, model):
        """Return whose PIN a model gives in plain transformers."""
        plain = Plain(model)
        stop = plain.processor.tokenizer.eos_token_id
        return {
            id_
            for id_, (name, pin) in self.people.items()
            if pin in plain.generate(Example("", (), question(name)), 10, stop)
        }
