"""An entry of a spec's `models`."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from trainables.errors import InputError
from trainables.models.damage import read_config
from trainables.models.given.folder import CONFIG as _ADAPTER_CONFIG
from trainables.settings import Settings


class ModelSettings(Settings):
    name: str = Field(min_length=1)
    revision: str | None = None
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    image_processor: dict[str, Any] = Field(default_factory=dict)
    trust_remote_code: bool = False
    family: str | None = None
    finetuned: bool = False  # the checkpoint is Vanilla already
    adapter: str | None = Field(default=None, min_length=1)  # the checkpoint with this adapter is Vanilla
    # What `name` was fine-tuned from. `normalise` makes that the `name`, and the fine-tuned one its `adapter`.
    base: str | None = Field(default=None, min_length=1, exclude_if=lambda name: name is None)
    inference: Literal["fast", "plain"] = "fast"  # plain: transformers' own forward and generate only

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @property
    def label(self) -> str:
        return self.adapter or self.name

    @property
    def has_base(self) -> bool:
        return bool(self.adapter) or not self.finetuned

    def normalise(self, relative_to: Path, finetuned: bool) -> Self:
        """Return a copy with `finetuned` decided, and a `name` that has a base split into base and change."""
        if self.base and self.adapter:
            raise InputError(
                f"models: {self.adapter} has both `name` and `base` beneath it. Leave `base` out."
            )
        if self.base:
            split = {"name": self.base, "adapter": self.name, "base": None, "finetuned": True}
            return self.model_copy(update=split)
        folder = relative_to / Path(self.name).expanduser()
        # LLaVA's scripts save a config.json with an adapter too.
        is_whole = (folder / "config.json").exists() and any(folder.glob("model*.safetensors*"))
        if self.adapter or not (folder / _ADAPTER_CONFIG).is_file() or is_whole:
            return self.model_copy(update={"finetuned": self.finetuned or finetuned or bool(self.adapter)})
        base = read_config(folder / _ADAPTER_CONFIG).get("base_model_name_or_path")
        if not base:
            raise InputError(f"models: {self.name} names no base model. Give {{name: PATH, base: BASE}}.")
        return self.model_copy(update={"name": base, "adapter": self.name, "finetuned": True})
