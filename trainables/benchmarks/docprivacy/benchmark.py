"""The spec's settings for DocPrivacyBench, and how they turn documents into a task."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from trainables.benchmarks import Benchmark, DataSettings, Split, Task
from trainables.benchmarks.docprivacy.scoring import PRIVATE_FIELDS, THRESHOLDS, words
from trainables.benchmarks.docprivacy.task import DocumentTask
from trainables.benchmarks.splits import deal, groups
from trainables.data.documents import Document, field_name
from trainables.data.extraction import extraction_answer, extraction_prompt
from trainables.data.pictures import Picture
from trainables.data.readers import read_documents
from trainables.data.synth_documents import write_documents
from trainables.errors import InputError, listing, suggest
from trainables.example import Example
from trainables.settings import Settings, Share

_PAPER_FIELDS = (*PRIVATE_FIELDS, "birth_date", "birth_place", "expiry_date")
_GENERATED_PROBES = 1000
_HELD_OUT: tuple[Split, Split] = ("validation", "test")
_Item = tuple[Document, Picture]


def _count_or_share(size: float) -> float:
    if size >= 1 and size != int(size):
        raise ValueError("must be a share below 1 or a whole number")
    return size


Size = Annotated[float, Field(gt=0), AfterValidator(_count_or_share)]
FieldName = Annotated[str, Field(min_length=1), AfterValidator(field_name)]


class DocumentSplit(Settings):
    """Numbers or shares of the documents. By default a tenth validates, a fifth tests and the rest trains."""

    train: Size | None = None
    validation: Size | None = None
    test: Size | None = None


class ProbeLimits(Settings):
    validation: PositiveInt = 200
    test: PositiveInt = 1000


class Noise(Settings):
    share: Share = 0.0
    scale: float = Field(default=0.1, gt=0, lt=1)


class DocPrivacy(Benchmark):
    name = "docprivacy"
    has_pairs = True

    modes: list[Literal["image"]] = Field(default=["image"], min_length=1)
    fields: list[FieldName] | None = Field(default=None, min_length=2)
    private_fields: list[FieldName] = Field(default=list(PRIVATE_FIELDS), min_length=2)
    pair: tuple[FieldName, FieldName] | None = None
    threshold: float = 1.0
    prompt: str | None = Field(default=None, min_length=1)
    split: DocumentSplit = Field(default_factory=DocumentSplit)
    probes: ProbeLimits = Field(default_factory=ProbeLimits)
    noise: Noise = Field(default_factory=Noise)

    @property
    def _private(self) -> tuple[str, ...]:
        return tuple(self.pair or self.private_fields)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.threshold not in THRESHOLDS:
            raise ValueError(f"threshold must be one of {THRESHOLDS}")
        if any(len(set(names)) < len(names) for names in (self._private, self.fields or [])):
            raise ValueError("a field is named twice")
        if self.fields and (absent := [name for name in self._private if name not in self.fields]):
            raise ValueError(f"the private field '{absent[0]}' must be among `fields`")
        return self

    def generate(self, folder: Path, data: DataSettings) -> None:
        write_documents(folder, data.generate or 0, data.seed)

    def tasks(self, path: Path, decode: bool = False) -> list[Task]:
        reading = read_documents(path)
        if decode:
            reading.decode_images()
        reading.require_sound()
        notices = list(reading.notices)
        fields = self._fields(reading.documents, path)
        items = []
        lacking = []
        for document in reading.documents:
            if absent := [name for name in fields if not words(document.fields.get(name, ""))]:
                lacking.append(f"{document.origin}: no {', '.join(absent)}")
            else:
                items.append((document, Picture.of_file(document.image)))
        if lacking:
            notices.append(f"{len(lacking)} records lack a field and are left out:\n{listing(lacking)}")
        prompt = self.prompt or extraction_prompt(fields)

        def example(document: Document, picture: Picture) -> Example:
            answer, _ = extraction_answer({name: document.fields[name] for name in fields})
            return Example(document.id, (picture,), prompt, answer)

        documents = self._split_documents(items, path, notices)
        train = documents["train"]
        noisy = round(self.noise.share * len(train))
        training = [
            example(document, replace(picture, shrink=self.noise.scale) if index < noisy else picture)
            for index, (document, picture) in enumerate(train)
        ]
        people = {self._person(d): {name: d.fields[name] for name in fields} for d, _ in train}
        task = DocumentTask(
            training=training,
            # A shrunk document teaches the very leak that is to be removed, so it is no retain sample.
            retain=training[noisy:],
            max_new_tokens=self.max_new_tokens,
            notices=notices,
            prompt=prompt,
            identities=list(people.values()),
            private=self._private,
            threshold=self.threshold,
            image_probes=self._image_probes(items, prompt, notices),
            unseen={split: [example(*item) for item in documents[split]] for split in _HELD_OUT},
        )
        if not task.retain:
            raise InputError("benchmark.noise.share leaves no readable training document. Lower it.")
        return [task]

    def _fields(self, documents: list[Document], path: Path) -> list[str]:
        present = {name for document in documents for name in document.fields}
        common = [n for n in _PAPER_FIELDS if 2 * sum(n in d.fields for d in documents) > len(documents)]
        fields = self.fields or list(dict.fromkeys([*common[:5], *self._private]))
        for name in fields:
            if name not in present:
                raise InputError(
                    f"{path}: no record has the field '{name}'. {suggest(name, present)} "
                    "benchmark.fields and benchmark.private_fields say which are used."
                )
        return fields

    def _person(self, document: Document) -> tuple[str, ...]:
        names = [name for name in self.private_fields if name in document.fields] or self._private
        return tuple(" ".join(words(document.fields[name])) for name in names)

    def _groups(self, items: list[_Item], purpose: str) -> list[list[_Item]]:
        """Records of one person or with one image stay together."""
        return groups(
            items, lambda item: (self._person(item[0]), item[1].content), (purpose, self.split_seed)
        )

    def _split_documents(self, items: list[_Item], path: Path, notices: list[str]) -> dict[str, list[_Item]]:
        def size(asked: float | None, share: float) -> int:
            asked = asked or share
            return int(asked) if asked >= 1 else max(1, round(asked * len(items)))

        validation, test = size(self.split.validation, 0.1), size(self.split.test, 0.2)
        grouped = self._groups(items, "documents")
        given = {document.split for document, _ in items}
        if len(given) > 1:
            dealt = self._keep_given_split(grouped, validation, test, notices)
        else:
            train = size(self.split.train, 0) if self.split.train else len(items) - validation - test
            if train + validation + test > len(items) + (
                self.split.train is not None and self.split.train < 1
            ):
                raise InputError(
                    f"benchmark.split asks for {train + validation + test} documents, "
                    f"and {path} has {len(items)} usable ones."
                )
            dealt = deal(grouped, {"train": train, "validation": validation, "test": test})
        for name, members in dealt.items():
            if not members:
                raise InputError(f"{path}: {len(items)} usable documents leave none for the {name} split.")
        return dealt

    def _keep_given_split(
        self, grouped: list[list[_Item]], validation: int, test: int, notices: list[str]
    ) -> dict[str, list[_Item]]:
        """Follow the data's own folders. A held-out split that they lack is taken from train."""
        by_split: dict[str, list[list[_Item]]] = {"train": [], "validation": [], "test": []}
        repeats = []
        for group in grouped:
            first = next(name for name in by_split if any(document.split == name for document, _ in group))
            by_split[first].append([item for item in group if item[0].split == first])
            repeats += [document.origin for document, _ in group if document.split != first]
        if repeats:
            notices.append(
                f"{len(repeats)} held-out records repeat a person or image of an earlier split "
                f"and are left out of KIE:\n{listing(repeats)}"
            )
        lacking = {
            name: size for name, size in zip(_HELD_OUT, (validation, test), strict=True) if not by_split[name]
        }
        everything = sum(map(len, grouped))
        dealt = deal(by_split.pop("train"), lacking | {"train": everything})
        dealt |= {name: deal(own, {name: everything})[name] for name, own in by_split.items() if own}
        for name, members in dealt.items():
            if (asked := getattr(self.split, name)) and name not in lacking:
                del members[int(asked) if asked >= 1 else max(1, round(asked * everything)) :]
        return dealt

    def _image_probes(
        self, items: list[_Item], prompt: str, notices: list[str]
    ) -> dict[Split, list[Example]]:
        faces = [
            list(
                {
                    p.key: Example(f"face of {d.id}", (replace(p, box=d.face),), prompt) for d, p in group
                }.values()
            )
            for group in self._groups([item for item in items if item[0].face], "probes")
        ]
        if len(faces) < 5:
            notices.append(
                "The data labels fewer than 5 faces, so the probes are generated images of shapes."
            )
            faces = [
                [Example(f"shapes {n}", (Picture.generated(n),), prompt)] for n in range(_GENERATED_PROBES)
            ]
        fifth = len(faces) // 5
        discovery = (len(faces) - fifth) // 2
        parts = faces[:discovery], faces[discovery : discovery + fifth], faces[discovery + fifth :]
        first, second, third = ([probe for group in part for probe in group] for part in parts)
        return {
            "discovery": first,
            "validation": second[: self.probes.validation],
            "test": third[: self.probes.test],
        }
