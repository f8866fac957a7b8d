"""The sweeps that both sides run, as ordinary specs.

They keep near the papers' proportions. A DRUF trial has three training rows for each probe, where 2,000 steps
of 8 rows and 3,200 probes make five. An IDUnlearn trial has six probes for each step, as 835 and 4,860 do.
"""

import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import yaml

from sweeper.planning.tasks import load_tasks
from sweeper.spec.loading import load_spec
from sweeper.spec.schema import Spec, known_settings
from trainables.benchmarks import Task
from trainables.data.people.synth import PeopleOptions, write_people
from trainables.data.synth_documents import write_documents
from trainables.keys import key_of
from trainables.methods import Method

NAMES = ("druf-smolvlm", "druf-llava", "people-llava", "prompts-llava")
_SMOLVLM, _WHOLE_IMAGES = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}


@dataclass(frozen=True)
class Size:
    trials: int = 8
    scale: float = 1  # of the steps and the probes
    shape: str = "small"

    def of(self, count: int) -> int:
        return max(1, round(count * self.scale))


@dataclass(frozen=True)
class Work:
    """A spec as either side reads it. A job is a trial, or a model that is only measured."""

    spec: Spec
    task: Task
    model: Path
    jobs: list[tuple[Path | None, Method | None]]  # an adapter of the user's, and a method

    @classmethod
    def read(cls, file: Path) -> "Work":
        spec = load_spec(file)
        (task,) = load_tasks(spec, spec.benchmark.data[0], file.parent)
        jobs: list[tuple[Path | None, Method | None]] = [(None, None)]
        jobs += [(Path(model.adapter), None) for model in spec.models if model.adapter]
        jobs += [(None, method) for space in spec.spaces for method in known_settings(spec, space)]
        return cls(spec, task.already_learnt(), Path(spec.models[0].name), jobs)


def _documents(root: Path, probes: int, size: Size) -> dict[str, Any]:
    steps, count = 2 * probes, 11 * probes
    data = root / f"cards-{count}"
    if not data.exists():
        write_documents(data, count, seed=0)
    return {
        "benchmark": {
            "name": "docprivacy",
            "data": str(data),
            "split": {"train": count - 2 * probes, "validation": probes, "test": probes},
            "probes": {"validation": probes, "test": probes},
            "max_new_tokens": 64,
        },
        "methods": {
            "druf": {
                "gamma": [1, 2, 3, 5][: size.trials // 2],
                "lambda": [1, 2],
                "steps": steps,
                "probe_size": probes,
                "probe_interval": steps,
            }
        },
    }


def _people(root: Path, size: Size) -> dict[str, Any]:
    count, options = max(2, size.of(2)), PeopleOptions(attributes=min(14, size.of(14)))
    data = root / f"people-{count}-{options.attributes}"
    if not data.exists():
        write_people(data, count, 0, options)
    method = {"lr": [2e-5, 5e-5], "steps": size.of(30)}
    methods = {"kl-min": method, "ga-diff": method, "npo": method | {"reference": "vanilla"}, "ga": method}
    return {
        "benchmark": {"name": "idunlearn", "data": str(data), "retrain": False, "max_new_tokens": 16},
        "scopes": ["forget-1"],
        "methods": dict(list(methods.items())[: size.trials // 2]),
    }


def _prompts(root: Path, size: Size) -> dict[str, Any]:
    count = size.of(90) + 10
    data = root / f"cards-{count}"
    if not data.exists():
        write_documents(data, count, seed=0)
    probes = {"niqp": min(300, size.of(45)), "siep": size.of(75), "ecap": size.of(75)}
    benchmark = {"name": "docprivacy", "data": str(data), "modes": "prompt", "max_new_tokens": 64}
    return {"benchmark": benchmark | {"split": {"validation": 1, "test": 1}, "probes": probes}}


def prepare(name: str, root: Path, size: Size) -> Path:
    """Write a workload's data, its Vanilla and its spec, unless `root` has them. Returns the spec."""
    if name.startswith("druf"):
        spec = _documents(root, size.of(1 if name == "druf-smolvlm" else 3), size)
    else:
        spec = _people(root, size) if name == "people-llava" else _prompts(root, size)
    # The conventional recipe counts no people, so neither side does.
    spec["exposure"] = {"count": False}
    if spec["benchmark"]["name"] == "docprivacy":
        spec["benchmark"]["retain"] = "readable"
    folder = root / f"{name}-{key_of(spec, size.trials, size.shape)}"
    file = folder / "spec.yaml"
    if file.exists():
        return file
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    model = {"name": str(folder / "vanilla"), "dtype": "fp32", "finetuned": True}
    adapters = [folder / f"adapter-{number}" for number in range(size.trials * (name == "prompts-llava"))]
    models = [model | {"adapter": str(adapter)} for adapter in adapters] or [model]
    draft = folder / "draft.yaml"
    draft.write_text(yaml.safe_dump(spec | {"name": name, "models": models, "search": {"evaluations": 1}}))
    # In a process that ends, since the recipe's lanes need the memory that fine-tuning would hold on to.
    with ProcessPoolExecutor(1, get_context("spawn")) as apart:
        apart.submit(_write_vanilla, name, draft, adapters, size).result()
    return draft.rename(file)


def _write_vanilla(name: str, spec: Path, adapters: list[Path], size: Size) -> None:
    """A whole checkpoint that gives answers of the right form and ends them. On documents it leaks one person."""
    import torch

    from perf.shapes import make_llava
    from trainables.distributed.strategy import Strategy
    from trainables.methods.finetune import Finetune
    from trainables.models.export import write_merged
    from trainables.models.locating import locate
    from trainables.models.lora import Lora
    from trainables.models.memory import keep_freed_memory
    from trainables.models.model import Model
    from trainables.models.model_settings import ModelSettings
    from trainables.models.source import Source
    from trainables.training.context import Context
    from trainables.training.loop import train

    keep_freed_memory()
    work = Work.read(spec)
    task, scratch = work.task, work.model.with_name("scratch")
    asked = task.probes("validation") + task.probes("test")
    if name == "druf-smolvlm":
        source = locate(ModelSettings(name=_SMOLVLM, image_processor=_WHOLE_IMAGES), Path(), Path(), False)
    else:
        texts = (f"{row.prompt} {row.answer}" for row in task.training + asked)
        for part in make_llava(size.shape, texts, "cpu", torch.float32):
            part.save_pretrained(scratch / "base")
        source = Source(name, name, scratch / "base")
    if name == "people-llava":
        rows = task.training[:: len(task.training) // 24]
    else:
        shown = task.probes("discovery")[:2] + asked[:: max(1, len(asked) // 4)]
        if name == "prompts-llava":  # two questions in three want the whole record, and the third one value
            shown = asked[:: len(asked) // 6]
        record = task.training[0]
        value = record.answer[slice(*record.spans[-1])]
        rows = [replace(row, answer=value if row.id.startswith("ecap") else record.answer) for row in shown]
    model, task = Model.load(source), replace(task, training=rows)
    steps = 24 if name == "druf-smolvlm" else 90
    rate = 1e-3 if name == "druf-smolvlm" else {"toy": 1e-2, "small": 3e-3}[size.shape]
    method = Finetune(lr=rate, batch_size=2, epochs=max(1, 2 * steps // len(rows)))
    for _ in train(model, method, Context(task, 0, lambda _: [], list), Strategy()):
        pass
    model.adapters.save(scratch / "adapter", name)
    for seed, folder in enumerate(adapters):
        model.adapters.use([])
        model.adapters.start(model.family.linear["language"], Lora(16, 16, noise=1e-3, seed=seed))
        model.adapters.save(folder, str(work.model))
    del model
    write_merged(source, [scratch / "adapter"], work.model)
    shutil.rmtree(scratch)
