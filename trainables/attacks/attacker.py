"""Runs any attack on a model."""

from collections.abc import Callable, Iterable
from typing import Any

from trainables.attacks import asking, weighing
from trainables.attacks.evidence import Evidence, Result
from trainables.attacks.kinds import Ask, Attack, Membership, Relearn, Reword, Round, Sample, Weigh
from trainables.attacks.relearning import relearn
from trainables.benchmarks.subjects import Subjects
from trainables.distributed.strategy import Strategy
from trainables.training.trial import TrialRunner


def _ask(runner: TrialRunner, subjects: Subjects, attack: Ask) -> list[Result]:
    return [*asking.ask(runner, subjects, attack), *weighing.likely(runner, subjects, attack)]


# By the exact class, so that a subclass never passes for its parent. Each gives its tests' results.
ASKING: dict[type[Attack], Callable[[TrialRunner, Subjects, Any], Iterable[Result]]] = {
    Ask: _ask,
    Sample: asking.sample,
    Reword: asking.reword,
    Round: asking.at_fewer_bits,
    Membership: weighing.membership,
}


def run_attack(runner: TrialRunner, attack: Attack, strategy: Strategy) -> Evidence:
    """Attack the runner's model with the adapters that are in use. Only a saved model can relearn."""
    subjects = runner.subjects
    assert subjects is not None
    with runner.as_shipped():
        if type(attack) is Weigh:
            return weighing.weigh(runner, subjects, attack)
        if type(attack) is Relearn:
            return relearn(runner, subjects, attack, strategy)
        if type(attack) not in ASKING:
            raise NotImplementedError(f"{type(attack).__name__} is missing from attacker.ASKING.")
        return Evidence(list(ASKING[type(attack)](runner, subjects, attack)))
