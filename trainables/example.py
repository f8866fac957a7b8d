"""One exchange with a model: a training record or a probe."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from trainables.data.pictures import Picture
from trainables.keys import key_of

Span = tuple[int, int]


@dataclass(frozen=True)
class Example:
    """`spans` are character ranges of the answer that hold a leaked pair's two values."""

    id: str
    pictures: tuple[Picture, ...]
    # Kept out of the repr, which reaches tracebacks.
    prompt: str = field(repr=False)
    answer: str = field(default="", repr=False)
    spans: tuple[Span, ...] = ()
    given: int = 0  # characters of the answer with which generation begins


def examples_key(examples: Iterable[Example]) -> str:
    """A hash of the examples' content and order, wherever their files lie."""
    return key_of([([p.key for p in e.pictures], e.prompt, e.answer, e.spans) for e in examples])
