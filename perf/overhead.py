"""Runs 500 one-step trials, and prints the time for each and the processes' memory: python -m perf.overhead"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from trainables.models.tiny import cards, network

TRIALS = 500


def _spec(folder: Path) -> Path:
    for part in network.untrained(cards.PIECES, patch=24):
        part.save_pretrained(folder / "model")
    data = {"generate": 2, "attributes": 1, "views": 2}
    benchmark = {
        "name": "idunlearn",
        "data": data,
        "retrain": False,
        "max_new_tokens": 1,
        "scopes": ["forget-1"],
    }
    methods = {"ga": {"steps": 1, "lr": [number * 1e-6 for number in range(1, TRIALS + 1)]}}
    spec = {"benchmark": benchmark, "models": ["./model"], "finetune": False, "methods": methods}
    (folder / "overhead.yaml").write_text(yaml.safe_dump(spec))
    return folder / "overhead.yaml"


def _megabytes(driver: psutil.Process) -> tuple[float, list[float]]:
    workers = []
    for process in driver.children(recursive=True):
        with suppress(psutil.Error):
            workers += [process.memory_info().rss / 1e6] * ("ImplicitFunc" in " ".join(process.cmdline()))
    return driver.memory_info().rss / 1e6, workers


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        command = [
            sys.executable,
            "-m",
            "sweeper",
            "run",
            str(_spec(Path(scratch))),
            "--out",
            f"{scratch}/run",
        ]
        began, times = time.monotonic(), dict[int, float]()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sweep:
            for line in sweep.stdout or ():
                done = next(
                    (count for count in range(50, TRIALS, 100) if f" {count}/{TRIALS} done" in line), None
                )
                if done and done not in times:
                    times[done] = time.monotonic()
                    driver, workers = _megabytes(psutil.Process(sweep.pid))
                    print(
                        f"{done} trials: driver {driver:.0f} MB, workers {', '.join(f'{w:.0f}' for w in workers)} MB"
                    )
                elif "done in" in line:
                    print(line, end="")
        first, last = min(times), max(times)
        print(f"A trial every {(times[last] - times[first]) / (last - first):.2f} s")
        print(f"Exit code {sweep.returncode} after {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
