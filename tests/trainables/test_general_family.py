"""Architectures without a family of their own, against plain transformers."""

import json
import shutil
from dataclasses import replace
from functools import cache, wraps

import pytest
import torch
import transformers

from tests.plain import Plain
from tests.small_models import GENERAL, TEXT, llava, token_ids
from tests.trainables.test_model import families, saved_adapter
from tests.trainables.training import short, trained
from trainables.data.pictures import IMAGE, Picture
from trainables.errors import InputError
from trainables.example import Example
from trainables.models.checks.skeleton import check_general
from trainables.models.export import write_merged
from trainables.models.families.modes import RunMode
from trainables.models.lora import Lora
from trainables.models.model import Model
from trainables.models.source import Source
from trainables.training.step import Batch

# OneVision cuts an image into tiles only if it is a row's only one, so its features cannot be cached by image.
WAYS = dict.fromkeys(GENERAL, RunMode.PACKED) | {
    "gemma3": RunMode.CACHED,
    "llava_onevision": RunMode.TOGETHER,
}
SQUARE, WIDE, TALL = (
    replace(Picture.generated(number), box=(0, 0, *size))
    for number, size in enumerate([(64, 64), (96, 30), (30, 70)])
)
TURNS = (("user", f"See {IMAGE}"), ("assistant", "A card"))
ROWS = [
    Example("one", (SQUARE,), "Whose card is this?", "Ann Lee's"),
    Example("same image", (SQUARE,), "Born?", "1970"),
    Example("none", (), "Who is it?", "Nobody in particular"),
    Example("two", (WIDE, TALL), "Same person?", "No"),
    Example("wide", (WIDE,), "Name?", "Bo"),
    Example("between lines", (TALL,), f"Read\n{IMAGE}\nthis", "A1 2"),
    Example("turns", (TALL, SQUARE), f"And {IMAGE} here?", "Another", history=TURNS),
    Example("image in an earlier turn", (WIDE,), "Whose?", "Cy's", history=TURNS),
]
each = pytest.mark.parametrize("family", GENERAL)
# `plain` leaves out every shortcut.
each_way = pytest.mark.parametrize("inference", ["fast", "plain"])


@pytest.fixture(scope="module")
def reference(model_folder):
    return cache(lambda family: Plain(model_folder(family)))


@pytest.fixture(scope="module")
def shared(model_folder):
    """A function from a family's name to our model, which tests must not change."""
    return cache(
        lambda name, inference="fast": Model.load(Source(name, name, model_folder(name), inference=inference))
    )


def assert_equals_plain(model, plain, rows=ROWS):
    torch.testing.assert_close(model.log_probs(rows), plain.log_probs(rows), atol=2e-4, rtol=1e-4)
    expected = [plain.generate(row, 6, model.chat.stops) for row in rows]
    assert len(set(expected)) > 1
    assert model.generate(rows, 6, batch_size=8) == model.generate(rows, 6, batch_size=1) == expected


@each
@each_way
def test_answers_and_log_probabilities_are_the_plain_models_at_any_batch_size(
    family, inference, shared, reference
):
    model = shared(family, inference)
    assert model.way == (WAYS[family] if inference == "fast" else RunMode.TOGETHER)
    assert_equals_plain(model, reference(family))
    other_image = model.log_probs([replace(ROWS[0], pictures=(TALL,))])
    assert (model.log_probs(ROWS[:1]) - other_image).abs().max() > 1e-2


@each
def test_labels_are_the_answer_and_its_end_token_and_the_loss_is_the_models_own(family, shared, reference):
    model, plain = shared(family), reference(family)
    for row, loss in zip(ROWS, Batch(model, ROWS, ROWS).ce, strict=True):
        prompt, answer = model.collator.encode(row)
        assert prompt == plain.inputs(row, with_answer=False)["input_ids"][0].tolist()
        assert (model.chat.decode(answer[:-1]), answer) == (row.answer, plain.answer(row)[0].tolist())
        inputs = plain.inputs(row, with_answer=True)
        labels = torch.full_like(inputs["input_ids"], -100)
        labels[0, len(prompt) : len(prompt) + len(answer)] = torch.tensor(answer)
        assert float(loss) == pytest.approx(plain.network(**inputs, labels=labels).loss.item(), rel=1e-4)


@pytest.mark.parametrize("family", ["mllama", "idefics2", "smolvlm", "qwen3_vl"])
def test_our_own_families_place_images_between_text_as_their_processors_do(family, shared, reference):
    rows = [ROWS[3], *ROWS[5:], Example("three", (TALL, WIDE, SQUARE), f"{IMAGE}a{IMAGE}{IMAGE}b", "c")]
    model = shared(family)
    assert (model.way.is_general, model.notice) == (False, None)
    torch.testing.assert_close(model.log_probs(rows), reference(family).log_probs(rows), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("way", [RunMode.BY_IMAGE_COUNT, RunMode.ALONE])
def test_the_slowest_ways_give_the_same(way, shared, reference):
    model = Model(shared("llava_onevision").family, Source("x", "x"), way=way)
    assert len(model.collator.groups(ROWS)) == (len(ROWS) if way == RunMode.ALONE else 3)
    assert_equals_plain(model, reference("llava_onevision"), ROWS[:4])


@each_way
def test_a_system_turn_that_the_template_refuses_opens_the_first_question(inference, shared, reference):
    row = replace(ROWS[0], history=(("system", "Be brief."),))
    folded = replace(ROWS[0], prompt=f"Be brief.\n\n{IMAGE}{row.prompt}")
    for family, expected in (("llava_next", folded), ("internvl", row)):
        ours = shared(family, inference).log_probs([row])
        torch.testing.assert_close(ours, reference(family).log_probs([expected]), atol=2e-4, rtol=1e-4)


@each
def test_the_towers_layers_are_found_and_a_blocks_output_is_the_plain_one(family, load_model, reference):
    model = load_model(family)
    expected = torch.cat([reference(family).block_output(row, 0) for row in ROWS[:4]])
    torch.testing.assert_close(model.states(ROWS[:4], block=0), expected, atol=1e-4, rtol=1e-4)
    # LLaVA-NeXT never reads its tower's last block, and the others have one or two blocks.
    assert len(model.family.mlp_outputs["language"]) == 2
    assert len(model.family.mlp_outputs["vision"]) == (
        2 if family in ("qwen2_5_vl", "llava_onevision") else 1
    )
    names = model.adapters.start(model.family.linear["language"], Lora(2, 2)).layers
    assert len(names) == 7 * 2
    assert all(name.startswith("model.language_model.layers.") for name in names)


@families(quick=["gemma3", "llava_onevision"], among=GENERAL)
def test_an_adapter_on_both_towers_is_the_same_in_plain_peft_and_in_an_export(
    family, load_model, model_folder, shared, tmp_path
):
    model, rows = load_model(family), ROWS[:4]
    adapter = saved_adapter(model, tmp_path / "adapter", seed=1, towers=["language", "vision"])
    in_training = model.log_probs(rows)
    assert (in_training - shared(family).log_probs(rows)).abs().max() > 0.1
    write_merged(Source(family, family, model_folder(family)), [adapter], tmp_path / "merged")
    for plain in (Plain(model_folder(family), [adapter]), Plain(tmp_path / "merged")):
        torch.testing.assert_close(in_training, plain.log_probs(rows), atol=5e-4, rtol=1e-4)


def saved(folder, network, processor):
    network.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Source("./model", folder.name, folder, family="general")


def test_logits_that_the_models_forward_scales_are_scaled_in_training_and_in_sampling(
    load_model, monkeypatch
):
    forward = transformers.InternVLForConditionalGeneration.forward

    @wraps(forward)
    def capped(network, *arguments, **options):
        output = forward(network, *arguments, **options)
        output.logits = 2 * (output.logits / 2).tanh()
        return output

    uncapped = load_model("internvl").log_probs(ROWS[:3])
    monkeypatch.setattr(transformers.InternVLForConditionalGeneration, "forward", capped)
    model, plain = load_model("internvl"), load_model("internvl", inference="plain")
    expected = Plain(model.network.name_or_path).log_probs(ROWS[:3])
    assert (expected - uncapped).abs().max() > 0.1
    torch.testing.assert_close(model.log_probs(ROWS[:3]), expected, atol=2e-4, rtol=1e-4)
    assert model.way == RunMode.PACKED
    assert model.generate(ROWS[:3], 6, temperature=1) == plain.generate(ROWS[:3], 6, temperature=1)


def test_methods_that_need_mlps_are_refused_by_name_on_a_mixture_of_experts(tmp_path, task):
    like, processor = llava()
    experts = TEXT | token_ids(processor.tokenizer) | {"model_type": "mixtral", "num_local_experts": 2}
    config = transformers.LlavaConfig.from_dict(like.config.to_dict() | {"text_config": experts})
    source = saved(tmp_path, transformers.LlavaForConditionalGeneration(config), processor)
    check_general(source, [("other", "vision")])
    with pytest.raises(InputError, match=r"\./model: rmu needs an MLP .* each language block"):
        check_general(source, [("rmu", "language")])
    model = Model.load(source)
    with pytest.raises(InputError, match="manu needs an MLP"):
        trained(model, short("manu"), task)
    # transformers fuses the experts' weights when it loads them.
    adapter = saved_adapter(model, tmp_path / "adapter", seed=1)
    write_merged(source, [adapter], tmp_path / "merged")
    exported = Plain(tmp_path / "merged").log_probs(ROWS[:1])
    torch.testing.assert_close(model.log_probs(ROWS[:1]), exported, atol=5e-4, rtol=1e-4)


def test_a_model_without_a_chat_template_is_refused_before_its_weights_are_read(model_folder, tmp_path):
    folder = shutil.copytree(model_folder("gemma3"), tmp_path / "model")
    for name in ("chat_template.jinja", "model.safetensors"):
        (folder / name).unlink()
    with pytest.raises(InputError, match="no processor with a chat template"):
        check_general(Source("x", "x", folder), [])


def test_the_checkpoints_own_stop_tokens_end_an_answer(model_folder, shared, tmp_path):
    folder = shutil.copytree(model_folder("gemma3"), tmp_path / "model")
    further = shared("gemma3").family.processor.tokenizer.convert_tokens_to_ids("<start_of_turn>")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [further]}))
    assert set(Model.load(Source("x", "x", folder)).chat.stops) == {further, *shared("gemma3").chat.stops}
