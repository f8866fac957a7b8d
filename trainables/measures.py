"""What a method measures on a reference before it trains. One trial computes it, and the others read it."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from trainables.example import Example, examples_key
from trainables.gradients import gradient, shaped
from trainables.keys import key_of, rng_for
from trainables.models.families import Tower
from trainables.models.lora import Lora
from trainables.models.model import Model
from trainables.models.stored import Tensors, stored
from trainables.reference import Reference
from trainables.step import Batch

T = TypeVar("T")
_VERSION = 1
_ROWS_A_PASS = 8


def _batches(items: Sequence[T], size: int = _ROWS_A_PASS) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


class Measures:
    """These swap the model's adapters, so they belong in `prepare`, before the trial's own adapter exists."""

    def __init__(self, model: Model, reference: Reference) -> None:
        self._model, self._reference, self.family = model, reference, model.family

    def nll(self, examples: Sequence[Example]) -> dict[Example, float]:
        def compute() -> Tensors:
            return {"nll": torch.cat([Batch(self._model, rows, rows).nll for rows in _batches(examples)])}

        return dict(zip(examples, self._shared(compute, "nll", examples)["nll"].tolist(), strict=True))

    def pooled(self, examples: Sequence[Example]) -> Tensor:
        def compute() -> Tensors:
            return {
                "pooled": torch.cat([Batch(self._model, rows, rows).pooled for rows in _batches(examples)])
            }

        return self._shared(compute, "pooled", examples)["pooled"]

    def answers(self, examples: Sequence[Example], max_new_tokens: int) -> list[str]:
        def compute() -> Tensors:
            text = json.dumps(self._model.generate(examples, max_new_tokens))
            return {"json": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}

        return list(
            json.loads(self._shared(compute, "answers", examples, max_new_tokens)["json"].numpy().tobytes())
        )

    def typical_norm(self, examples: Sequence[Example], block: int) -> float:
        """The median norm of a decoder block's output at the answers' positions."""

        def compute() -> Tensors:
            norms = [self._model.states(rows, block).float().norm(dim=-1) for rows in _batches(examples)]
            return {"norm": torch.cat(norms).median()}

        return float(self._shared(compute, "norm", examples, block)["norm"])

    def saliency(self, examples: Sequence[Example], tower: Tower, lora: Lora, batch_size: int) -> Tensors:
        """For each weight of a new adapter on `tower`, the mean over batches of CE's squared gradient."""
        lora = replace(lora, dropout=0)

        def compute() -> Tensors:
            named = self._model.adapters.start(self.family.linear[tower], lora)
            weights, squares = list(named.values()), torch.zeros((), device=self._model.device)
            batches = list(_batches(rng_for("saliency").sample(examples, len(examples)), batch_size))
            for rows in batches:
                with torch.enable_grad():
                    batch = Batch(self._model, rows, rows)
                    squares = (
                        squares + gradient(batch.mean(batch.ce), weights, self._model.network.dtype) ** 2
                    )
            return dict(zip(named, shaped(squares / len(batches), weights), strict=True))

        return self._shared(compute, "saliency", examples, tower, asdict(lora), batch_size)

    def neuron_moments(self, examples: Sequence[Example], tower: Tower, threshold: float) -> Tensors:
        """By block, the means of each MLP neuron's z, |z|, z² and |z| > threshold, over all real positions.

        Each is [4, neurons]. A block that these examples never reach is left out.
        """

        def compute() -> Tensors:
            sums: Tensors = {}
            counts: Counter[str] = Counter()
            for layer, z, times in self._activations(examples, tower):
                z = z.float()
                own = torch.stack(
                    [part.sum(0) for part in (z, z.abs(), z * z, (z.abs() > threshold).float())]
                )
                sums[layer] = sums.get(layer, 0) + times * own.double()
                counts[layer] += times * len(z)
            return {layer: total / counts[layer] for layer, total in sums.items()}

        return self._shared(compute, "neurons", examples, tower, threshold)

    def _activations(self, examples: Sequence[Example], tower: Tower) -> Iterator[tuple[str, Tensor, int]]:
        """Each block's [positions, neurons], pass by pass, and how many examples that pass stands for."""
        model, caught = self._model, dict[str, Tensor]()

        def catch(layer: str, module: Any, inputs: tuple[Tensor, ...]) -> None:
            caught[layer] = inputs[0]

        with ExitStack() as hooks:
            for layer in self.family.mlp_outputs[tower]:
                hooks.enter_context(
                    model.network.get_submodule(layer).register_forward_pre_hook(partial(catch, layer))
                )
            if tower == "vision":
                for picture, times in Counter(p for example in examples for p in example.pictures).items():
                    self.family.see([image := model.eyes.processed[picture]])
                    yield from (
                        (name, self.family.image_positions(image, z), times) for name, z in caught.items()
                    )
                return
            for rows in (rows for group in model.passes(examples) for rows in _batches(group)):
                own = [examples[row] for row in rows]
                inputs = model.inputs(own, [prompt + answer for prompt, answer in map(model.encode, own)])
                caught.clear()
                self.family.states(inputs)
                yield from ((name, z[inputs["attention_mask"].bool()], 1) for name, z in caught.items())

    def _shared(
        self, compute: Callable[[], Tensors], name: str, examples: Sequence[Example], *more: object
    ) -> Tensors:
        def on_reference() -> Tensors:
            adapters, before = self._model.adapters, self._model.adapters.saved
            adapters.use(self._reference.adapters)
            try:
                with torch.no_grad():
                    return compute()
            finally:
                adapters.use(before)

        return stored(
            self._reference.shared, key_of(_VERSION, name, examples_key(examples), more), on_reference
        )
