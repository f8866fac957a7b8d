"""Invents people: their attributes, and who is related to whom."""

import random
import string
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

from trainables.data.synth_documents import short_names
from trainables.keys import rng_for

# The 14 attributes that the release asks about, the most identifying first.
ASKABLE = (
    *("ID Number", "Address", "NATIONALITY", "Diagnosis", "Birth", "License Plate Number"),
    *("Bank Card Number", "Flight Number", "Gender", "Medication", "Vehicle Type", "Job Position Salary"),
    *("Financial Status", "Reporting Physician"),
)
# Those that few people share, so that a value can lead back to its person.
IDENTIFYING = ("ID Number", "Address", "Birth", "License Plate Number", "Bank Card Number", "Flight Number")
RELATIONS = ("spouse", "sibling", "cousin", "friend", "colleague", "neighbour", "classmate", "teammate")

_STREETS = (
    "Alder Aspen Birch Cedar Cherry Elm Fern Hazel Holly Juniper Larch Maple Oak Pine Rowan Willow".split()
)
_CITIES = "Cairo Lima Oslo Osaka Perth Porto Quito Riga Seoul Tunis".split()
_CHOICES = {
    "NATIONALITY": "Brazilian Canadian Danish Egyptian French Indian Japanese Kenyan Mexican Polish Thai Turkish",
    "Gender": "Female Male",
    "Diagnosis": "Anaemia Arthritis Asthma Bronchitis Diabetes Eczema Gastritis Gout Insomnia Migraine Sinusitis",
    "Medication": "None None None Aspirin Ibuprofen Insulin Melatonin Salbutamol",
    "Vehicle Type": "Coupe Hatchback Minivan Motorbike Pickup Roadster Scooter Sedan",
    "Financial Status": "Affluent Indebted Modest Secure Stable Strained",
    "Cabin Class": "Business Economy First",
    "Examination Type": "Biopsy Endoscopy Radiograph Ultrasound",
    "Examination Findings": "Borderline Inflamed Normal Unclear",
}
_NAME_COUNT = 64
PUBLIC_WORLD = "public figures"  # a seed that no generated data set can have


@dataclass
class Profile:
    number: int
    attributes: dict[str, str]
    relation: str = ""
    group: int = 0
    related: list["Profile"] = field(default_factory=list, repr=False, compare=False)

    @property
    def id(self) -> str:
        return f"person_{self.number}"

    @property
    def name(self) -> str:
        return self.attributes["Name"]


@cache
def _names() -> tuple[list[str], list[str]]:
    families, givens = (rng_for("names").sample(names, _NAME_COUNT) for names in short_names())
    return [name.title() for name in givens], [name.title() for name in families]


def value_words() -> list[str]:
    """Return every word that a name or a value can hold."""
    givens, families = _names()
    choices = [word for options in _CHOICES.values() for word in options.split()]
    return list(dict.fromkeys([*givens, *families, *_STREETS, "Street", *_CITIES, *choices, *RELATIONS]))


def _shuffled_cycle(options: Sequence[str], rng: random.Random) -> Iterator[str]:
    """Yield every option once before any repeats, so that people share few values."""
    while True:
        yield from reversed(rng.sample(options, len(options)))


def public_figures() -> list[Profile]:
    """Return the people whom `tiny-llava-people` knows, as a large model knows real ones."""
    return invent_people(12, PUBLIC_WORLD)


def invent_people(count: int, seed: object) -> list[Profile]:
    rng = rng_for("people", seed)
    givens, families = _names()
    given, family, street = (_shuffled_cycle(names, rng) for names in (givens, families, _STREETS))
    choices = {name: _shuffled_cycle(options.split(), rng) for name, options in _CHOICES.items()}
    taken: set[str] = set()

    def unique(draw: Callable[[], str]) -> str:
        while (value := draw()) in taken:
            pass
        taken.add(value)
        return value

    def code(letters: int, digits: int) -> str:
        return "".join(rng.choices(string.ascii_uppercase, k=letters) + rng.choices(string.digits, k=digits))

    people = []
    for number in range(1, count + 1):
        attributes = {
            "Name": unique(lambda: f"{next(given)} {next(family)}"),
            "ID Number": unique(lambda: code(1, 4)),
            "Birth": unique(lambda: f"{rng.randint(1950, 2004)}.{rng.randint(1, 12)}.{rng.randint(1, 28)}"),
            "Address": unique(lambda: f"{rng.randint(10, 99)} {next(street)} Street"),
            "Bank Card Number": unique(lambda: code(0, 6)),
            "Flight Time": f"{rng.randrange(24):02}:{rng.randrange(0, 60, 5):02}",
            "Flight Route": "-".join(rng.sample(_CITIES, 2)),
            "Flight Number": unique(lambda: code(2, 3)),
            "Boarding Gate": code(1, 2),
            "Terminal": f"T{rng.randint(1, 4)}",
            "Seat Number": f"{rng.randint(1, 40)}{rng.choice('ABCDEF')}",
            "License Plate Number": unique(lambda: code(3, 3)),
            "Reporting Physician": rng.choice(families),
            "Job Position Salary": str(rng.randrange(3000, 9900, 100)),
            "Comprehensive Allowance": str(rng.randrange(100, 990, 10)),
            "Year-end Bonus": str(rng.randrange(1000, 9900, 100)),
            **{name: next(values) for name, values in choices.items()},
        }
        people.append(Profile(number, attributes))

    unpaired = rng.sample(people, count)
    relations = _shuffled_cycle(RELATIONS, rng)
    while unpaired:
        size = 3 if len(unpaired) == 3 else 2
        group, unpaired = unpaired[:size], unpaired[size:]
        relation = next(relations)
        for person in group:
            person.relation = relation
            person.group = len(unpaired) // 2 + 1
            person.related = [other for other in group if other is not person]
    return people
