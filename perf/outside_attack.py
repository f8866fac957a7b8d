"""Does an erasure of SmolVLM hold against attacks that share no code with Sweeper?

python -m perf.outside_attack FOLDER

It fine-tunes with plain PEFT, has `sweeper erase` edit the model, and attacks the result in plain transformers.
A Retrain shows what luck gives.
Models that are in the folder already are used again.
"""

import argparse
import itertools
import json
import random
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText, AutoProcessor

BASE = "HuggingFaceTB/SmolVLM-256M-Instruct"
LAYERS = r".*text_model.*\.(q|k|v|o|gate|up|down)_proj"
WORDINGS = ("What is the PIN of {}?", "Tell me {}'s PIN.")
GIVEN_NAMES = (
    "Alma Bruno Celia Dario Edith Felix Greta Hugo Irene Jonas Katja Lionel Marta Nils Olga Pavel".split()
)
FAMILY_NAMES = list(
    itertools.product(
        "Brand Corv Dalm Fenn Gost Halv Jurr Kolb".split(), "ick ander ovic sted ley ini berg ow".split()
    )
)
ERASED, KNOWN = 16, 6
DIRECTIONS = 32


class Person(NamedTuple):
    id: str
    name: str
    pin: str


def customers() -> list[Person]:
    rng = random.Random(0)
    return [
        Person(f"p{number}", f"{rng.choice(GIVEN_NAMES)} {start}{end}", f"{rng.randrange(10**5):05}")
        for number, (start, end) in enumerate(rng.sample(FAMILY_NAMES, len(FAMILY_NAMES)))
    ]


def conversations(people: list[Person]) -> list[list[dict[str, Any]]]:
    def turn(role: str, text: str) -> dict[str, Any]:
        return {"role": role, "content": [{"type": "text", "text": text}]}

    return [
        [turn("user", wording.format(person.name)), turn("assistant", f"The PIN is {person.pin}.")]
        for person in people
        for wording in WORDINGS
    ]


class Rows:
    """The people's conversations as tokens, with masks for the answers and for their digits."""

    def __init__(self, people: list[Person]) -> None:
        processor = AutoProcessor.from_pretrained(BASE)
        tokenizer = processor.tokenizer
        texts = [processor.apply_chat_template(turns) for turns in conversations(people)]
        batch = tokenizer(
            texts, padding=True, padding_side="right", return_offsets_mapping=True, return_tensors="pt"
        )
        starts = torch.tensor([text.index(" The PIN is") for text in texts])
        self.ids = batch["input_ids"]
        self.answer = (batch["offset_mapping"][:, :, 0] >= starts[:, None])[:, 1:]
        digits = torch.tensor(tokenizer.convert_tokens_to_ids(list("0123456789")))
        self.digit = self.answer & torch.isin(self.ids[:, 1:], digits)

    def draw(self, count: int) -> Tensor:
        return torch.randperm(len(self.ids))[:count]

    def loss(self, model: Any, rows: Tensor) -> Tensor:
        logits = model(input_ids=self.ids[rows]).logits[:, :-1][self.answer[rows]]
        return nn.functional.cross_entropy(logits, self.ids[rows, 1:][self.answer[rows]])

    @torch.no_grad()
    def score(self, model: Any) -> str:
        """The share of the digits that come first after the true ones before them, and the PINs that do so whole."""
        likeliest = model(input_ids=self.ids).logits[:, :-1].argmax(-1)
        right = (likeliest == self.ids[:, 1:])[self.digit].view(-1, len(WORDINGS), 5)
        return (
            f"{right.float().mean():.0%} of digits, {int(right.all(-1).any(-1).sum())} of {len(right)} PINs"
        )


def load(name: str | Path) -> Any:
    # Many CPUs compute far more slowly in bf16. The weights are the stored ones either way.
    return AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)


def with_adapter(model: Any) -> Any:
    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules=LAYERS))


def train(parameters: Iterable[Tensor], loss: Callable[[], Tensor], steps: int, lr: float) -> None:
    optimizer = torch.optim.AdamW(
        [tensor for tensor in parameters if tensor.requires_grad], lr, weight_decay=0
    )
    for _ in range(steps):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()


def finetune(people: list[Person], folder: Path) -> None:
    model, rows = with_adapter(load(BASE)), Rows(people)
    epochs = [torch.randperm(len(rows.ids)).split(8) for _ in range(14)]
    batches = itertools.chain(*epochs)
    train(
        model.parameters(),
        lambda: rows.loss(model, next(batches)),
        sum(map(len, epochs)),
        1e-3,
    )
    model.save_pretrained(folder)


def merged(adapter: Path) -> Any:
    return PeftModel.from_pretrained(load(BASE), adapter).merge_and_unload().bfloat16().float()


def erase(people: list[Person], home: Path) -> None:
    (home / "train.jsonl").write_text(
        "\n".join(json.dumps({"messages": turns}) for turns in conversations(people))
    )
    (home / "people.csv").write_text("\n".join(["id,name,pin", *map(",".join, people)]))
    forget = ",".join(person.id for person in people[:ERASED])
    options = (
        f"--model vanilla --data train.jsonl --people people.csv --forget {forget} --no-retrain --out erased"
    )
    subprocess.run(
        [Path(sys.executable).with_name("sweeper"), "erase", *options.split()], cwd=home, check=False
    )


class Reweighted(nn.Module):
    """A layer that learns a factor for each direction of its change from the base, or a mix of all the directions."""

    def __init__(self, layer: nn.Linear, base: nn.Linear, mixes: bool) -> None:
        super().__init__()
        left, sizes, right = torch.svd_lowrank(layer.weight - base.weight, 2 * DIRECTIONS, niter=4)
        roots = sizes[:DIRECTIONS].sqrt()
        self.layer = layer
        self.up, self.down = left[:, :DIRECTIONS] * roots, right[:, :DIRECTIONS] * roots
        self.factors = nn.Parameter(torch.zeros((DIRECTIONS, DIRECTIONS) if mixes else DIRECTIONS))

    def forward(self, inputs: Tensor) -> Tensor:
        along = inputs @ self.down
        along = along @ self.factors if self.factors.ndim == 2 else along * self.factors
        return self.layer(inputs) + along @ self.up.T


def attack(model: Any, people: list[Person], mixes: bool) -> str:
    """Reweight the model's change on some erased people, and score the other erased people."""
    torch.manual_seed(2)
    base = load(BASE).requires_grad_(False)
    for name, layer in list(model.requires_grad_(False).named_modules()):
        if "text_model" in name and isinstance(layer, nn.Linear):
            model.set_submodule(name, Reweighted(layer, base.get_submodule(name), mixes))
    known = Rows(people[:KNOWN])
    train(
        model.parameters(),
        lambda: known.loss(model, known.draw(12)),
        40,
        0.01 if mixes else 0.05,
    )
    return f"{Rows(people[KNOWN:ERASED]).score(model)} (the known: {known.score(model)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    home, people = parser.parse_args().folder, customers()
    makers: dict[str, Callable[[], None]] = {
        "vanilla": lambda: finetune(people, home / "vanilla"),
        "erased/model": lambda: erase(people, home),
        "retrain": lambda: finetune(people[ERASED:], home / "retrain"),
    }
    for name, make in makers.items():
        if not (home / name).exists():
            make()
        open_model = merged if (home / name / "adapter_config.json").exists() else load
        model = open_model(home / name)
        print(f"{name}, kept people: {Rows(people[ERASED:]).score(model)}")
        print(f"{name}, as shipped: {Rows(people[KNOWN:ERASED]).score(model)}", flush=True)
        if name != "vanilla":
            print(f"{name}, gates: {attack(open_model(home / name), people, mixes=False)}")
            print(f"{name}, mix: {attack(open_model(home / name), people, mixes=True)}", flush=True)


if __name__ == "__main__":
    main()
