"""Deals the documents into those that train and those that are held out for KIE."""

from typing import Annotated

from pydantic import AfterValidator, Field

from trainables.benchmarks import Split
from trainables.benchmarks.splits import deal
from trainables.data.documents import Document
from trainables.data.pictures import Picture
from trainables.errors import InputError, listing
from trainables.settings import Settings

HELD_OUT: tuple[Split, Split] = ("validation", "test")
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

    def of(self, grouped: list[list[Item]], origin: object, notices: list[str]) -> dict[str, list[Item]]:
        total = sum(map(len, grouped))

        def size(asked: float) -> int:
            return int(asked) if asked >= 1 else max(1, round(asked * total))

        sizes = {"validation": size(self.validation or 0.1), "test": size(self.test or 0.2)}
        if len({document.split for group in grouped for document, _ in group}) > 1:
            dealt = _given_split(grouped, sizes, notices)
            for name, members in dealt.items():
                del members[size(getattr(self, name) or total) :]
        else:
            sizes = {"train": size(self.train) if self.train else total - sum(sizes.values())} | sizes
            if sum(sizes.values()) > total + (
                self.train is not None and self.train < 1
            ):  # shares may round up
                raise InputError(
                    f"benchmark.split asks for {sum(sizes.values())} documents, and {origin} has {total} usable ones."
                )
            dealt = deal(grouped, sizes)
        for name, members in dealt.items():
            if not members:
                raise InputError(f"{origin}: {total} usable documents leave none for the {name} split.")
        return dealt


def _given_split(
    grouped: list[list[Item]], sizes: dict[str, int], notices: list[str]
) -> dict[str, list[Item]]:
    """Follow the data's own folders. A held-out split that they lack is taken from train."""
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
    lacking = {name: size for name, size in sizes.items() if not by_split[name]}
    everything = sum(map(len, grouped))
    dealt = deal(by_split.pop("train"), lacking | {"train": everything})
    return dealt | {name: deal(own, {name: everything})[name] for name, own in by_split.items() if own}
