"""xGen-MM v1.5 (BLIP-3), on the port in `trainables.models.xgen_mm`. The checkpoint's own code never runs."""

from pathlib import Path
from typing import Any

from trainables.errors import InputError
from trainables.models.damage import read_config
from trainables.models.families import Family

MODEL_TYPES = ("xgenmm", "blip_3")
IMAGE_SETTINGS = "preprocessor_config.json"
_TOWER = "siglip-so400m-patch14-384"
_OPEN_CLIP_SIZE = [378, 378]


def check_release(folder: Path, name: str, family: str | None) -> None:
    """Refuse the releases that are not ported. Their config.json need not differ from that of one which is."""
    config = read_config(folder / "config.json")
    images = read_config(folder / IMAGE_SETTINGS) if (folder / IMAGE_SETTINGS).exists() else {}
    vision = config.get("vision_encoder_config") or {}
    has_siglip = _TOWER in vision.get("model_name", _TOWER) and images.get("size") != _OPEN_CLIP_SIZE
    tiles = vision.get("image_aspect_ratio") == "anyres" and vision.get("anyres_patch_sampling")
    if config["model_type"] != "xgenmm" or not has_siglip:
        cause = "without v1.5's SigLIP tower, as v1 is"
    elif not (tiles and images.get("grids", True)):
        cause = "that does not cut images into tiles, as the base release is"
    elif family not in (None, XGenMM.name):
        raise InputError(
            f"The model '{name}' is an xGen-MM, which '{family}' cannot run. Leave `family` out."
        )
    else:
        return
    raise InputError(
        f"The model '{name}' is an xGen-MM (BLIP-3) {cause}. Its own code needs transformers 4, and only "
        "the instruct releases of v1.5 are ported. Use one of those, or add a family under `plugins`."
    )


def how_to_load(merged: bool) -> str:
    """Return the paragraph of an export's README."""
    model = "this folder" if merged else "the base model, and then with PEFT this adapter,"
    return (
        f"Load {model} as xGen-MM's own model card says: on transformers 4.41, with `trust_remote_code=True` "
        "and `update_special_tokens`. Use that card's system prompt, `image_aspect_ratio='anyres'`, "
        "and `<|end|>` to end an answer. Sweeper ran its own port of the network, and not that code."
    )


def missing_code(folder: Path) -> list[str]:
    """Return the files of code that a checkpoint's settings name, and that its folder lacks."""
    maps = [read_config(folder / name).get("auto_map", {}) for name in ("config.json", IMAGE_SETTINGS)]
    # A name with "--" refers to code on the hub.
    modules = {name.partition(".")[0] for names in maps for name in names.values() if "--" not in name}
    return sorted(f"{module}.py" for module in modules if not (folder / f"{module}.py").exists())


class XGenMM(Family):
    name = "xgen_mm"  # not its `model_type`, which v1 shares, and which is left to a plugin
    packs = True
    language_model = "vlm.lang_model.model"
    vision_tower = "vlm.vision_encoder.encoder"  # without the pooling head, which is never run
    projector = "vlm.vision_tokenizer"

    def __init__(self, network: Any, processor: Any) -> None:
        super().__init__(network, processor)
        images, side = processor.image_processor, network.config.vision_config.image_size
        is_tiled = images.grids and all(
            length > 0 and length % side == 0 for g in images.grids for length in g
        )
        if list(images.size) != [side, side] or not is_tiled:
            raise InputError(
                f"xGen-MM's image_processor needs the `size` [{side}, {side}], and `grids` of its multiples."
            )

    @classmethod
    def register(cls) -> None:
        from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

        from trainables.models.xgen_mm.network import XGenMMConfig, XGenMMModelForConditionalGeneration
        from trainables.models.xgen_mm.processor import XGenMMProcessor

        AutoConfig.register(XGenMMConfig.model_type, XGenMMConfig, exist_ok=True)
        AutoModelForImageTextToText.register(XGenMMConfig, XGenMMModelForConditionalGeneration, exist_ok=True)
        AutoProcessor.register(XGenMMConfig, XGenMMProcessor, exist_ok=True)

    @classmethod
    def load(cls, folder: Path, dtype: Any, trust_remote_code: bool) -> tuple[Any, Any]:
        from trainables.models.xgen_mm.network import XGenMMModelForConditionalGeneration
        from trainables.models.xgen_mm.processor import XGenMMProcessor

        cls.register()
        processor = XGenMMProcessor.from_pretrained(folder)
        network, found = XGenMMModelForConditionalGeneration.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, output_loading_info=True, ignore_mismatched_sizes=True
        )
        # A tensor that the port has no place for belongs to a variant, which would answer otherwise.
        faults = {"missing": found["missing_keys"], "unknown": found["unexpected_keys"]}
        faults["of another shape"] = [name for name, *_ in found["mismatched_keys"]]
        listed = [f"{len(names)} {kind}, such as {min(names)}" for kind, names in faults.items() if names]
        if listed:
            raise InputError(f"The tensors in {folder} are not those of xGen-MM v1.5: {'; '.join(listed)}.")
        if processor.tokenizer.convert_tokens_to_ids(processor.image_token) != network.config.image_token_id:
            raise InputError(
                f"The tokenizer in {folder} does not have the {network.config.image_token_id} tokens "
                "that initial_tokenizer_len in its config.json says."
            )
        return network, processor
