"""The settings for training Base again, as near to the user's own fine-tuning as its folder tells."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sweeper.erasing.first_spec import width_of
from sweeper.erasing.trainer_record import TrainerRecord
from trainables.errors import InputError
from trainables.models.given.folder import AdapterFolder

_RANK = 32  # for a whole checkpoint, which has no shape to copy
_RATE_AT_WIDTH_1 = 0.5  # under Adam, a good rate for LoRA falls with the model's width
_BATCH = 8
_EPOCHS = (3, 10, 30, 100, 300)
_MOST_EPOCHS = 30
# A few rows need more epochs than that, which then cost little.
_LEAST_STEPS, _FEW_STEPS = 100, 3000
_LONGER = 3  # times the known epochs, should those miss the floor
_VISUAL = re.compile("vis|projector|connector")


def recipe_for(model: Path, base: str) -> dict[str, Any]:
    """Return the keys of `methods.retrain`. They lack `epochs` unless the folder has recorded them."""
    record = TrainerRecord.read(model)
    shape: dict[str, Any] = {"lora_rank": _RANK, "lora_alpha": _RANK}
    rate = None  # one that was recorded for full weights is far too low for an adapter
    with suppress(InputError):  # it is a whole checkpoint, or is gone
        shape |= _shape_of(AdapterFolder.read(model))
        rate = record.lr
    if rate is None:
        scaling = shape["lora_alpha"] / shape["lora_rank"]
        rate = float(f"{_RATE_AT_WIDTH_1 / width_of(base) / math.sqrt(scaling):.1g}")
    recipe = shape | {"lr": rate, "batch_size": record.batch_size or _BATCH}
    if record.epochs:
        epochs = max(1, round(record.epochs))
        recipe["epochs"] = [epochs, _LONGER * epochs]
    return recipe


def lengths(steps_an_epoch: int, sufficed: int | None) -> list[int]:
    """Return the epochs to try in turn, where nothing states them. `sufficed` is what an earlier request needed."""
    if sufficed:
        return [sufficed, _LONGER * sufficed]
    allowed = [each for each in _EPOCHS if each <= _MOST_EPOCHS or each * steps_an_epoch <= _FEW_STEPS]
    return [each for each in allowed if each * steps_an_epoch >= _LEAST_STEPS] or allowed[-1:]


def _shape_of(adapter: AdapterFolder) -> dict[str, Any]:
    config = adapter.config
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if config["peft_type"] != "LORA" or not isinstance(rank, int) or not isinstance(alpha, int | float):
        return {}
    if rank < 1 or alpha <= 0:
        return {}
    layers = [name.partition(".lora_A")[0] for name in adapter.shapes if ".lora_A" in name]
    if not adapter.shapes and isinstance(config.get("target_modules"), list):  # a pickle tells no names
        layers = list(map(str, config["target_modules"]))
    shape = {
        "lora_rank": rank,
        "lora_alpha": alpha * math.sqrt(rank) if config.get("use_rslora") else alpha,
        "lora_dropout": config.get("lora_dropout"),
        "targets": _short_names(layer for layer in layers if not _VISUAL.search(layer)),
        "vision_targets": _short_names(filter(_VISUAL.search, layers)),
    }
    return {key: value for key, value in shape.items() if value}


def _short_names(layers: Iterable[str]) -> str:
    return " ".join(sorted({layer.rpartition(".")[2] for layer in layers}))
