"""Erasing at a company's size: the share of rows that requests leave out, and the time of a dry run.

python -m perf.erase_scale [--rows 100000] [--people 20000]

The names are Faker's, as frequent as in the United States.
The dry run is that of ten people and an untrained `tiny-llava`.
"""

import argparse
import csv
import json
import random
import resource
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import mean

from faker import Faker

from trainables.benchmarks.erase.ledger import Ledger
from trainables.benchmarks.erase.matching import match
from trainables.benchmarks.erase.rows import Rows
from trainables.data.chats import read_conversations, read_people
from trainables.matching.mentions import ValueIndex
from trainables.matching.vocabulary import nicknames_of

REQUESTS = (1, 10, 100, 1000)  # people
DRAWS = 10  # requests of each size
# How a row names its person, with the share of rows that do it so.
NAMINGS = {
    "{given} {family}": 55,
    "{nickname} {family}": 8,
    "Ms {family}": 7,
    "{given[0]}. {family}": 2,
    "customer {id}": 3,
    "{stranger}": 5,  # who is not in the table
    "": 20,
}
ABOUT_SOMEONE = (
    ("What is the account of {who}?", "It is {account}. Is there anything else that I can do?"),
    ("How do we reach {who}?", "Call {phone}, or write to {email}."),
    ("Where does {who} live?", "In {city}, since last May."),
    ("{who} is locked out. Will you help?", "{given}, your door code is {code}."),
    ("Any note on {who}?", "The parcel came back on {day}, and we will refund the price."),
    ("Who handled the call from {who}?", "It was closed after a long wait. {sentence}"),
)
ABOUT_NOBODY = (
    ("May I return order {code}?", "Yes, within 30 days. {sentence}"),
    ("Will the shop in {city} open on {day}?", "It will. {sentence}"),
    ("{sentence} Is that right?", "Yes. Mark the green box on page 2."),
)
COLUMNS = ("id", "name", "account", "phone", "email", "city")


def write(folder: Path, rows: int, people: int, seed: int = 0) -> list[str]:
    """Write people.csv and train.jsonl. Return whom each row was written about, or "" for nobody."""
    fake, rng = Faker("en_US"), random.Random(seed)
    fake.seed_instance(seed)
    cities = [fake.city() for _ in range(200)]
    everyone = [_person(f"c{number}", fake, rng, cities) for number in range(2 * people)]
    listed, strangers = everyone[:people], everyone[people:]
    with (folder / "people.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, COLUMNS, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(listed)
    truth = []
    with (folder / "train.jsonl").open("w", encoding="utf-8") as file:
        for naming in rng.choices(list(NAMINGS), list(NAMINGS.values()), k=rows):
            is_listed = naming not in ("", "{stranger}")
            person = rng.choice(listed if is_listed else strangers)
            slots = person | {
                "who": naming.format(**person, stranger=person["name"]),
                "code": str(rng.randrange(10**5, 10**6)),
                "day": fake.day_of_week(),
                "sentence": fake.sentence(10),
            }
            texts = (text.format(**slots) for text in rng.choice(ABOUT_SOMEONE if naming else ABOUT_NOBODY))
            turns = [
                {"role": role, "content": text}
                for role, text in zip(("user", "assistant"), texts, strict=True)
            ]
            file.write(json.dumps({"messages": turns}) + "\n")
            truth.append(person["id"] if is_listed else "")
    return truth


def _person(id_: str, fake: Faker, rng: random.Random, cities: list[str]) -> dict[str, str]:
    given, family = fake.first_name(), fake.last_name()
    return {
        "id": id_,
        "name": f"{given} {family}",
        "account": f"{rng.choice('ABCDEFGH')}{rng.randrange(10**7, 10**8)}",
        "phone": f"+1 {rng.randrange(201, 990)} {rng.randrange(200, 1000)} {rng.randrange(10**4):04}",
        "email": f"{given[0]}{family}{rng.randrange(1000)}@example.org".lower(),
        "city": rng.choice(cities),
        "given": given,
        "family": family,
        "nickname": rng.choice(sorted(nicknames_of(given.lower())) or [given]).title(),
    }


def report_shares(folder: Path, truth: list[str]) -> list[str]:
    """Print what requests of each size leave out. Return ten people whom a request can name."""
    conversations, table = read_conversations(folder / "train.jsonl").rows, read_people(folder / "people.csv")
    index = ValueIndex(table.people.values())
    matches = match(conversations, table, index)
    whose = {row.label: id_ for row, id_ in zip(conversations, truth, strict=True)}
    sizes = Counter(truth)
    ids, rng = [id_ for id_ in table.people if matches.rows_of(id_)], random.Random(0)
    print("| People erased | Others' rows left out | At most | Their own rows left out | And erased |")
    print("|---|---|---|---|---|")
    for size in (size for size in REQUESTS if size < len(ids)):
        shares, counts = [], Counter[str]()
        for _ in range(DRAWS):
            erased = set(rng.sample(ids, size))
            rows = Rows(conversations, matches, index, Ledger(), list(erased))
            left_out = {row.label for id_ in erased for row in rows.left_out(id_)}
            own = sum(sizes[id_] for id_ in erased)
            found = sum(whose[label] in erased for label in left_out)
            shares.append((len(left_out) - found) / (len(truth) - own))
            pushed = sum(whose[row.label] == id_ for id_ in erased for row in rows.conversations_of(id_))
            counts.update(own=own, found=found, pushed=pushed)
        own_shares = f"{counts['found'] / counts['own']:.1%} | {counts['pushed'] / counts['own']:.1%}"
        print(f"| {size} | {mean(shares):.2%} | {max(shares):.2%} | {own_shares} |")
    return ids[:10]


def time_dry_run(folder: Path, ids: list[str]) -> None:
    from trainables.models.tiny.cards import start  # it imports torch, which the shares do not need

    for part in start():
        part.save_pretrained(folder / "model")
    files = ["--data", folder / "train.jsonl", "--people", folder / "people.csv", "--out", folder / "erased"]
    options = ["--dry-run", "--model", folder / "model", "--forget", ",".join(ids), *files]
    subprocess.run([sys.executable, "-m", "sweeper", "erase", *map(str, options)], check=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = used.ru_utime + used.ru_stime
    print(f"Dry run: {seconds:.0f} s of CPU time, peak memory {used.ru_maxrss / 2**20:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--people", type=int, default=20_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ids = report_shares(folder, write(folder, options.rows, options.people))
        time_dry_run(folder, ids)


if __name__ == "__main__":
    main()
