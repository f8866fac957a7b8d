"""`sweeper run` and `sweeper audit`, each as its list of stages."""

from collections.abc import Sequence
from contextlib import closing

from analysis.sweep import Sweep
from sweeper.outputs.display import Display
from sweeper.planning.manifest import changed_models, write_manifest
from sweeper.spec.schema import Spec
from sweeper.stages import audit, race
from sweeper.stages.attacks import AttackRunner, ask_vanillas, tell_who_is_left_out
from sweeper.stages.controls import Controls
from sweeper.stages.harness import run_harness
from sweeper.stages.models import Models
from sweeper.stages.probes import answer_probes, unanswered
from sweeper.stages.publish import Swept, publish
from sweeper.stages.references import make_references
from sweeper.stages.reopen import reopen
from sweeper.stages.run import Run
from sweeper.stages.search import answer_references, open_studies, search
from sweeper.stages.session import claimed, opened
from sweeper.store.folder import RunFolder
from sweeper.store.migrate import with_first_defaults
from sweeper.tuning.ladder import Ladder
from trainables.plugins import change_notices


def run_sweep(spec: Spec, folder: RunFolder, display: Display) -> Sweep:
    """Do whatever the folder still lacks, and return its results."""
    with claimed(folder, display):
        return sweep_claimed(with_first_defaults(spec, folder.manifest()), folder, display).sweep


def run_audit(spec: Spec, folder: RunFolder, display: Display, trials: Sequence[str]) -> Sweep:
    """Audit the trials whose ids have these starts, or without any the chosen ones. It trains nothing."""
    with claimed(folder, display):
        return audit_claimed(with_first_defaults(spec, folder.manifest()), folder, display, trials).sweep


def sweep_claimed(spec: Spec, folder: RunFolder, display: Display) -> Swept:
    """`run_sweep`, in a folder that the caller has `claimed`."""
    earlier = folder.manifest()
    with opened(spec, folder, display, display.warn) as session:
        run = session.run
        controls = Controls(run)
        if spec.audit.trials:
            audit.check(run, controls)
        controls.check()
        if spec.harness:
            spec.harness.check()
        write_manifest(spec, run.folder, run.cases, run.references)
        _check_cluster(run)
        display.warn(*(f"{change} Its work is done anew." for change in changed_models(run.cases, earlier)))
        display.warn(*change_notices(spec.plugins, earlier.get("plugin_keys", {})))
        with closing(AttackRunner(run, controls)) as attacks:
            make_references(run)
            ask_vanillas(run, attacks)
            tell_who_is_left_out(run)
            models = _search_until_one_holds(run, attacks)
            found = race.settle(run, attacks, models)
            tables = audit.audit(run, attacks, models, audit.listed_in_spec(run, models, found), named=[])
        run_harness(run, models, found)
        session.leave_cluster()
        return session.ended_with(publish(run, attacks, models, found, tables))


def audit_claimed(spec: Spec, folder: RunFolder, display: Display, trials: Sequence[str]) -> Swept:
    """`run_audit`, in a folder that the caller has `claimed`."""
    earlier = folder.manifest()
    with opened(spec, folder, display, warn=lambda notice: None) as session:
        run = session.run
        controls = Controls(run)
        audit.check(run, controls)
        controls.check()
        models, named = reopen(run, trials)
        _check_cluster(run)
        display.warn(*change_notices(spec.plugins, earlier.get("plugin_keys", {})))
        with closing(AttackRunner(run, controls)) as attacks:
            ask_vanillas(run, attacks)
            models = _answered(run, models)
            found = race.settle(run, attacks, models)
            if not trials:  # a `--set` may have had the race choose anew
                named += [
                    unit for unit in audit.marked(run, models, found, "chosen") if unit.case.by_exposure
                ]
            # A choice by the worst case needs its candidates' audits, whichever trials were asked for.
            listed = audit.listed_in_spec(run, models, found) if spec.select.worst_case else []
            tables = audit.audit(run, attacks, models, listed, named)
        session.leave_cluster()
        return session.ended_with(publish(run, attacks, models, found, tables))


def _check_cluster(run: Run) -> None:
    if not run.allocation.cluster.private:
        run.require_shared_files()


def _search_until_one_holds(run: Run, attacks: AttackRunner) -> Models:
    """Only a ladder goes round more than once."""
    errors = answer_references(run)
    studies = open_studies(run)
    ladder = Ladder(run.spec, studies)
    ladder.start()
    while True:
        trials = search(run, studies)
        models = _answered(run, Models(run.references, trials, errors))
        errors = models.errors
        if race.finds_one_that_holds(run, attacks, models) or not ladder.climb():
            return models
        attacks.close()  # the search needs their workers' room


def _answered(run: Run, models: Models) -> Models:
    errors = answer_probes(run, unanswered(models.all), "Answering the final probes")
    run.display.close()
    return Models(models.references, models.trials, models.errors | errors)
