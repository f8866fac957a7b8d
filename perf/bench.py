"""`make bench`: Sweeper against the conventional recipe, side by side on this machine's CPUs."""

import argparse
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from perf import search
from perf.flops import Counter, peak_rate
from perf.sides import HOME, agreement, by_recipe, by_sweeper, quiet
from perf.workloads import NAMES, Size, Work, prepare

_TARGETS = dict(zip((*NAMES, "search"), ("6", "2", "2.5", "10", "3"), strict=True))
_TARGETS |= {"overhead": "0.05 or less", "memory": "1 or less"}
_TRIAL_SECONDS = 30  # `overhead` is that of the sweep whose trials come nearest to this


class Figures(dict[str, list[float]]):
    def add(self, name: str, values: list[float]) -> None:
        self[name] = values
        target = f"   target {_TARGETS[name]}" if name in _TARGETS else ""
        print(
            f"{name:<34}{median(values):7.3g}  ({min(values):.3g} to {max(values):.3g}){target}", flush=True
        )


@dataclass(frozen=True)
class _Compared:
    same: bool
    memory: float  # Sweeper's peak over the recipe's; 0 where nothing is trained
    trial_seconds: float
    overheads: list[float]
    between_trials: list[float]


def _compare(name: str, size: Size, rounds: int, figures: Figures) -> _Compared:
    spec, lanes = prepare(name, HOME, size), len(os.sched_getaffinity(0))
    first, recipe = by_sweeper(spec, lanes), by_recipe(spec, lanes)
    ours = [first, *(by_sweeper(spec, lanes) for _ in range(rounds - 1))]
    figures.add(name, [recipe.seconds / own.seconds for own in ours])
    figures.add(f"{name}-without-start-up", [recipe.model_seconds / own.model_seconds for own in ours])
    seconds, working = (median(getattr(own, key) for own in ours) for key in ("seconds", "model_seconds"))
    print(f"  recipe {recipe.seconds:.0f} s, Sweeper {seconds:.0f} s")
    print(f"  model work on all {lanes} lanes: {recipe.model_seconds:.0f} s and {working:.0f} s")
    counter = Counter(Work.read(spec).model)
    theirs, least = counter.recipe(recipe.passes), counter.least(recipe.passes)
    print(
        f"  TFLOP: recipe {theirs / 1e12:.1f}, least {least / 1e12:.2f}, which takes {least / peak_rate():.0f} s"
    )
    peak, trial = max(own.memory for own in ours), median(own.trial_seconds for own in ours)
    overheads = [1 - own.model_seconds / lanes / own.seconds for own in ours]
    waits = [own.between_trials for own in ours]
    if trial:
        print(f"  peak memory of a trial: recipe {recipe.memory / 1e9:.2f} GB, Sweeper {peak / 1e9:.2f} GB")
        print(
            f"  a trial takes {trial:.0f} s, and {median(overheads):.0%} of the sweep lies outside model work; "
            f"between trials a warm worker loses {median(waits):.1%}"
        )
    same, text = min(agreement(recipe, own) for own in ours)
    print(f"  {text}", flush=True)
    return _Compared(same, peak / recipe.memory if trial else 0, trial, overheads, waits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)} and search")
    parser.add_argument("--quick", action="store_true", help="check the equality on a toy, in a few minutes")
    parser.add_argument(
        "--rounds", type=int, help="of Sweeper's side, around the recipe's; 2, or 1 with --quick"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - {*NAMES, "search"}:
        parser.error(f"unknown name {min(unknown)}")
    quiet()
    size = Size(trials=2, scale=0.25, shape="toy") if options.quick else Size()
    figures, compared = Figures(), list[_Compared]()
    for name in options.names or (NAMES[1:] if options.quick else (*NAMES, "search")):
        if name == "search":
            for way, ratios in search.savings().items():
                figures.add(way, ratios)
        else:
            compared.append(_compare(name, size, options.rounds or (1 if options.quick else 2), figures))
    if trained := [own for own in compared if own.trial_seconds]:
        nearest = min(trained, key=lambda own: abs(own.trial_seconds - _TRIAL_SECONDS))
        figures.add("overhead", nearest.overheads)
        figures.add("overhead-between-trials", nearest.between_trials)
        figures.add("memory", [max(own.memory for own in trained)])
    Path("bench.json").write_text(json.dumps({name: median(own) for name, own in figures.items()}, indent=1))
    if not all(own.same for own in compared):
        sys.exit("The two sides' results differ, so the ratios do not compare equal work.")


if __name__ == "__main__":
    main()
