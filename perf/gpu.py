"""The same comparison on one GPU, in bf16 and without Ray, on LLaVA-7B with random weights: python -m perf.gpu"""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path

from perf.shapes import SHAPES
from perf.sides import HOME, Outcome, agreement, by_recipe, python, quiet
from perf.workloads import NAMES, Size, prepare


def _direct(spec: Path, device: str) -> Outcome:
    with tempfile.NamedTemporaryFile() as result:
        began = time.monotonic()
        python("perf.direct", spec, result.name, device)
        return Outcome(time.monotonic() - began, **json.load(result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES[1:])}")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    parser.add_argument("--trials", type=int, choices=(2, 4, 6, 8), default=8)
    parser.add_argument("--scale", type=float, default=4, help="of the steps and probes in `make bench`")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES[1:]):
        parser.error(f"unknown name {min(unknown)}")
    if not 0 < options.scale <= 6:
        parser.error("--scale may be at most 6, beyond which Sweeper keeps only a part of the steps' losses")
    quiet()
    import torch

    if options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("there is no GPU. Scaled down: --device cpu --shape toy --trials 2 --scale 0.25")
    size = Size(options.trials, options.scale, options.shape, "bf16", options.device)
    for name in options.names or NAMES[1:]:
        spec = prepare(name, HOME, size)
        recipe, ours = by_recipe(spec, 1, options.device, threads=None), _direct(spec, options.device)
        memory = f" Peak memory {recipe.memory / 1e9:.1f} and {ours.memory / 1e9:.1f} GB."
        shutil.rmtree(spec.parent)  # 14 GB
        print(
            f"{name}: {recipe.seconds / ours.seconds:.2f}× ({recipe.seconds:.0f} s and {ours.seconds:.0f} s), "
            f"without start-up {recipe.model_seconds / ours.model_seconds:.2f}×.{memory if recipe.memory else ''}\n"
            f"  In bf16, which rounds the two sides apart, {agreement(recipe, ours)[1]}.",
            flush=True,
        )


if __name__ == "__main__":
    main()
