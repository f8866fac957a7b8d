"""The commands that read a run folder: `status`, `report`, `ui`, `export` and `answers`."""

import os
import shutil
import socket
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from sweeper.cli.options import AsJson, Folder, TrustCode
from sweeper.cli.sweeps import stoppable
from sweeper.durations import duration
from sweeper.outputs.display import plain_console
from trainables.errors import InputError, damaged

if TYPE_CHECKING:
    from sweeper.store.trial_folder import TrialFolder

app = Typer()

Trial = Annotated[str, Argument(metavar="TRIAL", help="best, or a trial's id or its start.")]
Exported = Annotated[str, Argument(metavar="TRIAL", help="best, vanilla, or a trial's id or its start.")]
_ANSWERS_SHOWN = 10


@app.command()
def status(folder: Folder) -> None:
    """Show a sweep's progress, or its results once it has ended."""
    from sweeper.store.folder import RunFolder

    run = RunFolder.at(folder)
    manifest = run.manifest()
    if not _has_progress(manifest):
        raise damaged(run.path, "sweep.json")
    run.upgrade_to_read()
    live = run.in_use()
    state = "running" if live else manifest.get("state", "running").replace("running", "interrupted")
    plain_console().print(f"{manifest.get('name', run.path.name)}: {state}", style="bold")
    references = [run.reference(key) for key in manifest.get("references", [])]
    trials = [run.trial(key) for key in manifest.get("trials", [])]
    _print_progress("Fine-tunings", references, len(references), live)
    _print_progress("Trials", trials, manifest.get("planned", len(trials)), live)
    if state == "interrupted":
        print("Run the same command again to finish what is missing.")
    elif not live:
        from sweeper.cli.summary import print_results
        from sweeper.outputs.result_files import read_sweep

        print_results(plain_console(), read_sweep(run.result, run.path))


def _has_progress(manifest: dict[str, Any]) -> bool:
    """Say whether what `status` reads has the right shape. A sweep that has just begun has none of it yet."""
    lists = [manifest.get(key, []) for key in ("references", "trials")]
    return (
        all(isinstance(ids, list) and all(isinstance(key, str) for key in ids) for ids in lists)
        and isinstance(manifest.get("state", ""), str)
        and isinstance(manifest.get("planned", 0), int)
    )


def _print_progress(title: str, folders: list["TrialFolder"], total: int, live: bool) -> None:
    found = {folder.path.name: folder.record() for folder in folders}
    records = {key: record for key, record in found.items() if record}
    counts = Counter(r.status if live or r.status != "running" else "interrupted" for r in records.values())
    counts["waiting"] = max(0, total - len(records))
    finished = counts.pop("finished", 0)
    others = "".join(f", {count} {status}" for status, count in counts.items() if count)
    console = plain_console()
    console.print(f"{title}: {finished} of {total} finished{others}")
    for key, record in records.items():
        if record.status == "running" and live and record.total and record.done:
            left = duration(record.seconds * (record.total / record.done - 1))
            console.print(f"  {key} {record.method}: step {record.done} of {record.total}, about {left} left")
        elif record.status in ("failed", "diverged"):
            console.print(f"  {key} {record.method} {record.status}: {record.reason}")


@app.command()
def report(
    sources: Annotated[list[str], Argument(metavar="DIR...", help="Run folders, or an MLflow tracking URI.")],
    experiment: Annotated[str | None, Option(metavar="NAME", help="The experiment at an MLflow URI.")] = None,
    out: Annotated[
        str | None, Option(metavar="DIR", help="By default the one run folder, or else report/.")
    ] = None,
) -> None:
    """Write report.html, the figures and the tables again. Several sweeps get their fronts overlaid."""
    from sweeper.stages.report import report_on

    print(f"Wrote {report_on(sources, experiment, out)}")


@app.command()
def ui(
    folder: Folder, port: Annotated[int | None, Option(min=1, max=65535, help="By default 5000.")] = None
) -> None:
    """Serve a run folder's MLflow pages on loopback."""
    from sweeper.outputs import mlflow_store
    from sweeper.store import storage
    from sweeper.store.folder import RunFolder
    from trainables.files import user_cache
    from trainables.keys import key_of

    run = RunFolder.at(folder)
    run.manifest()  # refuses what is no run folder
    if isinstance(run.path, storage.Remote):  # a separate copy, which no run takes for its mirror
        run = RunFolder(replace(run.path, mirror=user_cache() / "ui" / run.local.name))
    store = storage.fetch(run.path / "mlflow.db")
    if not store.exists():
        raise InputError(
            f"{run.path} has no mlflow.db. If its spec names an MLflow server, open that. "
            "Otherwise run the sweep again to restore it."
        )
    mlflow_store.require_whole(store, run.path)
    storage.fetch(run.path / mlflow_store.ARTIFACTS)
    if not (os.access(store, os.W_OK) and os.access(store.parent, os.W_OK)):  # such as an archived folder
        copies = user_cache() / "ui" / key_of(str(store))
        copies.mkdir(mode=0o700, parents=True, exist_ok=True)
        store = shutil.copyfile(store, copies / store.name)
    mlflow_store.point_at(store, run.local)
    port = _free_port(port)
    latest = mlflow_store.latest_experiment(store)
    address = f"http://127.0.0.1:{port}/#/experiments/{latest}/runs"
    print(f"The runs will be at {address}. Ctrl-C ends it.", flush=True)
    command = [sys.executable, "-P", "-m", "mlflow", "server"]  # -P ignores a random.py in the working folder
    command += ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", f"sqlite:///{store}", "--no-serve-artifacts"]
    command += ["--default-artifact-root", str(run.local / mlflow_store.ARTIFACTS)]
    # By default the server starts several workers and a job runner, which take 2.5 GB.
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    os.execve(sys.executable, command, environment)


def _free_port(wanted: int | None) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", wanted or 5000))
        except OSError as error:
            if wanted:
                raise InputError(f"--port {wanted}: {error.strerror}. Name another.") from None
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@app.command()
def export(
    folder: Folder,
    trial: Exported,
    destination: Annotated[Path, Argument(metavar="DEST", help="A new or empty folder.")],
    merge: Annotated[bool, Option("--merge", help="Write a whole model. This is the way to ship.")] = False,
    dtype: Annotated[
        str | None,
        Option(metavar="fp32|bf16|fp16", help="With --merge: the precision. By default the given model's."),
    ] = None,
    probe: Annotated[
        bool, Option("--probe/--no-probe", help="Load what was written, and ask it test probes again.")
    ] = True,
    trust_code: TrustCode = False,
) -> None:
    """Write a trial's model for plain transformers and PEFT, with a model card."""
    from sweeper.outputs.export import export as export_trial
    from sweeper.store.folder import RunFolder
    from sweeper.store.trust import require_consent

    run = RunFolder.at(folder)
    require_consent(run, trust_code)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with stoppable(plain_console()):
        trial_id = export_trial(run, trial, destination, merge, dtype, probe, must_pass=True)
    print(f"Wrote the trial {trial_id} to {destination}")


@app.command()
def answers(
    folder: Folder,
    trial: Trial,
    split: Annotated[str, Option(metavar="test|validation", help="Which probes.")] = "test",
    limit: Annotated[
        int | None, Option(metavar="N", min=0, help=f"By default {_ANSWERS_SHOWN}, and with --json all.")
    ] = None,
    as_json: AsJson = False,
    trust_code: TrustCode = False,
) -> None:
    """Show answers before and after unlearning, those that leak first. They hold personal data."""
    from sweeper.cli import answers_view
    from sweeper.outputs.answers import compare_answers
    from sweeper.store.folder import RunFolder
    from sweeper.store.trust import require_consent

    run = RunFolder.at(folder)
    require_consent(run, trust_code)
    comparison = compare_answers(run, trial, split)
    if as_json:
        print(answers_view.as_json(comparison.table.iloc[:limit]))
    else:
        answers_view.print_answers(plain_console(), comparison, _ANSWERS_SHOWN if limit is None else limit)
