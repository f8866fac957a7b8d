"""The spec that a folder's first request starts from."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from sweeper.erasing.options import Options
from trainables.errors import InputError
from trainables.models.locating import check_checkpoint, local_folder
from trainables.models.model_settings import ModelSettings
from trainables.models.source import BUILT_IN
from trainables.models.tiny.built_in import untrained_copy

# Under Adam a good learning rate falls with a model's width. This times 1 / width suits widths of 64 and 576.
_RATE_AT_WIDTH_1 = {"adapter": 0.5, "full": 0.1}


def model_name(given: str, home: Path | None = None) -> str:
    """Return a folder as an absolute path, and a hub's or a built-in name as it is."""
    return str(local_folder(given, home or Path.cwd()) or given)


def model_entry(options: Options) -> dict[str, Any]:
    """Return the spec's entry for the user's model. It names the base, since later requests start elsewhere."""
    assert options.model is not None
    if options.model in BUILT_IN:
        raise InputError(f"--model: {options.model} has learnt nobody. Name the model that was fine-tuned.")
    name = model_name(options.model)
    split = ModelSettings(name=name, base=options.base).normalise(Path.cwd(), finetuned=True)
    return {"name": name, "base": model_name(split.name)} if split.adapter else {"name": name}


def first_document(options: Options) -> dict[str, Any]:
    needed = {"--model": options.model, "--data": options.data, "--people": options.people}
    if missing := [flag for flag, value in needed.items() if not value]:
        raise InputError(f"A folder's first request needs {' and '.join(missing)}.")
    model = model_entry(options)
    # Without its base, nothing tells which part of the weights the fine-tuning has made.
    weights = "adapter" if "base" in model else "full"
    rate = _RATE_AT_WIDTH_1[weights] / width_of(model.get("base") or model["name"])
    rewrite = {
        "steps": [150, 300, 600],
        "push": [0.1, 0.3, 0.03],
        "weights": weights,
        "lr": float(f"{rate:.1g}"),
        "batch_size": 4,
        "retain_batch_size": 16,
    }
    return {
        "name": "erase",
        "benchmark": {"name": "erase"},
        "models": [model],
        "finetune": False,
        "methods": {"rewrite": rewrite},
        "search": {"algorithm": "ladder", "trials": 8, "evaluations": 1},
        "select": {"utility_floor": 0.95, "strict_floor": True},
        "exposure": {"rates": [1e-3], "steps": [8, 24], "trains": ["language"]},
    }


def width_of(name: str) -> int:
    """Return the hidden size of a model's language side."""
    folder = check_checkpoint(ModelSettings(name=name, trust_remote_code=True), Path.cwd())
    from transformers import PreTrainedConfig

    with untrained_copy(name) if name in BUILT_IN else nullcontext(folder or name) as where:
        try:
            config, _ = PreTrainedConfig.get_config_dict(str(where))
        except OSError:
            raise InputError(f"The model '{name}' is no folder, and the hub does not give it.") from None
    text = config.get("text_config") or config.get("llm_config") or config
    return int(text.get("hidden_size") or text.get("d_model") or 4096)  # a config leaves Llama's default out
