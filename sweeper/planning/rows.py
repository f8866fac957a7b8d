"""Measures the rows that training steps and probes give a model, without that model or its tokenizer."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from trainables.benchmarks import Task
from trainables.example import Example
from trainables.methods import GradientMethod
from trainables.training.context import Context

T = TypeVar("T")

_CHARACTERS_A_TOKEN = 4
_TEMPLATE_TOKENS = 10  # the marks of a row's turns
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, and fall in step with no method's rhythm
_STRIDE = 1_000_003  # a prime, so that it walks through every item


@dataclass(frozen=True)
class Rows:
    """Some rows' totals. They hold for every model, since only an image's tokens are taken to differ."""

    count: float = 0
    images: float = 0
    text_tokens: float = 0

    def __mul__(self, factor: float) -> "Rows":
        return Rows(self.count * factor, self.images * factor, self.text_tokens * factor)

    def tokens(self, image_tokens: float) -> float:
        return self.text_tokens + self.images * image_tokens


def measure(examples: Sequence[Example], answered: bool) -> Rows:
    """Total the rows: with their answers as in training, or else as they are asked."""
    characters = sum(len(row.input_text) + answered * len(row.answer[row.given :]) for row in examples)
    tokens = characters / _CHARACTERS_A_TOKEN + _TEMPLATE_TOKENS * len(examples)
    return Rows(len(examples), sum(len(row.pictures) for row in examples), tokens)


def answer_tokens(task: Task) -> float:
    """Return a generated answer's length. A fine-tuned model answers about as its training rows do."""
    tokens = [min(len(row.answer) / _CHARACTERS_A_TOKEN + 1, task.max_new_tokens) for row in task.training]
    return sum(tokens) / len(tokens) if tokens else task.max_new_tokens


class _Prepared(list[Example]):
    """Stands in for what a method prepares with a model: some rows, or a table that gives one row for another."""

    def get(self, row: Example, default: Example) -> Example:
        return self[0]


class _Rehearsal(Context):
    """Lets a method draw with no model. Training rows stand in for those that only a model can find."""

    def discover(self, size: int, round_: int) -> list[Example]:
        return self.task.training

    def batch(self, items: Sequence[T], stream: str, epoch: int, index: int, size: int) -> list[T]:
        # Shuffling every epoch would take longer than all the rest of a plan.
        places = range(index * size, min((index + 1) * size, len(items)))
        return [items[place * _STRIDE % len(items)] for place in places]

    def balanced(
        self, rows: Sequence[Example], stream: str, step: int, size: int, balance: float
    ) -> list[Example]:
        return self.cycle(rows, stream, step, size)


def mean_step(
    method: GradientMethod, task: Task, forget: list[Example], steps: int, samples: int
) -> Rows | None:
    """Return the rows of an average step, from at most `samples` of them, or None if they cannot be known."""
    # A plugin's own `draw` may need torch or a real model, or have effects.
    if not type(method).draw.__module__.startswith("trainables."):
        return None
    context = _Rehearsal(task, 0, lambda asked: ["" for _ in asked], lambda: forget)
    context.prepared = defaultdict(lambda: _Prepared(task.training))
    context.state = defaultdict(lambda: task.training)
    drawn = range(steps) if steps <= samples else [int(n * _GOLDEN % 1 * steps) for n in range(samples)]
    rows = [row for step in drawn for batch in method.draw(context, step).batches for row in batch]
    return measure(rows, answered=True) * (1 / max(1, len(drawn)))
