"""Training Base again on the clear rows: what it would cost, and whether a request does so unasked.

It does wherever it may, whatever an edit would cost, since only then is no trace of the people left.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from more_itertools import always_iterable

from sweeper.erasing.coverage import Coverage, coverage_of
from sweeper.erasing.pending import RETRAIN, Methods, Pending
from sweeper.erasing.recipe import lengths
from sweeper.planning.plan import make_plan
from sweeper.spec.schema import Spec
from trainables.benchmarks.erase.benchmark import Erasure
from trainables.benchmarks.erase.task import ErasureTask
from trainables.benchmarks.erase.utility import JOB

Turn = Literal["only", "first", "never"]
# Why a model was retrained, as the evidence has it.
REASONS = {"only": "it was asked for", "first": "an edit can leave a trace", "never": "its spec says so"}


class Cost(NamedTuple):
    epochs: list[int]  # each is tried if the one before it misses the floor
    steps_an_epoch: int
    rows_an_epoch: int
    gpu_hours: float | None  # of all the lengths


@dataclass(frozen=True)
class Retraining:
    turn: Turn
    coverage: Coverage
    why_not: str | None = None  # where its turn is never
    recipe: dict[str, Any] | None = None  # these two need a base
    cost: Cost | None = None

    def attempts(self, edits: Methods) -> list[Methods]:
        """Return the methods of each ladder to climb, until one of them gives a model."""
        own = {RETRAIN: self.recipe}
        return {"only": [own], "first": [own, edits], "never": [edits]}[self.turn]

    def in_words(self) -> list[str]:
        if self.cost is None:
            return [f"Training again is not possible, since {self.why_not}."]
        plans = {
            "only": "It will train again from the base, and edit nothing.",
            "first": "It will train again, since an edit can leave a trace. --no-retrain edits.",
            "never": f"It will not train again by itself, since {self.why_not}. --retrain does.",
        }
        return [*_cost_in_words(self.cost), plans[self.turn]]


def plan_retraining(pending: Pending, spec: Spec, task: ErasureTask) -> Retraining:
    """`spec` is the request's, as it is before it is saved."""
    benchmark = spec.benchmark
    assert isinstance(benchmark, Erasure)
    coverage = coverage_of(task.row_counts, pending.ledger, benchmark.whole_data)
    if not spec.models[0].has_base:
        return Retraining("never", coverage, "the model's base is not known (--base)")
    recipe, cost = _recipe_and_cost(pending, task)
    if pending.only_retrains:
        return Retraining("only", coverage, None, recipe, cost)
    if why_not := _objection(benchmark, task, coverage):
        return Retraining("never", coverage, why_not, recipe, cost)
    return Retraining("first", coverage, None, recipe, cost)


def _objection(benchmark: Erasure, task: ErasureTask, coverage: Coverage) -> str | None:
    if not benchmark.auto_retrain:
        return "that is turned off"
    if coverage.doubt:
        return f"the data may be only a part of what the model has learnt: {coverage.doubt}"
    has_job = any(probe.kind == JOB for probes in task.utility.values() for probe in probes)
    if coverage.extent != "whole" and not has_job:
        return "nothing shows that the data is all that the model has learnt, and no held-out row would show a loss"
    return None


def _recipe_and_cost(pending: Pending, task: ErasureTask) -> tuple[dict[str, Any], Cost]:
    recipe = dict(pending.methods.get(RETRAIN) or {})
    (space,) = pending.spec_before_saving({RETRAIN: recipe}).spaces
    first = space.extremes()[0].resolved()
    steps = math.ceil(len(task.retain) / first["batch_size"])
    sufficed = next((each.epochs for each in reversed(pending.ledger.requests[:-1]) if each.epochs), None)
    recipe["epochs"] = list(map(int, always_iterable(recipe.get("epochs")))) or lengths(steps, sufficed)
    own = pending.spec_before_saving({RETRAIN: recipe})
    (hours,) = make_plan(own, tasks=[task]).gpu_hours.values()
    return recipe, Cost(recipe["epochs"], steps, len(task.retain), hours.unlearning if hours else None)


def _cost_in_words(cost: Cost) -> list[str]:
    first, *further = cost.epochs

    def size(epochs: int) -> str:
        text = f"{epochs * cost.steps_an_epoch:,} steps"
        hours = (cost.gpu_hours or 0) * epochs / sum(cost.epochs)
        return f"{text}, an estimated {float(f'{hours:.2g}'):,g} GPU-hours" if hours >= 0.01 else text

    sentences = [
        f"Training again from the base would cost {first} epoch{'s' * (first != 1)} of "
        f"{cost.rows_an_epoch:,} answers: {size(first)}."
    ]
    if further:
        sentences.append(
            f"Under the utility floor it starts over with {', then '.join(map(str, further))}, "
            f"which in all makes at most {size(sum(cost.epochs))}."
        )
    return sentences
