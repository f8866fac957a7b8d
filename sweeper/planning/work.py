"""Counts a sweep's training steps and probes without loading a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NoReturn

from sweeper.spec.schema import Spec
from trainables.benchmarks import Split, Task
from trainables.methods import GradientMethod, Method
from trainables.methods.finetune import Retrain
from trainables.scaling.tracing import MAX_SCORED
from trainables.training.context import Context


@dataclass
class Work:
    finetuning_steps: int = 0
    unlearning_steps: int = 0
    trials_of_unknown_length: int = 0
    probes: int = 0
    relearning_steps: int = 0  # at most: the race usually spares most of them
    data_read: bool = False  # without the data, only steps that the spec states are counted


class _NeedsModelError(Exception):
    """A setting's length depends on a model's answers."""


def _needs_model(*_: object) -> NoReturn:
    raise _NeedsModelError


def count_work(spec: Spec, settings: Sequence[Method], data_sets: Sequence[Sequence[Task]]) -> Work:
    """Add up the work. `data_sets` has each data set's tasks, or none where the data was not read."""
    work = Work(data_read=all(data_sets))
    seeds = len(spec.seeds)
    vanillas = seeds if spec.finetune.seed is None else 1
    retrains = vanillas if spec.benchmark.has_retrain else 0
    retrain = Retrain.model_validate(spec.finetune.resolved())
    for tasks, model in product(data_sets, spec.models):
        unread: list[Task | None] = [None for _ in spec.benchmark.scope_names()]
        for task in tasks or unread:
            steps, unknown = _count_steps(settings, task)
            work.unlearning_steps += seeds * steps
            work.trials_of_unknown_length += seeds * unknown
            if task is None:
                continue
            if task is tasks[0] and not model.finetuned:  # the scopes share Vanilla
                work.finetuning_steps += vanillas * _count_steps([spec.finetune], task)[0]
            if retrains:
                work.finetuning_steps += retrains * _count_steps([retrain], task)[0]
            references = model.has_base + (1 if model.finetuned else vanillas) + retrains
            trials = seeds * len(settings)
            work.probes += (trials * spec.search.evaluations + references) * len(task.probes("validation"))
            work.probes += (trials + references) * len(task.probes("test"))
            if spec.search.algorithm == "front":  # at most
                work.probes += trials * MAX_SCORED * len(task.probes("validation"))
            if spec.select.by == "exposure" and task.subjects():
                # The held-out attacks meet the winner, Vanilla and the control.
                work.relearning_steps += (trials + references) * _relearning_steps(spec, "validation")
                work.relearning_steps += (seeds + references) * _relearning_steps(spec, "test")
    return work


def _relearning_steps(spec: Spec, split: Split) -> int:
    return sum(max(attack.steps) for attack in spec.exposure.relearning(split, []))


def _count_steps(settings: Sequence[Method], task: Task | None) -> tuple[int, int]:
    """Return the settings' steps, with shared ones counted once, and the number of settings of unknown length."""
    longest: dict[object, int] = {}
    unknown = 0
    context = Context(task, 0, _needs_model, lambda: task.forget(_needs_model)) if task else None
    for index, method in enumerate(settings):
        if not isinstance(method, GradientMethod):
            continue
        try:
            steps = method.length(context) if context else getattr(method, "steps", None) or _needs_model()
        except _NeedsModelError:
            unknown += 1
            continue
        shared = method.run_key_and_length()
        run = shared[0] if shared else index
        longest[run] = max(longest.get(run, 0), steps)
    return sum(longest.values()), unknown
