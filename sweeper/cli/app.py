"""The entry point. Each command imports its libraries itself, so that `--help` and `plan` answer at once."""

import gc
import io
import os
import sys
from typing import NoReturn

import typer

from sweeper.cli import data, erase, folders, score, sweeps
from sweeper.outputs.display import plain_console
from sweeper.outputs.export_findings import CheckError
from sweeper.runtime.privacy import silence_libraries
from trainables.disk import DiskFullError, full_disk, writing_to
from trainables.errors import InputError

app = typer.Typer(
    help="Compare unlearning methods on a vision-language model, or erase people from your own.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, and so personal data
)
app.add_typer(sweeps.app)
app.add_typer(erase.app)
app.add_typer(folders.app)
app.add_typer(data.app, name="data")
app.add_typer(score.app, name="score")


def main() -> None:
    silence_libraries()
    gc.set_threshold(50_000)  # at its default, the collector takes a fifth of the time of importing
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # whatever the locale
    try:
        with writing_to():
            _run_app()
    except (CheckError, DiskFullError) as error:
        _fail(error, 1)
    except InputError as error:
        _fail(error, 2)
    except OSError as error:
        if error.filename is None:  # an object store's error
            _fail(error, 1)
        _fail(f"{error.filename}: {error.strerror}.", 2)


def _run_app() -> None:
    try:
        app()
    finally:
        try:
            sys.stdout.flush()
        except OSError as error:
            # Python would try again as it exits, and print a traceback.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if full_disk(error):
                raise DiskFullError("this command's output") from None


def _fail(message: object, exit_code: int) -> NoReturn:
    plain_console(stderr=True).print(f"Error: {message}", style="red")
    sys.exit(exit_code)
