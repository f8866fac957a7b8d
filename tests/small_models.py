"""Each model family at a tiny size, from its real model and processor classes."""

import torch
import transformers

from trainables.models.tiny import cards, network

TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}
VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
# Pieces that straddle the edges of values, as a real tokenizer's do.
PIECES = [
    "family_name",
    "given_name",
    "document_number",
    "birth_date",
    ' {"',
    '": "',
    '", "',
    '"A',
    'S"',
    "er",
]


def template(start, user, image, assistant, end):
    return (
        start + "{% for m in messages %}{{ '" + user + "' if m.role == 'user' else '" + assistant + " ' }}"
        "{% for part in m.content %}{{ '" + image + "' if part.type == 'image' else part.text }}{% endfor %}"
        "{{ '" + end + "\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '" + assistant + "' }}{% endif %}"
    )


def tokenizer(special, **roles):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=network.byte_tokenizer(PIECES, special), **roles
    )


def smolvlm():
    special = ["<s>", "</s>", "<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
    words = tokenizer(special, bos_token="<s>", eos_token="</s>", pad_token="</s>")
    images = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    chat = template("<s>", "User:", "<image>", "Assistant:", "<end_of_utterance>")
    processor = transformers.Idefics3Processor(images, words, image_seq_len=4, chat_template=chat)
    config = transformers.Idefics3Config(
        vision_config=VISION | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2},
        text_config=TEXT
        | {"model_type": "llama", "vocab_size": len(words), "pad_token_id": words.pad_token_id},
        image_token_id=words.convert_tokens_to_ids("<image>"),
        pad_token_id=words.pad_token_id,
        scale_factor=2,
    )
    torch.manual_seed(0)
    return transformers.Idefics3ForConditionalGeneration(config), processor


def llava():
    return network.untrained(cards.PIECES, patch=8)


BUILDERS = {"llava": llava, "smolvlm": smolvlm}
