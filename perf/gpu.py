"""Sweeper's defaults against the recipe on one GPU, in bf16 on LLaVA with random weights: python -m perf.gpu

Everything runs in this process, without Ray. Sweeper's caches start empty, and its check at load is not timed.
"""

import argparse
import gc
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from perf.flops import Counter
from perf.in_memory import Sides, documents_task, people_task
from perf.shapes import SHAPES
from perf.sides import quiet
from sweeper.runtime.worker import warm_up
from trainables.benchmarks import Task
from trainables.distributed.startup import start_deepspeed
from trainables.methods import Method, methods
from trainables.training.answerer import Answerer

T = TypeVar("T")
_NAMES = ("people-7b", "people-2b", "druf-7b", "probes-7b")


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    began = time.monotonic()
    result = work()
    wait()
    return result, time.monotonic() - began


def _matrix_rate(device: str) -> float:
    """Return the FLOPs a second of large matrix products in bf16."""
    size = 1024 if device == "cpu" else 8192
    matrix = torch.randn(size, size, device=device, dtype=torch.bfloat16)
    _, seconds = min(
        (_timed(lambda: [(matrix @ matrix).shape for _ in range(20)]) for _ in range(3)),
        key=lambda run: run[1],
    )
    return 20 * 2 * size**3 / seconds


def _trials(name: str, scale: float) -> list[Method]:
    """Return eight trials: four settings at one rate, and then at another."""
    settings: list[tuple[str, dict[str, Any]]]
    if name.startswith("people"):
        settings = [
            (method, {"steps": math.ceil(30 * scale)}) for method in ("ga", "ga-diff", "kl-min", "npo")
        ]
    else:
        common = {"steps": math.ceil(12 * scale), "forget_set": "static"}
        settings = [("druf", common | {"gamma": gamma}) for gamma in (1, 2, 3, 5)]
    return [methods()[method](lr=lr, **given) for lr in (2e-5, 5e-5) for method, given in settings]  # type: ignore[call-arg]


def _compare_training(sides: Sides, task: Task, trials: Sequence[Method], rate: float) -> str:
    # A rate changes nothing in the recipe's work, so it runs the first half, and that counts twice.
    runs, seconds = _timed(lambda: [sides.train_by_recipe(task, each) for each in trials[: len(trials) // 2]])
    useful = Counter(sides.network.config).least([recipe.passes for _, recipe in runs] * 2)
    notice = sides.model.notice
    losses, ours = _timed(lambda: sides.train_in_pack(task, trials))
    gap = max(abs(own[0] - theirs[0]) for own, (theirs, _) in zip(losses, runs, strict=False))
    steps = sum(map(len, losses))
    return (
        f"{2 * seconds / ours:.2f}× ({2000 * seconds / steps:.0f} and {1000 * ours / steps:.0f} ms a step), "
        f"useful work at {useful / ours / rate:.0%} of the rate of matrix products, "
        f"first losses at most {gap:.0e} apart. {notice or ''}"
    )


def _compare_probes(sides: Sides, task: Task) -> str:
    probes = task.probes("test")
    theirs, seconds = _timed(lambda: sides.recipe(task).answer(probes))
    model = sides.model
    answer = Answerer(model, task)
    answer._limit = task.max_new_tokens  # it would otherwise make room for the longest known answer
    ours, cold = _timed(lambda: answer(probes))
    _, warm = _timed(lambda: answer(probes))
    same = sum(one == other for one, other in zip(ours, theirs, strict=True))
    return (
        f"{seconds / cold:.2f}× cold and {seconds / warm:.2f}× warm ({seconds:.1f}, {cold:.1f} and {warm:.1f} s), "
        f"{same} of {len(probes)} answers the same, where a random model's near ties round apart. {model.notice or ''}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(_NAMES)}")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", choices=SHAPES, help="in place of the size in each name")
    parser.add_argument("--scale", type=float, default=1, help="of the steps and the probes")
    options = parser.parse_args()
    if unknown := set(options.names) - set(_NAMES):
        parser.error(f"unknown name {min(unknown)}")
    if options.scale <= 0:
        parser.error("--scale must be above 0")
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("there is no GPU. Scaled down: --device cpu --shape toy --scale 0.1")
    quiet()
    rate = _matrix_rate(options.device)
    print(
        f"Matrix products: {rate / 1e12:.3g} TFLOP/s. Each ratio is the recipe's time over Sweeper's.",
        flush=True,
    )
    start_deepspeed(torch.empty(0, device=options.device).device)  # the recipe's imports are not timed either
    warm_up()  # as a worker does, and both sides gain by it
    for name in options.names or _NAMES:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            if name.startswith("people"):
                task = people_task(folder / "data")
            else:
                task = documents_task(
                    folder / "data", math.ceil(384 * options.scale) if "probes" in name else 10
                )
            sides = Sides(options.shape or name.partition("-")[2], [task], options.device, folder)
            if name.startswith("probes"):
                text = _compare_probes(sides, task)
            else:
                text = _compare_training(sides, task, _trials(name, options.scale), rate)
        print(f"{name}: {text}", flush=True)
        del sides
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
