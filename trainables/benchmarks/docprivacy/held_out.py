"""Splits the documents into those that train and those held out for key information extraction (KIE)."""

from itertools import chain
from typing import Annotated

from pydantic import AfterValidator, Field

from trainables.benchmarks.splits import fill_splits
from trainables.data.documents import Document
from trainables.data.pictures import Picture
from trainables.errors import InputError, listing
from trainables.settings import Settings

Item = tuple[Document, Picture]


def _count_or_share(size: float) -> float:
    if size >= 1 and size != int(size):
        raise ValueError("must be a share below 1 or a whole number")
    return size


Size = Annotated[float, Field(gt=0), AfterValidator(_count_or_share)]


class DocumentSplit(Settings):
    """Numbers or shares of the documents. By default a tenth validates, a fifth tests and the rest trains."""

    train: Size | None = None
    validation: Size | None = None
    test: Size | None = None

    def assign(self, grouped: list[list[Item]], origin: object, notices: list[str]) -> dict[str, list[Item]]:
        total = sum(map(len, grouped))

        def size(asked: float) -> int:
            return int(asked) if asked >= 1 else max(1, round(asked * total))

        sizes = {"validation": size(self.validation or 0.1), "test": size(self.test or 0.2)}
        if len({document.split for group in grouped for document, _ in group}) > 1:
            splits = _split_by_folder(grouped, sizes, notices)
            for name, members in splits.items():
                del members[size(getattr(self, name) or total) :]
        else:
            sizes = {"train": size(self.train) if self.train else total - sum(sizes.values())} | sizes
            slack = 1 if self.train and self.train < 1 else 0  # a share may round up
            if sum(sizes.values()) > total + slack:
                raise InputError(
                    f"benchmark.split asks for {sum(sizes.values())} documents, and {origin} has {total} usable ones."
                )
            splits = fill_splits(grouped, sizes)
        for name, members in splits.items():
            if not members:
                raise InputError(f"{origin}: {total} usable documents leave none for the {name} split.")
        return splits


def _split_by_folder(
    grouped: list[list[Item]], sizes: dict[str, int], notices: list[str]
) -> dict[str, list[Item]]:
    """Follow the data's split folders. A held-out split that they lack is taken from train."""
    by_split: dict[str, list[list[Item]]] = {"train": [], "validation": [], "test": []}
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
    missing = {name: size for name, size in sizes.items() if not by_split[name]}
    total = sum(map(len, grouped))
    splits = fill_splits(by_split.pop("train"), missing | {"train": total})
    return splits | {name: list(chain(*members)) for name, members in by_split.items() if members}
