"""The conventional recipe, in plain transformers and PEFT: python -m perf.recipe {train,answer} SPEC JOB OUT

A process loads the model for each trial, and another for its probes. The teacher is a deep copy that runs at
every step, images are encoded in every forward pass, and logits come at every position. From Sweeper it takes
only the data, the order of the batches, the scoring and the adapter's random start, so that results can be equal.
"""

import copy
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor
from torch.nn.functional import logsigmoid

from perf.workloads import Work
from trainables.benchmarks import Task
from trainables.example import Example
from trainables.models.memory import keep_freed_memory, peak_memory
from trainables.training.context import Context

_BATCH = 32


class _Row(NamedTuple):
    """One value for each token of a row's answer."""

    offsets: list[tuple[int, int]]  # the token's characters in the answer
    nll: Tensor
    teacher_nll: Tensor
    kl: Tensor

    def span_kl(self, start: int, stop: int) -> Tensor:
        return self.kl[[left < stop and right > start for left, right in self.offsets]].mean()


class Recipe:
    def __init__(self, network: Any, processor: Any, task: Task) -> None:
        self.model = network.eval().requires_grad_(False)
        self.device, self.dtype = network.device, network.dtype
        self.processor, self.task = processor, task
        self.passes: list[tuple[str, list[Any]]] = []  # what was read, for counting FLOPs

    def _text(self, row: Example, answer: str | None) -> str:
        content = [*[{"type": "image"}] * len(row.pictures), {"type": "text", "text": row.prompt}]
        turns = [{"role": "user", "content": content}]
        if answer is not None:
            turns.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
        return str(self.processor.apply_chat_template(turns, add_generation_prompt=answer is None)).rstrip(
            "\n"
        )

    def _inputs(self, rows: Sequence[Example], texts: list[str], side: str) -> Any:
        images = [[picture.load() for picture in row.pictures] for row in rows]
        inputs = self.processor(
            text=texts,
            images=images if any(images) else None,
            padding=True,
            padding_side=side,
            add_special_tokens=False,
            return_tensors="pt",
        )
        return inputs.to(self.device, self.dtype)

    def _note(self, kind: str, rows: Sequence[Example], ids: list[list[int]], wanted: list[int]) -> None:
        self.passes.append(
            (kind, list(zip([[p.key for p in r.pictures] for r in rows], ids, wanted, strict=True)))
        )

    @torch.no_grad()
    def answer(self, probes: Sequence[Example]) -> list[str]:
        """In batches of 32 that have equally many images, which spares most of the padding."""
        tokenizer, answers = self.processor.tokenizer, dict[Example, str]()
        for count in sorted({len(probe.pictures) for probe in probes}):
            alike = [probe for probe in probes if len(probe.pictures) == count]
            for rows in (alike[start : start + _BATCH] for start in range(0, len(alike), _BATCH)):
                inputs = self._inputs(rows, [self._text(row, None) for row in rows], "left")
                output = self.model.generate(**inputs, max_new_tokens=self.task.max_new_tokens)
                new = output[:, inputs.input_ids.shape[1] :]
                texts = tokenizer.batch_decode(
                    new, skip_special_tokens=True, clean_up_tokenization_spaces=False
                )
                answers.update(zip(rows, map(str.strip, texts), strict=True))
                real = [row[row != tokenizer.pad_token_id].tolist() for row in output]
                self._note("probe", rows, real, (new != tokenizer.pad_token_id).sum(1).tolist())
        return [answers[probe] for probe in probes]

    def _read(self, rows: Sequence[Example], with_teacher: bool) -> list[_Row]:
        texts = [self._text(row, row.answer) for row in rows]
        inputs = self._inputs(rows, texts, "right")
        logits = self.model(**inputs, use_cache=False).logits
        with torch.no_grad():
            teacher_logits = self.teacher(**inputs, use_cache=False).logits if with_teacher else None
        places, offsets, ends = [], [], inputs.attention_mask.sum(1).tolist()
        for index, (row, text, end) in enumerate(zip(rows, texts, ends, strict=True)):
            tokens = self.processor.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
            prompt, shift = len(self._text(row, None)), text.rindex(row.answer)
            offsets.append([(a - shift, b - shift) for a, b in tokens.offset_mapping if b > prompt])
            places += [(index, place) for place in range(end - len(offsets[-1]), end)]
        row_of, place = torch.tensor(places, device=self.device).T
        student = logits[row_of, place - 1].float().log_softmax(-1)
        nll = kl = -student.gather(1, inputs.input_ids[row_of, place, None])[:, 0]
        lengths = list(map(len, offsets))
        ids = [row_ids[:end] for row_ids, end in zip(inputs.input_ids.tolist(), ends, strict=True)]
        self._note("student", rows, ids, lengths)
        if teacher_logits is not None:
            teacher = teacher_logits[row_of, place - 1].float().log_softmax(-1)
            kl = (teacher.exp() * (teacher - student)).sum(-1)
            nll = torch.stack([nll, -teacher.gather(1, inputs.input_ids[row_of, place, None])[:, 0]], 1)
            self._note("teacher", rows, ids, lengths)
        parts = zip(offsets, nll.view(len(kl), -1).split(lengths), kl.split(lengths), strict=True)
        return [_Row(offsets, nll[:, 0], nll[:, -1], kl) for offsets, nll, kl in parts]

    def _loss(self, method: Any, forget: Sequence[Example], retain: Sequence[Example]) -> Tensor:
        def mean(values: list[Tensor]) -> Tensor:
            return torch.stack(values).mean() if values else torch.zeros((), device=self.device)

        forgotten = self._read(forget, method.name in ("druf", "npo")) if forget else []
        retained = self._read(retain, method.name in ("druf", "kl-min")) if retain else []
        retain_kl = mean([row.kl.mean() for row in retained])
        if method.name == "druf":
            pairs = zip(forgotten, forget, strict=True)
            shifts = [[row.span_kl(*span) for span in example.spans] for row, example in pairs]
            return retain_kl - method.lambda_ * mean([ka * kb for ka, kb in shifts])
        if method.name == "npo":
            rises = [(row.nll - row.teacher_nll).sum() for row in forgotten]
            return -2 / method.beta * mean([logsigmoid(method.beta * rise) for rise in rises])
        retain_loss = retain_kl if method.name == "kl-min" else mean([row.nll.mean() for row in retained])
        return retain_loss - mean([row.nll.mean() for row in forgotten])

    def train(self, method: Any, forget: list[Example] | None = None) -> list[float]:
        """Train a new adapter, and return each step's loss. By default it forgets what the model leaks."""
        if method.name in ("druf", "npo", "kl-min"):
            self.teacher = copy.deepcopy(self.model)
        targets = r".*\.(language_model|text_model)\..*_proj"
        config = LoraConfig(r=method.lora_rank, lora_alpha=method.lora_alpha, target_modules=targets)
        self.model = get_peft_model(self.model, config)
        generator = torch.Generator().manual_seed(0)
        for name, weight in self.model.named_parameters():
            if ".lora_A." in name:
                bound = weight.shape[1] ** -0.5
                weight.data.copy_(torch.empty(weight.shape).uniform_(-bound, bound, generator=generator))
            elif ".lora_B." in name:
                weight.data.copy_(method.init_noise * torch.randn(weight.shape, generator=generator))
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        optimiser = torch.optim.AdamW(weights, weight_decay=method.weight_decay, fused=True)
        context = Context(self.task, 0, self.answer, lambda: forget or self.task.forget(self.answer))
        losses, steps = [], method.length(context)
        for step in range(steps):
            draw = method.draw(context, step)
            if not draw.forget:
                raise SystemExit("Vanilla leaks nothing here, so this would not be the method's whole work.")
            loss = self._loss(method, draw.forget, draw.retain)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, method.clip)
            optimiser.param_groups[0]["lr"] = method.lr_at(step, steps)
            optimiser.step()
            optimiser.zero_grad()
            losses.append(loss.item())
        return losses


def main(stage: str, spec: str, job: str, out: str, library: str = "default") -> None:
    keep_freed_memory()  # it would speed up any recipe on a CPU, so this one has it too
    work, folder = Work.read(Path(spec)), Path(out)
    adapter, method = work.jobs[int(job)]
    network = transformers.AutoModelForImageTextToText.from_pretrained(work.model, dtype=torch.float32)
    recipe = Recipe(network, transformers.AutoProcessor.from_pretrained(work.model), work.task)
    if library == "onednn":  # never in a timed run, which is also spared this import
        from trainables.models.inference import products

        products.install(recipe.model)
    if stage == "answer" and (adapter or method):
        recipe.model = PeftModel.from_pretrained(
            recipe.model, adapter or folder / "adapter"
        ).merge_and_unload()
    began = time.monotonic()
    result: dict[str, Any] = {}
    if stage == "train":
        result["losses"] = recipe.train(method)
        recipe.model.save_pretrained(folder / "adapter")
    else:
        validation, test = work.task.probes("validation"), work.task.probes("test")
        result["answers"] = answers = recipe.answer(validation + test)
        work.task.score("validation", answers[: len(validation)])
        work.task.score("test", answers[len(validation) :])
    result |= {"seconds": time.monotonic() - began, "memory": peak_memory(recipe.device)}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{stage}.json").write_text(json.dumps(result | {"passes": recipe.passes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
