"""Every use of Sweeper's internals by these tests. When an internal is renamed, only this file follows it."""

from sweeper.cli.app import app
from sweeper.outputs.audit_rows import group_of
from sweeper.planning.tasks import load_tasks
from sweeper.planning.units import Case
from sweeper.spec.loading import load_spec, shipped_specs
from sweeper.store.folder import RunFolder
from trainables.attacks import Ask, Weigh
from trainables.attacks.evidence import given_away
from trainables.distributed.strategy import Strategy
from trainables.models.locating import locate
from trainables.training.reference import Reference

__all__ = ["Sweep", "app", "load_spec", "shared_run_key", "shipped_specs"]


def shared_run_key(method):
    """Return a key that is equal for settings that can share a run, or None if this one shares none."""
    found = method.run_key_and_length()
    return found and found[0]


class Sweep:
    """A spec's first task and model, with the work that Ray's workers would do on them."""

    def __init__(self, spec_file, out, overrides=()):
        from trainables.models.model import Model

        self.spec = load_spec(spec_file, overrides)
        self._folder = RunFolder.at(out)
        self._source = locate(self.spec.models[0], self.spec.home, out / "models", False, self.spec.plugins)
        self.task = load_tasks(self.spec, self.spec.benchmark.data[0], out / "data")[0]
        self.model = Model.load(self._source, self._folder.features)

    def trial_id(self, method):
        return Case("data", self.task, self._source, self.spec.finetune, self._folder).trial(method, 0).id

    def tallies(self, trial):
        """Return the tallies of a trial's stored test answers, from which intervals are drawn."""
        return self._folder.trial(trial).tallies(self.task)

    def train(self, method, adapters=(), save_to=None, vanilla_scores=None):
        """Run a trial on top of the adapters, and return its curves with one point for each step."""
        from trainables.training.trial import TrialRunner

        references = {"vanilla": Reference(tuple(adapters), None, vanilla_scores or {})}
        points = [
            update.point for update in TrialRunner(self.model, self.task).run(method, 0, adapters, references)
        ]
        if save_to:
            self.model.adapters.save(save_to, "model")
        return points

    def audit(self, adapters=()):
        """Run the audit's attacks, and return each test's group and step, and the people whom it draws out."""
        from trainables.attacks.attacker import run_attack
        from trainables.training.trial import TrialRunner

        self.model.adapters.use(adapters)
        runner = TrialRunner(self.model, self.task)
        people = tuple(runner.subjects.ids)
        attacks = [Ask("discovery"), Weigh("test", people)]
        attacks += self.spec.audit.attacks("test", people, self.spec.finetune.lr)
        return [
            {"group": group_of(attack, result), "step": result.step, "people": given_away(result.hits)}
            for attack in attacks
            for result in run_attack(runner, attack, Strategy()).results
        ]
