"""`sweeper run` and `sweeper audit`: takes a spec through the stages to its results."""

import os
import shutil
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

from analysis.sweep import Sweep
from sweeper.outputs import cut_off
from sweeper.outputs.display import Display
from sweeper.runtime.cluster.connection import ray_environment
from sweeper.runtime.cluster.nodes import remove_mirrors
from sweeper.runtime.cluster.waiting import NoNodesError
from sweeper.spec.loading import with_released_defaults
from sweeper.spec.schema import Spec
from sweeper.stages.attacks import Census
from sweeper.stages.audit import Auditor
from sweeper.stages.controls import Controls
from sweeper.stages.ladder import Ladder
from sweeper.stages.prepare import prepare
from sweeper.stages.probes import answer_probes, unanswered
from sweeper.stages.publish import publish
from sweeper.stages.references import make_references
from sweeper.stages.run import Run
from sweeper.stages.search import open_studies, search
from sweeper.store.folder import RunFolder
from sweeper.store.log import open_log
from sweeper.store.storage import Remote
from trainables.disk import writing_to
from trainables.errors import InputError
from trainables.plugins import change_notices


def _run_stages(run: Run) -> Sweep:
    controls = Controls(run)
    census = Census(run, controls)
    auditor = Auditor(run, controls, census)
    ladder = Ladder(run)
    earlier = run.folder.manifest()
    with ray_environment(run.spec.plugins) as cluster:
        prepare(run, cluster, controls, auditor)
        run.display.warn(*(f"{change} Its work is done anew." for change in run.changed_models(earlier)))
        run.display.warn(*change_notices(run.spec.plugins, earlier.get("plugin_keys", {})))
        try:
            if not run.audit_only:
                make_references(run)
            census.find_suspects()
            if not run.audit_only:
                open_studies(run)
                ladder.start()
            while True:  # only a ladder goes round again
                if not run.audit_only:
                    search(run)
                answer_probes(run, unanswered(run.units), "Answering the final probes")
                run.display.close()
                if census.settle(ladder.climb):
                    break
            census.counts()  # which trials are audited may depend on them
            auditor.audit()
            run.counts = census.counts()
        finally:
            census.close()
            if isinstance(run.folder.path, Remote) and not cluster.private:
                remove_mirrors(run.folder)
    damaged = dict.fromkeys(unit.folder.adapter for unit in run.units if unit.id in unit.case.damaged)
    run.display.warn(*(f"{adapter} was damaged or missing, and was not used." for adapter in damaged))
    run.display.warn(*cut_off.notices(run.references))
    return publish(run, census, auditor)


def run_sweep(spec: Spec, folder: RunFolder, display: Display, audit: Sequence[str] | None = None) -> Sweep:
    """Do whatever the folder still lacks, and return its results.

    With `audit`, train nothing, and audit these trials, or the chosen ones if it is empty.
    """
    with claimed(folder, display):
        if folder.predates_exposure():
            spec = with_released_defaults(spec)
        return run_claimed(Run(spec, folder, display, audit))


@contextmanager
def claimed(folder: RunFolder, display: Display) -> Iterator[None]:
    """Keep other runs out of the folder, and send the libraries' output to its log."""
    if isinstance(folder.path, Path) and "working_dir_files" in folder.path.parts:
        raise InputError(
            "The results would land in this Ray job's temporary folder, which Ray deletes. "
            "Give --out an absolute path on shared storage, or an s3:// or gs:// address."
        )
    with writing_to(folder.local), folder.claim(display.warn), _library_output_to(folder.log):
        yield


def run_claimed(run: Run) -> Sweep:
    """Take a run through the stages, in a folder that is `claimed`."""
    status = "FAILED"  # of the sweep's run in MLflow
    try:
        sweep = _run_stages(run)
        status = "FAILED" if sweep.failed else "FINISHED"
        return sweep
    except (KeyboardInterrupt, NoNodesError):
        status = "KILLED"
        raise
    finally:
        run.monitor.close(status)
        shutil.rmtree(run.folder.scratch, ignore_errors=True)


@contextmanager
def _library_output_to(path: Path) -> Iterator[None]:
    # Left open, since libraries keep the stream in their log handlers.
    log = open_log(path)
    terminal = os.dup(2)
    os.dup2(log.fileno(), 2)  # Ray's C++ side writes to the descriptor itself
    try:
        with redirect_stdout(log), redirect_stderr(log):
            yield
    except OSError:
        traceback.print_exc(file=log)  # the terminal gets only one line
        raise
    finally:
        os.dup2(terminal, 2)
        os.close(terminal)
