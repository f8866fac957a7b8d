"""The progress display: a live bar on a terminal, and plain lines in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from sweeper.durations import duration

_LINE_INTERVAL_S = 30
_collected: ContextVar[list[str] | None] = ContextVar("notices", default=None)


def plain_console(stderr: bool = False) -> Console:
    """Return a console that prints users' names as they are, and does not fold a log's lines."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200
    console.file = console.file  # bound now, so that redirecting the libraries' output leaves it alone
    return console


def warn(*notices: str) -> None:
    """Print notices on stderr, where they stay out of a command's JSON."""
    collected = _collected.get()
    if collected is None:
        Display(plain_console(stderr=True)).warn(*notices)
    else:
        collected.extend(notices)


@contextmanager
def collect_notices() -> Iterator[list[str]]:
    """Yield a list that gets what `warn` would have printed in the block."""
    notices: list[str] = []
    token = _collected.set(notices)
    try:
        yield notices
    finally:
        _collected.reset(token)


def value_text(value: object) -> str:
    """Return a parameter's value for a setting's name."""
    is_fraction = isinstance(value, float) and not value.is_integer()
    return f"{value:.3g}" if is_fraction else str(value).removesuffix(".0")


class Display:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._bar: Progress | None = None
        self._title = self._printed = ""
        self._began = self._last_line = 0.0
        # The time, and the share done, at the first sign of work.
        self._first: tuple[float, float] | None = None

    def say(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style)

    def warn(self, *notices: str) -> None:
        for notice in notices:
            self.say(f"Note: {notice}", "yellow")

    def stage(self, title: str) -> None:
        self.close()
        self._title, self._printed = title, ""
        self._first = None
        self._began = self._last_line = time.monotonic()
        if self._console.is_terminal:
            text = TextColumn("{task.description}", markup=False)
            columns = SpinnerColumn(), BarColumn(bar_width=12), text
            self._bar = Progress(
                *columns, console=self._console, transient=True, redirect_stdout=False, redirect_stderr=False
            )
            self._bar.add_task(title, total=None)
            self._bar.start()
        else:
            self.say(f"{title} ...")

    def update(self, share: float, detail: str = "", newsworthy: bool = False) -> None:
        now = time.monotonic()
        line = f"{self._title}: {detail or format(share, '.0%')}"
        # The rate is taken from the first sign of work, since starting the workers happens only once.
        if self._first is None:
            self._first = (now, share) if share > 0 else None
        elif self._first[1] < share < 1:
            line += f", {duration((1 - share) * (now - self._first[0]) / (share - self._first[1]))} left"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], description=line, total=1, completed=min(share, 0.999))
        elif line != self._printed and (newsworthy or now > self._last_line + _LINE_INTERVAL_S):
            self._last_line, self._printed = now, line
            self.say(f"  {line}")

    def close(self, done: bool = True) -> None:
        if self._bar:
            self._bar.stop()
        if self._title and done:
            self.say(f"{self._title}: done in {duration(time.monotonic() - self._began)}")
        self._bar = None
        self._title = ""
