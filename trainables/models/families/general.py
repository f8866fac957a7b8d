"""Any architecture without a family of its own. It needs only the processor, the template and the model's forward.

Its image hooks are guesses that suit many models. They are used only if the check at load bears them out.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self

from PIL import Image

from trainables.errors import InputError
from trainables.models.families import Family, ImageTensors, Tensor
from trainables.models.families.layout import Layout
from trainables.models.families.llava import drop_unread_blocks
from trainables.models.swapping import swapped


def forward_to_head(network: Any, inputs: dict[str, Any], keep: int = 1) -> tuple[Tensor, Tensor]:
    """Run the model's own forward. Return all that enters its output layer, and the last `keep` tokens' logits."""
    entering = []

    def capture(head: Any, arguments: tuple[Tensor, ...]) -> Tensor:
        entering.append(arguments[0])
        return arguments[0][:, -keep:].detach()  # the logits of every token would take gigabytes

    with network.get_output_embeddings().register_forward_pre_hook(capture):
        logits = network(**inputs, use_cache=False).logits
    return entering[-1], logits


class General(Family):
    name = "general"
    packs = True

    def __init__(self, network: Any, processor: Any) -> None:
        if network.get_output_embeddings() is None and hasattr(network, "language_model"):
            network.get_output_embeddings = network.language_model.get_output_embeddings
        self._layout = layout = Layout(network, self.sees_images)
        self.language_model, self.vision_tower = layout.language_model, layout.vision_tower
        super().__init__(network, processor)
        self.linear, self.mlp_outputs = layout.linear, layout.mlp_outputs
        if getattr(network.config, "vision_feature_layer", None) and self.mlp_outputs["vision"]:
            drop_unread_blocks(self.mlp_outputs["vision"], network.config.vision_feature_layer)
        stops = network.generation_config.eos_token_id
        self.stops = tuple(stops) if isinstance(stops, list) else (stops,)
        self._keywords = inspect.signature(network.forward).parameters
        self._ends_early = False
        self._logits: Callable[[Tensor], Tensor] = super().logits

    @classmethod
    def in_place_of(cls, family: Family) -> Self:
        """Return the general family for a model whose own one is wrong, with the layers that that one names."""
        general = cls(family.network, family.processor)
        general.linear |= {tower: names for tower, names in family.linear.items() if names}
        general.mlp_outputs |= {tower: names for tower, names in family.mlp_outputs.items() if names}
        general.stops = family.stops
        vars(general)["image_cap"] = getattr(family, "image_cap", None)
        return general

    def states(self, inputs: dict[str, Any]) -> Tensor:
        if not self._ends_early:
            return forward_to_head(self.network, inputs)[0]
        outputs = []
        last = self.network.get_submodule(self._layout.blocks)[-1]
        with last.register_forward_hook(lambda block, _, output: outputs.append(output)):
            forward_to_head(self.network, inputs)
        states = outputs[-1][0] if isinstance(outputs[-1], tuple) else outputs[-1]
        if states.shape != (*inputs["input_ids"].shape, self.network.config.get_text_config().hidden_size):
            raise InputError("This model's blocks give no single hidden state a token, as RMU and R2MU need.")
        return states

    @contextmanager
    def ending_at(self, block: int) -> Iterator[None]:
        blocks = self.network.get_submodule(self._layout.blocks)
        self.network.set_submodule(self._layout.blocks, blocks[: block + 1])
        self._ends_early = True
        try:
            yield
        finally:
            self.network.set_submodule(self._layout.blocks, blocks)
            self._ends_early = False

    def logits(self, states: Tensor) -> Tensor:
        return self._logits(states)

    def follow_own_logits(self) -> None:
        """See in one pass if the model scales, caps or masks its logits. Then `logits` has its forward do so."""
        import torch

        network, language = self.network, self.network.get_submodule(self.language_model)
        token = self.processor.tokenizer.encode("a", add_special_tokens=False)[-1:]
        ids = torch.tensor([token], device=network.device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
        seen = {}

        def spread(head: Any, _: Any, logits: Tensor) -> Tensor:
            seen["logits"] = torch.linspace(-50, 50, logits.shape[-1]).to(logits).expand_as(logits)
            return seen["logits"].clone()

        with (
            torch.no_grad(),
            language.register_forward_hook(lambda module, _, output: seen.update(output=output)),
            network.get_output_embeddings().register_forward_hook(spread),
        ):
            if torch.equal(network(**inputs).logits.float(), seen["logits"].float()):
                return

        def logits(states: Tensor) -> Tensor:
            # The language model is skipped, and the output layer gets these states in place of the one token's.
            with (
                swapped(language, "forward", lambda *_, **__: seen["output"]),
                network.get_output_embeddings().register_forward_pre_hook(lambda *_: states[None]),
            ):
                return network(**inputs).logits[0]

        self._logits = logits

    def _around_image(self, ids: Tensor) -> tuple[str, Tensor, str]:
        """Split an image's tokens into the ordinary text before it, the rest, and the ordinary text after it."""
        tokenizer = self.processor.tokenizer
        added = tokenizer.added_tokens_decoder
        inside = [index for index, token in enumerate(ids.tolist()) if token in added]
        first, end = inside[0], inside[-1] + 1
        return tokenizer.decode(ids[:first]), ids[first:end], tokenizer.decode(ids[end:])

    @cached_property
    def _sample(self) -> dict[str, Tensor]:
        """All that the processor gives for one image."""
        text, images = self.placeholder, [Image.new("RGB", (64, 64))]
        return dict(self.processor(text=text, images=images, add_special_tokens=False, return_tensors="pt"))

    @cached_property
    def _border(self) -> tuple[str, str]:
        before, _, after = self._around_image(self._sample["input_ids"][0])
        return before, after

    def rewrite(self, prompt: str) -> str:
        """Write out the text around each image, such as Gemma's line breaks, which may merge with its neighbours."""
        return prompt.replace(self.placeholder, self.placeholder.join(self._border))

    def process(self, image: Image.Image) -> ImageTensors:
        tensors = super().process(image)
        before, ids, after = self._around_image(tensors["ids"])
        if (before, after) != self._border:
            raise InputError("This model writes other text around some images. Give it `inference: plain`.")
        return tensors | {"ids": ids}

    def encode_images(self, images: list[ImageTensors]) -> list[ImageTensors]:
        return [self._encode(image) for image in images]

    def _encode(self, image: ImageTensors) -> ImageTensors:
        import torch

        encode = self.network.base_model.get_image_features
        wanted = inspect.signature(encode).parameters
        inputs = {name: tensor for name, tensor in self.stacked([image]).items() if name in wanted}
        features = encode(**inputs, return_dict=True).pooler_output
        # The forward pass wants them back in the same form: as one tensor, or as a list.
        encoded = {"tensor": features} if torch.is_tensor(features) else {"list": torch.cat(list(features))}
        return encoded | {name: image[name] for name in ("ids", "image_grid_thw") if name in image}

    def _token_types(self, ids: Tensor) -> dict[str, Tensor]:
        """Return the keywords that mark images' tokens."""
        import torch

        sample = self._sample
        names = [name for name in sample if name.endswith("token_type_ids") and name in self._keywords]
        marked = {name: sample["input_ids"][sample[name] == 1].to(ids.device) for name in names}
        return {name: torch.isin(ids, marked[name]).long() for name in names}

    def image_inputs(self, ids: Tensor, rows: list[list[ImageTensors]]) -> dict[str, Any]:
        import torch
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        images = [image for row in rows for image in row]
        if not images:
            return {}
        parts = {name: [self.placed(image[name]) for image in images] for name in images[0] if name != "ids"}
        features = parts.pop("list", None) or torch.cat(parts.pop("tensor"))
        inputs = {name: torch.cat(tensors) for name, tensors in parts.items()} | self._token_types(ids)
        return inputs | {"mm_encoder_outputs": {"image": BaseModelOutputWithPooling(pooler_output=features)}}

    def positions(self, ids: list[int], images: list[ImageTensors]) -> Tensor:
        import torch

        if not hasattr(self.network.base_model, "get_rope_index"):
            return super().positions(ids, images)
        row = torch.tensor([ids])
        grids = torch.cat([image["image_grid_thw"] for image in images]) if images else None
        return self.network.base_model.get_rope_index(row, image_grid_thw=grids, **self._token_types(row))[0]
