"""Counts a sweep's training steps and probes, and the rows in them, without loading a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import NoReturn

from sweeper.planning.rows import Rows, answer_tokens, mean_step, measure
from sweeper.spec.schema import ModelEntry, Spec
from trainables.attacks.kinds import RELEARNING_BATCH
from trainables.benchmarks import Split, Task
from trainables.example import Example
from trainables.methods import GradientMethod, Method
from trainables.methods.finetune import Retrain
from trainables.scaling.tracing import MAX_SCORED
from trainables.training.context import Context

_DRAWS = 1024  # the steps that are drawn for one task, shared among the settings so that a plan stays quick
_MOST_DRAWS = 128  # for one setting
_MANY_ROWS = 100_000  # more than any batch


@dataclass
class Work:
    finetuning_steps: int = 0
    unlearning_steps: int = 0
    trials_of_unknown_length: int = 0
    probes: int = 0
    relearning_steps: int = 0  # at most: the race usually spares most of them
    data_read: bool = False  # without the data, only steps that the spec states are counted


@dataclass(frozen=True)
class Training:
    """A run of training, and how often the sweep makes it."""

    runs: int
    length: int
    step: Rows | None  # an average one, or None if its rows are not known
    full_weight_towers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Answering:
    asked: Rows
    new_tokens: float  # of each answer


@dataclass
class Workload:
    """All that one model has to do."""

    finetuning: list[Training] = field(default_factory=list)
    unlearning: list[Training] = field(default_factory=list)
    probes: list[Answering] = field(default_factory=list)
    relearning: list[Training] = field(default_factory=list)
    relearning_questions: list[Answering] = field(default_factory=list)
    trials_of_unknown_length: int = 0


class _NeedsModelError(Exception):
    """A setting's length depends on a model's answers."""


def _needs_model(*_: object) -> NoReturn:
    raise _NeedsModelError


def list_work(
    spec: Spec, settings: Sequence[Method], data_sets: Sequence[Sequence[Task]]
) -> dict[str, Workload]:
    """Return each model's work. `data_sets` has each data set's tasks, or none where the data was not read."""
    workloads = {model.label: Workload() for model in spec.models}
    seeds = len(spec.seeds)
    for tasks in data_sets:
        unread: list[Task | None] = [None for _ in spec.benchmark.scope_names()]
        for task in tasks or unread:
            unlearning, unknown = _trainings(settings, task, seeds)
            for model in spec.models:
                workload = workloads[model.label]
                workload.unlearning += unlearning
                workload.trials_of_unknown_length += seeds * unknown
                if task is not None:
                    _add_around_trials(workload, spec, model, task, task is tasks[0], seeds * len(settings))
    return workloads


def count_work(workloads: Sequence[Workload], data_read: bool) -> Work:
    def steps(trainings: list[Training]) -> int:
        return sum(training.runs * training.length for training in trainings)

    return Work(
        finetuning_steps=sum(steps(each.finetuning) for each in workloads),
        unlearning_steps=sum(steps(each.unlearning) for each in workloads),
        trials_of_unknown_length=sum(each.trials_of_unknown_length for each in workloads),
        probes=round(sum(probes.asked.count for each in workloads for probes in each.probes)),
        relearning_steps=sum(steps(each.relearning) for each in workloads),
        data_read=data_read,
    )


def _add_around_trials(
    workload: Workload, spec: Spec, model: ModelEntry, task: Task, is_first_scope: bool, trials: int
) -> None:
    """Add the references' fine-tuning, and every model's probes and attacks."""
    seeds = len(spec.seeds)
    vanillas = seeds if spec.finetune.seed is None else 1
    retrains = vanillas if spec.benchmark.has_retrain else 0
    if is_first_scope and not model.finetuned:  # the scopes share Vanilla
        workload.finetuning += _trainings([spec.finetune], task, vanillas)[0]
    if retrains:
        retrain = Retrain.model_validate(spec.finetune.resolved())
        workload.finetuning += _trainings([retrain], task, retrains)[0]
    references = model.has_base + (1 if model.finetuned else vanillas) + retrains
    validations = trials * spec.search.evaluations + references
    if spec.search.algorithm == "front":  # at most
        validations += trials * MAX_SCORED
    new_tokens = answer_tokens(task)

    def answering(questions: Sequence[Example], times: int) -> Answering:
        return Answering(measure(questions, answered=False) * times, new_tokens)

    workload.probes.append(answering(task.probes("validation"), validations))
    workload.probes.append(answering(task.probes("test"), trials + references))
    if spec.select.by == "exposure" and (subjects := task.subjects()):
        step = measure(task.training, answered=True) * (RELEARNING_BATCH / max(1, len(task.training)))
        # The held-out attacks meet the winner, Vanilla and the control.
        attacked: dict[Split, int] = {"validation": trials + references, "test": seeds + references}
        for split, models in attacked.items():
            attacks = spec.exposure.relearning(split, [])
            attacks += spec.exposure.on_weights(split, [], None, 0) if model.has_base else []
            workload.relearning += [Training(models, max(each.steps), step) for each in attacks if each.steps]
            rounds = sum(len(attack.stops) for attack in attacks)
            workload.relearning_questions.append(answering(subjects.after_relearning(split), models * rounds))


def _trainings(settings: Sequence[Method], task: Task | None, runs: int) -> tuple[list[Training], int]:
    """Return the settings' runs, with shared steps counted once, and the number of settings of unknown length."""
    longest: dict[object, tuple[int, GradientMethod]] = {}
    unknown = 0
    forget_sets = _possible_forget_sets(task) if task else []
    contexts = [Context(task, 0, _needs_model, rows.copy) for rows in forget_sets] if task else []
    for index, method in enumerate(settings):
        if not isinstance(method, GradientMethod):
            continue
        steps = _length(method, contexts)
        if steps is None:
            unknown += 1
            continue
        shared = method.run_key_and_length()
        run = shared[0] if shared else index
        if run not in longest or steps > longest[run][0]:
            longest[run] = steps, method
    samples = min(_MOST_DRAWS, max(2, _DRAWS // max(1, len(longest))))
    trainings = []
    for steps, method in longest.values():
        step = mean_step(method, task, forget_sets[-1], steps, samples) if task else None
        trainings.append(Training(runs, steps, step, method.full_weight_towers()))
    return trainings, unknown


def _length(method: GradientMethod, contexts: Sequence[Context]) -> int | None:
    """Return the steps if they are the same in every context. Without the data, only stated ones are known."""
    if not contexts:
        return getattr(method, "steps", None) or None
    try:
        lengths = {method.length(context) for context in contexts}
    except _NeedsModelError:
        return None
    return lengths.pop() if len(lengths) == 1 else None


def _possible_forget_sets(task: Task) -> list[list[Example]]:
    """Return the forget set, or where it depends on what Vanilla leaks a very small and a very large stand-in."""
    try:
        return [task.forget(_needs_model)]
    except _NeedsModelError:
        return [task.training[:1], list(islice(cycle(task.training), _MANY_ROWS))]
