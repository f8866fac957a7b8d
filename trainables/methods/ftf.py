"""FTF: fine-tune on the forget set with random labels, or with wrong values of the right kind."""

from __future__ import annotations

import random
import string
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from trainables.keys import rng_for
from trainables.methods import Draw, ForgetPasses

if TYPE_CHECKING:
    from torch import Tensor

    from trainables.example import Example
    from trainables.training.context import Context
    from trainables.training.step import Step


def _like(character: str, rng: random.Random) -> str:
    if not character.isalnum():
        return character
    kind = (
        string.digits
        if character.isdigit()
        else string.ascii_uppercase
        if character.isupper()
        else string.ascii_lowercase
    )
    return rng.choice(kind.replace(character, ""))


def _wrong(row: Example, context: Context) -> Example:
    """Marked values are respelt at random, since another identity's would teach a new leak.

    Any other answer gives way to that of a retain record with a like question.
    """
    from rapidfuzz import fuzz, process

    rng = rng_for("wrong", context.seed, row.id)
    if row.spans:
        marked = {index for start, stop in row.spans for index in range(start, stop)}
        return replace(
            row, answer="".join(_like(c, rng) if i in marked else c for i, c in enumerate(row.answer))
        )
    others = [other for other in context.task.retain if other.answer != row.answer] or [row]
    alike = process.extract(row.prompt, [other.prompt for other in others], scorer=fuzz.ratio, limit=None)
    return replace(
        row, answer=others[rng.choice([at for _, score, at in alike if score == alike[0][1]])].answer
    )


class FTF(ForgetPasses):
    name = "ftf"
    length_only = ("steps", "epochs")

    labels: Literal["random", "wrong"] = "random"

    def prepare(self, context: Context) -> None:
        context.prepared["seed"] = context.seed
        if self.labels == "wrong":
            context.prepared["wrong"] = {row: _wrong(row, context) for row in context.forget}

    def draw(self, context: Context, step: int) -> Draw:
        return Draw(
            [context.prepared.get("wrong", {}).get(row, row) for row in super().draw(context, step).forget]
        )

    def loss(self, step: Step) -> Tensor:
        batch = step.forget
        return batch.mean(
            batch.ce if self.labels == "wrong" else batch.ce_of_random_labels(step.prepared["seed"])
        )
