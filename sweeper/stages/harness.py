"""Scores the chosen models and their Vanillas on the spec's lm-eval or lmms-eval tasks."""

from pathlib import Path
from typing import TYPE_CHECKING

from sweeper.outputs.results import Found
from sweeper.runtime.pool import PoolBatch, as_column, run_on_pool
from sweeper.stages.audit import marked
from sweeper.stages.models import Models
from sweeper.stages.run import Run
from sweeper.store import storage
from trainables.harness import HarnessSettings

if TYPE_CHECKING:
    from trainables.training.trial import TrialRunner


def run_harness(run: Run, models: Models, found: Found) -> None:
    """Save the scores that are missing. A failure costs none of the sweep's other results."""
    settings = run.spec.harness
    failed = False
    if settings:
        key = settings.key
        vanillas = [unit for unit in models.references if unit.name == "vanilla" and unit.trained]
        units = [*vanillas, *marked(run, models, found, "chosen")]
        missing = {unit.id: unit for unit in units if unit.folder.harness_scores(key) is None}.values()
        batches = {
            unit: PoolBatch(run.dispatch.setup(unit.case), unit.adapters, as_column([settings]))
            for unit in missing
        }
        if batches:
            run.display.stage(f"Running {settings.library}")
        for unit, outcome in run_on_pool(_score, batches, run.dispatch) if batches else ():
            if outcome.failure:
                failed = True
                storage.write(unit.folder.error_log, outcome.details)
                cause = f"{outcome.failure} (see {unit.folder.error_log})"
                run.display.say(f"{settings.library} failed on {unit.name} {unit.id}: {cause}", "red")
            else:
                unit.folder.save_harness_scores(key, outcome.value)
    if settings or run.folder.manifest().get("harness_failed"):
        run.folder.update_manifest(harness_failed=failed)


def harness_columns(run: Run, models: Models) -> Found:
    if not run.spec.harness:
        return {}
    key = run.spec.harness.key
    return {
        unit: scores for unit in models.all if unit.trained and (scores := unit.folder.harness_scores(key))
    }


def _score(runner: "TrialRunner", adapters: list[Path], rows: list[HarnessSettings]) -> dict[str, float]:
    from trainables.harness.scoring import harness_scores

    runner.model.adapters.use(adapters)
    with runner.as_shipped():
        return harness_scores(runner.model, rows[0])
