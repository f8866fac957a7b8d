"""The run folder's log. It holds no work, so a full disk costs it some lines and raises nothing in a library."""

import io
from pathlib import Path
from typing import Any, TextIO

from trainables.disk import full_disk


class _LogFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if not full_disk(error):
                raise
            return len(data)


def open_log(path: Path) -> TextIO:
    return io.TextIOWrapper(io.BufferedWriter(_LogFile(path, "a")), encoding="utf-8", line_buffering=True)
