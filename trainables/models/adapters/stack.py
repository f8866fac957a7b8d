"""The stack of changes on a backbone: saved ones such as Vanilla, then at most one that a trial is making.

A change is a LoRA adapter, a list of pruned neurons, deltas of full weights, a user's adapter of another kind,
or their whole fine-tuned checkpoint. A trial's adapter may also scale the lowest change, which is Vanilla's.
Each run of a pack has a stack of its own, and a saved change that several of them use is loaded once.
"""

import gc
import math
import random
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainables.errors import InputError
from trainables.keys import key_of
from trainables.models.adapters.directions import Factors, Gates, as_matrix
from trainables.models.adapters.files import Reader
from trainables.models.adapters.full import FullWeights, Sensors, WithProjector, as_delta
from trainables.models.adapters.in_peft import PeftAdapter, PeftLayers
from trainables.models.adapters.matrix import LoraMatrix, initial_matrix
from trainables.models.adapters.merged import rounded_weights
from trainables.models.adapters.merging import merger_of
from trainables.models.adapters.product import Blend, Product
from trainables.models.changes import Change, Merger, Neurons, Pruning
from trainables.models.families import Family
from trainables.models.given.replacement import Replacement
from trainables.models.lora import Lora
from trainables.models.source import Source

Trained = LoraMatrix | FullWeights
_numbers = count()  # for the changes' names, which must differ among all that one network holds


@dataclass(eq=False)
class _Stack:
    changes: list[Change] = field(default_factory=list)
    gain: float = 1.0  # on the saved changes
    dropout_seeds: random.Random | None = None  # one for each pass, while dropout is on

    def blend(self, changes: Sequence[Change]) -> Blend:
        """Return the model in which only these of its changes are on, which are its lowest."""
        scales = [self.gain if change.folder else 1.0 for change in changes]
        if changes:
            # An export of a whole checkpoint has only the trial's adapter here, and scales the checkpoint itself.
            scales[0] *= math.prod(change.vanilla_scale for change in changes[1:])
        return Blend(tuple(zip(changes, scales, strict=True)))


class Adapters:
    """Applies changes without touching the backbone's own weights, so that a trial cannot affect the next one."""

    def __init__(self, family: Family, source: Source) -> None:
        self.family = family
        self._network = family.network
        self._modules = dict(self._network.named_modules())
        self.layer_numbers = {name: number for number, name in enumerate(self._linear_layers())}
        head = self._network.get_output_embeddings()
        self._heads = {name for name, module in self._modules.items() if module is head}
        self._vision_layers = set(family.linear["vision"])
        self._peft = PeftLayers(self._network, self._modules)
        self._reader = Reader(family, source, self._modules, self._peft)
        self._stack = _Stack()
        self._set_aside: list[_Stack] = []
        self._loaded: list[Change] = []  # those of all stacks
        self._hooked: set[str] = set()
        self._blend = Blend()  # the one in effect
        self._product: Product | None = None

    @property
    def saved(self) -> list[Path]:
        return [change.folder for change in self._stack.changes if change.folder]

    @property
    def size(self) -> int:
        return len(self._stack.changes)

    @property
    def saved_key(self) -> str:
        return " ".join(change.key for change in self._stack.changes if change.folder)

    @property
    def top(self) -> Change:
        return self._stack.changes[-1]

    @property
    def trained(self) -> Trained:
        """The change that `start` has made."""
        change = self._stack.changes[-1]
        assert isinstance(change, LoraMatrix | FullWeights) and not change.folder
        return change

    @property
    def pruned(self) -> dict[str, Sequence[int]]:
        prunings = [change for change in self._stack.changes if isinstance(change, Pruning)]
        return {place: neurons for pruning in prunings for place, neurons in pruning.neurons.items()}

    @property
    def trains_vision(self) -> bool:
        """Whether the trial's change is active and alters the vision side."""
        return any(change.on_vision and not change.folder for change in self._blend.changes)

    @property
    def saved_vision_changes(self) -> tuple[object, ...]:
        """What identifies the active changes to the vision side. It is empty if there are none."""
        saved = [(change, scale) for change, scale in self._blend.scales if change.folder]
        return tuple((change.key, scale) for change, scale in saved if change.on_vision)

    @property
    def large_bytes(self) -> int:
        """The memory of the loaded changes that are about as large as the backbone."""
        total = 0
        for change in self._loaded:
            if isinstance(change, Replacement):
                total += sum(weight.nbytes for weight in change.weights.values())
            elif type(change) is FullWeights:
                copies = 1 if change.folder else 4  # with the gradient and Adam's two moments
                total += copies * sum(delta.nbytes for delta in change.weights)
        return total

    @property
    def trained_bytes(self) -> list[int]:
        """The memory of each adapter that is in training."""
        return [
            each.matrix.nbytes for each in self._loaded if isinstance(each, LoraMatrix) and not each.folder
        ]

    @property
    def product(self) -> Product:
        """The adapters that are in effect, joined."""
        if self._product:
            return self._product
        product = self._join([self._blend])
        # Weights that train are joined anew for each pass.
        if all(change.folder for change in self._blend.changes):
            self._product = product
        return product

    def merger(self) -> Merger:
        return merger_of(self._stack.blend(self._stack.changes))

    def own_layer(self, name: str) -> Any:
        """Return a module of the backbone, without the wrapper that an adapter may have put around it."""
        return self._modules[name]

    def use(self, folders: Sequence[Path]) -> None:
        """Make the stack exactly these saved changes, frozen. Those already in place stay loaded."""
        changes = self._stack.changes
        while [change.folder for change in changes] != list(folders[: len(changes)]):
            changes.pop()
        self._put_stack_on()
        self._unload_unused()
        for folder in folders[len(changes) :]:
            loaded = next((change for change in self._loaded if change.folder == folder), None)
            self._push(loaded or self._reader.read(folder, f"frozen_{next(_numbers)}", is_lowest=not changes))

    def start(
        self,
        layers: Sequence[str],
        lora: Lora | None,
        vanilla_scale: float = 1,
        projector: Sequence[str] = (),
    ) -> Trained:
        """Put a new change on these linear layers, and return it.

        Args:
            layers: Their names.
            lora: The adapter. Without one their full weights train: each gets a delta of 0.
            vanilla_scale: Multiplies Vanilla's change, as a part of the new one.
            projector: Further layers, whose full weights train in either case.
        """
        if vanilla_scale != 1 and not self._stack.changes:
            raise InputError("Scaling Vanilla needs a Vanilla whose Base is known.")
        others = set(layers) - self.layer_numbers.keys()
        if others or not layers:
            raise InputError(
                f"A method can train only linear layers, and names {min(others, default='none')}."
            )
        name = f"trial_{next(_numbers)}"
        if lora is None:
            deltas = self._zero_deltas([*layers, *projector])
            self._push(FullWeights(name=name, deltas=deltas, vanilla_scale=vanilla_scale))
            return self.trained
        in_order = sorted(set(layers), key=self.layer_numbers.__getitem__)
        shapes = {n: (self._modules[n].in_features, self._modules[n].out_features) for n in in_order}
        start = initial_matrix(lora, tuple((*shape, n in self._vision_layers) for n, shape in shapes.items()))
        about: dict[str, Any] = {"name": name, "shapes": shapes, "lora": lora, "vanilla_scale": vanilla_scale}
        about["matrix"] = nn.Parameter(start.to(self._network.device, copy=True))
        if projector:
            full = FullWeights(name=name, deltas=self._zero_deltas(projector))
            self._push(WithProjector(projector=full, in_language_model=False, **about))
        else:
            self._push(LoraMatrix(in_language_model=all(map(self.family.in_language_model, shapes)), **about))
        return self.trained

    def _zero_deltas(self, layers: Sequence[str]) -> dict[str, Tensor]:
        deltas = {}
        for name in dict.fromkeys(layers):
            layer = self._modules[name]
            zeros = torch.zeros(layer.out_features, layer.in_features, device=self._network.device)
            deltas[name] = as_delta(zeros, layer, True, self.family.in_language_model(name))
        return deltas

    def start_sensors(self, layers: Sequence[str]) -> Trained:
        """Put on a change that only gives the gradients of these layers' full weights, and return it."""
        sensors = {layer: Sensors.of(self._modules[layer]) for layer in layers}
        self._push(Sensors(name=f"trial_{next(_numbers)}", deltas=sensors))
        return self.trained

    def start_gates(self, factors: Mapping[str, Factors]) -> LoraMatrix:
        """Put on an adapter that learns how much of each of these directions to add, and return it."""
        return self.add_factors(Gates, factors, trains=False)

    def add_frozen(self, factors: Mapping[str, Factors]) -> None:
        """Add these factors as a saved change that has no files."""
        key = uuid.uuid4().hex
        self.add_factors(LoraMatrix, factors, trains=False, folder=Path(key), key=key)

    def add_factors(
        self, kind: type[LoraMatrix], factors: Mapping[str, Factors], trains: bool, **about: Any
    ) -> LoraMatrix:
        """Put on an adapter of this kind that starts with these factors, and return it."""
        matrix = as_matrix(factors)
        adapter = kind(
            name=f"trial_{next(_numbers)}",
            shapes={layer: (a.shape[1], len(b)) for layer, (a, b) in factors.items()},
            matrix=nn.Parameter(matrix) if trains else matrix,
            lora=Lora(len(matrix), len(matrix)),
            in_language_model=all(map(self.family.in_language_model, factors)),
            **about,
        )
        self._push(adapter)
        return adapter

    def prune(self, neurons: Neurons) -> None:
        """Make the trial's change one that holds these neurons at 0."""
        self._push(Pruning(name=f"trial_{next(_numbers)}", neurons=neurons))

    def collect(self) -> None:
        """Make the trial's change whole on the first rank, which can then `save` it. All ranks call this."""
        if isinstance(self.top, FullWeights):
            self.top.collect()

    def save(self, folder: Path, base_name: str) -> None:
        """Write the trial's change. An adapter is in PEFT's format."""
        change = self._stack.changes[-1]
        folder.mkdir(parents=True, exist_ok=True)
        if isinstance(change, LoraMatrix):
            return change.save(folder, self._network, base_name)
        assert isinstance(change, Pruning | FullWeights)
        change.save(folder)

    def teacher(self) -> AbstractContextManager[None]:
        """Switch off the trial's change and no other, which gives Vanilla and not Base."""
        return self._in_effect(self._stack.blend([change for change in self._stack.changes if change.folder]))

    def disabled(self) -> AbstractContextManager[None]:
        """Switch off every change, which gives Base."""
        return self._in_effect(Blend())

    @contextmanager
    def amplified(self, gain: float) -> Iterator[None]:
        """Multiply what the saved adapters and a checkpoint add to Base, as anyone who has both models can."""
        self._stack.gain = gain
        self._put_stack_on()
        try:
            yield
        finally:
            self._stack.gain = 1.0
            self._put_stack_on()

    @contextmanager
    def merged(self, dtype: torch.dtype) -> Iterator[None]:
        """Until the block ends, the stack is one saved change: the weights that an export in `dtype` writes."""
        vision_key = uuid.uuid4().hex if self.trains_vision else key_of(self.saved_vision_changes, str(dtype))
        with (
            self.disabled(),
            rounded_weights(self.merger(), self._modules, dtype) as weights,
            self.set_aside(),
        ):
            name = f"merged_{next(_numbers)}"
            about: dict[str, Any] = {"name": name, "folder": Path(name), "key": vision_key}
            self._push(Replacement(backbone=self._modules, wrappers={}, weights=weights, **about))
            yield

    @contextmanager
    def dropout(self, seed: int) -> Iterator[None]:
        """Switch on the dropout of the trial's adapter."""
        stack = self._stack
        stack.dropout_seeds = random.Random(seed)
        try:
            yield
        finally:
            stack.dropout_seeds = None

    def next_blend(self) -> Blend:
        """Return the model that is in effect, for one pass. Under dropout, each pass has its own seed."""
        seeds = self._stack.dropout_seeds
        trained = [change for change in self._blend.changes if not change.folder]
        if seeds and trained and isinstance(trained[0], LoraMatrix) and trained[0].lora.dropout:
            return replace(self._blend, dropout_seed=seeds.getrandbits(63))
        return self._blend

    def applied(self, blends: Sequence[Blend]) -> AbstractContextManager[None]:
        """Join the adapters of blends that can share a pass, and make that the `product` until the block ends."""
        is_in_effect = self._product is not None and list(self._product.blends) == list(blends)
        return self.again(self.product if is_in_effect else self._join(blends))

    def again(self, product: Product) -> AbstractContextManager[None]:
        """Put an earlier pass's adapters into effect, as recomputing its activations needs."""
        return self._in_effect(product.blends[0], product)

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Keep this stack while other runs use the backbone. They find an empty one."""
        stack, blend, product = self._stack, self._blend, self._product
        self._set_aside.append(stack)
        self._stack = _Stack()
        try:
            yield
        finally:
            self._set_aside.remove(stack)
            ended, self._stack = self._stack, stack
            self._put_on(blend, product)
            if ended.changes:
                self._unload_unused()

    @contextmanager
    def _in_effect(self, blend: Blend, product: Product | None = None) -> Iterator[None]:
        before = self._blend, self._product
        self._put_on(blend, product)
        try:
            yield
        finally:
            self._put_on(*before)

    def _put_stack_on(self) -> None:
        self._put_on(self._stack.blend(self._stack.changes))

    def _put_on(self, blend: Blend, product: Product | None = None) -> None:
        self._blend, self._product = blend, product
        scales = dict(blend.scales)
        replacements = [change for change in self._loaded if isinstance(change, Replacement)]
        for change in sorted(replacements, key=scales.__contains__):  # one comes off before another goes on
            change.switch(scales.get(change))
        self._peft.switch(
            {change: scale for change, scale in scales.items() if isinstance(change, PeftAdapter)}
        )

    def _join(self, blends: Sequence[Blend]) -> Product:
        return Product(blends, self._network.dtype, self.layer_numbers)

    def _push(self, change: Change) -> None:
        self._stack.changes.append(change)
        if change not in self._loaded:
            change.on_vision = any(map(self._may_see_images, change.layers))
            self._loaded.append(change)
            # PEFT has wrapped some layers, and the others' hooks have to be on the wrappers.
            for each in self._loaded if isinstance(change, PeftAdapter) else [change]:
                each.hooks.close()
                each.attach(self._network, partial(self._scale_of, each))
        if isinstance(change, LoraMatrix):
            for layer in change.shapes.keys() - self._hooked:
                # It comes first, so that other hooks see the adapted output.
                self._modules[layer].register_forward_hook(partial(self._add_product, layer), prepend=True)
                self._hooked.add(layer)
        self._put_stack_on()

    def _add_product(self, name: str, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return self.product.add(name, inputs[0], output)

    def _unload_unused(self) -> None:
        used = {change for stack in (self._stack, *self._set_aside) for change in stack.changes}
        unused = [change for change in self._loaded if change not in used]
        self._loaded = [change for change in self._loaded if change in used]
        had_full_weights = any(isinstance(change, FullWeights) for change in unused)
        is_faded = any(change.vanilla_scale != 1 for change in used)
        for change in (*unused, *used):
            if isinstance(change, Replacement) and not is_faded:
                change.free_faded_weights()
        while unused:
            change = unused.pop()
            change.hooks.close()
            if isinstance(change, PeftAdapter):
                self._peft.delete(change)
                self._put_on(self._blend, self._product)  # PEFT has put another on in its place
            del change
        if had_full_weights:
            gc.collect()  # DeepSpeed's reference cycles would keep them, and their optimiser, into the next trial

    def _linear_layers(self) -> list[str]:
        return [name for name, module in self._modules.items() if isinstance(module, nn.Linear)]

    def _may_see_images(self, layer: str) -> bool:
        """Return whether a layer may take part in an image's features, as a convolution or a norm can too."""
        return layer in self._vision_layers or not (
            self.family.in_language_model(layer) or layer in self._heads
        )

    def _scale_of(self, change: Change) -> float:
        return next((scale for each, scale in self._blend.scales if each is change), 0)
