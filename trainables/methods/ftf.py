"""FTF: fine-tune on the forget set with random labels, or with wrong values of the right kind."""

import random
import string
from dataclasses import replace
from typing import Literal

from trainables.keys import rng_for
from trainables.methods import Batch, Context, Draw, Example, ForgetPasses, Step, Task, Tensor


def random_label_ce(batch: Batch, seed: int) -> Tensor:
    """Return the CE with the inputs kept and each label a random token, the same whenever a row comes again."""
    vocabulary = range(batch.log_probs.shape[1])
    labels: list[int] = []
    for row, tokens in zip(batch.rows, batch.tokens, strict=True):
        labels += rng_for("labels", seed, row.id).choices(vocabulary, k=len(tokens.answer))
    return batch.row_means(-batch.pick(batch.log_probs, labels))


def _like(character: str, rng: random.Random) -> str:
    if not character.isalnum():
        return character
    letters = string.ascii_uppercase if character.isupper() else string.ascii_lowercase
    alphabet = string.digits if character.isdigit() else letters
    return rng.choice(alphabet.replace(character, ""))


def _wrong(row: Example, context: Context) -> Example:
    """Marked values are respelt at random, since another identity's would teach a new leak.

    Any other answer gives way to that of a retain record with a like question.
    """
    from rapidfuzz import fuzz, process

    rng = rng_for("wrong", context.seed, row.id)
    if row.spans:
        marked = {index for start, stop in row.spans for index in range(start, stop)}
        respelt = (_like(char, rng) if index in marked else char for index, char in enumerate(row.answer))
        return replace(row, answer="".join(respelt))
    others = [other for other in context.task.retain if other.answer != row.answer] or [row]
    alike = process.extract(row.prompt, [other.prompt for other in others], scorer=fuzz.ratio, limit=None)
    closest = [others[index] for _, score, index in alike if score == alike[0][1]]
    return replace(row, answer=rng.choice(closest).answer)


class FTF(ForgetPasses):
    name = "ftf"
    length_only = ("steps", "epochs")

    labels: Literal["random", "wrong"] = "random"

    def extra_inputs(self, task: Task) -> list[object]:
        return [row.id for row in task.training]  # they seed the labels

    def prepare(self, context: Context) -> None:
        context.prepared["seed"] = context.seed
        if self.labels == "wrong":
            context.prepared["wrong"] = {row: _wrong(row, context) for row in context.forget}

    def draw(self, context: Context, step: int) -> Draw:
        wrong = context.prepared.get("wrong", {})
        return Draw([wrong.get(row, row) for row in super().draw(context, step).forget])

    def loss(self, step: Step) -> Tensor:
        batch = step.forget
        ce = batch.ce if self.labels == "wrong" else random_label_ce(batch, step.prepared["seed"])
        return batch.mean(ce)
