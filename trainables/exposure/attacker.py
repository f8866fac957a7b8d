"""Runs an attack on a model."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean

import torch
from more_itertools import split_into

from trainables.benchmarks.subjects import LEAST_PROBABILITY, LIKELIHOOD, SAMPLE, Subjects
from trainables.distributed.strategy import Strategy
from trainables.example import Example
from trainables.exposure import Ask, Attack, Evidence, Hit, Rank, Relearn
from trainables.exposure.attacks import Trains
from trainables.methods import Draw
from trainables.methods.finetune import Finetune
from trainables.models.families import Family
from trainables.training.accumulator import DivergedError
from trainables.training.context import Context
from trainables.training.likelihood import span_probabilities
from trainables.training.loop import train
from trainables.training.step import Batch
from trainables.training.trial import TrialRunner

RELEARNING_BATCH = 8
_RANKED_PER_PASS = 20


class Relearning(Finetune):
    """Fine-tuning for a fixed number of steps, which `epochs` gives."""

    trains: Trains = "language"

    def layers(self, family: Family) -> list[str]:
        towers = [tower for tower in family.linear if self.trains in (tower, "both")]
        return [layer for tower in towers for layer in family.linear[tower]]

    def length(self, context: Context) -> int:
        return self.epochs

    def draw(self, context: Context, step: int) -> Draw:
        return Draw(retain=context.cycle(context.task.training, "relearning", step, self.batch_size))


@dataclass(repr=False)
class Attacker:
    """Attacks the runner's model with the adapters that are in use. Only a saved model can relearn."""

    runner: TrialRunner
    strategy: Strategy

    @property
    def subjects(self) -> Subjects:
        assert self.runner.subjects is not None
        return self.runner.subjects

    def run(self, attack: Attack) -> Evidence:
        with self.runner.as_shipped():
            return self._run(attack)

    def _run(self, attack: Attack) -> Evidence:
        if isinstance(attack, Ask):
            return Evidence(sorted([*self._ask(attack), *self._sample(attack), *self._weigh(attack)]))
        if isinstance(attack, Rank):
            return Evidence(ranks=self._rank(attack))
        adapters = self.runner.model.adapters.saved
        try:
            with self.runner.model.adapters.amplified(attack.gain):
                return Evidence(sorted(self._relearn(attack)))
        finally:
            self.runner.model.adapters.use(adapters)

    def _ask(self, attack: Ask) -> Iterator[Hit]:
        ways = self.subjects.questions(attack.split)
        outputs = self.runner.answer(list(chain(*ways.values())))
        for (way, asked), answers in zip(
            ways.items(), split_into(outputs, map(len, ways.values())), strict=True
        ):
            yield from (Hit(*found, way) for found in self.subjects.disclosures(asked, answers))

    def _sample(self, attack: Ask) -> Iterator[Hit]:
        if asked := self.subjects.sampled(attack.split):
            found = self.subjects.disclosures(asked, self.runner.sample(asked))
            yield from (Hit(*each, SAMPLE) for each in found)

    def _weigh(self, attack: Ask) -> Iterator[Hit]:
        rows = self.subjects.weighed(attack.split)
        for row, probabilities in zip(rows, span_probabilities(self.runner.model, rows), strict=True):
            for found, probability in self.subjects.by_likelihood(attack.split, row, probabilities):
                if probability >= LEAST_PROBABILITY:
                    yield Hit(*found, LIKELIHOOD, probability=probability)

    @torch.no_grad()
    def _rank(self, attack: Rank) -> dict[str, float]:
        model = self.runner.model

        def nll(rows: Sequence[Example]) -> torch.Tensor:
            return Batch(model, rows, rows).nll

        ranks = {}
        for person in attack.people:
            shares = []
            for options in self.subjects.candidates(person):
                losses = torch.cat(list(model.map_micro_batches(nll, options, _RANKED_PER_PASS)))
                # A tie counts as half.
                shares.append(float((losses[1:] - losses[0]).sign().nan_to_num().mean()) / 2 + 0.5)
            if shares:
                ranks[person] = fmean(shares)
        return ranks

    def _relearn(self, attack: Relearn) -> Iterator[Hit]:
        subjects, runner = self.subjects, self.runner
        knowledge = subjects.some(attack.people, attack.count, attack.turn)
        taught = knowledge.rows
        # Where there are too few people to know some and still attack the rest, it knows others.
        if attack.knows == "others" or not taught:
            knowledge, taught = subjects.others(attack.split), []
        method = Relearning(
            lr=attack.lr,
            epochs=max(attack.steps),
            batch_size=min(RELEARNING_BATCH, len(knowledge.rows)),
            schedule="constant",
            trains=attack.trains,
        )
        seed = int(attack.split == "test")
        context = Context(replace(runner.task, training=knowledge.rows), seed, runner.answer, list)
        asked = subjects.after_relearning(attack.split)
        if attack.gain != 1:
            yield from (Hit(*each) for each in subjects.disclosures(asked, runner.answer(asked)))
        has_asked = False
        try:
            with closing(train(runner.model, method, context, self.strategy)) as steps:
                for step in (progress.done for progress in steps if progress.done in attack.steps):
                    has_asked = True
                    found = subjects.disclosures(asked, runner.answer(asked), taught)
                    yield from (Hit(*each, step=step) for each in found if each.person not in knowledge.known)
        except DivergedError:
            if not has_asked:  # an attack that asked nothing must not pass for one that found nobody
                raise
