"""Counts the operators that are no views, on a narrow LLaVA of 32 blocks. A GPU launches about one kernel for each.

It runs on the CPU, in bf16 and with the settings that a GPU gets, but without a CUDA graph.
"""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from perf.in_memory import Sides, people_task
from trainables.methods.ascent.ga_diff import GADiff
from trainables.models.inference import Decoding, FastInference
from trainables.models.lora import Lora
from trainables.training.pack import run_together
from trainables.training.trial import TrialRunner

_PACK = 8
_FEW, _MANY = 2, 6  # steps or tokens
_PROBES = 2  # for each adapter


class _Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not (operator.is_view or operator.overloadpacket.__name__ == "_unsafe_view")
        return operator(*args, **kwargs or {})


def _each(work: Callable[[int], object]) -> float:
    """Return the operators of one further step or token, with warm caches."""
    work(_MANY)
    totals = []
    for length in (_FEW, _MANY):
        with _Counter() as counter:
            work(length)
        totals.append(counter.count)
    return (totals[1] - totals[0]) / (_MANY - _FEW)


def counts() -> dict[str, tuple[float, float]]:
    """Return the recipe's count and ours: for a GA-Diff step alone, for each trial of a pack, and for decoding."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        task = people_task(folder / "people")
        sides = Sides("narrow", [task], "cpu", folder)
        probes = [probe for probe in task.probes("test") if len(probe.pictures) == 1][:_PROBES]
        sides.network.generation_config.eos_token_id = None  # so that each side decodes all its tokens
        step = _each(lambda steps: sides.train_by_recipe(task, GADiff(steps=steps)))
        token = _each(lambda tokens: sides.recipe(replace(task, max_new_tokens=tokens)).answer(probes))

        model = sides.model
        assert isinstance(model.inference, FastInference)
        model.saves_launches, model.inference.decoding, model.chat.stops = True, Decoding.FIXED, []

        def train(trials: int, steps: int) -> None:
            sides.train_in_pack(
                task, [GADiff(steps=steps, lr=(1 + number) * 1e-5) for number in range(trials)]
            )

        def decode(tokens: int) -> None:
            runner = TrialRunner(model, task)
            runner._answerer._limit = tokens  # it would otherwise make room for the longest known answer

            def answer(seed: int) -> list[str]:
                model.adapters.use([sides.vanilla])
                model.adapters.start(model.family.linear["language"], Lora(16, 16, noise=0.01, seed=seed))
                return runner.answer(probes)

            run_together([partial(answer, seed) for seed in range(_PACK)])

        return {
            "one": (step, _each(partial(train, 1))),
            "pack": (step, _each(partial(train, _PACK)) / _PACK),
            "decode": (_PACK * token, _each(decode)),
        }
