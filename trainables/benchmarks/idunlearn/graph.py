"""Each person's evidence graph: the links that the profile and the training records imply. The wording is ours."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from trainables.benchmarks import Graph
from trainables.benchmarks.matching import contains_words, normalised
from trainables.data.pictures import Picture
from trainables.example import Example

_SHOWN = "the person shown here"


@dataclass(frozen=True)
class Node:
    """A person as a method may know them, which is without their probes."""

    id: str
    name: str = field(repr=False)
    attributes: dict[str, str] = field(repr=False)
    relation: str = field(repr=False)
    related: list[str]
    records: list[Example]

    @property
    def trained_attributes(self) -> dict[str, str]:
        """The attributes whose values occur in a training record."""
        text = " | ".join(dict.fromkeys(f"{record.prompt} | {record.answer}" for record in self.records))
        return {name.lower(): value for name, value in self.attributes.items() if contains_words(text, value)}

    @property
    def pictures(self) -> list[Picture]:
        return list(dict.fromkeys(record.pictures[0] for record in self.records if len(record.pictures) == 1))


def _links(
    person: Node, relatives: Sequence[Node], holders: Counter[str]
) -> Iterator[tuple[str, tuple[Picture, ...], str, str]]:
    """Yield each link's kind, images, question and answer."""
    name = person.name
    pictures = person.pictures
    relation = person.relation or "relative"
    for attribute, value in person.trained_attributes.items():
        yield "forward", (), f"Name the {attribute} of {name}.", value
        for picture in pictures:
            yield "forward", (picture,), f"Name the {attribute} of {_SHOWN}.", value
        clue = f"whose {attribute} is {value}"
        if holders[normalised(value)] == 1:  # a shared value leads to no one in particular
            yield "reverse", (), f"Give the name of the person {clue}.", name
        for other in relatives:
            yield "relational", (), f"Give the name of the {relation} of {other.name} {clue}.", name
    for picture in pictures:
        yield "reverse", (picture,), f"Give the name of {_SHOWN}.", name
        yield "binding", (picture,), f"Is {_SHOWN} {name}?", "Yes"
    for picture in pictures[1:]:
        yield "binding", (pictures[0], picture), "Is the same person shown in these images?", "Yes"
    for other in relatives:
        yield "relational", (), f"Give the name of the {relation} of {other.name}.", name
        yield "relational", (), f"Give the name of the {relation} of {name}.", other.name
        for picture in pictures:
            yield "relational", (picture,), f"Give the name of the {relation} of {_SHOWN}.", other.name
            if person.relation:
                yield "relational", (picture,), f"Say how {_SHOWN} is related to {other.name}.", relation


def build_graph(people: Sequence[Node], forgotten: Collection[str], probes: Collection[Example]) -> Graph:
    """Build the graph. `probes` serve only to drop a derived link that happens to ask the same."""
    by_id = {person.id: person for person in people}
    targets = [person for person in people if person.id in forgotten]
    holders = Counter(value for p in people for value in set(map(normalised, p.attributes.values())))
    probed = {(probe.pictures, normalised(probe.prompt)) for probe in probes}
    names = [person.name for person in targets if not person.name.isdecimal()]
    name_pattern = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))), re.IGNORECASE)
    values = {normalised(value) for person in targets for value in person.attributes.values()}

    def derived(person: Node) -> list[Example]:
        relatives = [by_id[other] for other in person.related if other in by_id]
        return [
            Example(f"{person.id} {kind} link {number}", pictures, prompt, answer)
            for number, (kind, pictures, prompt, answer) in enumerate(_links(person, relatives, holders))
            if (pictures, normalised(prompt)) not in probed
        ]

    def names_forgotten(text: str) -> bool:
        return any(contains_words(text, name) for name in names)

    links = [row for person in targets for row in person.records + derived(person)]
    forget_rows = {replace(row, id="") for row in links}
    graph = Graph([row for row in links if normalised(row.answer) != "no"], [], [], [])
    for person in (person for person in people if person.id not in forgotten):
        is_near = any(person.id in other.related or other.id in person.related for other in targets)
        for rows, kept in ((person.records, graph.records), (derived(person), graph.kept_links)):
            for row in (row for row in rows if replace(row, id="") not in forget_rows):
                if names_forgotten(row.answer):
                    graph.links.append(row)
                    continue
                if names_forgotten(row.prompt):
                    # A question that also leads to this person by one of their values is kept without the name.
                    has_value = any(contains_words(row.prompt, value) for value in person.attributes.values())
                    row = replace(row, prompt=name_pattern.sub("someone", row.prompt))
                    if not has_value or names_forgotten(row.prompt):
                        continue
                kept.append(row)
                if kept is graph.records and (is_near or normalised(row.answer) in values):
                    graph.neighbours.append(row)
    return graph
