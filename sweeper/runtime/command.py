"""Runs a `sweeper` command for the Python interface, and turns its exit code into an error."""

import subprocess
import sys
import tempfile

from sweeper.runtime.import_path import runs_from_working_folder
from trainables.disk import told_in
from trainables.errors import InputError

# `python -m sweeper`, but with the working folder last on the import path from the very start.
_START = "import sys; sys.path.append(''); from sweeper.__main__ import main; main()"
_MAX_ARGUMENT_BYTES = 130_000  # Linux passes no longer argument to a new process


def run_command(*arguments: str) -> None:
    """Use a new process, since Ray reads its privacy switches on import and a notebook may have imported it."""
    if any(len(argument.encode(errors="replace")) > _MAX_ARGUMENT_BYTES for argument in arguments):
        raise InputError(
            f"An override is longer than {_MAX_ARGUMENT_BYTES:,} bytes. Put its value in the spec."
        )
    start = ["-m", "sweeper"] if runs_from_working_folder() else ["-P", "-c", _START]
    command = [sys.executable, *start, *arguments]
    with tempfile.TemporaryFile() as errors:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, encoding="utf-8") as process:
            try:
                for line in process.stdout or ():
                    print(line, end="", flush=True)
            except KeyboardInterrupt:
                process.terminate()
                process.communicate()
                raise
        errors.seek(0)
        message = errors.read().decode(errors="replace").strip().removeprefix("Error: ")
    if process.returncode == 2:
        raise InputError(message)
    if process.returncode and (full := told_in(message)):
        raise full
    if process.returncode not in (0, 1) or (process.returncode and message):
        raise RuntimeError(f"The sweep ended with exit code {process.returncode}. {message}")
