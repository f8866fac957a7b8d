"""The built-in models' network: transformers' LLaVA at a third of a million parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from trainables.data import drawing

OnStep = Callable[[int, int], None]

_SPECIAL = ["<pad>", "<s>", "</s>", "<image>", "<reply>"]
_CHAT_TEMPLATE = (
    "<s>{% for message in messages %}{% if message.role == 'assistant' %}<reply>{% endif %}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% if message.role == 'assistant' %}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<reply>{% endif %}"
)


def byte_tokenizer(pieces: list[str], special: list[str]) -> Tokenizer:
    """Return a tokenizer that spells any text by bytes, except for `pieces`."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [to_bytes.pre_tokenize_str(piece)[0][0] for piece in pieces]
    vocabulary = dict.fromkeys([*special, *sorted(to_bytes.alphabet()), *words], -1.0)
    tokenizer = Tokenizer(models.Unigram(list(vocabulary.items()), unk_id=0))
    tokenizer.pre_tokenizer, tokenizer.decoder = to_bytes, decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return tokenizer


def untrained(pieces: list[str], patch: int) -> tuple[Any, Any]:
    """Return the network with seeded random weights, and its processor."""
    by_bytes = byte_tokenizer(pieces, _SPECIAL)
    roles = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=by_bytes, **roles)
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
        patch_size=patch,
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
            patch_size=patch,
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
        image_seq_length=(drawing.SIDE // patch) ** 2,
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


def pixels(images: Sequence[Image.Image]) -> Tensor:
    """Return what the processor gives for images of the right size, many times faster."""
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2) / 127.5 - 2


def image_features(network: Any, images: Sequence[Image.Image]) -> Tensor:
    """Return the projected features of these images: [images, patches, hidden]."""
    return torch.stack(network.model.get_image_features(pixels(images), return_dict=True).pooler_output)


def fit(network: Any, loss_at: Callable[[int], Tensor], steps: int, lr: float, on_step: OnStep) -> None:
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, lr, betas=(0.9, 0.95), weight_decay=0, fused=True)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = lr * min((step + 1) / 30, 1, 4 * (1 - step / steps))
        optimiser.zero_grad()
        loss_at(step).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        on_step(step + 1, steps)
