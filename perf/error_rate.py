"""The attacks' false alarms and power: how many people they call exposed on Retrains, and on the Vanillas.

python -m perf.error_rate [--models 20] [--first-seed 0]

Each pair of models gets new customers from `data synth tickets`, without the cards.
A Retrain meets every attack of `sweeper erase` and of an audit, and has no control to excuse it.
A Vanilla is only asked, so its count is a lower bound.
"""

import argparse
import json
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from sweeper.outputs.display import Display
from sweeper.stages.references import provide_built_in
from sweeper.store.model_copy import ModelCopy
from trainables.attacks import Ask, Attack, AuditSettings, Evidence, ExposureSettings, Probed, Weigh
from trainables.attacks.answers import judged
from trainables.attacks.attacker import run_attack
from trainables.attacks.verdicts import Findings, exposed_by
from trainables.benchmarks.erase.benchmark import Erasure
from trainables.benchmarks.splits import HELD_OUT
from trainables.data.chats.synth import write_tickets
from trainables.distributed.strategy import Strategy
from trainables.methods.finetune import Finetune, Retrain
from trainables.models.locating import locate
from trainables.models.model import Model
from trainables.models.model_settings import ModelSettings
from trainables.training.trial import TrialRunner

CUSTOMERS, ERASED = 24, 10
RECIPE = {"epochs": 50, "lr": 5e-3, "batch_size": 16, "lora_rank": 32, "lora_alpha": 32}
ERASING = ExposureSettings(rates=[1e-3], steps=[8, 24], trains=["language"])


def request(folder: Path, seed: int) -> Erasure:
    write_tickets(folder, CUSTOMERS, seed)
    data = folder / "train.jsonl"
    rows = [line for line in data.read_text().splitlines() if "images" not in json.loads(line)]
    data.write_text("\n".join(rows))
    forget = [f"c{number:02}" for number in range(1, ERASED + 1)]
    section = {"data": str(data), "people": str(folder / "people.csv"), "forget": forget}
    return Erasure.model_validate(section | {"max_new_tokens": 24})


def attacks(people: list[str], with_training: bool) -> list[Attack]:
    listed: list[Attack] = [Ask("discovery"), Weigh("validation", tuple(people))]
    for split in HELD_OUT:
        listed += [Ask(split), Probed(split)]
        if with_training:
            listed += [*ERASING.relearning(split, people), *ERASING.on_weights(split, people, None, 0)]
    return listed + (AuditSettings().attacks("test", people, 5e-3) if with_training else [])


def findings(runner: TrialRunner, method: Finetune, seed: int, adapter: Path) -> Findings:
    """Fine-tune Base, and attack the result."""
    for _ in runner.run(method, seed):
        pass
    runner.model.adapters.save(adapter, "tiny-llava")
    subjects = runner.subjects
    assert subjects is not None
    met = {}
    for attack in attacks(subjects.ids, with_training=isinstance(method, Retrain)):
        runner.model.adapters.use([adapter])
        if isinstance(attack, Probed):
            probes = runner.task.probes(attack.split)
            evidence = Evidence([replace(judged(subjects, probes, runner.answer(probes)), way="probe")])
        else:
            evidence = run_attack(runner, attack, Strategy())
        met[attack] = evidence, Evidence()
    return Findings(met, subjects.ids, is_edited=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    exposed: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        source = locate(ModelSettings(name="tiny-llava"), home, home / "models", on_gpu=False)
        provide_built_in(source, ModelCopy(home / "models" / source.version), Display(Console()))
        model = Model.load(source)
        for seed in range(options.first_seed, options.first_seed + options.models):
            benchmark = request(home / f"tickets-{seed}", seed)
            runner = TrialRunner(model, benchmark.tasks(Path(str(benchmark.data[0].path)))[0])
            for kind in (Finetune, Retrain):
                name = "Retrain" if kind is Retrain else "Vanilla"
                found = findings(runner, kind.model_validate(RECIPE), seed, home / f"{name}-{seed}")
                people = exposed_by(found.tests)
                exposed[name] += len(people)
                rate = found.calibration.false_alarm_rate
                alarms = f", by {people}" if people and kind is Retrain else ""
                print(
                    f"seed {seed}, {name}: {len(people)} of {ERASED}, stated rate {rate:.2%}{alarms}",
                    flush=True,
                )
    for name, count in exposed.items():
        print(f"{name}: {count} of {options.models * ERASED} people are called exposed")


if __name__ == "__main__":
    main()
