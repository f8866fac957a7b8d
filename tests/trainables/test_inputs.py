"""What a model is shown does not depend on the size of a photo, or on the day."""

import shutil
from dataclasses import replace
from datetime import datetime

import pytest
import torch
import transformers
from PIL import Image
from transformers.utils import chat_template_utils

from sweeper.planning.image_cost import image_cost
from tests.plain import Plain
from tests.trainables.test_model import saved_adapter
from trainables.data.pictures import IMAGE, Picture
from trainables.example import Example, as_messages, examples_key
from trainables.models.cache.teacher import Teacher
from trainables.models.cache.tensors import load_or_compute
from trainables.models.export import write_adapter, write_merged
from trainables.models.model import Model
from trainables.models.model_settings import ModelSettings
from trainables.models.source import Source

PUBLISHED = {"shortest_edge": 256, "longest_edge": 2**24}
PHOTO = (800, 640)  # 2,000 tokens of the small model


@pytest.fixture(scope="module")
def uncapped(model_folder, tmp_path_factory):
    """A Qwen3-VL that allows as many pixels as the published ones, and a question on a large photo."""
    folder = shutil.copytree(model_folder("qwen3_vl"), tmp_path_factory.mktemp("uncapped") / "model")
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor.size["longest_edge"] = PUBLISHED["longest_edge"]
    processor.save_pretrained(folder)
    photo = folder.parent / "photo.png"
    Picture.generated(1).load().resize(PHOTO).save(photo)
    return folder, Example("photo", (Picture.of_file(photo),), "Who?", "Ann")


def image_tokens(processor):
    grid = processor.image_processor(Image.new("RGB", PHOTO), return_tensors="pt")["image_grid_thw"]
    return int(grid.prod()) // 4


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({}, 1280),
        ({"do_normalize": False}, 1280),
        ({"size": PUBLISHED}, 2000),
        ({"size": PUBLISHED | {"longest_edge": 20 * 256}}, 20),
    ],
)
def test_qwen3_vls_images_are_capped_unless_the_user_sets_a_size_and_plan_and_export_agree(
    options, tokens, uncapped, tmp_path
):
    source = Source("x", "x", uncapped[0], image_processor=options)
    model = Model.load(source)
    assert image_tokens(model.family.processor) == tokens
    settings = ModelSettings(name="x", image_processor=options)
    assert image_cost(settings, uncapped[0], 0, [PHOTO]).tokens == tokens
    adapter = saved_adapter(model, tmp_path / "adapter", seed=1)
    write_merged(source, [adapter], tmp_path / "merged")
    write_adapter(source, [adapter], tmp_path / "unmerged", "x")
    for name in ("merged", "unmerged"):
        assert image_tokens(transformers.AutoProcessor.from_pretrained(tmp_path / name)) == tokens


def test_a_model_that_was_scored_before_the_cap_can_be_exported_without_it(uncapped, tmp_path):
    write_merged(Source("x", "x", uncapped[0]), [], tmp_path, capped=False)
    assert image_tokens(transformers.AutoProcessor.from_pretrained(tmp_path)) == 2000


def test_a_checkpoints_own_smaller_cap_stays_and_so_do_its_cached_features(load_model, tmp_path):
    model, picture = load_model("qwen3_vl", tmp_path), Picture.generated(1)
    assert image_tokens(model.family.processor) <= 8
    model.image_features.base[picture]
    assert [file.stem for file in tmp_path.rglob("*.safetensors")] == [picture.key]


def test_features_that_were_cached_before_the_cap_are_not_used_under_it(uncapped, tmp_path):
    folder, row = uncapped
    source = Source("x", "x", folder)
    full_size = Model.load(Source("x", "x", folder, image_processor={"size": PUBLISHED}))
    load_or_compute(
        tmp_path / source.key, row.pictures[0].key, lambda: full_size.image_features.base[row.pictures[0]]
    )
    Teacher(full_size, tmp_path / source.key / "teacher").states([row])
    model = Model.load(source, tmp_path)
    torch.testing.assert_close(model.teacher.states([row]), model.states([row]))
    plain = Plain(folder)
    plain.processor.image_processor.size["longest_edge"] = 1280 * 256
    torch.testing.assert_close(
        Model.load(source, tmp_path).log_probs([row]), plain.answer(row)[1], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("header", "written"),
    [
        (
            "{%- if not date_string is defined %}{%- if strftime_now is defined %}"
            "{%- set date_string = strftime_now('%d %b %Y') %}{%- endif %}{%- endif %}Today: {{ date_string }}",
            "Today: 26 Jul 2024",
        ),
        (
            "\n{% macro day() %}{{ strftime_now('%Y-%m-%d') }}{% endmacro %}It is {{ day() }}",
            "It is 2024-07-26",
        ),
    ],
)
def test_a_template_that_writes_the_date_gets_a_fixed_one(
    header, written, model_folder, tmp_path, monkeypatch
):
    folder = shutil.copytree(model_folder("mllama"), tmp_path / "dated")
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("<|begin_of_text|>", f"<|begin_of_text|>{header}", 1))
    row = Example("row", (Picture.generated(1),), "Who?", "Ann")
    model = Model.load(Source("x", "x", folder))
    prompt, _ = model.collator.encode(row)
    assert written in model.chat.decode(prompt)
    assert prompt != Plain(folder).inputs(row, with_answer=False)["input_ids"][0].tolist()

    class ThatDay(datetime):
        @classmethod
        def now(cls):
            return cls(2024, 7, 26)

    monkeypatch.setattr(chat_template_utils, "datetime", ThatDay)
    assert prompt == Plain(folder).inputs(row, with_answer=False)["input_ids"][0].tolist()


def test_earlier_turns_and_placed_images_reach_the_model_as_the_processor_gives_them(
    model_folder, load_model
):
    pictures = Picture.generated(1), Picture.generated(2)
    history = ("system", "Be brief."), ("user", f"Who is {IMAGE} here?"), ("assistant", "Ann")
    row = Example("row", pictures, f"And {IMAGE}?", "Bob", history=history)
    first, second = ({"type": "image", "image": picture.load()} for picture in pictures)

    def text(words):
        return {"type": "text", "text": words}

    messages = [
        {"role": "system", "content": [text("Be brief.")]},
        {"role": "user", "content": [text("Who is "), first, text(" here?")]},
        {"role": "assistant", "content": [text("Ann")]},
        {"role": "user", "content": [text("And "), second, text("?")]},
    ]
    processor = transformers.AutoProcessor.from_pretrained(model_folder("llava"))
    plain = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert load_model("llava").chat.tokens(row).prompt == processor.tokenizer.encode(
        plain, add_special_tokens=not plain.startswith(processor.tokenizer.bos_token)
    )
    assert examples_key([row]) != examples_key([replace(row, history=history[1:])])


@pytest.mark.parametrize("images", range(4))
def test_the_messages_have_a_part_for_each_picture_whatever_the_marks(images):
    messages = as_messages([("user", f"{IMAGE}Who?"), ("assistant", "Ann")], f"{IMAGE}And?", images)
    parts = [part for message in messages for part in message["content"]]
    assert sum(part["type"] == "image" for part in parts) == images
    assert "".join(part.get("text", "") for part in parts) == "Who?AnnAnd?"
