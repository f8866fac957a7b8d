"""LLaVA-1.5 with random weights: at 7B, or scaled down with its 576 image tokens and its towers' proportions."""

from collections.abc import Iterable
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

# Width, MLP width, blocks and heads, of the language model and then of the vision tower.
SHAPES = {
    "toy": ((128, 344, 2, 2), (32, 128, 2, 1)),
    "small": ((512, 1376, 4, 4), (128, 512, 3, 2)),
    "narrow": ((64, 176, 32, 2), (32, 128, 2, 1)),
    "2b": ((2048, 8192, 28, 16), (1024, 4096, 24, 16)),
    "7b": ((4096, 11008, 32, 32), (1024, 4096, 24, 16)),
}
_VOCABULARY_SHARE = 32064 / (4096 * 32)  # keeps the output layer's share of the weights
_TEMPLATE = (
    "<s>{% for m in messages %}{{ 'USER: ' if m.role == 'user' else ' ASSISTANT: ' }}"
    "{% for part in m.content %}{{ '<image>\\n' if part.type == 'image' else part.text }}{% endfor %}"
    "{% if m.role == 'assistant' %}</s>{% endif %}{% endfor %}{% if add_generation_prompt %} ASSISTANT:{% endif %}"
)


def make_llava(shape: str, texts: Iterable[str], device: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """Return the network and its processor. The tokenizer learns from `texts`, to spell them as a real one would."""
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    text, vision = (dict(zip(sizes, tower, strict=True)) for tower in SHAPES[shape])
    vocabulary = max(400, round(_VOCABULARY_SHARE * text["hidden_size"] * text["num_hidden_layers"]))
    words = Tokenizer(models.BPE())
    words.pre_tokenizer, words.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    trainer = trainers.BpeTrainer(
        vocab_size=min(vocabulary, 512),
        special_tokens=["<pad>", "<s>", "</s>", "<image>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words.train_from_iterator((f"USER: {text} ASSISTANT:" for text in texts), trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=336),
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_TEMPLATE,
    )
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision, image_size=336, patch_size=14),
        text_config=transformers.LlamaConfig(
            **text, vocab_size=vocabulary, max_position_embeddings=4096, pad_token_id=0
        ),
        image_token_id=processor.image_token_id,
    )
    if shape == "toy":  # so narrow a frozen output layer could otherwise be sure of nothing
        config.text_config.initializer_range = 0.1
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype), processor
