"""What an image costs a model, in tokens and in bytes of cached features. Needs no torch."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainables.models.families.qwen3_vl import MAX_IMAGE_TOKENS
from trainables.models.source import ModelSettings

Size = tuple[int, int]
Json = dict[str, Any]

_LLAVA_TOKENS = 576
_LARGE_PHOTO = (4032, 3024)  # stands in for images that are not here
_BUILT_IN = {"tiny-llava": (36, 96), "tiny-llava-people": (4, 96)}  # tokens and width
_FAMILIES = {"qwen3-vl": "qwen3_vl", "llama-3.2": "mllama", "idefics2": "idefics2", "smolvlm": "idefics3"}


@dataclass(frozen=True)
class ImageCost:
    tokens: int  # of the largest image
    values: int  # the numbers that the cache holds for an average image


def image_cost(model: ModelSettings, folder: Path | None, width: float, sizes: Sequence[Size]) -> ImageCost:
    """Estimate from the checkpoint's settings in `folder`, or else from the family's usual ones and `width`."""
    if model.name in _BUILT_IN:
        tokens, width = _BUILT_IN[model.name]
        return ImageCost(tokens, tokens * width)
    config = _read(folder, "config.json")
    processor = _read(folder, "processor_config.json")
    saved = processor.get("image_processor") or _read(folder, "preprocessor_config.json")
    named = next((family for part, family in _FAMILIES.items() if part in model.name.lower()), None)
    family = model.family or config.get("model_type") or named
    vision = config.get("vision_config", {})
    if config:
        width = config.get("text_config", config).get("hidden_size", 4096)  # transformers' default
    options = saved | model.image_processor
    sizes = sizes or [_LARGE_PHOTO]

    vectors_per_token = 1
    if family == "qwen3_vl":
        counts = [_qwen3_tokens(size, saved, model.image_processor) for size in sizes]
        vectors_per_token += len(vision.get("deepstack_visual_indexes", range(3)))
    elif family == "idefics3":
        counts = [_idefics3_tiles(size, options) * processor.get("image_seq_len", 64) for size in sizes]
    elif family == "idefics2":
        counts = [processor.get("image_seq_len", 64) * (5 if options.get("do_image_splitting") else 1)]
    elif family == "mllama":
        # Every image is padded to all tiles. It takes one token, but cross-attention costs about as LLaVA's do.
        tile = (vision.get("image_size", 560) // vision.get("patch_size", 14)) ** 2 + 1
        return ImageCost(_LLAVA_TOKENS, round(vision.get("max_num_tiles", 4) * tile * width))
    else:
        counts = [(vision.get("image_size", 336) // vision.get("patch_size", 14)) ** 2]
    return ImageCost(max(counts), round(sum(counts) / len(counts) * vectors_per_token * width))


def _read(folder: Path | None, name: str) -> Json:
    with suppress(OSError, ValueError, TypeError):
        if folder:
            return dict(json.loads((folder / name).read_bytes()))
    return {}


def _qwen3_tokens(size: Size, saved: Json, overrides: Json) -> int:
    options = saved | overrides
    token_side = options.get("patch_size", 16) * options.get("merge_size", 2)
    limits = options.get("size") or {}
    min_tokens = limits.get("shortest_edge", 2**16) // token_side**2
    max_tokens = limits.get("longest_edge", 2**24) // token_side**2
    if "size" not in overrides:
        max_tokens = min((saved.get("max_pixels") or math.inf) / token_side**2, max_tokens, MAX_IMAGE_TOKENS)
    tokens = round(size[0] / token_side) * round(size[1] / token_side)
    if tokens <= max_tokens:
        return int(max(tokens, min_tokens))
    scale = math.sqrt(max_tokens / math.prod(size))
    return math.prod(max(1, math.floor(length * scale)) for length in size)


def _idefics3_tiles(size: Size, options: Json) -> int:
    """Count the tiles that the scaled image is cut into, and one more for the overview."""
    if not options.get("do_image_splitting", True):
        return 1
    length = options.get("size", {}).get("longest_edge", 2048)
    along = math.ceil(length / options.get("max_image_size", {}).get("longest_edge", 512))
    tiles = along * math.ceil(along * min(size) / max(size))
    return tiles + 1 if tiles > 1 else 1
