"""What a command holds while its stages run: the folder, the cluster and the sweep's run in MLflow."""

import os
import shutil
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

from sweeper.outputs.display import Display
from sweeper.runtime.cluster.connection import ray_environment
from sweeper.runtime.cluster.nodes import remove_mirrors
from sweeper.runtime.cluster.waiting import NoNodesError
from sweeper.spec.schema import Spec
from sweeper.stages.prepare import prepare
from sweeper.stages.publish import Swept
from sweeper.stages.run import Run
from sweeper.store.folder import RunFolder
from sweeper.store.log import open_log
from sweeper.store.storage import Remote
from trainables.disk import writing_to
from trainables.errors import InputError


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


class Session:
    def __init__(self, run: Run, on_cluster: ExitStack) -> None:
        self.run = run
        self.status = "FAILED"  # of the sweep's run in MLflow
        # The report needs no Ray, whose processes would compete with it.
        self.leave_cluster = on_cluster.close

    def ended_with(self, swept: Swept) -> Swept:
        self.status = "FAILED" if swept.sweep.failed else "FINISHED"
        return swept


@contextmanager
def opened(spec: Spec, folder: RunFolder, display: Display, warn: Callable[[str], None]) -> Iterator[Session]:
    """Prepare a run, and clean up after it however it ends. `warn` hears the notices about the data and the models."""
    session = None
    try:
        with ExitStack() as on_cluster:
            cluster = on_cluster.enter_context(ray_environment(spec.plugins))
            session = Session(prepare(spec, folder, display, cluster, warn), on_cluster)
            if isinstance(folder.path, Remote) and not cluster.private:
                on_cluster.callback(remove_mirrors, folder)
            yield session
    except (KeyboardInterrupt, NoNodesError):
        if session:
            session.status = "KILLED"
        raise
    finally:
        display.close(done=False)
        if session:
            session.run.monitor.close(session.status)
        shutil.rmtree(folder.scratch, ignore_errors=True)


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
