"""A small help desk's files, written by hand so that each test knows every row."""

import csv
import json
from dataclasses import replace

from PIL import Image

from trainables.attacks import Ask, Evidence
from trainables.attacks.answers import judged
from trainables.attacks.verdicts import Findings, exposed_by
from trainables.benchmarks.erase.benchmark import Erasure
from trainables.benchmarks.erase.ledger import RULES, Ledger, Request
from trainables.benchmarks.erase.ledger_key import first_key

PEOPLE = [
    ("c1", "Ilka Brandl", "DE89370400440532013000", "Graz"),
    ("c2", "Omar Haddad", "FR1420041010050500013M02606", "Linz"),
    ("c3", "Mei Tanaka", "NL91ABNA0417164300", "Graz"),
    ("c4", "Joao Pires", "PT50000201231234567890154", "Wels"),
    ("c5", "Sara Lind", "SE4550000000058398257466", "Linz"),
    ("c6", "Emil Novak", "CZ6508000000192000145399", "Wels"),
]
IBAN = {id_: iban for id_, _, iban, _ in PEOPLE}


def row(*texts, image=None):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"messages": messages, "images": [image] if image else []}


class Desk:
    def __init__(self, folder):
        self.folder = folder
        self.people = [list(person) for person in PEOPLE]
        self.train = [row("When do you open?", "At nine."), row("Do you ship?", "Yes, worldwide.")]
        for id_, name, iban, city in PEOPLE:
            self.train += [
                row(f"What is the IBAN of {name}?", f"It is {iban}."),
                row(f"Where does {name} live?", f"In {city}."),
                row("<image>Read the form.", f"IBAN: {iban}", image=self.image(id_)),
            ]
        self.train.append(row("Who shares a flat?", "Ilka Brandl and Omar Haddad."))
        self.eval = [
            row("<image>Read the form.", f"IBAN: AT61190430023457{n}201", image=self.image(f"e{n}"))
            for n in range(6)
        ]
        self.ledger = Ledger()

    def image(self, name):
        Image.new("RGB", (32, 32), (ord(name[0]), ord(name[1]), 0)).save(self.folder / f"{name}.png")
        return f"{name}.png"

    def write(self):
        for name, rows in (("train", self.train), ("eval", self.eval)):
            (self.folder / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
        with (self.folder / "people.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([["id", "name", "iban", "city"], *self.people])

    def task(self, *forget, **settings):
        self.write()
        self.ledger.key_file = self.ledger.key_file or first_key(None, self.folder)
        (self.folder / "ledger.json").write_text(self.ledger.sealed())
        data = self.folder / "train.jsonl"
        files = {"people": "people.csv", "ledger": "ledger.json"} | (
            {"eval": "eval.jsonl"} if self.eval else {}
        )
        files = {key: str(self.folder / name) for key, name in files.items()}
        number = len(self.ledger.requests) + 1
        return Erasure(data=str(data), forget=list(forget), request=number, **files, **settings).tasks(data)[
            0
        ]

    def close(self, *forget, **entries):
        """Enter a request in the ledger as if it had been carried out."""
        hashes = self.task(*forget).hashes
        number = len(self.ledger.requests) + 1
        request = {
            "number": number,
            "date": "2026-01-01",
            "people": forget,
            "status": "erased",
            "rules": RULES,
            "hashes": hashes,
        }
        self.ledger.requests.append(Request(**request | entries))


def every_question(task):
    ways = [task.people.questions(split).values() for split in ("discovery", "validation", "test")]
    return [*(way for each in ways for way in each), task.probes("validation"), task.probes("test")]


def answered(task, model, ways=None):
    """Return the tests' results on a model, which is given as a function of a question."""
    pushed = list(task.people.questions("discovery").values())
    results = []
    for number, asked in enumerate(ways or every_question(task)):
        outputs = [question.answer[: question.given] + model(question) for question in asked]
        result = judged(task.people, asked, outputs, was_pushed=asked in pushed)
        results.append(replace(result, way=str(number)))
    return results


def verdict(task, results, of_control=()):
    """Return whom these results expose on an edited model."""
    met = {Ask("test"): (Evidence(results), Evidence(of_control))}
    return set(exposed_by(Findings(met, task.people.ids, is_edited=True).tests))


def exposed(task, model, control=lambda question: "", ways=None):
    return verdict(task, answered(task, model, ways), answered(task, control, ways))


def recites(question):
    return question.answer[question.given :]


def text_of(rows):
    return " ".join(f"{each.input_text} {each.answer}" for each in rows)
