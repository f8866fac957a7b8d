"""What differs between architectures. A family is one file here, and imports torch only when it runs."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from PIL import Image

from trainables.errors import InputError
from trainables.registry import named

if TYPE_CHECKING:
    from torch import Tensor
else:
    Tensor = Any  # so that a signature can name it without importing torch

# One image, processed or encoded: `ids`, the tokens that replace its placeholder, and what its family needs.
ImageTensors = dict[str, Tensor]
Tower = Literal["language", "vision"]
TOWERS: tuple[Tower, Tower] = ("language", "vision")
OUTPUTS = (
    ":outputs"  # after a layer's name, it means the neurons that leave the layer and not those that enter
)

_AUTO_CLASSES = ("AutoModelForImageTextToText", "AutoModelForVision2Seq", "AutoModelForCausalLM", "AutoModel")
_MLP_OUTPUTS = (".mlp.down_proj", ".mlp.fc2", ".mlp.linear_fc2")


class Family:
    """The defaults suit a model that puts projected image features in place of image tokens, as LLaVA does."""

    name: ClassVar[str]  # the `model_type` in config.json
    language_model: str = "model.language_model"
    vision_tower: str = "model.vision_tower"
    projector: ClassVar[str] = "model.multi_modal_projector"
    mixes_image_counts: ClassVar[bool] = True  # whether rows with unequal numbers of images can share a batch
    packs: ClassVar[bool] = False  # whether rows may be packed into one sequence; it is not inherited
    sees_images: ClassVar[bool] = True
    auto_class: ClassVar[str] = "AutoModelForImageTextToText"  # the class of transformers that loads it
    stops: tuple[int, ...] = ()  # tokens that end an answer, besides those of the template and the tokenizer

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Make an override of `encode_images`, or of its former name `see`, answer to both names."""
        super().__init_subclass__(**kwargs)
        nearest = next(vars(base) for base in cls.__mro__ if vars(base).keys() & {"encode_images", "see"})
        for name, alias in (("encode_images", "see"), ("see", "encode_images")):
            if alias not in nearest:
                setattr(cls, alias, nearest[name])

    def __init__(self, network: Any, processor: Any) -> None:
        import torch

        self.network = network
        self.processor = processor
        names = [name for name, module in network.named_modules() if type(module) is torch.nn.Linear]

        def under(*roots: str) -> list[str]:
            return [name for name in names if f"{name}.".startswith(tuple(f"{root}." for root in roots))]

        # Full names, since short ones such as q_proj occur in both towers.
        self.linear: dict[Tower, list[str]] = {
            "language": under(self.language_model),
            "vision": under(self.vision_tower, self.projector),
        }
        # For each block in order, the layer whose inputs are its MLP's neurons.
        self.mlp_outputs: dict[Tower, list[str]] = {
            "language": [name for name in under(self.language_model) if name.endswith(_MLP_OUTPUTS)],
            "vision": [name for name in under(self.vision_tower) if name.endswith(_MLP_OUTPUTS)],
        }

    def in_language_model(self, module: str) -> bool:
        return f"{module}.".startswith(f"{self.language_model}.")

    @property
    def projector_layers(self) -> list[str]:
        """The linear layers between the vision tower and the language model."""
        vision = self.linear["vision"]
        named = [layer for layer in vision if f"{layer}.".startswith(f"{self.projector}.")]
        return named or [layer for layer in vision if _is_projector(layer, self.vision_tower)]

    def mlp_layers(self, tower: Tower, mlp_output: str) -> list[str]:
        """Return the linear layers of the MLP that ends in `mlp_output`: gate, up and down, or fc1 and fc2."""
        mlp = mlp_output.rpartition(".")[0]
        return [name for name in self.linear[tower] if name.rpartition(".")[0] == mlp]

    def require_mlps(self, method: str, tower: Tower) -> None:
        if not self.mlp_outputs[tower]:
            raise InputError(
                f"{method} needs an MLP of linear layers in each {tower} block, which this model lacks. "
                f"Leave {method} out, or name the layers as `mlp_outputs` of a family under `plugins`."
            )

    @classmethod
    def register(cls) -> None:
        """Make transformers' auto classes know a network that the family itself defines."""

    @classmethod
    def load_processor(cls, folder: Path, trust_remote_code: bool) -> Any:
        from transformers import AutoProcessor

        return AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)

    @classmethod
    def load(cls, folder: Path, dtype: Any, trust_remote_code: bool) -> tuple[Any, Any]:
        """Return the network and its processor. The checkpoint's own code runs only if it is trusted."""
        import transformers
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        processor = cls.load_processor(folder, trust_remote_code)
        auto_map = json.loads((folder / "config.json").read_bytes()).get("auto_map", {})
        loader, options = getattr(transformers, cls.auto_class), {"trust_remote_code": trust_remote_code}
        # Remote code may be filed under an auto class that transformers no longer has.
        remote_classes = [auto_map[auto] for auto in _AUTO_CLASSES if trust_remote_code and auto in auto_map]
        if remote_classes:
            loader = get_class_from_dynamic_module(remote_classes[0], folder)
            options = {"config": transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)}
        # Without the safetensors files, transformers would fall back on a pickle.
        options |= {"use_safetensors": True, "output_loading_info": True}
        network, found = loader.from_pretrained(folder, dtype=dtype, **options)
        # transformers fills missing weights at random, and such a model leaks nothing. Own code may set them.
        missing = found["missing_keys"]
        if missing and not remote_classes:
            raise InputError(
                f"The files in {folder} lack {len(missing)} weights, such as {min(missing)}. "
                "Save the whole model again with save_pretrained."
            )
        return network, processor

    @property
    def placeholder(self) -> str:
        """The text that the chat template writes for an image."""
        return str(self.processor.image_token)

    def rewrite(self, prompt: str) -> str:
        """Return a rendered prompt with whatever the processor changes in it, apart from the placeholders."""
        return prompt

    def image_ids(self, image: ImageTensors, after_image: bool) -> list[int]:
        """Return the tokens that replace an image's placeholder."""
        return image["ids"].tolist()

    def process(self, image: Image.Image) -> ImageTensors:
        """Return the processor's tensors for one image."""
        text = self.placeholder
        inputs = self.processor(text=text, images=[image], add_special_tokens=False, return_tensors="pt")
        text_only = ("input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids")
        return {"ids": inputs["input_ids"][0], **{k: v for k, v in inputs.items() if k not in text_only}}

    def encode_images(self, images: list[ImageTensors]) -> list[ImageTensors]:
        """Run the vision tower and the projector on what `process` returned for images of one shape."""
        output = self.network.model.get_image_features(**self.stacked(images), return_dict=True)
        return [
            {"ids": image["ids"], "features": features}
            for image, features in zip(images, output.pooler_output, strict=True)
        ]

    see = encode_images

    def image_inputs(self, ids: Tensor, rows: list[list[ImageTensors]]) -> dict[str, Any]:
        """Return the keywords that bring each row's encoded images into a forward pass over `ids`."""
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        features = [self.placed(image["features"]) for row in rows for image in row]
        if not features:
            return {}
        return {"mm_encoder_outputs": {"image": BaseModelOutputWithPooling(pooler_output=features)}}

    def positions(self, ids: list[int], images: list[ImageTensors]) -> Tensor:
        """Return one row's position ids as [..., 1, tokens]. Only a family that `packs` is asked."""
        import torch

        return torch.arange(len(ids))[None]

    def states(self, inputs: dict[str, Any]) -> Tensor:
        """Return the language model's last hidden states, from which the output embeddings give the logits."""
        return self.network.model(**inputs, use_cache=False).last_hidden_state

    def logits(self, states: Tensor) -> Tensor:
        """Return the logits for [tokens, hidden] last hidden states."""
        return self.network.get_output_embeddings()(states)

    @contextmanager
    def ending_at(self, block: int) -> Iterator[None]:
        """Make `states` return the output of this decoder block, and skip the later ones."""
        import torch

        language = self.network.get_submodule(self.language_model)
        layers, norm = language.layers, language.norm
        language.layers, language.norm = layers[: block + 1], torch.nn.Identity()
        try:
            yield
        finally:
            language.layers, language.norm = layers, norm

    def image_positions(self, image: ImageTensors, activations: Tensor) -> Tensor:
        """Return a vision block's activations for one processed image, unpadded: [positions, neurons]."""
        return activations.flatten(0, -2)

    def cache_beyond_ids(self, image: ImageTensors) -> int:
        """Return the KV cache that an image takes besides its `ids`, in tokens."""
        return 0

    def stacked(self, images: list[ImageTensors]) -> dict[str, Tensor]:
        """Return processed images as one batch for the vision tower."""
        import torch

        names = [name for name in images[0] if name != "ids"]
        return {name: self.placed(torch.cat([image[name] for image in images])) for name in names}

    def placed(self, tensor: Tensor) -> Tensor:
        """Return a tensor on the network's device and, if it holds floats, at the network's precision."""
        return tensor.to(self.network.device, self.network.dtype if tensor.is_floating_point() else None)


def _is_projector(layer: str, vision_tower: str) -> bool:
    return not layer.startswith(f"{vision_tower}.") or ".merger." in layer  # Qwen keeps it in the tower


def families() -> dict[str, type[Family]]:
    return named(Family, __package__)
