"""Measurements that a method takes of a reference before it trains. One trial computes each, and others read it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from more_itertools import chunked
from torch import Tensor

from trainables.distributed.ranks import Ranks
from trainables.example import Example, examples_key
from trainables.keys import key_of, rng_for
from trainables.models.adapters import Adapters, LoraMatrix
from trainables.models.cache.tensors import Compute, Tensors, load_or_compute
from trainables.models.changes import Neurons
from trainables.models.families import OUTPUTS, Tower
from trainables.models.lora import Lora
from trainables.models.model import Model
from trainables.training.gradients import gradient, shaped
from trainables.training.muting import mute
from trainables.training.reference import Reference
from trainables.training.serialization import json_to_tensor, tensor_to_json
from trainables.training.step import Batch

_VERSION = 1
_MICRO_BATCH_SIZE = 8

_Sums = dict[str, tuple[Tensor, int]]  # by place, the [4, neurons] sums over positions, and their count


def _not_stored() -> Tensors:
    raise LookupError


class Measures:
    """Measures one reference. That swaps the model's adapters, so call it in `prepare`, before the trial has one."""

    def __init__(self, model: Model, reference: Reference) -> None:
        self._model = model
        self._reference = reference
        self.family = model.family

    def nll(self, examples: Sequence[Example]) -> dict[Example, float]:
        """Return each example's negative log-likelihood, summed over the answer's tokens."""
        values = self._per_row("nll", examples, lambda batch: batch.nll)
        return dict(zip(examples, values.tolist(), strict=True))

    def pooled(self, examples: Sequence[Example]) -> Tensor:
        """Return each example's mean last hidden state, scaled to length 1: [examples, hidden]."""
        return self._per_row("pooled", examples, lambda batch: batch.pool(batch.states))

    def answers(self, examples: Sequence[Example], max_new_tokens: int) -> list[str]:
        def compute() -> Tensors:
            return {"json": json_to_tensor(self._model.generate(examples, max_new_tokens))}

        return list(tensor_to_json(self._cached(compute, "answers", examples, max_new_tokens)["json"]))

    def typical_norm(self, examples: Sequence[Example], block: int) -> float:
        """Return the median norm of a decoder block's output at the answers' positions."""

        def compute() -> Tensors:
            norms = self._map(lambda rows: self._model.states(rows, block).float().norm(dim=-1), examples)
            return {"norm": norms.median()}

        return float(self._cached(compute, "norm", examples, block)["norm"])

    def saliency(
        self, examples: Sequence[Example], tower: Tower, lora: Lora | None, batch_size: int
    ) -> Tensors:
        """Return CE's squared gradient, averaged over batches, for each weight of a new adapter on `tower`.

        Without `lora` it is for the full weights of the tower's linear layers, and under ZeRO-3 for this rank's
        flat part of each.
        """
        lora = lora and replace(lora, dropout=0)

        def compute() -> Tensors:
            adapters, layers = self._model.adapters, self.family.linear[tower]
            trained = adapters.start(layers, lora) if lora else adapters.start_sensors(layers)
            weights = trained.weights
            batches = list(chunked(rng_for("saliency").sample(examples, len(examples)), batch_size))
            squares = torch.zeros(
                ()
            )  # sums are on the CPU, since a GPU has no room for those of full weights
            max_size = batch_size
            for rows in batches:
                size = min(max_size, len(rows))
                vector, fitted = self._model.run_with_backoff(partial(self._ce_gradient, rows, weights), size)
                max_size = fitted if fitted < size else max_size
                squares = squares + vector**2
            return trained.named(shaped(squares / len(batches), weights))

        part = [asdict(Ranks.current())] if self._model.zero3 and not lora else []
        return self._cached(compute, "saliency", examples, tower, lora and asdict(lora), batch_size, *part)

    @torch.enable_grad()
    def _ce_gradient(self, rows: Sequence[Example], weights: Sequence[Tensor], size: int) -> Tensor:
        model = self._model
        total = torch.zeros(())
        for micro_batch in chunked(rows, size):
            batch = Batch(model, micro_batch, rows)
            loss = batch.mean(batch.ce)
            part = gradient(loss, weights, model.network.dtype, last=True, agreed=model.all_ranks_agree).cpu()
            total = total + part
        return total

    def muted(
        self,
        forget: Sequence[Example],
        retain: Sequence[Example],
        start: Callable[[Adapters], LoraMatrix | None],
        most_damage: float,
        key: object,
    ) -> Tensors:
        """Return the factors that `start` puts on, once they no longer respond to the forget rows.

        `key` tells one `start` from another.
        """

        def compute() -> Tensors:
            adapter = start(self._model.adapters)
            if adapter is None:
                return {}
            mute(self._model, adapter, forget, retain, most_damage)
            return {name: view.contiguous() for name, view in adapter.named([adapter.matrix.data]).items()}

        return self._cached(compute, "muted", forget, examples_key(retain), most_damage, key)

    def neuron_moments(
        self,
        examples: Sequence[Example],
        tower: Tower,
        threshold: float,
        outputs: bool = False,
        pruned: Neurons | None = None,
    ) -> Tensors:
        """Return each MLP neuron's mean z, |z|, z² and |z| > threshold, without padding: [4, neurons] by place.

        The places are the inputs of each MLP's last layer, or with `outputs` the outputs of all its layers.
        A block that these examples never reach is left out. The `pruned` neurons are held at 0 meanwhile.
        """
        places = self.family.mlp_outputs[tower]
        if outputs:
            places = [layer + OUTPUTS for last in places for layer in self.family.mlp_layers(tower, last)]

        def compute() -> Tensors:
            if pruned:
                self._model.adapters.prune(pruned)
            totals: Tensors = {}
            counts: Counter[str] = Counter()
            for found, repeats in self._activation_sums(examples, tower, places, threshold):
                for place, (sums, positions) in found.items():
                    totals[place] = totals.get(place, 0) + repeats * sums.double()
                    counts[place] += repeats * positions
            return {place: total / counts[place] for place, total in totals.items()}

        further = (outputs, pruned or {}) if outputs or pruned else ()  # earlier versions' keys lack these
        return self._cached(compute, "neurons", examples, tower, threshold, *further)

    def _activation_sums(
        self, examples: Sequence[Example], tower: Tower, places: Sequence[str], threshold: float
    ) -> Iterator[tuple[_Sums, int]]:
        """Yield the sums of each forward pass, with the number of times that its input occurs in the examples."""
        model, family = self._model, self.family

        def record(forward: Callable[[], object], unpad: Callable[[Tensor], Tensor]) -> _Sums:
            sums: _Sums = {}

            def hook(place: str, module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
                # Summed at once, so that no block's activations are kept.
                z = unpad(output if place.endswith(OUTPUTS) else inputs[0]).float()
                moments = z, z.abs(), z * z, (z.abs() > threshold).float()
                sums[place] = torch.stack([moment.sum(0) for moment in moments]), len(z)

            with ExitStack() as hooks:
                for place in places:
                    module = model.network.get_submodule(place.removesuffix(OUTPUTS))
                    hooks.enter_context(module.register_forward_hook(partial(hook, place)))
                forward()
            return sums

        def record_rows(rows: Sequence[Example]) -> _Sums:
            ids = [prompt + answer for prompt, answer in map(model.collator.encode, rows)]
            inputs = model.collator.collate(rows, ids)
            return record(partial(family.states, inputs), lambda z: z[inputs["attention_mask"].bool()])

        if tower == "vision":
            for picture, repeats in Counter(p for example in examples for p in example.pictures).items():
                image = {} if model.way.is_general else model.image_features.processed[picture]
                unpad = partial(family.image_positions, image)
                yield record(partial(model.see, picture), unpad), repeats
            return
        for group in model.collator.groups(examples):
            rows = [examples[index] for index in group]
            for sums in model.map_micro_batches(record_rows, rows, _MICRO_BATCH_SIZE):
                yield sums, 1

    def _map(self, work: Callable[[Sequence[Example]], Tensor], examples: Sequence[Example]) -> Tensor:
        return torch.cat(list(self._model.map_micro_batches(work, examples, _MICRO_BATCH_SIZE)))

    def _per_row(self, name: str, examples: Sequence[Example], quantity: Callable[[Batch], Tensor]) -> Tensor:
        def compute() -> Tensors:
            return {name: self._map(lambda rows: quantity(Batch(self._model, rows, rows)), examples)}

        return self._cached(compute, name, examples)[name]

    def _cached(self, compute: Compute, name: str, examples: Sequence[Example], *options: object) -> Tensors:
        def on_reference() -> Tensors:
            before = self._model.adapters.saved
            self._model.adapters.use(self._reference.adapters)
            try:
                with torch.no_grad():
                    return compute()
            finally:
                self._model.adapters.use(before)

        folder = self._reference.shared
        key = key_of(_VERSION, name, examples_key(examples), options, *self._model.input_rules)
        if not self._model.in_lockstep:
            return load_or_compute(folder, key, on_reference)
        # Either every rank reads it or every rank computes it, and none holds the lock meanwhile.
        found = None
        with suppress(LookupError):
            found = load_or_compute(folder, key, _not_stored)
        if self._model.all_ranks_agree(found is not None) and found is not None:
            return found
        computed = on_reference()
        return load_or_compute(folder, key, lambda: computed)
