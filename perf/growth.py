"""CPU time and memory at ten times the trials, and at ten times the probes: python -m perf.growth"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from perf.sides import quiet
from sweeper.store.folder import RunFolder

_TRIALS, _PEOPLE = 10, 2  # a person has 89 probes


def _spec(folder: Path, trials: int, people: int) -> Path:
    """One-step trials on a tiny model, so that what is left is Sweeper's own cost."""
    from trainables.models.tiny import cards, network

    for part in network.untrained(cards.PIECES, patch=24):
        part.save_pretrained(folder / "model")
    benchmark = {"name": "idunlearn", "data": {"generate": people}, "retrain": False, "max_new_tokens": 2}
    methods = {"ga": {"steps": 1, "lr": [number * 1e-6 for number in range(1, trials + 1)]}}
    spec = {"benchmark": benchmark, "scopes": ["forget-1"], "models": ["./model"], "finetune": False}
    (folder / "growth.yaml").write_text(yaml.safe_dump(spec | {"methods": methods}))
    return folder / "growth.yaml"


def main() -> None:
    quiet()
    for trials, people in ((_TRIALS, _PEOPLE), (10 * _TRIALS, _PEOPLE), (_TRIALS, 10 * _PEOPLE)):
        with tempfile.TemporaryDirectory() as scratch:
            spec, folder = _spec(Path(scratch), trials, people), RunFolder(Path(scratch) / "run")
            command = [sys.executable, "-m", "sweeper", "run", str(spec), "--out", str(folder.path)]
            driver, spent = 0, dict[int, float]()
            with psutil.Popen(command, stdout=subprocess.DEVNULL) as sweep:
                while sweep.poll() is None:
                    with suppress(psutil.Error):
                        driver = max(driver, sweep.memory_info().rss)
                        for process in (sweep, *sweep.children(recursive=True)):
                            spent[process.pid] = sum(process.cpu_times()[:2])
                    time.sleep(0.5)
            if sweep.returncode:
                sys.exit(f"The sweep ended with exit code {sweep.returncode}.")
            worker = max(record.peak_memory or 0 for record in folder.trial_records().values())
            print(
                f"{trials} trials, {89 * people} probes: {sum(spent.values()):.0f} CPU seconds, "
                f"driver {driver / 1e9:.2f} GB, worker {worker / 1e9:.2f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
