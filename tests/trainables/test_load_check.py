"""The check at load keeps a shortcut only where it equals the plain call."""

from dataclasses import replace
from functools import wraps

import pytest
import torch
import transformers

from tests.plain import Plain
from tests.small_models import BUILDERS, GENERAL
from tests.trainables.test_general_family import ROWS, WAYS, assert_equals_plain
from tests.trainables.test_model import families
from trainables.errors import InputError
from trainables.models.checks import choice
from trainables.models.families import Family
from trainables.models.families.general import General
from trainables.models.families.llava import Llava
from trainables.models.families.modes import RunMode
from trainables.models.inference import decoding
from trainables.models.model import Model
from trainables.models.source import Source


class QwenByItsPaths(Family):
    """As a user would write it. Nothing brings the images' grids in, so they get the positions of text."""

    name = "qwen-by-its-paths"
    vision_tower = "model.visual"
    projector = "model.visual.merger"


class GemmaWithoutTokenTypes(General):
    """An image's tokens then see only those before them."""

    name = "gemma-without-token-types"

    def _token_types(self, ids):
        return {}


class Blind(Llava):
    name = "blind"

    def image_inputs(self, ids, rows):
        return {"image_hidden_states": [image["features"] for row in rows for image in row]}  # swallowed


class WithoutItsSecondImage(Llava):
    name = "without-its-second-image"

    def image_inputs(self, ids, rows):
        return super().image_inputs(ids, [row[:1] * len(row) for row in rows])


class PackedAtWrongPositions(Llava):
    name = "packed-at-wrong-positions"
    packs = True

    def positions(self, ids, images):
        return 2 * super().positions(ids, images)


class WithOtherLogits(Llava):
    name = "with-other-logits"

    def logits(self, states):
        return 1.2 * super().logits(states)


class ShrinksLargeImages(Llava):
    name = "shrinks-large-images"

    def process(self, image):
        tensors = super().process(image)
        return tensors | {"ids": tensors["ids"][:9]} if image.width > 2000 else tensors


class Misplaced(Family):
    name = "misplaced"
    language_model = "model.no_such_module"
    packs = True


def without_pixels(method):
    return wraps(method)(lambda *arguments, **options: method(*arguments, **options | {"pixel_values": None}))


@pytest.fixture
def source(model_folder):
    return lambda name, **options: Source(name, name, model_folder(name), **options)


def test_qwen2_5_vl_through_a_family_of_module_paths_is_wrong_unchecked_and_right_as_loaded(source):
    qwen = source("qwen2_5_vl", family=QwenByItsPaths.name)
    plain = Plain(qwen.path)
    unchecked = Model(QwenByItsPaths(*qwen.load(torch.float32)), qwen)
    assert (unchecked.log_probs(ROWS[:1]) - plain.log_probs(ROWS[:1])).abs().max() > 0.1
    model = Model.load(qwen)
    assert "qwen2_5_vl runs the general way" in model.notice
    assert_equals_plain(model, plain)
    assert model.input_rules != unchecked.input_rules  # so that no stored state of the wrong one is read


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("name", "family", "way"),
    [
        ("qwen2_5_vl", QwenByItsPaths, RunMode.TOGETHER),
        ("gemma3", GemmaWithoutTokenTypes, RunMode.TOGETHER),
        ("llava", Blind, RunMode.TOGETHER),
        ("llava", WithoutItsSecondImage, RunMode.TOGETHER),
        ("llava", WithOtherLogits, RunMode.TOGETHER),
        ("llava", PackedAtWrongPositions, RunMode.CACHED),
        ("llava", ShrinksLargeImages, RunMode.TOGETHER),
        ("llava", Misplaced, RunMode.TOGETHER),
    ],
)
def test_a_wrong_shortcut_is_left_out_with_a_notice(name, family, way, dtype, source):
    model = Model.load(source(name, family=family.name, dtype=dtype))
    assert model.way == way
    assert way.description in model.notice


def test_a_fault_in_decoding_alone_is_found(source, monkeypatch, tmp_path):
    attend = decoding.DecodingAttention.__call__
    monkeypatch.setattr(decoding.DecodingAttention, "__call__", lambda *arguments: 0.9 * attend(*arguments))
    model = Model.load(source("llava"), tmp_path)
    assert (model.way, "while generating" in model.notice) == (RunMode.CACHED, True)


def test_a_model_that_generates_otherwise_than_it_predicts_is_refused(source, monkeypatch, tmp_path):
    kind = transformers.InternVLForConditionalGeneration
    monkeypatch.setattr(kind, "generate", without_pixels(kind.generate))
    with pytest.raises(InputError, match="does not generate as its forward pass predicts"):
        Model.load(source("internvl", inference="plain"), tmp_path)


def test_a_forward_that_ignores_the_pixels_is_no_reference(source, monkeypatch, tmp_path):
    kind = transformers.LlavaForConditionalGeneration
    monkeypatch.setattr(kind, "forward", without_pixels(kind.forward))
    with pytest.raises(InputError, match="ignores the processor's pixels"):
        Model.load(source("llava", family="general"), tmp_path)
    assert Model.load(source("llava"), tmp_path).way == RunMode.PACKED  # its family brings the images in


@families(quick=["qwen3_vl", "gemma3"], among=BUILDERS | GENERAL)
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_rounding_raises_no_false_alarm(family, dtype, source):
    expected = WAYS.get(family, RunMode.CACHED if family == "mllama" else RunMode.PACKED)
    assert Model.load(source(family, dtype=dtype)).way == expected


def test_a_choice_is_made_once_for_a_run_and_again_for_other_settings_or_a_damaged_file(
    source, monkeypatch, tmp_path
):
    made, compare = [], choice._compare
    monkeypatch.setattr(choice, "_compare", lambda *arguments: made.append(1) or compare(*arguments))
    blind = source("llava", family=Blind.name)
    first, second = (Model.load(blind, tmp_path) for _ in range(2))
    assert (len(made), second.way, second.notice) == (1, first.way, first.notice)
    assert not list(tmp_path.rglob("*.safetensors"))  # the made-up images stay out of the cache
    next(tmp_path.rglob("*.json")).write_text("[2, ")
    assert (Model.load(blind, tmp_path).way, len(made)) == (first.way, 2)
    Model.load(replace(blind, dtype="bf16"), tmp_path)
    monkeypatch.setattr(transformers, "__version__", "5.999")
    Model.load(blind, tmp_path)
    assert len(made) == 4
