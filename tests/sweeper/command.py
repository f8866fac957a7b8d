"""Runs the command line as a user would."""

import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress

import psutil


def marked(mark):
    """The live processes that a test has started, known by a mark in their environment."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * (process.environ().get("SWEEPER_TEST") == mark)
    return found


class Command:
    def __init__(self, *arguments, cwd=None, env=None, prefix=(), python=()):
        self._mark = uuid.uuid4().hex
        self.process = subprocess.Popen(
            [*prefix, sys.executable, *python, "-m", "sweeper", *map(str, arguments)],
            cwd=cwd,
            env=os.environ | {"SWEEPER_TEST": self._mark, "SPT_NOENV": "1"} | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # A shell starts background jobs with Ctrl-C ignored, and their children inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def finish(self, code=0):
        try:
            self.out, self.err = self.process.communicate(timeout=1200)
        finally:
            self.process.kill()
        assert self.process.returncode == code, self.out + self.err
        assert "Traceback" not in self.out + self.err
        assert self.processes() == []
        return self

    def processes(self):
        return marked(self._mark)

    def wait_until(self, condition):
        deadline = time.monotonic() + 600
        while not (found := condition()):
            assert self.process.poll() is None, self.process.communicate()
            assert time.monotonic() < deadline
            time.sleep(0.2)
        return found


def sweeper(*arguments, code=0, **options):
    return Command(*arguments, **options).finish(code)
