import gc
import signal
import sys
from pathlib import Path

import pytest

from sweeper.cli import main

RELEASES = sorted((Path(__file__).parent / "releases").iterdir())


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release_folder(request):
    """The folder with what was kept of one release."""
    return request.param


@pytest.fixture
def cli(monkeypatch, capsys):
    """A function that runs a command in this process, requires success, and returns what was printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["sweeper", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        printed = "".join(capsys.readouterr())
        assert not ending.value.code, printed
        return printed

    handler = signal.getsignal(signal.SIGTERM)
    thresholds = gc.get_threshold()
    yield run
    signal.signal(signal.SIGTERM, handler)
    gc.set_threshold(*thresholds)
