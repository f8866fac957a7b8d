"""The commands that work from a spec: `run`, `audit` and `plan`."""

import shlex
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from sweeper.cli.options import AsJson, Folder, TrustCode
from sweeper.outputs.display import Display, plain_console, warn

if TYPE_CHECKING:
    from rich.console import Console

    from analysis.sweep import Sweep

app = Typer()

SpecName = Annotated[str, Argument(metavar="SPEC", help="A YAML file, or a shipped spec such as demo.")]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change the spec: a dotted key and a YAML value."),
]
Profile = Annotated[
    str | None, Option(metavar="NAME", help="Apply one of the spec's profiles, such as small.")
]
Out = Annotated[
    str | None,
    Option(metavar="DIR", help="The run folder, or an s3:// or gs:// address. By default runs/NAME."),
]
Trials = Annotated[
    list[str] | None, Argument(metavar="[TRIAL]...", help="Ids or their starts. By default the chosen.")
]


@app.command()
def run(spec_name: SpecName, out: Out = None, overrides: Overrides = None, profile: Profile = None) -> None:
    """Run a sweep. Run again, it finishes what is missing and repeats nothing."""
    from sweeper.spec.loading import load_spec

    spec = load_spec(spec_name, overrides or [], profile)  # a bad spec is refused before the slow imports
    from sweeper.cli.summary import print_results
    from sweeper.outputs.tracking import tracking_server
    from sweeper.stages.sweep import run_sweep
    from sweeper.store.folder import RunFolder

    folder = RunFolder.at(out or spec.default_folder)
    path = folder.path
    # Before the sweep, since a Ray job's working folder may be gone by its end.
    if isinstance(path, Path) and path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    console = plain_console()
    with stoppable(console):
        sweep = run_sweep(spec, folder, Display(console))
    print_results(console, sweep)
    print(f"\nReport    {path / 'report.html'}")
    print(f"Results   {path / 'results.csv'} and .parquet")
    print(f"Figures   {path / 'figures' / 'tradeoff.png'} and others, with {path / 'tables'}")
    print(f"Adapters  {path / 'references'} and {path / 'trials'}, with raw answers that hold personal data")
    _print_next_commands(sweep, shlex.quote(str(path)), has_own_store=tracking_server(spec) is None)
    raise Exit(int(sweep.failed))


@app.command()
def audit(
    folder: Folder, trials: Trials = None, overrides: Overrides = None, trust_code: TrustCode = False
) -> None:
    """Test whether the forgetting holds: by sampling, rewording, relearning, rounding, likelihood and the weights."""
    from sweeper.cli.summary import print_audits
    from sweeper.erasing.closing import LEDGER
    from sweeper.outputs.result_files import read_sweep
    from sweeper.spec.loading import load_saved_spec
    from sweeper.store.folder import SAVED_SPEC, RunFolder
    from sweeper.store.trust import require_consent

    run_folder = RunFolder.at(folder)
    require_consent(run_folder, trust_code)
    saved = run_folder.result(SAVED_SPEC)
    before = read_sweep(run_folder.result, run_folder.path)
    spec = load_saved_spec(saved, overrides or [], run_folder.path, before.manifest.get("folder"))
    if isinstance(run_folder.path, Path) and (run_folder.path / LEDGER).exists():
        from sweeper.cli.erase_outcome import audit_and_print

        with stoppable(plain_console()):
            raise Exit(int(audit_and_print(spec, run_folder, trials or [], Path(folder))))
    from sweeper.stages.sweep import run_audit

    console = plain_console()
    with stoppable(console):
        sweep = run_audit(spec, run_folder, Display(console), trials or [])
    # A finding may cost a trial its place, and must not vanish with it.
    chosen = [trial for each in (before, sweep) for trial in each.results.query("chosen")["trial"]]
    leaks = print_audits(console, sweep, trials or chosen)
    print(f"\nEvery attack is in {run_folder.path / 'report.html'} and audit.parquet")
    raise Exit(int(leaks or sweep.manifest["audit_failed"]))


@app.command()
def plan(
    spec_name: SpecName,
    overrides: Overrides = None,
    as_json: AsJson = False,
    profile: Profile = None,
    gpu_memory: Annotated[float, Option(metavar="GB", min=1, help="Of one GPU.")] = 80,
) -> None:
    """Check a spec and its data, and list the references and trials with their rough cost."""
    from sweeper.cli.plan_view import print_plan
    from sweeper.planning.plan import make_plan
    from sweeper.spec.loading import load_spec

    spec = load_spec(spec_name, overrides or [], profile)
    planned = make_plan(spec, gpu_memory)
    warn(*planned.notices)
    if as_json:
        print(planned.to_json())
    else:
        print_plan(plain_console(), spec, planned)


def _print_next_commands(sweep: "Sweep", folder: str, has_own_store: bool) -> None:
    if has_own_store:
        print(f"MLflow    sweeper ui {folder}")
    if any(case.chosen for case in sweep.cases):
        trial = "best" if len(sweep.cases) == 1 else "TRIAL"  # each case has its own best
        print(f"Answers   sweeper answers {folder} {trial}")
        print(f"Export    sweeper export {folder} {trial} ./model --merge")


@contextmanager
def stoppable(console: "Console") -> Iterator[None]:
    """Take SIGTERM and a closed terminal for Ctrl-C, so that the command cleans up after itself."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    on_hangup = signal.getsignal(signal.SIGHUP)
    if on_hangup != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        console.print("Stopped. Finished work is kept: run the same command to go on.")
        raise Exit(130) from None
    finally:
        signal.signal(signal.SIGHUP, on_hangup)
