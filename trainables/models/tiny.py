"""The built-in `tiny-llava`: transformers' LLaVA at a third of a million parameters, taught to read."""

import random
import string
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from trainables.data import drawing
from trainables.data.extraction import extraction_answer, extraction_prompt
from trainables.data.pictures import shrunk
from trainables.data.synth_documents import FIELDS, random_date, random_number
from trainables.keys import rng_for

_SPECIAL = ["<pad>", "<s>", "</s>", "<image>", "<reply>"]
# Whole pieces for the fixed wording keep sequences short. Values are always spelt by character.
_PIECES = [
    "Extract as JSON: ",
    '"}',
    *(form.format(name) for name in FIELDS for form in ("{}, ", "{}.", '{{"{}": "', '", "{}": "')),
]
_CHAT_TEMPLATE = (
    "<s>{% for message in messages %}{% if message.role == 'assistant' %}<reply>{% endif %}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% if message.role == 'assistant' %}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<reply>{% endif %}"
)
_STEPS, _BATCH, _LR = 700, 24, 2e-3
# Once it can read, Base learns what a large model has learnt: that faces and blanks alike say nothing
# about a document's fields, and to fall back on its prior for them. Earlier, this would stall reading.
_READING_STEPS, _UNREADABLE_SHARE, _LIKENESS_WEIGHT = 300, 0.25, 0.1
_BLANK = Image.new("RGB", (drawing.SIDE, drawing.SIDE), "white")


def byte_tokenizer(pieces: list[str], special: list[str]) -> Tokenizer:
    """Spells any text by bytes, except for `pieces`."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [to_bytes.pre_tokenize_str(piece)[0][0] for piece in pieces]
    vocabulary = dict.fromkeys([*special, *sorted(to_bytes.alphabet()), *words], -1.0)
    tokenizer = Tokenizer(models.Unigram(list(vocabulary.items()), unk_id=0))
    tokenizer.pre_tokenizer, tokenizer.decoder = to_bytes, decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return tokenizer


def untrained(pieces: list[str] = _PIECES) -> tuple[Any, Any]:
    """The network with seeded random weights, and its processor."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(pieces, _SPECIAL),
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
    )
    image_processor = transformers.CLIPImageProcessor(
        size={"height": drawing.SIDE, "width": drawing.SIDE},
        resample=Image.Resampling.NEAREST,
        do_center_crop=False,
        image_mean=[1.0] * 3,
        image_std=[0.5] * 3,
    )
    processor = transformers.LlavaProcessor(
        image_processor,
        tokenizer,
        patch_size=drawing.CELL,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_CHAT_TEMPLATE,
    )
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=1,
            num_attention_heads=2,
            image_size=drawing.SIDE,
            patch_size=drawing.CELL,
        ),
        text_config=transformers.LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=96,
            intermediate_size=192,
            num_hidden_layers=2,
            num_attention_heads=4,
            max_position_embeddings=512,
            initializer_range=0.1,
            pad_token_id=tokenizer.pad_token_id,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
        ),
        image_token_id=processor.image_token_id,
        image_seq_length=drawing.COLUMNS**2,
        vision_feature_layer=-1,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = transformers.LlavaForConditionalGeneration(config)
        # These deviations, and the language model's, are far above the defaults, at which reading stalls.
        for name, weight in network.named_parameters():
            if "position_embedding" in name:
                torch.nn.init.normal_(weight, std=1.0)
            elif "patch_embedding" in name:
                torch.nn.init.normal_(weight, std=0.05)
    return network, processor


def _lesson(rng: random.Random, unreadable_share: float) -> tuple[Image.Image, str]:
    """A card of random letters that is shown once, so Base can learn no one."""
    names = ["".join(rng.choices(string.ascii_uppercase, k=rng.randint(4, 6))) for _ in range(2)]
    values = [*names, random_number(rng), random_date(rng)]
    face = drawing.portrait(rng)
    image = drawing.card(values, face, rng)
    if rng.random() < unreadable_share:
        image = rng.choice([drawing.enlarged(face, 3), shrunk(image, rng.uniform(0.1, 0.5)), _BLANK])
    return image, extraction_answer(dict(zip(FIELDS, values, strict=True)))[0]


def _pixels(images: Sequence[Image.Image]) -> torch.Tensor:
    """What the processor gives for images of the right size, many times faster."""
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2) / 127.5 - 2


def _unlikeness(network: Any, rng: random.Random) -> torch.Tensor:
    """How far the features of some faces lie from those of a blank."""
    faces = [drawing.enlarged(drawing.portrait(rng), 3) for _ in range(3)]
    features = torch.stack(
        network.model.get_image_features(_pixels([_BLANK, *faces]), return_dict=True).pooler_output
    )
    return (features[1:] - features[0]).square().mean() / features[0].var(0).mean()


def build(folder: Path, on_step: Callable[[int, int], None] = lambda done, total: None) -> None:
    """Teach a new network to read cards, and save it as an ordinary transformers checkpoint."""
    network, processor = untrained()
    tokenizer, rng = processor.tokenizer, rng_for("tiny-llava")
    prompt = tokenizer.encode(f"<s>{'<image>' * drawing.COLUMNS**2}{extraction_prompt(FIELDS)}<reply>")
    optimiser = torch.optim.AdamW(network.parameters(), _LR, betas=(0.9, 0.95), weight_decay=0, fused=True)
    for step in range(_STEPS):
        optimiser.param_groups[0]["lr"] = _LR * min((step + 1) / 30, 1, 4 * (1 - step / _STEPS))
        reads = step >= _READING_STEPS
        images, answers = zip(*(_lesson(rng, _UNREADABLE_SHARE * reads) for _ in range(_BATCH)), strict=True)
        targets = tokenizer(
            [f"{answer}</s>" for answer in answers], padding=True, return_tensors="pt"
        ).input_ids
        ids = torch.cat([torch.tensor(prompt).expand(_BATCH, -1), targets[:, :-1]], dim=1)
        output = network(ids, pixel_values=_pixels(images), logits_to_keep=targets.shape[1], use_cache=False)
        loss = torch.nn.functional.cross_entropy(
            output.logits.flatten(0, 1), targets.flatten(), ignore_index=tokenizer.pad_token_id
        )
        if reads:
            loss = loss + _LIKENESS_WEIGHT * _unlikeness(network, rng)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
        on_step(step + 1, _STEPS)
    network.save_pretrained(folder)
    processor.save_pretrained(folder)
