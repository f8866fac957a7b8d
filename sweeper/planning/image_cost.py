"""What an image costs a model, in tokens and in bytes of cached features. Needs no torch."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainables.models.families.qwen3_vl import MOST_IMAGE_TOKENS
from trainables.models.source import ModelSettings

Size = tuple[int, int]
Json = dict[str, Any]

_LLAVA_TOKENS = 576
_LARGE_PHOTO = (4032, 3024)  # stands in for images that are not here
_BUILT_IN = {"tiny-llava": (36, 96), "tiny-llava-people": (4, 96)}  # tokens and width
_FAMILY_IN_NAME = {
    "qwen3-vl": "qwen3_vl",
    "llama-3.2": "mllama",
    "idefics2": "idefics2",
    "smolvlm": "idefics3",
}


@dataclass(frozen=True)
class ImageCost:
    tokens: int  # of the largest image
    values: int  # the numbers that the cache holds for an average image


def image_cost(model: ModelSettings, folder: Path | None, width: float, sizes: Sequence[Size]) -> ImageCost:
    """From the checkpoint's settings in `folder`. Without one, from its family's usual ones and this `width`."""
    if model.name in _BUILT_IN:
        tokens, width = _BUILT_IN[model.name]
        return ImageCost(tokens, tokens * width)
    config, processor = _read(folder, "config.json"), _read(folder, "processor_config.json")
    saved = processor.get("image_processor") or _read(folder, "preprocessor_config.json")
    named = next((family for part, family in _FAMILY_IN_NAME.items() if part in model.name.lower()), None)
    family, vision = model.family or config.get("model_type") or named, config.get("vision_config", {})
    if config:
        width = config.get("text_config", config).get("hidden_size", 4096)  # transformers' default
    images, sizes = saved | model.image_processor, sizes or [_LARGE_PHOTO]

    vectors_a_token = 1
    if family == "qwen3_vl":
        counts = [_qwen3_tokens(size, saved, model.image_processor) for size in sizes]
        vectors_a_token += len(vision.get("deepstack_visual_indexes", range(3)))
    elif family == "idefics3":
        counts = [_idefics3_tiles(size, images) * processor.get("image_seq_len", 64) for size in sizes]
    elif family == "idefics2":
        counts = [processor.get("image_seq_len", 64) * (5 if images.get("do_image_splitting") else 1)]
    elif family == "mllama":
        # Every image is padded to all tiles. It takes one token, but cross-attention costs about as LLaVA's do.
        tile = (vision.get("image_size", 560) // vision.get("patch_size", 14)) ** 2 + 1
        return ImageCost(_LLAVA_TOKENS, round(vision.get("max_num_tiles", 4) * tile * width))
    else:
        counts = [(vision.get("image_size", 336) // vision.get("patch_size", 14)) ** 2]
    return ImageCost(max(counts), round(sum(counts) / len(counts) * vectors_a_token * width))


def _read(folder: Path | None, name: str) -> Json:
    with suppress(OSError, ValueError, TypeError):
        if folder:
            return dict(json.loads((folder / name).read_bytes()))
    return {}


def _qwen3_tokens(size: Size, saved: Json, options: Json) -> int:
    images = saved | options
    side = images.get("patch_size", 16) * images.get("merge_size", 2)
    limits = images.get("size") or {}
    least, most = limits.get("shortest_edge", 2**16) // side**2, limits.get("longest_edge", 2**24) // side**2
    if "size" not in options:
        most = min((saved.get("max_pixels") or math.inf) / side**2, most, MOST_IMAGE_TOKENS)
    tokens = round(size[0] / side) * round(size[1] / side)
    if tokens <= most:
        return int(max(tokens, least))
    scale = math.sqrt(most / math.prod(size))
    return math.prod(max(1, math.floor(length * scale)) for length in size)


def _idefics3_tiles(size: Size, images: Json) -> int:
    """An image is scaled to a fixed length and cut into tiles, and the whole of it is one tile more."""
    if not images.get("do_image_splitting", True):
        return 1
    length = images.get("size", {}).get("longest_edge", 2048)
    along = math.ceil(length / images.get("max_image_size", {}).get("longest_edge", 512))
    tiles = along * math.ceil(along * min(size) / max(size))
    return tiles + (tiles > 1)
