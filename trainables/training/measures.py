"""What a method measures on a reference before it trains. One trial computes it, and the others read it."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from trainables.example import Example, examples_key
from trainables.keys import key_of, rng_for
from trainables.models.cache.tensors import Tensors, stored
from trainables.models.families import Tower
from trainables.models.lora import Lora
from trainables.models.model import Model
from trainables.training.gradients import gradient, shaped
from trainables.training.reference import Reference
from trainables.training.step import Batch

T = TypeVar("T")
_VERSION = 1
_ROWS_A_PASS = 8


class _NotStoredError(Exception):
    pass


def _not_stored() -> Tensors:
    raise _NotStoredError


def _batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _moments(threshold: float, z: Tensor) -> tuple[Tensor, int]:
    """The sums of z, |z|, z² and |z| > threshold over the positions, and the number of those."""
    z = z.float()
    return torch.stack([part.sum(0) for part in (z, z.abs(), z * z, (z.abs() > threshold).float())]), len(z)


class Measures:
    """These swap the model's adapters, so they belong in `prepare`, before the trial's own adapter exists."""

    def __init__(self, model: Model, reference: Reference) -> None:
        self._model, self._reference, self.family = model, reference, model.family

    def nll(self, examples: Sequence[Example]) -> dict[Example, float]:
        def compute() -> Tensors:
            return {"nll": self._joined(lambda rows: Batch(self._model, rows, rows).nll, examples)}

        return dict(zip(examples, self._shared(compute, "nll", examples)["nll"].tolist(), strict=True))

    def pooled(self, examples: Sequence[Example]) -> Tensor:
        def compute() -> Tensors:
            return {"pooled": self._joined(lambda rows: Batch(self._model, rows, rows).pooled, examples)}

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
            norms = self._joined(lambda rows: self._model.states(rows, block).float().norm(dim=-1), examples)
            return {"norm": norms.median()}

        return float(self._shared(compute, "norm", examples, block)["norm"])

    def saliency(self, examples: Sequence[Example], tower: Tower, lora: Lora, batch_size: int) -> Tensors:
        """For each weight of a new adapter on `tower`, the mean over batches of CE's squared gradient."""
        lora = replace(lora, dropout=0)

        def compute() -> Tensors:
            named = self._model.adapters.start(self.family.linear[tower], lora)
            weights, squares = list(named.values()), torch.zeros((), device=self._model.device)
            batches = list(_batches(rng_for("saliency").sample(examples, len(examples)), batch_size))
            most = batch_size
            for rows in batches:
                size = min(most, len(rows))
                vector, fitted = self._model.backing_off(partial(self._ce_gradient, rows, weights), size)
                most = fitted if fitted < size else most
                squares = squares + vector**2
            return dict(zip(named, shaped(squares / len(batches), weights), strict=True))

        return self._shared(compute, "saliency", examples, tower, asdict(lora), batch_size)

    @torch.enable_grad()
    def _ce_gradient(self, rows: Sequence[Example], weights: Sequence[Tensor], rows_a_pass: int) -> Tensor:
        model, total = self._model, torch.zeros((), device=self._model.device)
        for part in _batches(rows, rows_a_pass):
            batch = Batch(model, part, rows)
            loss = batch.mean(batch.ce)
            total = total + gradient(loss, weights, model.network.dtype, last=True, agreed=model.agreed)
        return total

    def neuron_moments(self, examples: Sequence[Example], tower: Tower, threshold: float) -> Tensors:
        """By block, the means of each MLP neuron's z, |z|, z² and |z| > threshold, over all real positions.

        Each is [4, neurons]. A block that these examples never reach is left out.
        """

        def compute() -> Tensors:
            sums: Tensors = {}
            counts: Counter[str] = Counter()
            for blocks, times in self._activations(examples, tower, partial(_moments, threshold)):
                for layer, (own, positions) in blocks.items():
                    sums[layer] = sums.get(layer, 0) + times * own.double()
                    counts[layer] += times * positions
            return {layer: total / counts[layer] for layer, total in sums.items()}

        return self._shared(compute, "neurons", examples, tower, threshold)

    def _activations(
        self, examples: Sequence[Example], tower: Tower, summary: Callable[[Tensor], T]
    ) -> Iterator[tuple[dict[str, T], int]]:
        """A summary of each block's [positions, neurons], pass by pass, and how many examples a pass stands for."""
        model = self._model

        def summaries(run: Callable[[], object], real: Callable[[Tensor], Tensor]) -> dict[str, T]:
            found: dict[str, T] = {}

            def catch(layer: str, module: Any, inputs: tuple[Tensor, ...]) -> None:
                found[layer] = summary(real(inputs[0]))  # at once, so that no block's activations are kept

            with ExitStack() as hooks:
                for layer in self.family.mlp_outputs[tower]:
                    module = model.network.get_submodule(layer)
                    hooks.enter_context(module.register_forward_pre_hook(partial(catch, layer)))
                run()
            return found

        def of_rows(rows: Sequence[Example]) -> dict[str, T]:
            inputs = model.inputs(rows, [prompt + answer for prompt, answer in map(model.encode, rows)])
            return summaries(
                partial(self.family.states, inputs), lambda z: z[inputs["attention_mask"].bool()]
            )

        if tower == "vision":
            for picture, times in Counter(p for example in examples for p in example.pictures).items():
                image = model.image_features.processed[picture]
                yield (
                    summaries(partial(self.family.see, [image]), partial(self.family.image_positions, image)),
                    times,
                )
            return
        for group in model.passes(examples):
            for found in model.in_passes(of_rows, [examples[at] for at in group], _ROWS_A_PASS):
                yield found, 1

    def _joined(self, work: Callable[[Sequence[Example]], Tensor], examples: Sequence[Example]) -> Tensor:
        return torch.cat(list(self._model.in_passes(work, examples, _ROWS_A_PASS)))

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

        folder = self._reference.shared
        key = key_of(_VERSION, name, examples_key(examples), more, *self._model.input_rules)
        if not self._model.in_lockstep:
            return stored(folder, key, on_reference)
        # Either every rank reads it or every rank computes it, and none holds the lock meanwhile.
        found = None
        with suppress(_NotStoredError):
            found = stored(folder, key, _not_stored)
        if self._model.agreed(found is not None) and found is not None:
            return found
        computed = on_reference()
        return stored(folder, key, lambda: computed)
