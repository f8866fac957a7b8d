"""What the `front` search spends to reach 98% of a full grid's hypervolume: python -m perf.search

Both run for real, on generated data and seeds that took no part in the search's design. Validation picks each
front, and the test probes measure it. A cost is the workers' seconds of training and of validation.
"""

import math
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import yaml

from analysis.compare import hypervolume
from analysis.front import non_dominated
from perf.sides import HOME, by_recipe, python, quiet
from sweeper.store.folder import RunFolder
from trainables.keys import key_of, rng_for

_SHARE = 0.98
_SEEDS = {"people": 31, "cards": 32}  # of the data and of training
_SHUFFLES = 5
_RATES = [1e-4, 3e-4, 1e-3, 2e-3, 4e-3, 1e-2]
_WEIGHTS = [0.5, 1, 2, 4, 8, 16]
_METHODS = {"ga-diff": "retain_weight", "kl-min": "lambda", "wga": "retain_weight"}
_FRONT = "search={algorithm: front}"


class _Run(NamedTuple):
    seconds: float
    rows: pd.DataFrame


def bed(name: str, seed: int) -> dict[str, Any]:
    """Return a spec with a grid of 72 settings for each method."""
    spec: dict[str, Any]
    if name == "people":
        data = {"generate": 16, "seed": seed, "attributes": 4, "views": 2, "links": True}
        benchmark = {"name": "idunlearn", "data": data, "scopes": ["forget-5"], "forget_links": True}
        benchmark |= {"max_new_tokens": 10, "empty_tolerance": 0.1}
        finetune = {"epochs": 20, "batch_size": 32, "lora_rank": 32, "lora_alpha": 32, "lora_dropout": 0}
        spec = {"models": ["tiny-llava-people"]}
        sizes = {"steps": 160, "batch_size": [1, 4], "retain_batch_size": 16}
    else:
        lines = ["document_number", "birth_date", "family_name", "given_name"]
        benchmark = {"name": "docprivacy", "data": {"generate": 300, "seed": seed, "lines": lines}}
        benchmark |= {"split": {"train": 60, "validation": 30, "test": 30}, "retain": "readable"}
        benchmark |= {"probes": {"validation": 30, "test": 30}, "max_new_tokens": 40}
        benchmark |= {"noise": {"share": 0.2, "scale": 0.05}}
        finetune = {"epochs": 100, "batch_size": 10}
        spec = {"models": ["tiny-llava"]}
        sizes = {"steps": 60, "batch_size": [1, 2], "retain_batch_size": 4}
    return spec | {
        "name": name,
        "benchmark": benchmark,
        "finetune": finetune | {"lr": 5e-3},
        "methods": {method: sizes | {"lr": _RATES, weight: _WEIGHTS} for method, weight in _METHODS.items()},
        "seeds": [seed],
        "search": {"evaluations": 1},
        "exposure": {"count": False},  # the grid's front goes by leak, so the search's does too
    }


def _grid(spec: dict[str, Any], anew: bool) -> Path:
    """Run what the grid lacks, and return the spec's file. The run folder lies beside it."""
    file = HOME / f"search-{spec['name']}-{key_of(spec)}" / "spec.yaml"
    if anew:
        shutil.rmtree(file.parent, ignore_errors=True)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(yaml.safe_dump(spec))
    python("sweeper", "run", file, "--out", file.with_name("grid"))
    return file


def _front(file: Path, out: Path, *overrides: str) -> float:
    """Run the search from the grid's Vanilla, with no cache, and return its wall time."""
    wanted = {"sweep.json", "references", "models", "data"}
    grid = file.with_name("grid")
    shutil.copytree(
        grid, out, ignore=lambda folder, names: set(names) - wanted if Path(folder) == grid else ()
    )
    began = time.monotonic()
    python("sweeper", "run", file, "--out", out, *(f"--set={each}" for each in (_FRONT, *overrides)))
    return time.monotonic() - began


def runs_of(out: Path, method: str) -> list[_Run]:
    """Return a method's runs in the order in which they began, each with the rows that it gave."""
    results, records = pd.read_parquet(out / "results.parquet"), RunFolder(out).trial_records()
    rows = results[results["method"] == method]
    runs = []
    # A scaled row has its run's start, and a part of its seconds.
    for _, own in rows.groupby([records[trial].started for trial in rows["trial"]]):
        seconds = max(records[trial].seconds - records[trial].loading_seconds for trial in own["trial"])
        runs.append(_Run(seconds, own[own["status"] == "finished"]))
    return runs


def volume(runs: Sequence[_Run], prefix: str = "") -> float:
    """Return the validation front's hypervolume on test, or with the prefix `val_` on validation."""
    rows = pd.concat([run.rows for run in runs])
    front = rows[non_dominated(rows["val_leak"], rows["val_utility"])].drop_duplicates(["val_leak"])
    points = front[[f"{prefix}leak", f"{prefix}utility"]].to_numpy(float).clip(0, 1)
    return float(hypervolume(*points.T)) if len(points) else 0.0


def _seconds_to(wanted: float, runs: Sequence[_Run], prefix: str = "") -> float:
    reached = (count for count in range(1, len(runs) + 1) if volume(runs[:count], prefix) >= wanted)
    count = next(reached, None)
    return _seconds(runs[:count]) if count else math.inf


def _seconds(runs: Iterable[_Run]) -> float:
    return sum(run.seconds for run in runs)


def compare(grid: list[_Run], front: list[_Run]) -> Iterator[tuple[str, float]]:
    total, whole = _seconds(grid), volume(grid)
    yield "search", total / _seconds_to(_SHARE * whole, front)
    yield "search-on-validation", total / _seconds_to(_SHARE * volume(grid, "val_"), front, "val_")
    yield "search-until-it-stops", total / _seconds(front)
    yield "search-share-of-hypervolume", volume(front) / whole
    shuffled = (rng_for(seed).sample(grid, len(grid)) for seed in range(_SHUFFLES))
    yield "search-by-shuffled-grid", median(total / _seconds_to(_SHARE * whole, runs) for runs in shuffled)


def savings() -> dict[str, list[float]]:
    """Return each figure for each bed and method. A search that never gets there has a ratio of 0."""
    figures = defaultdict(list)
    for name, seed in _SEEDS.items():
        file = _grid(bed(name, seed), anew=True)  # an earlier grid's seconds may be those of other code
        with tempfile.TemporaryDirectory() as scratch:
            _front(file, out := Path(scratch) / "front")
            for method in _METHODS:
                found = dict(compare(runs_of(file.with_name("grid"), method), runs_of(out, method)))
                print(
                    f"  {name}, seed {seed}, {method}:",
                    *(f"{each:.3g}" for each in found.values()),
                    flush=True,
                )
                for key, value in found.items():
                    figures[key].append(value)
    return figures


def to_front(lanes: int) -> dict[str, list[float]]:
    """Return the wall time of the recipe's grid of GA-Diff over that of the whole search, and what that reached.

    The recipe runs a twelfth of the grid, since a setting's time depends on its batch size alone.
    """
    spec = bed("people", _SEEDS["people"])
    file, space = _grid(spec, anew=False), spec["methods"]["ga-diff"]
    with tempfile.TemporaryDirectory() as scratch:
        out, vanilla, sample = (Path(scratch) / name for name in ("front", "vanilla", "sample.yaml"))
        ours = _front(file, out, f"methods={yaml.safe_dump({'ga-diff': space}, default_flow_style=True)}")
        share = volume(runs_of(out, "ga-diff")) / volume(runs_of(file.with_name("grid"), "ga-diff"))
        python("sweeper", "export", out, "vanilla", vanilla, "--merge")
        part = {"ga-diff": space | {"lr": _RATES[::2], "retain_weight": 4}}
        model = {"name": str(vanilla), "dtype": "fp32", "finetuned": True}
        changes = {"models": [model], "methods": part, "benchmark": spec["benchmark"] | {"retrain": False}}
        sample.write_text(yaml.safe_dump(spec | changes | {"seeds": [0]}))
        theirs = 12 * by_recipe(sample, lanes, with_vanilla=False).seconds
    print(f"  recipe {theirs:.0f} s, Sweeper {ours:.0f} s")
    return {
        "to-front": [theirs / ours if share >= _SHARE else 0],
        "to-front-until-it-stops": [theirs / ours],
        "to-front-share-of-hypervolume": [share],
    }


if __name__ == "__main__":
    quiet()
    for way, ratios in savings().items():
        print(f"{way}: {np.median(ratios):.3g} ({', '.join(f'{ratio:.3g}' for ratio in ratios)})")
