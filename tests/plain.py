"""The plain transformers and PEFT computations that the fast path has to equal."""

import re
from functools import cache

import torch
import transformers
from peft import PeftModel

from trainables.data.pictures import IMAGE

BEST_DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"


class Plain:
    def __init__(self, folder, adapters=(), dtype="auto", device="cpu"):
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.network = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).eval()
        self.network.to(device)
        self._inputs = cache(self.inputs)  # the processor takes longer than these small networks
        for adapter in adapters:
            self.network = PeftModel.from_pretrained(self.network, adapter).merge_and_unload()

    def inputs(self, example, with_answer):
        images = [{"type": "image", "image": picture.load()} for picture in example.pictures]
        unplaced = len(images) - example.input_text.count(IMAGE)
        messages = []
        for role, text in [*example.history, ("user", IMAGE * unplaced + example.prompt)]:
            pieces = filter(None, re.split(f"({IMAGE})", text))
            content = [
                images.pop(0) if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces
            ]
            messages.append({"role": role, "content": content})
        if with_answer:
            messages.append({"role": "assistant", "content": [{"type": "text", "text": example.answer}]})
        return self.processor.apply_chat_template(
            messages,
            add_generation_prompt=not with_answer,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(self.network.device)

    @torch.no_grad()
    def answer(self, example):
        """Return the answer's tokens up to its end token, and the log-probabilities that predict them."""
        start = self._inputs(example, with_answer=False)["input_ids"].shape[1]
        inputs = self._inputs(example, with_answer=True)
        ids = inputs["input_ids"][0]
        added = self.processor.tokenizer.added_tokens_decoder
        stop = 1 + next(i for i in range(start, len(ids)) if int(ids[i]) in added)
        return ids[start:stop], self.network(**inputs).logits[0, start - 1 : stop - 1].float().log_softmax(-1)

    def log_probs(self, examples):
        return torch.cat([self.answer(example)[1] for example in examples])

    @torch.no_grad()
    def block_output(self, example, block):
        """Return a decoder block's output at the positions that predict the answer."""
        start = self._inputs(example, with_answer=False)["input_ids"].shape[1] - 1
        states = self.network(
            **self._inputs(example, with_answer=True), output_hidden_states=True
        ).hidden_states
        return states[block + 1][0, start : start + len(self.answer(example)[0])]

    def generate(self, example, max_new_tokens, stops):
        inputs = self._inputs(example, with_answer=False)
        output = self.network.generate(
            **inputs, max_new_tokens=max_new_tokens, do_sample=False, eos_token_id=stops
        )
        return self.processor.decode(
            output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        ).strip()


def kl(teacher, student, temperature=1.0):
    """Return KL(teacher ‖ student) at each position, by torch's distributions."""
    p, q = (torch.distributions.Categorical(logits=x / temperature) for x in (teacher, student))
    return torch.distributions.kl_divergence(p, q)
