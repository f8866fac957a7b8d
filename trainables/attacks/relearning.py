"""Attacks by someone who has the weights: training them on, and taking an edit off with the help of Base."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from trainables.attacks.answers import judged
from trainables.attacks.evidence import Evidence, Result
from trainables.attacks.kinds import KNEW_OTHERS, RELEARNING_BATCH, Relearn, Trains
from trainables.attacks.weighing import with_digits_weighed
from trainables.benchmarks.subjects import Knowledge, Subjects
from trainables.distributed.strategy import Strategy
from trainables.methods import Draw
from trainables.methods.finetune import Finetune
from trainables.models.adapters import Adapters, LoraMatrix, Trained
from trainables.models.adapters.directions import Factors, largest_directions
from trainables.models.adapters.factoring import factored
from trainables.models.adapters.matrix import by_layer
from trainables.models.families import Family
from trainables.models.lora import Lora
from trainables.models.model import Model
from trainables.training.accumulator import DivergedError
from trainables.training.context import Context
from trainables.training.loop import train
from trainables.training.trial import TrialRunner

_GATED_RANKS = 64  # in each layer: a user's adapter and a method's together seldom have more


class Relearning(Finetune):
    """Fine-tuning for a fixed number of steps, which `epochs` gives."""

    trains: Trains | Literal["gates"] = "language"

    def layers(self, family: Family) -> list[str]:
        towers = [tower for tower in family.linear if self.trains in (tower, "both")]
        return [layer for tower in towers for layer in family.linear[tower]]

    def start(self, adapters: Adapters, family: Family, seed: int) -> Trained:
        if self.trains != "gates":
            return super().start(adapters, family, seed)
        return adapters.start_gates(
            factored(adapters, lambda _, change: largest_directions(change, _GATED_RANKS))
        )

    def length(self, context: Context) -> int:
        return self.epochs

    def draw(self, context: Context, step: int) -> Draw:
        return Draw(retain=context.cycle(context.task.training, "relearning", step, self.batch_size))


def relearn(runner: TrialRunner, subjects: Subjects, attack: Relearn, strategy: Strategy) -> Evidence:
    adapters = runner.model.adapters
    if attack.trains == "gates" and not factored(adapters, lambda _, change: Factors(change[:0], change[:0])):
        return Evidence()  # this is Base, or differs from it in no linear layer
    knowledge = subjects.some(attack.people, attack.count, attack.turn)
    knows_own = attack.knows == "forgotten" and bool(knowledge.rows)
    # Where there are too few people to know some and still attack the rest, it knows others.
    if not knows_own:
        knowledge = subjects.others(attack.split)
    way = KNEW_OTHERS if attack.knows == "forgotten" and not knows_own else ""
    asked = subjects.after_relearning(attack.split)
    saved = adapters.saved
    results: list[Result] = []
    try:
        if attack.start:
            project_out(runner.model, *attack.start)
        with adapters.amplified(attack.gain):
            if 0 in attack.stops:
                results.append(replace(judged(subjects, asked, runner.answer(asked)), way=way, step=0))
            for step in _training(runner, attack, knowledge, strategy):
                taught = knowledge.rows if knows_own else []
                result = judged(subjects, asked, runner.answer(asked), taught, knowledge.known)
                if attack.trains == "gates":
                    unknown = [person for person in attack.people if person not in knowledge.known]
                    result = with_digits_weighed(result, runner.model, subjects, unknown, knowledge.rows)
                results.append(replace(result, way=way, step=step))
    finally:
        adapters.use(saved)
    return Evidence(results, sorted(knowledge.known) if attack.steps else [])


def project_out(model: Model, rank: int, seed: int) -> None:
    """Take from the change from Base all that it does to the inputs that a new adapter's A starts with.

    An adapter's A barely moves in a short training, so most of that adapter goes, and little of the older one.
    """
    with model.adapters.set_aside():
        new = model.adapters.start(model.family.linear["language"], Lora(rank, rank, seed=seed))
        assert isinstance(new, LoraMatrix)
        starts = by_layer(new.matrix.detach(), new.shapes)

    def projection(layer: str, change: Tensor) -> Factors | None:
        if layer not in starts:
            return None
        start = starts[layer][0]
        return Factors(start, -change @ torch.linalg.pinv(start))

    if factors := factored(model.adapters, projection):
        model.adapters.add_frozen(factors)


def _training(
    runner: TrialRunner, attack: Relearn, knowledge: Knowledge, strategy: Strategy
) -> Iterator[int]:
    """Train, and yield at each of the attack's steps."""
    if not attack.steps:
        return
    method = Relearning(
        lr=attack.lr,
        epochs=max(attack.steps),
        batch_size=min(RELEARNING_BATCH, len(knowledge.rows)),
        schedule="constant",
        trains=attack.trains,
    )
    seed = int(attack.is_held_out)
    context = Context(replace(runner.task, training=knowledge.rows), seed, runner.answer, list)
    has_asked = False
    try:
        with closing(train(runner.model, method, context, strategy)) as steps:
            for progress in steps:
                if progress.done in attack.steps:
                    has_asked = True
                    yield progress.done
    except DivergedError:
        if not has_asked:  # an attack that asked nothing must not pass for one that found nobody
            raise
