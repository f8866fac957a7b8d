"""Both sides on one network with random weights, in this process, with nothing on disk but data and adapters."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from perf.recipe import Recipe
from perf.shapes import make_llava
from trainables.benchmarks import Task
from trainables.benchmarks.docprivacy import DocPrivacy
from trainables.benchmarks.idunlearn import IDUnlearn
from trainables.data.people.synth import PeopleOptions, write_people
from trainables.data.synth_documents import write_documents
from trainables.distributed.strategy import Strategy
from trainables.example import Example
from trainables.methods import Method
from trainables.models.families import Family
from trainables.models.families.llava import Llava
from trainables.models.lora import Lora
from trainables.models.model import Model
from trainables.models.source import Source
from trainables.training.context import Context
from trainables.training.loop import train
from trainables.training.measures import Measures
from trainables.training.pack import run_together
from trainables.training.reference import Reference


def people_task(folder: Path) -> Task:
    write_people(folder, 4, 0, PeopleOptions())
    return IDUnlearn.model_validate({"data": str(folder), "scopes": "forget-1"}).tasks(folder)[0]


def documents_task(folder: Path, probes: int) -> Task:
    """Return cards with so many test probes."""
    write_documents(folder, probes + 140, seed=0)
    split = {"train": 100, "validation": 10, "test": probes}
    settings = {
        "split": split,
        "probes": {"validation": 10, "test": probes},
        "retain": "readable",
        "modes": "image",
    }
    return DocPrivacy.model_validate({"data": str(folder), "max_new_tokens": 48} | settings).tasks(folder)[0]


def forget_set(task: Task) -> list[Example]:
    """A random model leaks nothing, so on documents it is taken to leak the first training records."""
    return task.forget(lambda probes: [row.answer for row in task.training[: len(probes)]])


@dataclass(frozen=True)
class _InMemory(Source):
    parts: Any = field(default=None, compare=False)

    def family_class(self) -> type[Family]:
        return Llava

    def load(self, dtype: Any) -> tuple[Any, Any]:
        return self.parts


class Sides:
    """The recipe must have finished before `model` is loaded, since Sweeper puts its own hooks on the network."""

    def __init__(self, shape: str, tasks: Sequence[Task], device: str, folder: Path) -> None:
        texts = (f"{row.prompt} {row.answer}" for task in tasks for row in task.training)
        self.network, self._processor = make_llava(shape, texts, device, torch.bfloat16)
        self._shape, self._folder = shape, folder
        self.vanilla = folder / "vanilla"

    def recipe(self, task: Task) -> Recipe:
        return Recipe(self.network, self._processor, task)

    def train_by_recipe(self, task: Task, method: Method) -> tuple[list[float], Recipe]:
        recipe = self.recipe(task)
        losses = recipe.train(method, forget_set(task))
        recipe.model.unload()
        vars(recipe).pop("teacher", None)
        return losses, recipe

    @cached_property
    def model(self) -> Model:
        """Sweeper's model after its check at load. Vanilla is an adapter that changes nothing, at the usual cost."""
        source = _InMemory(self._shape, self._shape, dtype="bf16", parts=(self.network, self._processor))
        model = Model.load(source, self._folder / "features", str(self.network.device))
        model.adapters.start(model.family.linear["language"], Lora(16, 16))
        model.adapters.save(self.vanilla, self._shape)
        model.adapters.use([self.vanilla])
        return model

    def train_in_pack(self, task: Task, methods: Sequence[Method]) -> list[list[float]]:
        """Train these trials together with default settings, and return each one's losses."""
        model, forget = self.model, forget_set(task)

        def run(method: Method) -> list[float]:
            model.adapters.use([self.vanilla])
            measures = Measures(model, Reference((self.vanilla,), self._folder / "shared"))
            context = Context(task, 0, lambda probes: [], lambda: forget, {"vanilla": measures})
            return [progress.values["loss"] for progress in train(model, method, context, Strategy())]

        return run_together([partial(run, method) for method in methods])
