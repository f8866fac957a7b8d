"""One training run on a worker: fine-tuning or unlearning, with validation as it goes."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from trainables.benchmarks import Metrics, Task
from trainables.benchmarks.facts import subjects_of
from trainables.benchmarks.subjects import Subjects
from trainables.distributed.strategy import Strategy
from trainables.example import Example
from trainables.methods import Method
from trainables.models.inference import Drafter
from trainables.models.model import DTYPES, Model
from trainables.training.answerer import Answerer
from trainables.training.context import Context
from trainables.training.engine import State
from trainables.training.likelihood import span_probabilities, with_likelihoods
from trainables.training.loop import train
from trainables.training.measures import Measures
from trainables.training.pack import clock
from trainables.training.reference import Reference

_CURVE_POINTS = 200

T = TypeVar("T")
Point = dict[str, float]  # a step and the values at it


@dataclass(frozen=True)
class Evaluation:
    outputs: list[str] = field(repr=False)
    metrics: Metrics
    leak: float | None
    utility: float | None
    cut_off: int = 0  # how many of the outputs ended at the token limit
    seconds: float = field(default=0, compare=False)


@dataclass(frozen=True)
class Update:
    done: int
    total: int
    point: Point | None  # training values are means over the steps since the last point
    evaluation: Evaluation | None
    state: Callable[[], State]  # for `resume`; all ranks must call it together
    forget_ids: set[str]  # of the forget examples that the method has been given since it started or resumed


class TrialRunner:
    """Runs trials on a loaded model and a task. A worker keeps it from one trial to the next."""

    def __init__(self, model: Model, task: Task) -> None:
        self.model = model
        self.task = task
        self._answerer = Answerer(model, task)
        self._forget_sets: dict[tuple[Path, ...], list[Example]] = {}

    @cached_property
    def _drafter(self) -> Drafter:
        """Speculative decoding proposes the training answers, since those are what a model leaks."""
        return Drafter(self.model.chat.as_answers({example.answer for example in self.task.training}))

    @cached_property
    def subjects(self) -> Subjects | None:
        return subjects_of(self.task)

    def answer(self, probes: Sequence[Example]) -> list[str]:
        return self._answerer(probes, drafter=self._drafter)

    def answer_and_weigh(self, probes: Sequence[Example]) -> list[str]:
        """Return what the task scores: the answers, with the likelihoods that a probe asks for."""
        return with_likelihoods(self.model, probes, self.answer(probes))

    def answer_for_method(self, probes: Sequence[Example]) -> list[str]:
        return self._answerer(probes, drafter=self._drafter, is_scored=False)

    def sample(self, probes: Sequence[Example], temperature: float) -> list[str]:
        return self._answerer(probes, temperature)

    def begin_answers(self, probes: Sequence[Example]) -> list[str]:
        return self._answerer.beginnings(probes)

    def as_shipped(self) -> AbstractContextManager[None]:
        """Until the block ends, run the very weights that the task's user gets."""
        if not self.model.adapters.size:
            return self._answerer.as_control()
        # Under ZeRO-3 no rank has whole weights to merge.
        if self.task.ships_in is None or not self._answerer.may_ship or self.model.zero3:
            return nullcontext()
        return self.model.adapters.merged(DTYPES[self.task.ships_in])

    def counting_cut_off(self, work: Callable[[], T]) -> tuple[T, int]:
        """Return the result of `work`, and how many of the answers that it asked for ended at the token limit."""
        before = self._answerer.cut_off
        return work(), self._answerer.cut_off - before

    def forget_set(self, adapters: Sequence[Path], task: Task | None = None) -> list[Example]:
        """Return the static forget set of the frozen `adapters`, which must be the ones in use."""
        if tuple(adapters) not in self._forget_sets:
            with self.model.adapters.teacher():
                task = task or self.task
                vanilla = partial(span_probabilities, self.model)
                base = self._base_probabilities if adapters else None
                self._forget_sets[tuple(adapters)] = task.recited(
                    task.forget(self.answer_for_method), vanilla, base
                )
        return self._forget_sets[tuple(adapters)]

    def _base_probabilities(self, rows: Sequence[Example]) -> list[list[float]]:
        with self.model.adapters.disabled():
            return span_probabilities(self.model, rows)

    def validate(self, references: Mapping[str, Reference]) -> Evaluation:
        began = clock()
        with self.as_shipped():
            outputs, cut_off = self.counting_cut_off(
                lambda: self.answer_and_weigh(self.task.probes("validation"))
            )
        metrics = self.task.score("validation", outputs)
        scores = {name: reference.validation for name, reference in references.items()}
        leak, utility = self.task.headline(metrics, scores)
        return Evaluation(outputs, metrics, leak, utility, cut_off, clock() - began)

    def run(
        self,
        method: Method,
        seed: int,
        adapters: Sequence[Path] = (),
        references: Mapping[str, Reference] | None = None,
        evaluations: int = 1,
        strategy: Strategy | None = None,
        resume: State | None = None,
        left_out: Collection[str] = (),
    ) -> Generator[Update, None, None]:
        """Train on top of the frozen `adapters`. The last update always has an evaluation.

        The records of the people `left_out` are taken from the retain set.
        """
        self.model.adapters.use(adapters)
        references = references or {}
        measures = {name: Measures(self.model, reference) for name, reference in references.items()}
        task = self.task.without(left_out) if left_out else self.task
        context = Context(
            task, seed, self.answer_for_method, lambda: self.forget_set(adapters, task), measures
        )
        recent: dict[str, list[float]] = defaultdict(list, resume["recent"] if resume else {})

        def state() -> State:
            return progress.state() | {"recent": dict(recent)}

        with closing(train(self.model, method, context, strategy or Strategy(), resume)) as steps:
            for progress in steps:
                done, total = progress.done, progress.total
                for name, value in progress.values.items():
                    recent[name].append(value)
                # This spreads the evaluations evenly over the steps.
                evaluate = done == total or done * evaluations // total > (done - 1) * evaluations // total
                evaluation = self.validate(references) if evaluate else None
                point = None
                if evaluate or done == 1 or done % math.ceil(total / _CURVE_POINTS) == 0:
                    means = {name: fmean(values) for name, values in recent.items()}
                    point = {"step": done} | means | context.logged
                    recent.clear()
                    if evaluation:
                        scores = {"val_leak": evaluation.leak, "val_utility": evaluation.utility}
                        point |= {name: value for name, value in scores.items() if value is not None}
                yield Update(done, total, point, evaluation, state, context.forget_ids)
