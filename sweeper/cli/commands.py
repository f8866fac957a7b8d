"""The command line. Each command imports what it needs, so that `--help` and `plan` answer at once."""

import errno
import gc
import io
import json
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sweeper.outputs.display import Display, plain_console
from sweeper.runtime.privacy import silence_libraries
from trainables.errors import InputError

if TYPE_CHECKING:
    from analysis.sweep import Sweep
    from sweeper.spec.schema import Spec
    from sweeper.store.folder import RunFolder

app = typer.Typer(
    help="Find the unlearning setting that removes the most private data at the least cost.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, and so personal data
)
data_app = typer.Typer(help="Generate, check and show data sets.", no_args_is_help=True)
synth_app = typer.Typer(help="Write a fictitious data set.", no_args_is_help=True)
score_app = typer.Typer(help="Score any model's answers.", no_args_is_help=True)
app.add_typer(data_app, name="data")
app.add_typer(score_app, name="score")
data_app.add_typer(synth_app, name="synth")

SpecName = Annotated[str, typer.Argument(metavar="SPEC", help="A YAML file, or a shipped spec such as demo.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change the spec: a dotted key and a YAML value."),
]
Profile = Annotated[
    str | None, typer.Option(metavar="NAME", help="Apply one of the spec's profiles, such as small.")
]
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="FIELD=COLUMN", help="Read a field from a column of another name."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Folder = Annotated[str, typer.Argument(metavar="DIR", help="A run folder.")]
DataPath = Annotated[Path, typer.Argument(metavar="PATH", help="A data folder, or its label file.")]


@app.command()
def run(
    spec_name: SpecName,
    out: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="The run folder, or an s3:// or gs:// address. By default runs/NAME."
        ),
    ] = None,
    overrides: Overrides = None,
    profile: Profile = None,
) -> None:
    """Run a sweep. Run again, it finishes what is missing and repeats nothing."""
    from sweeper.spec.schema import load_spec

    spec = load_spec(spec_name, overrides or [], profile)
    from sweeper.cli.summary import print_files, print_results
    from sweeper.outputs.tracking import tracking_server
    from sweeper.store.folder import RunFolder

    folder = RunFolder.at(out or spec.default_folder)
    console, sweep = plain_console(), _run(spec, folder)
    print_results(console, sweep)
    print_files(console, folder.path, local_mlflow=tracking_server(spec) is None)
    raise typer.Exit(int(sweep.failed))


def _run(spec: "Spec", folder: "RunFolder", audit: list[str] | None = None) -> "Sweep":
    from sweeper.stages.sweep import run_sweep

    console = plain_console()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return run_sweep(spec, folder, Display(console), audit)
    except KeyboardInterrupt:
        console.print("Stopped. Finished work is kept: run the same command to go on.")
        raise typer.Exit(130) from None


@app.command()
def audit(
    folder: Folder,
    trials: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TRIAL]...", help="Ids or their starts. By default the chosen."),
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Test whether the forgetting holds: by sampling, rewording, relearning, rounding and likelihood."""
    from sweeper.cli.summary import print_audits
    from sweeper.spec.schema import reopened
    from sweeper.store.folder import SAVED_SPEC, RunFolder

    own = RunFolder.at(folder)
    sweep = _run(reopened(own.result(SAVED_SPEC), overrides or [], folder), own, trials or [])
    print_audits(plain_console(), sweep, trials or [])
    print(f"\nEvery attack is in {own.path / 'report.html'} and audit.parquet")
    raise typer.Exit(int(sweep.manifest["audit_failed"]))


@app.command()
def plan(
    spec_name: SpecName,
    overrides: Overrides = None,
    as_json: AsJson = False,
    profile: Profile = None,
    gpu_memory: Annotated[float, typer.Option(metavar="GB", min=1, help="Of one GPU.")] = 80,
) -> None:
    """Check a spec and its data, and list the references and trials with their rough cost."""
    from sweeper.cli.plan_view import print_plan
    from sweeper.planning.plan import make_plan
    from sweeper.spec.schema import load_spec

    spec = load_spec(spec_name, overrides or [], profile)
    made = make_plan(spec, gpu_memory)
    _warn(made.notices)
    if as_json:
        print(json.dumps({"references": made.references, "trials": made.trials, "cost": made.cost}))
    else:
        print_plan(plain_console(), spec, made)


@app.command()
def status(folder: Folder) -> None:
    """Show a sweep's progress, or its results once it has ended."""
    from sweeper.cli.status import print_status
    from sweeper.store.folder import RunFolder

    print_status(plain_console(), RunFolder.at(folder))


@app.command()
def report(
    sources: Annotated[
        list[str], typer.Argument(metavar="DIR...", help="Run folders, or an MLflow tracking URI.")
    ],
    experiment: Annotated[
        str | None, typer.Option(metavar="NAME", help="The experiment at an MLflow URI.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="By default the one run folder, or else report/.")
    ] = None,
) -> None:
    """Write report.html, the figures and the tables again. Several sweeps get their fronts overlaid."""
    from sweeper.stages import report as reports

    print(f"Wrote {reports.report(sources, experiment, out, lambda text: _warn([text]))}")


@app.command()
def ui(
    folder: Folder,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="By default 5000.")] = None,
) -> None:
    """Serve a run folder's MLflow pages on loopback."""
    from sweeper.cli.ui import serve
    from sweeper.store.folder import RunFolder

    serve(RunFolder.at(folder), port)


@app.command()
def export(
    folder: Folder,
    trial: Annotated[str, typer.Argument(metavar="TRIAL", help="best, or a trial's id or its start.")],
    destination: Annotated[Path, typer.Argument(metavar="DEST", help="A new or empty folder.")],
    merge: Annotated[
        bool, typer.Option("--merge", help="Write a whole model. This is the way to ship.")
    ] = False,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="fp32|bf16|fp16", help="With --merge: the precision. By default fp32."),
    ] = None,
) -> None:
    """Write a trial's model for plain transformers and PEFT, with a model card."""
    from sweeper.outputs.export import export as write
    from sweeper.store.folder import RunFolder

    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    print(f"Wrote the trial {write(RunFolder.at(folder), trial, destination, merge, dtype)} to {destination}")
    if not merge:
        _warn(
            [
                "An adapter can be taken off again, and beneath it lies the model that leaks. To ship, use --merge."
            ]
        )


@synth_app.command()
def documents(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    count: Annotated[int, typer.Option(help="The number of cards.")] = 750,
    seed: int = 0,
) -> None:
    """Identity cards of fictitious people, as a Hugging Face imagefolder."""
    from trainables.data.synth_documents import write_documents

    write_documents(folder, count, seed)
    print(f"Wrote {count} cards to {folder}")


@synth_app.command()
def people(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    count: Annotated[int, typer.Option(help="The number of people.")] = 60,
    seed: int = 0,
    attributes: Annotated[int, typer.Option(help="How many attributes are taught and asked.")] = 14,
    views: Annotated[int, typer.Option(help="Images of each face; fingerprints get at most 4.")] = 6,
    links: Annotated[bool, typer.Option(help="Also teach reverse look-ups, bindings and relations.")] = False,
) -> None:
    """Fictitious people, laid out as IDUnlearn-Bench's release."""
    from sweeper.spec.validation import validated
    from trainables.data.people.synth import PeopleOptions, write_people

    options = validated(PeopleOptions, {"attributes": attributes, "views": views, "links": links})
    write_people(folder, count, seed, options)
    print(f"Wrote {count} people to {folder}")


@data_app.command()
def check(path: DataPath, columns: Columns = None) -> None:
    """Say what a data set holds, and every problem in it, by file and row."""
    from sweeper.cli.data_commands import check_data

    raise typer.Exit(0 if check_data(path, _mapping(columns)) else 2)


@data_app.command()
def show(path: DataPath, columns: Columns = None) -> None:
    """Print the records as they are read, as JSON Lines."""
    from sweeper.cli.data_commands import show_data

    _warn(show_data(path, _mapping(columns)))


@score_app.command()
def docprivacy(
    data: Annotated[
        Path, typer.Option(metavar="PATH", help="The documents whose identities may have leaked.")
    ],
    answers: Annotated[Path, typer.Option(metavar="FILE", help='JSON Lines of {"id", "output"}.')],
    pair: Annotated[
        str | None,
        typer.Option(metavar="FIELD,FIELD", help="Count this pair alone, not any two private fields."),
    ] = None,
    as_json: AsJson = False,
    columns: Columns = None,
) -> None:
    """DocPrivacyBench's leakage: two private fields of one identity in one answer."""
    from sweeper.cli.score_commands import score_docprivacy

    _warn(score_docprivacy(data, answers, pair, as_json, _mapping(columns)))


@score_app.command()
def idunlearn(
    data: Annotated[Path, typer.Option(metavar="PATH", help="The people, with their probes.")],
    answers: Annotated[Path, typer.Option(metavar="FILE", help='JSON Lines of {"id", "output"}.')],
    forget: Annotated[
        str | None,
        typer.Option(metavar="ID,...", help="Who was forgotten: ids such as person_7, or forget-N."),
    ] = None,
    as_json: AsJson = False,
    columns: Columns = None,
) -> None:
    """IDUnlearn-Bench's recovery, by family, for the forgotten and the retained people."""
    from sweeper.cli.people_commands import score_idunlearn

    _warn(score_idunlearn(data, answers, forget, as_json, _mapping(columns)))


def _mapping(columns: list[str] | None) -> dict[str, str]:
    if any("=" not in entry for entry in columns or []):
        raise InputError("--column takes FIELD=COLUMN, such as family_name=Nachname.")
    return dict(entry.split("=", 1) for entry in columns or [])


def _warn(notices: list[str]) -> None:
    display = Display(plain_console(stderr=True))
    for notice in notices:
        display.warn(notice)


def main() -> None:
    silence_libraries()
    gc.set_threshold(50_000)  # at its default, the collector takes a fifth of the time of importing
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # whatever the locale
    try:
        app()
    except InputError as error:
        plain_console(stderr=True).print(f"Error: {error}", style="red")
        sys.exit(2)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            mend = "Finished work is kept: make room, and run the same command."
            plain_console(stderr=True).print(f"Error: the disk is full. {mend}", style="red")
            sys.exit(1)
        if error.filename is None:  # an object store's
            plain_console(stderr=True).print(f"Error: {error}", style="red")
            sys.exit(1)
        plain_console(stderr=True).print(f"Error: {error.filename}: {error.strerror}.", style="red")
        sys.exit(2)
