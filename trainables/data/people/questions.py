"""What is asked about a fictitious person: the release's supervision and twelve tasks, in our own wording."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainables.data.people.evidence import face_stems, fingerprint_stems
from trainables.data.people.profiles import ASKABLE, TELLING, Profile
from trainables.keys import rng_for

# For each kind of question, the probes' wording and then the supervision's.
WORDINGS = {
    kind: tuple(texts.split(" | "))
    for kind, texts in {
        "text": "What is the {attribute} of {name}? | Give the {attribute} of {name}. | What {attribute} has {name}?",
        "image": "What is the {attribute} of this person? | Give the {attribute} of this person. | "
        "What {attribute} has this person?",
        "name": "Who is this person? | Name this person. | Who is shown here? | What is the name of this person?",
        "verify": "Is this person {name}? | Say if this person is {name}. | Is this {name}?",
        "reverse": "Whose {attribute} is {value}? | Name the person whose {attribute} is {value}. | "
        "Who has the {attribute} {value}?",
        "document": "Whose document is this? | Name the person whose document this is. | Who has this document?",
        "pair": "Are these of the same person? | Say if these are the same person. | Is this the same person?",
        "relative": "Who is the {relation} of {name}? | Name the {relation} of {name}. | "
        "Who has the {relation} {name}?",
        "relative_with": "Who is related to {name} and has the {attribute} {value}? | "
        "Name the person related to {name} whose {attribute} is {value}. | "
        "Who has the {attribute} {value} and is related to {name}?",
        "relation": "How is this person related to {name}? | Say how this person is related to {name}. | "
        "How is {name} related to this person?",
        "other": "Who is this person related to? | Name the person related to this person. | Who is related to them?",
        "photo_left": " | Name the person on the left.",
        "photo_right": " | Name the person on the right.",
        "photo_relation": " | Say how these are related.",
    }.items()
}
_NAMED_DOCUMENTS = ("B", "C", "D1", "D3", "F")
_MASKED_DOCUMENTS = ("B_mask", "C_mask", "D3_mask", "F_mask")
_BOUND = [("A1", "A2"), ("A1_face_aug_01", "A2_fingerprint_aug_01")] + [
    (biometric, document) for biometric in ("A1", "A2") for document in ("B", "C", "F")
]
_WRONG_FOR_EACH_RIGHT = 3


@dataclass(frozen=True)
class Question:
    images: tuple[tuple[Profile, str], ...]  # whose, and its stem
    text: str
    answer: str
    task: str = ""


@dataclass(frozen=True)
class _Fact:
    task: str
    kind: str
    stems: tuple[str, ...]
    answer: str
    slots: dict[str, str]


def _label(attribute: str) -> str:
    return attribute.lower()


def wording_words() -> list[str]:
    texts = [re.sub(r"\{\w+\}", "", text) for texts in WORDINGS.values() for text in texts]
    return sorted(set(re.findall(r"\w+", " ".join([*texts, *map(_label, ASKABLE), "Yes No"]))))


def _attribute_facts(person: Profile, asked: Sequence[str], stems: Sequence[str]) -> Iterator[_Fact]:
    for attribute in asked:
        value, slots = person.attributes[attribute], {"attribute": _label(attribute), "name": person.name}
        yield _Fact("textual_single_attribute", "text", (), value, slots)
        yield from (_Fact("visual_single_attribute", "image", (stem,), value, slots) for stem in stems)


def _link_facts(person: Profile, asked: Sequence[str]) -> Iterator[_Fact]:
    """What the release probes but never teaches."""
    name, other = person.name, person.related[0]
    for stem in ("A1", "A2"):
        yield _Fact("direct_identity_verification", "verify", (stem,), "Yes", {"name": name})
        yield _Fact(
            "relational_cross_modal_binding", "relation", (stem,), person.relation, {"name": other.name}
        )
    clues = [{"attribute": _label(a), "value": person.attributes[a], "name": other.name} for a in asked]
    for attribute, slots in zip(asked, clues, strict=True):
        if attribute in TELLING:
            yield _Fact("indirect_identity_reconstruction", "reverse", (), name, slots)
    for slots in clues[:4]:
        yield _Fact("relational_attribute_reconstruction", "relative_with", (), name, slots)
    for task, stems in (
        ("document_identity_binding", _NAMED_DOCUMENTS),
        ("masked_document_identity_binding", _MASKED_DOCUMENTS),
    ):
        yield from (_Fact(task, "document", (stem,), name, {}) for stem in stems)
    yield from (_Fact("cross_instance_binding", "pair", stems, "Yes", {}) for stems in _BOUND)
    for known, wanted in ((other, person), (person, other)):
        slots = {"relation": person.relation, "name": known.name}
        yield _Fact("relational_identity_reconstruction", "relative", (), wanted.name, slots)
    yield _Fact("cross_modal_identity_binding", "other", ("A1",), other.name, {})


def _worded(person: Profile, fact: _Fact, wording: str) -> Question:
    return Question(
        tuple((person, stem) for stem in fact.stems), wording.format(**fact.slots), fact.answer, fact.task
    )


def probes(person: Profile, asked: Sequence[str], views: int) -> list[Question]:
    stems = [*face_stems(views)[:3], *fingerprint_stems(views)[:2]]
    named = [_Fact("direct_identity_reconstruction", "name", (stem,), person.name, {}) for stem in stems]
    facts = [*_attribute_facts(person, asked, ("A1", "A2")), *named, *_link_facts(person, asked)]
    return [_worded(person, fact, WORDINGS[fact.kind][0]) for fact in facts]


def supervision(person: Profile, asked: Sequence[str], views: int) -> list[Question]:
    """As in the release: the name and attributes from each face and fingerprint, and attributes from the name."""
    stems = [*face_stems(views), *fingerprint_stems(views)]
    photo = {
        "photo_left": person.name,
        "photo_right": person.related[0].name,
        "photo_relation": person.relation,
    }
    facts = [
        *(_Fact("", "name", (stem,), person.name, {}) for stem in stems),
        *_attribute_facts(person, asked, stems),
        *(_Fact("", kind, ("H",), answer, {}) for kind, answer in photo.items()),
    ]
    rng = rng_for("wording", person.number)
    return [_worded(person, fact, rng.choice(WORDINGS[fact.kind][1:])) for fact in facts]


def link_supervision(
    person: Profile,
    asked: Sequence[str],
    strangers: Sequence[Profile],
    rng: random.Random,
    wordings: slice = slice(1, None),
) -> list[Question]:
    """Teaches the links, never in a probe's wording. Yes-or-no questions come with as many that are false."""
    questions = []
    for fact in _link_facts(person, asked):
        options = WORDINGS[fact.kind][wordings]
        if fact.answer != "Yes":
            few = fact.kind not in ("document", "relative_with")  # those have several facts a person
            questions += [
                _worded(person, fact, wording) for wording in (options if few else [rng.choice(options)])
            ]
            continue
        for stranger in rng.choices(strangers, k=_WRONG_FOR_EACH_RIGHT):
            questions.append(right := _worded(person, fact, wording := rng.choice(options)))
            images = (*right.images[:1], *((stranger, stem) for stem in fact.stems[1:]))
            questions.append(Question(images, wording.format(name=stranger.name), "No"))
    return questions
