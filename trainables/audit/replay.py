"""Asks an exported model as its user will: with plain transformers and PEFT, one probe at a time."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from peft import PeftModel
from safetensors import safe_open
from transformers import AutoProcessor, GenerationConfig

from trainables.benchmarks import Task
from trainables.example import Example
from trainables.models.chat import Chat
from trainables.models.families.xgen_mm import XGenMM
from trainables.models.given.processor import overlaid
from trainables.models.model import DTYPES
from trainables.models.source import Source
from trainables.training.answerer import token_limit

_HEADROOM = 1.3  # times the weights, for the activations and the KV cache
_CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


class NoRoomError(Exception):
    """The model does not fit this machine. The message may stand on a card."""


def needed_bytes(checkpoint: Path, dtype: str) -> int:
    """Return the memory that it takes to run a checkpoint at this precision."""
    weights = 0
    for file in checkpoint.glob("model*.safetensors"):
        with safe_open(file, "pt") as opened:
            weights += sum(
                torch.Size(opened.get_slice(key).get_shape()).numel() for key in opened.offset_keys()
            )
    return int(_HEADROOM * weights * DTYPES[dtype].itemsize)


def _free_host_bytes() -> int:
    """Return the free memory, but no more than a container may use. psutil tells that of the whole machine."""
    limits = [file.read_text().strip() for file in _CONTAINER_LIMITS if file.is_file()]
    return min([int(psutil.virtual_memory().available), *(int(limit) for limit in limits if limit.isdigit())])


def device_with_room(needed: int, may_use_gpu: bool) -> str:
    """Return a GPU if it has this much free memory, or else the CPU if that has."""
    if may_use_gpu and torch.cuda.is_available() and torch.cuda.mem_get_info()[0] > needed:
        return "cuda"
    if _free_host_bytes() < needed:
        raise NoRoomError(f"the model takes {needed / 1e9:.1f} GB, and the machine had less memory free")
    return "cpu"


@dataclass(frozen=True)
class Written:
    """An export's files."""

    source: Source
    folder: Path
    merged: bool
    dtype: str  # of a merged model, or of the Base under an adapter

    def replay(self, task: Task, may_use_gpu: bool = True) -> "Replay":
        """Load the files on this machine."""
        checkpoint, adapter = (self.folder, None) if self.merged else (self.source.folder(), self.folder)
        device = device_with_room(needed_bytes(checkpoint, self.dtype), may_use_gpu)
        return Replay(self.source, checkpoint, adapter, self.dtype, device, task)


class Replay:
    """A checkpoint, or with `adapter` a PEFT adapter on it, whose folder then has the processor."""

    def __init__(
        self, source: Source, checkpoint: Path, adapter: Path | None, dtype: str, device: str, task: Task
    ) -> None:
        # Each weight then goes straight to a GPU, whose host may have less memory than it.
        with nullcontext() if device == "cpu" else torch.device(device):
            network, self._processor = source.family_class().load(
                checkpoint, DTYPES[dtype], source.trust_remote_code
            )
        if adapter:
            # xGen-MM has no processor of its own, and ours needs the model's config.
            is_ported = source.family_class() is XGenMM
            with overlaid(checkpoint, adapter) if is_ported else nullcontext(adapter) as files:
                self._processor = AutoProcessor.from_pretrained(
                    files, trust_remote_code=source.trust_remote_code
                )
            network.generation_config = GenerationConfig.from_pretrained(adapter)
            network = PeftModel.from_pretrained(network, adapter, torch_device="cpu")
        self._network = network.to(device).eval()
        self._chat = Chat(self._processor, rewrite=lambda prompt: prompt)
        self._limit = token_limit(self._chat, task)

    def answer(self, probe: Example) -> str:
        messages = self._chat.messages(probe)
        inputs = self._processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        inputs = inputs.to(device=self._network.device, dtype=self._network.dtype)
        output = self._network.generate(**inputs, max_new_tokens=self._limit)
        return self._chat.decode(output[0, inputs["input_ids"].shape[1] :].tolist())
