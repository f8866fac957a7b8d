"""The loaded model that a worker process keeps from one job to the next."""

import gc
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from sweeper.runtime.request import Setup
from sweeper.store import storage
from trainables.errors import InputError

if TYPE_CHECKING:
    from trainables.training.trial import TrialRunner


class _Loaded(NamedTuple):
    model_key: object
    case_key: str
    runner: "TrialRunner"


_loaded: _Loaded | None = None


@cache
def warm_up() -> None:
    """Import the libraries, and keep the garbage collector away from their millions of lasting objects."""
    gc.disable()
    try:
        import trainables.training.trial  # noqa: F401
        from trainables.models.memory import keep_freed_memory
    finally:
        gc.freeze()
        gc.enable()
    keep_freed_memory()


def runner_for(setup: Setup, training: bool = False) -> "TrialRunner":
    """Return this process's runner. The backbone stays loaded for as long as the same model is asked for."""
    global _loaded
    warm_up()
    import ray
    import torch

    from trainables.models.memory import limit_gpu_memory
    from trainables.models.model import Model
    from trainables.training.trial import TrialRunner

    placement = setup.placement
    torch.set_num_threads(placement.threads)
    strategy = placement.strategy if training else None
    model_key = (setup.source.key, strategy)
    if _loaded and _loaded.model_key == model_key and _loaded.case_key == setup.key:
        return _loaded.runner
    setup.folder.local.mkdir(mode=0o700, parents=True, exist_ok=True)
    for location in setup.needs:
        if not storage.fetch(location).exists():
            raise InputError(f"A worker cannot see {location}. Put it on storage that every node shares.")
    if _loaded and _loaded.model_key == model_key:
        model = _loaded.runner.model
    else:
        _loaded = None
        gc.collect()
        device = f"cuda:{torch.cuda.current_device()}" if placement.on_gpu else "cpu"
        limit_gpu_memory(torch.device(device), placement.gpus)
        features = setup.folder.features
        model = Model.load(setup.source, features, device, strategy, placement.feature_cache_bytes)
    _loaded = _Loaded(model_key, setup.key, TrialRunner(model, ray.get(setup.task)))
    return _loaded.runner


def has_room_for_another() -> bool:
    """Return whether the loaded model leaves room for one more run like those that it has."""
    model = _loaded.runner.model if _loaded else None
    return model is not None and model.budget.holds_another(model.adapters.trained_bytes)


def unload_model() -> None:
    """Drop the model after a failure, so that the next trial starts from a clean one and an empty GPU."""
    global _loaded
    import torch

    _loaded = None
    gc.collect()
    torch.cuda.empty_cache()
