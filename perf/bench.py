"""`make bench`: Sweeper against the conventional recipe, side by side on this machine's CPUs."""

import argparse
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from transformers import AutoConfig

from perf import launches, search
from perf.flops import Counter, peak_rate
from perf.sides import HOME, agreement, by_recipe, by_sweeper, on_same_products, quiet
from perf.workloads import NAMES, Size, Work, prepare
from trainables.models.inference import products

_ALL = ("launches", *NAMES, "search", "to-front")
_TRIAL_SECONDS = 30  # `overhead` is that of the sweep whose trials come nearest to this


class Figures(dict[str, list[float]]):
    def add(self, name: str, values: list[float]) -> None:
        self[name] = values
        print(f"{name:<34}{median(values):7.3g}  ({min(values):.3g} to {max(values):.3g})", flush=True)


@dataclass(frozen=True)
class _Compared:
    same: bool
    memory: float  # Sweeper's peak over the recipe's; 0 where nothing is trained
    trial_seconds: float
    overheads: list[float]
    between_trials: list[float]


def _compare(name: str, size: Size, rounds: int, figures: Figures) -> _Compared:
    spec = prepare(name, HOME, size)
    lanes = len(os.sched_getaffinity(0))  # jobs that run at a time
    # Further rounds come after the recipe, so that a drift in the machine's speed shows.
    ours = [by_sweeper(spec, lanes)]
    recipe = by_recipe(spec, lanes)
    ours += [by_sweeper(spec, lanes) for _ in range(rounds - 1)]
    figures.add(name, [recipe.seconds / run.seconds for run in ours])
    figures.add(f"{name}-without-start-up", [recipe.model_seconds / run.model_seconds for run in ours])
    seconds = median(run.seconds for run in ours)
    working = median(run.model_seconds for run in ours)
    print(f"  recipe {recipe.seconds:.0f} s, Sweeper {seconds:.0f} s")
    print(f"  model work on all {lanes} lanes: {recipe.model_seconds:.0f} s and {working:.0f} s")
    counter = Counter(AutoConfig.from_pretrained(Work.read(spec).model))
    theirs, least = counter.recipe(recipe.passes), counter.least(recipe.passes)
    print(
        f"  TFLOP: recipe {theirs / 1e12:.1f}, least {least / 1e12:.2f}, which takes {least / peak_rate():.0f} s"
    )
    peak = max(run.memory for run in ours)
    trial = median(run.trial_seconds for run in ours)
    overheads = [1 - run.model_seconds / lanes / run.seconds for run in ours]
    waits = [run.between_trials for run in ours]
    if trial:
        print(f"  peak memory of a trial: recipe {recipe.memory / 1e9:.2f} GB, Sweeper {peak / 1e9:.2f} GB")
        print(
            f"  a trial takes {trial:.0f} s, and {median(overheads):.0%} of the sweep lies outside model work; "
            f"between trials a warm worker loses {median(waits):.1%}"
        )
    same, text = min(agreement(recipe, run) for run in ours)
    print(f"  {text}", flush=True)
    if not same and products.is_faster_here():
        same, text = min(agreement(on_same_products(spec, recipe, run), run) for run in ours)
        print(f"  with the recipe's differing trials repeated on oneDNN, {text}", flush=True)
    return _Compared(same, peak / recipe.memory if trial else 0, trial, overheads, waits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(_ALL)}")
    parser.add_argument("--quick", action="store_true", help="check the equality on a toy, in a few minutes")
    parser.add_argument("--rounds", type=int, default=1, help="of Sweeper's side, around the recipe's")
    options = parser.parse_args()
    if unknown := set(options.names) - set(_ALL):
        parser.error(f"unknown name {min(unknown)}")
    quiet()
    size = Size(trials=2, scale=0.25, shape="toy") if options.quick else Size()
    figures, compared = Figures(), list[_Compared]()
    for name in options.names or (("launches", *NAMES[1:]) if options.quick else _ALL):
        if name == "launches":
            for kind, (theirs, ours) in launches.counts().items():
                figures.add(f"launches-{kind}", [theirs / ours])
                print(f"  operators: recipe {theirs:,.0f}, Sweeper {ours:,.0f}")
        elif name == "search":
            for way, ratios in search.savings().items():
                figures.add(way, ratios)
        elif name == "to-front":
            for way, ratios in search.to_front(len(os.sched_getaffinity(0))).items():
                figures.add(way, ratios)
        else:
            compared.append(_compare(name, size, options.rounds, figures))
    trained = [run for run in compared if run.trial_seconds]
    if trained:
        nearest = min(trained, key=lambda run: abs(run.trial_seconds - _TRIAL_SECONDS))
        figures.add("overhead", nearest.overheads)
        figures.add("overhead-between-trials", nearest.between_trials)
        figures.add("memory", [max(run.memory for run in trained)])
    file = Path("bench.json")
    # A part that is run alone leaves the others' figures as they are.
    earlier = json.loads(file.read_bytes()) if options.names and file.exists() else {}
    file.write_text(json.dumps(earlier | {name: median(runs) for name, runs in figures.items()}, indent=1))
    if not all(run.same for run in compared):
        sys.exit("The two sides' results differ, so the ratios do not compare equal work.")


if __name__ == "__main__":
    main()
