"""Each model family at a tiny size, from its real model and processor classes."""

from functools import partial

import torch
import transformers

from trainables.models.families import families as family_classes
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


def template(start, user, image, assistant, end, gap=" "):
    role = "{{ '" + user + "' if m.role == 'user' else '" + assistant + gap + "' }}"
    parts = (
        "{% for part in m.content %}{{ '" + image + "' if part.type == 'image' else part.text }}{% endfor %}"
    )
    messages = "{% for m in messages %}" + role + parts + "{{ '" + end + "\\n' }}{% endfor %}"
    return start + messages + "{% if add_generation_prompt %}{{ '" + assistant + "' }}{% endif %}"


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


def idefics2():
    special = ["<s>", "</s>", "<image>", "<fake_token_around_image>", "<end_of_utterance>"]
    words = tokenizer(special, bos_token="<s>", eos_token="</s>", pad_token="</s>")
    images = transformers.Idefics2ImageProcessor(
        size={"shortest_edge": 16, "longest_edge": 32}, do_image_splitting=True
    )
    chat = template("", "User:", "<image>", "Assistant:", "<end_of_utterance>")
    processor = transformers.Idefics2Processor(images, words, image_seq_len=2, chat_template=chat)
    resampler = {
        "resampler_n_latents": 2,
        "resampler_depth": 1,
        "resampler_n_heads": 2,
        "resampler_head_dim": 8,
    }
    config = transformers.Idefics2Config(
        vision_config=VISION | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2},
        perceiver_config=resampler | {"hidden_size": 32, "num_key_value_heads": 2, "initializer_range": 0.2},
        text_config=TEXT
        | {"model_type": "mistral", "vocab_size": len(words), "pad_token_id": words.pad_token_id},
        image_token_id=processor.image_token_id,
    )
    torch.manual_seed(0)
    return transformers.Idefics2ForConditionalGeneration(config), processor


def qwen3_vl():
    marks = {name: f"<|{name}|>" for name in ("image_pad", "video_pad", "vision_start", "vision_end")}
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *marks.values()]
    words = tokenizer(special, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    sizes = {"patch_size": 8, "merge_size": 2, "size": {"shortest_edge": 256, "longest_edge": 2048}}
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**sizes),
        words,
        transformers.Qwen3VLVideoProcessor(),
        chat_template=template(
            "", "<|im_start|>user\\n", image, "<|im_start|>assistant\\n", "<|im_end|>", gap=""
        ),
    )
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
    rope = {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    }
    config = transformers.Qwen3VLConfig(
        vision_config=vision
        | {
            "patch_size": 8,
            "num_position_embeddings": 16,
            "deepstack_visual_indexes": [0],
            "initializer_range": 0.2,
        },
        text_config=TEXT | {"vocab_size": len(words), "head_dim": 8, "rope_parameters": rope},
        **{
            f"{name.removesuffix('_pad')}_token_id": words.convert_tokens_to_ids(mark)
            for name, mark in marks.items()
        },
    )
    torch.manual_seed(0)
    return transformers.Qwen3VLForConditionalGeneration(config), processor


def mllama():
    special = ["<|begin_of_text|>", "<|eot_id|>", "<|pad|>", "<|image|>", "<|python_tag|>"]
    words = tokenizer(special, bos_token="<|begin_of_text|>", eos_token="<|eot_id|>", pad_token="<|pad|>")
    images = transformers.MllamaImageProcessor(size={"height": 128, "width": 128}, max_image_tiles=4)
    chat = template("<|begin_of_text|>", "user\\n\\n", "<|image|>", "assistant\\n\\n", "<|eot_id|>", gap="")
    processor = transformers.MllamaProcessor(images, words, chat_template=chat)
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "attention_heads": 2}
    ids = {
        "pad_token_id": words.pad_token_id,
        "bos_token_id": words.bos_token_id,
        "eos_token_id": words.eos_token_id,
    }
    config = transformers.MllamaConfig(
        vision_config=vision
        | {"image_size": 128, "patch_size": 64, "num_global_layers": 1, "initializer_range": 0.2}
        | {"intermediate_layers_indices": [0], "vision_output_dim": 32},
        text_config=TEXT
        | ids
        | {"vocab_size": len(words), "num_hidden_layers": 3, "cross_attention_layers": [1]},
        image_token_index=processor.image_token_id,
    )
    torch.manual_seed(0)
    model = transformers.MllamaForConditionalGeneration(config)
    for name, weight in model.named_parameters():
        if name.endswith("gate"):  # they start shut, which would hide the images
            torch.nn.init.ones_(weight)
    return model, processor


def qwen2_5_vl():
    _, like = qwen3_vl()
    words = like.tokenizer
    processor = transformers.Qwen2_5_VLProcessor(
        like.image_processor, words, transformers.Qwen2VLVideoProcessor(), chat_template=like.chat_template
    )
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
    windows = {"patch_size": 8, "window_size": 32, "fullatt_block_indexes": [1], "initializer_range": 0.2}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    config = transformers.Qwen2_5_VLConfig(
        vision_config=vision | windows,
        text_config=TEXT | token_ids(words) | {"rope_parameters": rope},
        image_token_id=processor.image_token_id,
        video_token_id=processor.video_token_id,
        vision_start_token_id=like.vision_start_token_id,
        vision_end_token_id=like.vision_end_token_id,
    )
    torch.manual_seed(0)
    return transformers.Qwen2_5_VLForConditionalGeneration(config), processor


def token_ids(words):
    ids = {f"{role}_token_id": getattr(words, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    return ids | {"vocab_size": len(words)}


def gemma3():
    marks = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    special = ["<pad>", "<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>", *marks.values()]
    # As in the real tokenizer, the line breaks around an image merge with those beside them.
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=network.byte_tokenizer([*PIECES, "\n\n", "\n\n\n", "\n\n\n\n"], special),
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<pad>",
        extra_special_tokens=marks,
    )
    turns = "<start_of_turn>user\\n", "<start_of_image>", "<start_of_turn>model\\n", "<end_of_turn>"
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(images, words, template("<bos>", *turns, gap=""), 4)
    attention = {"head_dim": 8, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        vision_config=VISION | {"image_size": 32, "patch_size": 8},
        text_config=TEXT | token_ids(words) | attention | {"query_pre_attn_scalar": 8},
        mm_tokens_per_image=4,
        **{f"{name}_index": words.convert_tokens_to_ids(mark) for name, mark in marks.items()},
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config)
    # It starts at 0, which would hide the images.
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.3)
    return model, processor


def chat_ml(image, **marks):
    """Return a tokenizer and a template as those of the models on Qwen2."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *marks.values()]
    words = tokenizer(special, eos_token="<|im_end|>", pad_token="<|endoftext|>", extra_special_tokens=marks)
    return words, template("", "<|im_start|>user\\n", image, "<|im_start|>assistant\\n", "<|im_end|>", gap="")


def internvl():
    marks = {"start_image_token": "<img>", "end_image_token": "</img>", "video_token": "<video>"}
    words, chat = chat_ml("<IMG_CONTEXT>\\n", context_image_token="<IMG_CONTEXT>", **marks)
    images = transformers.GotOcr2ImageProcessor(size={"height": 32, "width": 32}, max_patches=4)
    processor = transformers.InternVLProcessor(images, words, transformers.InternVLVideoProcessor(), 4, chat)
    config = transformers.InternVLConfig(
        vision_config=VISION | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2},
        text_config=TEXT | token_ids(words) | {"model_type": "qwen2"},
        image_token_id=processor.image_token_id,
        image_seq_length=4,
    )
    torch.manual_seed(0)
    return transformers.InternVLForConditionalGeneration(config), processor


GRIDS = [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]
TILES = VISION | {"image_size": 32, "patch_size": 16, "num_hidden_layers": 2, "initializer_range": 0.2}


def llava_next():
    words = tokenizer(
        ["<s>", "</s>", "<pad>", "<image>"], bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )
    images = transformers.LlavaNextImageProcessor(
        size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}, image_grid_pinpoints=GRIDS
    )
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system turn') }}{% endif %}"
    chat = refusal + template("<s>", "[INST] ", "<image>\\n", "[/INST]", "</s>")
    processor = transformers.LlavaNextProcessor(
        images, words, 16, "default", chat, num_additional_image_tokens=1
    )
    config = transformers.LlavaNextConfig(
        vision_config=TILES | {"model_type": "clip_vision_model"},
        text_config=TEXT | token_ids(words) | {"model_type": "mistral"},
        image_token_index=processor.image_token_id,
        image_grid_pinpoints=GRIDS,
    )
    torch.manual_seed(0)
    return transformers.LlavaNextForConditionalGeneration(config), processor


def llava_onevision():
    words, chat = chat_ml("<image>", image_token="<image>", video_token="<video>")
    images = transformers.LlavaOnevisionImageProcessor(
        size={"height": 32, "width": 32}, image_grid_pinpoints=GRIDS
    )
    videos = transformers.LlavaOnevisionVideoProcessor()
    processor = transformers.LlavaOnevisionProcessor(images, words, videos, 4, "full", chat)
    config = transformers.LlavaOnevisionConfig(
        vision_config=TILES | {"model_type": "siglip_vision_model", "vision_use_head": False},
        text_config=TEXT | token_ids(words) | {"model_type": "qwen2"},
        image_token_index=processor.image_token_id,
        video_token_index=processor.video_token_id,
        image_grid_pinpoints=GRIDS,
    )
    torch.manual_seed(0)
    return transformers.LlavaOnevisionForConditionalGeneration(config), processor


# The general family runs these.
GENERAL = {build.__name__: build for build in (qwen2_5_vl, gemma3, internvl, llava_next, llava_onevision)}


def language_model(kind, **settings):
    """Its template takes only strings. Its tokenizer has no token for padding, and would add a start token."""
    words = tokenizer(["<s>", "</s>", "<end>"], bos_token="<s>", eos_token="</s>", add_bos_token=True)
    turn = "{{ m.role + ':\\n' + m.content + '<end>\\n' }}"
    opening = "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
    words.chat_template = "{% for m in messages %}" + turn + "{% endfor %}" + opening
    tokens = {"vocab_size": len(words), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TEXT | tokens | settings)
    return transformers.AutoModelForCausalLM.from_config(config), words


LANGUAGE_MODELS = {
    "llama": partial(language_model, "llama", tie_word_embeddings=True),
    "qwen3": partial(language_model, "qwen3", head_dim=8),
    "gemma2": partial(language_model, "gemma2", head_dim=8, sliding_window=8, final_logit_softcapping=3.0),
}
BUILDERS = {"llava": llava, "smolvlm": smolvlm, "idefics2": idefics2, "qwen3_vl": qwen3_vl, "mllama": mllama}
MODEL_TYPES = {name: name for name in BUILDERS} | {"smolvlm": "idefics3"}
PACKING = [name for name in BUILDERS if vars(family_classes()[MODEL_TYPES[name]]).get("packs")]
