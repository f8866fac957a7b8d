"""What an image costs a model, in tokens and in bytes of cached features. Needs no torch."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainables.models.families.qwen3_vl import MAX_IMAGE_TOKENS
from trainables.models.model_settings import ModelSettings

Size = tuple[int, int]
Json = dict[str, Any]

_LLAVA_TOKENS = 576
_LARGE_PHOTO = (4032, 3024)  # stands in for images that are not here
_BUILT_IN = {"tiny-llava": (36, 96), "tiny-llava-people": (4, 96)}  # tokens and width
_FAMILIES = {"qwen3-vl": "qwen3_vl", "llama-3.2": "mllama", "idefics2": "idefics2", "smolvlm": "idefics3"}
_FAMILIES |= {"qwen2-vl": "qwen2_vl", "qwen2.5-vl": "qwen2_vl", "gemma-3": "gemma3", "internvl": "internvl"}
_FAMILIES |= {"llava-v1.6": "llava_next", "llava-next": "llava_next", "onevision": "llava_onevision"}
_FAMILIES |= {"xgen-mm": "xgenmm"}
# Roughly the most tokens of an image in the published models, for a checkpoint that is not here.
_USUAL_TOKENS = {"gemma3": 256, "internvl": 13 * 256, "llava_next": 2900, "llava_onevision": 7400}


@dataclass(frozen=True)
class ImageCost:
    tokens: int  # of the largest image
    mean_tokens: float
    values: int  # the numbers that the cache holds for an average image


def image_cost(model: ModelSettings, folder: Path | None, width: float, sizes: Sequence[Size]) -> ImageCost:
    """Estimate from the checkpoint's settings in `folder`, or else from the family's usual ones and `width`."""
    if model.name in _BUILT_IN:
        tokens, width = _BUILT_IN[model.name]
        return ImageCost(tokens, tokens, tokens * width)
    config = _read(folder, "config.json")
    processor = _read(folder, "processor_config.json")
    saved = processor.get("image_processor") or _read(folder, "preprocessor_config.json")
    named = next((family for part, family in _FAMILIES.items() if part in model.name.lower()), None)
    family = model.family if model.family not in (None, "general") else config.get("model_type") or named
    vision = config.get("vision_config", {})
    if config:
        width = config.get("text_config", config).get("hidden_size", 4096)  # transformers' default
    options = saved | model.image_processor
    sizes = sizes or [_LARGE_PHOTO]

    vectors_per_token = 1
    if family == "qwen3_vl":
        counts = [_qwen3_tokens(size, saved, model.image_processor) for size in sizes]
        vectors_per_token += len(vision.get("deepstack_visual_indexes", range(3)))
    elif family == "qwen2_vl" or "merge_size" in options:
        counts = [_uncapped_tokens(size, options) for size in sizes]
    elif not config and family in _USUAL_TOKENS:
        counts = [_USUAL_TOKENS[family]]
    elif "mm_tokens_per_image" in config:
        counts = [config["mm_tokens_per_image"]]
    elif family == "internvl":
        counts = [config.get("image_seq_length", 256) * _internvl_tiles(size, options) for size in sizes]
    elif grids := config.get("image_grid_pinpoints"):
        counts = [_any_resolution_tokens(size, grids, vision) for size in sizes]
    elif family in ("idefics3", "smolvlm"):
        counts = [_idefics3_tiles(size, options) * processor.get("image_seq_len", 64) for size in sizes]
    elif family == "idefics2":
        counts = [processor.get("image_seq_len", 64) * (5 if options.get("do_image_splitting") else 1)]
    elif family in ("xgenmm", "xgen_mm"):
        # 128 tokens for the whole image, and for each tile of the largest canvas.
        counts = [128 * (1 + max(map(math.prod, options.get("grids") or [[768, 768]])) // 384**2)]
        width = config.get("text_config", {}).get("hidden_size", 3072)
    elif family == "mllama":
        # Every image is padded to all tiles. It takes one token, but cross-attention costs about as LLaVA's do.
        tile = (vision.get("image_size", 560) // vision.get("patch_size", 14)) ** 2 + 1
        return ImageCost(_LLAVA_TOKENS, _LLAVA_TOKENS, round(vision.get("max_num_tiles", 4) * tile * width))
    else:
        counts = [(vision.get("image_size", 336) // vision.get("patch_size", 14)) ** 2]
    mean = sum(counts) / len(counts)
    return ImageCost(max(counts), mean, round(mean * vectors_per_token * width))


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


def _uncapped_tokens(size: Size, options: Json) -> int:
    """Count as for Qwen3-VL, but within the checkpoint's own limits, and with Qwen2-VL's defaults."""
    limits = {
        "shortest_edge": options.get("min_pixels") or 56**2,
        "longest_edge": options.get("max_pixels") or 3584**2,
    }
    return _qwen3_tokens(size, {"patch_size": 14} | options, {"size": limits | (options.get("size") or {})})


def _internvl_tiles(size: Size, options: Json) -> int:
    """Count the grid whose shape is nearest to the image's, a larger one if it half fills that, and an overview."""
    most, area = options.get("max_patches", 12), options.get("size", {}).get("height", 448) ** 2
    grids = [(columns, rows) for columns in range(1, most + 1) for rows in range(1, most // columns + 1)]
    misfits = {grid: abs(size[0] / size[1] - grid[0] / grid[1]) for grid in grids}
    least, *larger = sorted(math.prod(grid) for grid in grids if misfits[grid] == min(misfits.values()))
    tiles = max([least, *(count for count in larger if math.prod(size) > count * area / 2)])
    return tiles + 1 if tiles > 1 else 1


def _any_resolution_tokens(size: Size, grids: list[list[int]], vision: Json) -> int:
    """Count the overview's patches, and those that the image fills of the smallest grid that keeps most of it."""
    patch = vision.get("patch_size", 14)
    scales = {(height, width): min(width / size[0], height / size[1]) for height, width in grids}
    best = max(scales, key=lambda grid: (min(scales[grid], 1), -math.prod(grid)))
    columns, rows = (length * scales[best] / patch for length in size)
    return int(
        (vision.get("image_size", 336) // patch) ** 2 + rows * (columns + 1)
    )  # a row ends in a line break


def _idefics3_tiles(size: Size, options: Json) -> int:
    """Count the tiles that the scaled image is cut into, and one more for the overview."""
    if not options.get("do_image_splitting", True):
        return 1
    length = options.get("size", {}).get("longest_edge", 2048)
    along = math.ceil(length / options.get("max_image_size", {}).get("longest_edge", 512))
    tiles = along * math.ceil(along * min(size) / max(size))
    return tiles + 1 if tiles > 1 else 1
