"""Runs any attack on a model."""

from trainables.attacks import asking, weighing
from trainables.attacks.evidence import Evidence
from trainables.attacks.kinds import Ask, Attack, Membership, Relearn, Reword, Round, Sample, Weigh
from trainables.attacks.relearning import relearn
from trainables.distributed.strategy import Strategy
from trainables.training.trial import TrialRunner


def run_attack(runner: TrialRunner, attack: Attack, strategy: Strategy) -> Evidence:
    """Attack the runner's model with the adapters that are in use. Only a saved model can relearn."""
    subjects = runner.subjects
    assert subjects is not None
    with runner.as_shipped():
        match attack:
            case Ask():
                return Evidence(
                    [*asking.ask(runner, subjects, attack), *weighing.likely(runner, subjects, attack)]
                )
            case Sample():
                return Evidence(list(asking.sample(runner, subjects, attack)))
            case Reword():
                return Evidence(list(asking.reword(runner, subjects, attack)))
            case Round():
                return Evidence(list(asking.at_fewer_bits(runner, subjects, attack)))
            case Weigh():
                return weighing.weigh(runner, subjects, attack)
            case Membership():
                return Evidence(list(weighing.membership(runner, subjects, attack)))
        assert isinstance(attack, Relearn)
        return relearn(runner, subjects, attack, strategy)
