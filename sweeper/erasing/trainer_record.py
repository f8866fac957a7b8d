"""What transformers' Trainer has noted of a fine-tuning, in the folder that it saved the model to."""

import math
import pickletools
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from sweeper.store import storage

_STATE, _ARGUMENTS = "trainer_state.json", "training_args.bin"
_SUMMARIES = ("train_results.json", "all_results.json")
_MOST_BYTES = 2**20  # of the arguments, which take a few thousand


@dataclass(frozen=True)
class TrainerRecord:
    """Each of these is None where the folder does not tell."""

    epochs: float | None = None
    lr: float | None = None
    batch_size: int | None = None
    rows: int | None = None  # that it was trained on
    least_rows: int | None = None  # going by its steps, which do not tell how many devices shared them

    @classmethod
    def read(cls, folder: Path) -> Self:
        checkpoints = sorted(folder.glob("checkpoint-*"), key=lambda path: (len(path.name), path.name))
        places = [folder, *checkpoints[-1:]]
        state = next(filter(None, (_mapping(place / _STATE) for place in places)), {})
        arguments = next(filter(None, (_pickled_numbers(place / _ARGUMENTS) for place in places)), {})
        history = state.get("log_history")
        logged = [each for each in history if isinstance(each, dict)] if isinstance(history, list) else []
        summaries = [*logged, *(_mapping(folder / name) for name in _SUMMARIES)]
        summary: dict[str, Any] = next((each for each in reversed(summaries) if "train_runtime" in each), {})

        # Where `max_steps` is set, the Trainer ignores the number of epochs.
        planned = None if _number(arguments, "max_steps") else _number(arguments, "num_train_epochs")
        epochs = _number(summary, "epoch") or _number(state, "epoch") or planned
        rates = filter(None, (_number(each, "learning_rate") for each in logged))
        lr = _number(arguments, "learning_rate") or max(rates, default=None)
        each_device = _number(arguments, "per_device_train_batch_size") or _number(state, "train_batch_size")
        batch = each_device and each_device * (_number(arguments, "gradient_accumulation_steps") or 1)
        rows, least_rows = _rows(summary), None
        if (steps := _number(state, "global_step")) and (done := _number(state, "epoch")):
            least_rows = math.floor(max(0, steps / done - 1) * (batch or 1)) + 1
            if rows:  # this counts all devices. An epoch's last batch may be short.
                batch = max(batch or 1, rows * done / steps)
        return cls(epochs, lr, math.ceil(batch) if batch else None, rows, least_rows)


def _rows(summary: dict[str, Any]) -> int | None:
    seconds, speed, epochs = (
        _number(summary, key) for key in ("train_runtime", "train_samples_per_second", "epoch")
    )
    if stated := _number(summary, "train_samples"):
        return round(stated)
    return round(seconds * speed / epochs) if seconds and speed and epochs else None


def _mapping(file: Path) -> dict[str, Any]:
    stored = storage.read_json(file) if file.is_file() else None
    return stored if isinstance(stored, dict) else {}


def _number(mapping: dict[str, Any], key: str) -> float | None:
    """Return a value that is above 0, and of a size that a training can have."""
    value = mapping.get(key)
    return float(value) if isinstance(value, int | float) and 1e-9 < value < 1e12 else None


def _pickled_numbers(file: Path) -> dict[str, Any]:
    """Return the numbers that follow a name in a file of torch's. It is only scanned, since loading it runs code."""
    with suppress(OSError, ValueError, StopIteration, RuntimeError, zipfile.BadZipFile):
        with zipfile.ZipFile(file) as archive:
            name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
            with archive.open(name) as opened:
                codes = list(pickletools.genops(opened.read(_MOST_BYTES)))
        items = [(code.name, value) for code, value, _ in codes if not code.name.endswith(("PUT", "MEMOIZE"))]
        return {
            name: value
            for (_, name), (kind, value) in pairwise(items)
            if isinstance(name, str) and kind.startswith(("BININT", "BINFLOAT"))
        }
    return {}
