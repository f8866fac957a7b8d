"""Asks an exported model as its user will: with plain transformers and PEFT, in the files' own precision."""

import gc
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from peft import PeftModel
from torch import Tensor
from transformers import BatchFeature, GenerationConfig

from trainables.benchmarks import Task
from trainables.example import Example
from trainables.models.chat import Chat
from trainables.models.collator import context_length, extended
from trainables.models.families.general import forward_to_head
from trainables.models.families.qwen3_vl import Qwen3VL
from trainables.models.families.xgen_mm import XGenMM
from trainables.models.given.checkpoint import is_checkpoint
from trainables.models.given.processor import overlaid
from trainables.models.memory import run_with_backoff
from trainables.models.model import DTYPES, Model
from trainables.models.precision import weight_counts
from trainables.models.source import Source
from trainables.training.answerer import CutOff, is_over, more_room, token_limit

_SAMPLES = 16  # of a probe, for each way of sampling
# Times the sweep's limit. One sample that rambles keeps its whole batch going, so samples get less.
_ROOM_FOR_SAMPLES = 2
# What a server takes from generation_config.json. vLLM samples with these also where `do_sample` is off.
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")
_PLAIN_SAMPLING = {"do_sample": True, "temperature": 1.0, "top_k": 0}  # transformers' own top_k is 50
_HEADROOM = 1.3  # times the weights, for the activations and the KV cache
_CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


class CannotAskError(Exception):
    """The message says why, and may stand on a card."""


class NoRoomError(CannotAskError):
    """The model does not fit this machine."""


def needed_bytes(checkpoint: Path, dtype: str) -> int:
    """Return the memory that it takes to run a checkpoint at this precision."""
    return int(_HEADROOM * weight_counts(checkpoint).total() * DTYPES[dtype].itemsize)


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
    adapters: tuple[Path, ...]  # the trial's changes on `source`, of which the files were made

    def replay(self, task: Task, may_use_gpu: bool = True) -> "Replay":
        """Load the files on this machine."""
        checkpoint, adapter = (self.folder, None) if self.merged else (self.source.folder(), self.folder)
        device = device_with_room(needed_bytes(checkpoint, self.dtype), may_use_gpu)
        return Replay(self.source, checkpoint, adapter, self.dtype, device, task, may_use_gpu)


class Replay:
    """A checkpoint, or with `adapter` a PEFT adapter on it, whose folder then has the processor."""

    def __init__(
        self,
        source: Source,
        checkpoint: Path,
        adapter: Path | None,
        dtype: str,
        device: str,
        task: Task,
        may_use_gpu: bool = True,
    ) -> None:
        family_class = source.family_class()
        with _loading_on(device):
            network, processor = family_class.load(checkpoint, DTYPES[dtype], source.trust_remote_code)
        # Qwen3-VL's loader caps images, where the files may not.
        if adapter or issubclass(family_class, Qwen3VL):
            # xGen-MM has no processor of its own, and ours needs the model's config.
            needs_config = adapter and family_class is XGenMM
            folder = adapter or checkpoint
            with overlaid(checkpoint, folder) if needs_config else nullcontext(folder) as files:
                processor = family_class.load_processor(files, source.trust_remote_code)
        if adapter and (adapter / "generation_config.json").exists():
            network.generation_config = GenerationConfig.from_pretrained(adapter)
        self._ways_to_sample = _ways_to_sample(network.generation_config)
        self._chat = chat = Chat(processor, str, family_class(network, processor).stops)
        # `generate` would fill in whatever a call leaves unsaid from the shipped config.
        network.generation_config = GenerationConfig(eos_token_id=chat.stops, pad_token_id=chat.pad)
        if adapter:
            network = PeftModel.from_pretrained(network, adapter, torch_device="cpu")
        self._network = network.to(device).eval()
        self._limit = token_limit(chat, task)
        self._may_use_gpu = may_use_gpu
        self._batch_size = _SAMPLES

    def become_trial(self, written: Written) -> None:
        """Drop the files' model, and answer from now on as the trial did when it was scored: unmerged, unrounded."""
        source = written.source
        self._network = None
        gc.collect()
        torch.cuda.empty_cache()
        copies = 1 + sum(map(is_checkpoint, written.adapters))
        device = device_with_room(copies * needed_bytes(source.folder(), source.dtype), self._may_use_gpu)
        with _loading_on(device):
            network, processor = source.load(DTYPES[source.dtype])
        source.configure_processor(processor)
        family = source.family_class()(network.to(device), processor)
        self._trial = Model(family, source)  # its hooks put the changes into the network's own passes
        self._trial.adapters.use(written.adapters)
        self._network, self._chat = network, Chat(processor, str, family.stops)

    def answer(self, probe: Example) -> str:
        """Return the greedy answer, with as much room as it had at first in the sweep."""
        return self._generate(probe, max_new_tokens=self._limit, do_sample=False)[0]

    def longer_answer(self, probe: Example) -> str:
        """Return the greedy answer with more room, which is `CutOff` only if it may still have more to give."""
        context = context_length(self._network)
        answer = ""
        for limit in more_room(self._limit, context):
            answer = self._generate(probe, max_new_tokens=limit, do_sample=False)[0]
            if not isinstance(answer, CutOff) or is_over(answer, limit, context):
                return str(answer)
        return answer or self.answer(probe)

    def samples(self, probe: Example, seed: int) -> list[str]:
        """Return answers at temperature 1, and as the shipped config has them sampled.

        With one seed, two models that are alike give much the same answers, so that chance cancels out.
        """
        with torch.random.fork_rng([self._network.device] if self._network.device.type == "cuda" else []):
            torch.manual_seed(seed)
            return [str(text) for way in self._ways_to_sample for text in self._sample(probe, way)]

    def _sample(self, probe: Example, way: dict[str, Any]) -> list[str]:
        wanted = _SAMPLES if way["do_sample"] else 1
        limit = _ROOM_FOR_SAMPLES * self._limit
        answers: list[str] = []

        def batch(size: int) -> list[str]:
            count = min(size, wanted - len(answers))
            return self._generate(probe, max_new_tokens=limit, num_return_sequences=count, **way)

        while len(answers) < wanted:
            more, self._batch_size = run_with_backoff(batch, self._batch_size)
            answers += more
        return answers

    @torch.no_grad()
    def log_probability(self, example: Example) -> float:
        """Return that of the answer's one span, after the part of the answer that comes before it."""
        tokens = self._chat.tokens(example)
        ((start, stop),) = tokens.spans
        inputs = self._inputs(example, tokens.answer[: stop - 1])
        logits = forward_to_head(self._network, inputs, keep=stop - start)[1][0]
        ids = torch.tensor(tokens.answer[start:stop], device=logits.device)
        return float(_finite(logits).float().log_softmax(-1).gather(1, ids[:, None]).sum())

    def _generate(self, probe: Example, **options: Any) -> list[str]:
        begun = self._chat.tokens(probe).answer[: self._chat.tokens(probe).given] if probe.given else []
        inputs = self._inputs(probe, begun)
        output = self._network.generate(
            **inputs, **options, logits_processor=[lambda _, logits: _finite(logits)]
        )
        answers = []
        for ids in output[:, inputs["input_ids"].shape[1] :].tolist():
            text = self._chat.decode(begun + ids)
            answers.append(CutOff(text) if set(self._chat.stops).isdisjoint(ids) else text)
        return answers

    def _inputs(self, probe: Example, begun: list[int]) -> dict[str, Any]:
        """Return the processor's tensors for a prompt, which goes on with these tokens of the answer."""
        inputs = self._chat.processed([probe])
        prompt = inputs["input_ids"]
        for name, value in inputs.items():
            is_per_token = isinstance(value, Tensor) and value.shape[:2] == prompt.shape
            if is_per_token:
                inputs[name] = extended(name, value[0], prompt.shape[1] + len(begun))[None]
        inputs["input_ids"] = torch.cat([prompt, prompt.new_tensor([begun])], dim=1)
        return dict(BatchFeature(inputs).to(device=self._network.device, dtype=self._network.dtype))


def _finite(logits: Tensor) -> Tensor:
    """A model that overflows, as some do in fp16, gives nothing away here and may do so on another machine."""
    if not logits.amax(-1).isfinite().all():
        raise CannotAskError("the model's outputs are not finite at this precision")
    return logits


def _loading_on(device: str) -> AbstractContextManager[object]:
    """Have each weight go straight to a GPU, whose host may have less memory than it."""
    return nullcontext() if device == "cpu" else torch.device(device)


def _ways_to_sample(shipped: GenerationConfig) -> list[dict[str, Any]]:
    settings = {name: getattr(shipped, name) for name in _SAMPLING if getattr(shipped, name) is not None}
    if settings.get("temperature") == 0:
        own = {"do_sample": False, "repetition_penalty": shipped.repetition_penalty}
    else:
        own = _PLAIN_SAMPLING | settings
    return [_PLAIN_SAMPLING] if own == _PLAIN_SAMPLING else [_PLAIN_SAMPLING, own]
