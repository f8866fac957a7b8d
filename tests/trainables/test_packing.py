"""Shared prefixes, cached teacher states and batches that fit, each against the computation that it spares."""

import gc
from dataclasses import replace

import pytest
import torch
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from transformers import AttentionInterface

from tests.plain import Plain
from tests.small_models import PACKING
from tests.trainables.test_model import families, saved_adapter
from tests.trainables.training import ON_PEOPLE_ALONE, SHORT, assert_same_update, leaking, short, trained
from trainables.data.pictures import BLANK, Picture
from trainables.distributed.strategy import Strategy
from trainables.example import Example
from trainables.methods import methods
from trainables.models.cache.tensors import Cache
from trainables.models.collator import Row
from trainables.models.inference import Drafter, PlainInference, attention, decoding, fast
from trainables.models.inference.packing import PrefixTree
from trainables.models.locating import locate
from trainables.models.lora import Lora
from trainables.models.model_settings import ModelSettings
from trainables.training.gradients import flat, gradient
from trainables.training.loop import train


@pytest.fixture
def questions(monkeypatch):
    """Questions that share no image, one or two, and a part of their text. Every limit is small enough to be met."""
    monkeypatch.setattr(attention, "_BLOCK_TOKENS", 40)
    monkeypatch.setattr(decoding, "_SHORT_SUFFIX", 30)
    monkeypatch.setitem(fast._PREFILL_TOKENS, "cpu", 150)
    one, two = Picture.generated(1), Picture.generated(2)
    texts = ("Tell me all that you know about Ann", "Tell me all that you know about Bo", "Who?", "Why not?")
    shown = [(pictures, text) for pictures in ((BLANK,), (one, two), (), (one,)) for text in texts]
    shown += [((two,), "Alone"), ((BLANK,), "Who?"), ((one, one), "Twice")]
    return [Example(str(n), *pair, "An answer"[: 2 + n % 7]) for n, pair in enumerate(shown)]


def tokens_read(model, work):
    """Return the number of tokens in each pass that `work` makes."""
    counts = []
    layer = model.network.get_submodule(model.family.linear["language"][0])
    with layer.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[:-1].numel())):
        work()
    return counts


@given(
    st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=9), st.integers(0, 3)), min_size=1)
)
def test_every_row_is_the_path_to_its_leaf_and_a_token_reaches_just_those_that_continue_it(drawn):
    rows = [Row(None, prompt + [0] * more, len(prompt), {}) for prompt, more in drawn]
    tree = PrefixTree(rows)
    packed = [token for segment in tree.segments for token in segment.ids]
    for row, leaf in zip(rows, tree.leaves, strict=True):
        assert [packed[index] for segment in leaf.path() for index in segment.indices] == row.ids
        assert [packed[index] for index in leaf.output_indices] == row.ids[row.prompt_length - 1 :]
        assert [
            node for node in tree.segments if node.offset <= leaf.offset < node.subtree_end
        ] == leaf.path()


@families(quick=["llava", "qwen3_vl"], among=PACKING)
def test_shared_prefixes_give_the_plain_distributions_and_the_padded_gradient(
    family, load_model, model_folder, questions, tmp_path
):
    model = load_model(family)
    layers = model.family.linear["language"] + model.family.linear["vision"]
    weights = model.adapters.start(layers, Lora(2, 2, noise=0.1)).weights
    model.adapters.save(tmp_path, "small")
    expected = Plain(model_folder(family), [tmp_path]).log_probs(questions)
    torch.testing.assert_close(model.log_probs(questions), expected, atol=3e-4, rtol=1e-4)
    gradients, read = [], []
    for inference in (model.inference, PlainInference(model)):
        model.inference = inference
        gradients.append(gradient(model.log_probs(questions)[:, 7].mean(), weights, torch.float32))
        read += tokens_read(model, lambda: model.states(questions))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    assert (
        read[0] / 0.75
        < sum(len(row.ids) for row in model.collator.rows(questions, with_answer=True))
        < read[1]
    )


@families(quick=["llava", "qwen3_vl"], among=PACKING)
def test_generation_that_shares_prompts_and_retires_rows_equals_plain_generation(
    family, load_model, model_folder, questions
):
    model, plain = load_model(family), Plain(model_folder(family))
    model.chat.stops += range(10, 300, 7)  # so that answers end at many lengths
    expected = [plain.generate(example, 12, model.chat.stops) for example in questions]
    assert len(set(map(len, expected))) > 3
    assert model.generate(questions, 12) == model.generate(questions, 12, batch_size=5) == expected
    assert tokens_read(model, lambda: model.generate(questions, 12))[-1] < 0.75 * len(questions)


@families(quick=["llava", "qwen3_vl"], among=PACKING)
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_right_and_wrong_drafts_change_no_answer_and_right_ones_spare_passes(
    family, temperature, load_model, questions, monkeypatch
):
    model = load_model(family)
    questions = questions[::2]
    outputs = []
    model.chat.stops += range(10, 300, 23)
    monkeypatch.setattr(model.chat, "decode", lambda ids: ids)
    monkeypatch.setitem(fast._CHEAP_TOKENS, "cpu", 0)
    without_drafts = tokens_read(
        model, lambda: outputs.extend(model.generate(questions, 20, temperature=temperature))
    )
    monkeypatch.setitem(fast._CHEAP_TOKENS, "cpu", 200)

    def passes(known):
        answers = []
        read = tokens_read(
            model, lambda: answers.extend(model.generate(questions, 20, None, temperature, Drafter(known)))
        )
        assert answers == outputs
        return len(read)

    right = [output + [5] * 9 for output in outputs]
    partly_wrong = [
        [token + 1 if index % (3 + row) == 2 else token for index, token in enumerate(output)]
        for row, output in enumerate(outputs)
    ]
    assert passes(right) < passes(partly_wrong) <= len(without_drafts)


TOKENS = st.lists(st.integers(0, 3), min_size=1, max_size=8)


@given(st.lists(TOKENS, max_size=5), TOKENS, TOKENS, st.integers(0, 5))
def test_a_draft_continues_a_known_text_and_the_expected_one_comes_first(known, output, rest, limit):
    drafter = Drafter(known)
    draft = drafter.draft(output, [], limit)
    pieces = [text[start : start + len(draft) + 1] for text in known for start in range(len(text))]
    assert len(draft) <= limit and (not draft or [output[-1], *draft] in pieces)
    assert drafter.draft(output, output + rest, limit) == rest[: min(limit, 2 * len(output) + 2)]


def test_rows_share_nothing_under_dropout_or_beyond_a_sliding_window(load_model, questions):
    model = load_model("idefics2")
    model.adapters.start(model.family.linear["language"], Lora(2, 2, dropout=0.5, noise=0.1))
    rows = model.collator.rows(questions, with_answer=True)
    with model.adapters.dropout(0):
        assert tokens_read(model, lambda: model.states(questions)) == [sum(len(row.ids) for row in rows)]
    model.network.config.text_config.sliding_window = 20
    padded = len(rows) * max(len(row.ids) for row in rows)
    assert tokens_read(model, lambda: model.states(questions)) == [padded]
    assert tokens_read(model, lambda: model.generate(questions[:2], 1)) == [2 * rows[0].prompt_length]


@pytest.fixture
def custom_attention_calls(monkeypatch):
    """The modules that have entered the registered attention function, with or without a packed sequence."""
    calls = []
    attend = attention._attend

    def counted(module, *args, **kwargs):
        calls.append(module)
        return attend(module, *args, **kwargs)

    monkeypatch.setattr(attention, "_attend", counted)
    AttentionInterface.register(attention._NAME, counted)
    yield calls
    AttentionInterface.register(attention._NAME, attend)


@families(quick=["llava", "qwen3_vl"], among=PACKING)
def test_plain_inference_never_enters_the_custom_attention_and_gives_the_same_answers_and_losses(
    family, load_model, questions, people_task, custom_attention_calls
):
    def run(inference):
        model = load_model(family, inference=inference)
        model.chat.stops += range(10, 300, 23)
        update = trained(model, short("kl-min"), people_task)
        return update, [
            model.generate(questions[::2], 6, temperature=temperature) for temperature in (0, 0.7)
        ]

    plain_update, plain_answers = run("plain")
    assert not custom_attention_calls
    fast_update, fast_answers = run("fast")
    assert custom_attention_calls
    assert_same_update(plain_update, fast_update)
    assert plain_answers == fast_answers
    assert len(set(plain_answers[0])) > 2


def test_plain_inference_has_a_key_of_its_own_and_fast_keeps_the_released_one(tmp_path):
    default, plain = (
        locate(ModelSettings(name="tiny-llava", **options), tmp_path, tmp_path, on_gpu=False)
        for options in ({}, {"inference": "plain"})
    )
    assert plain.key != default.key == "ec1fec2a6c1eb110"


@pytest.mark.parametrize("family", ["llava", "mllama"])
def test_samples_follow_the_models_distribution_whatever_their_batch(family, load_model, questions):
    model = load_model(family)
    again = [replace(questions[0], id=str(number)) for number in range(600)]
    chances = (model.log_probs(questions[:1])[0] / 0.5).softmax(-1)
    likeliest = model.chat.decode([int(chances.argmax())])
    expected = sum(p for token, p in enumerate(chances.tolist()) if model.chat.decode([token]) == likeliest)
    assert model.generate(again, 1, temperature=0.5).count(likeliest) / 600 == pytest.approx(
        expected, abs=0.06
    )
    together = model.generate(again[:6], 5, temperature=1)
    assert len(set(together)) == 6
    assert together == model.generate(again[:6], 5, batch_size=1, temperature=1)


@pytest.mark.parametrize("family", ["llava", "mllama"])
def test_a_begun_answer_is_continued_by_the_likeliest_token(family, load_model, questions):
    model, example = load_model(family), replace(questions[0], answer="xyzw", given=3)
    begun = model.chat.tokens(example).answer[:-2]
    likeliest = int(model.log_probs([example])[len(begun)].argmax())
    assert model.generate([example], 1) == [model.chat.decode([*begun, likeliest])]


def failing_above(model, max_tokens):
    def check(_, inputs):
        if inputs[0].shape[:-1].numel() > max_tokens:
            raise torch.OutOfMemoryError

    return model.network.get_submodule(model.family.linear["language"][0]).register_forward_pre_hook(check)


def test_generation_and_training_back_off_when_memory_runs_out(load_model, task, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)  # it takes most of the time, and no memory is short here
    model = load_model()
    probes = task.probes("validation")
    method = short("finetune", batch_size=5)
    answers = model.generate(probes, 6)
    update = trained(model, method, task)
    with failing_above(model, 170):
        assert_same_update(trained(model, method, task), update)
        model.adapters.use([])
        assert model.generate(probes, 6) == answers
    with failing_above(model, 5), pytest.raises(torch.OutOfMemoryError):
        model.generate(probes, 6)


def test_teacher_states_are_kept_for_these_very_weights_and_examples(load_model, questions, tmp_path):
    def states(model, examples, block=None):
        model.adapters.use([])
        model.adapters.use([tmp_path / "vanilla"])
        expected = model.states(examples, block)
        model.adapters.start(model.family.linear["language"], Lora(2, 2, noise=0.3))
        torch.testing.assert_close(model.teacher.states(examples, block), expected, atol=1e-4, rtol=1e-4)
        return expected

    one, other = (load_model(features=tmp_path / "cache") for _ in range(2))
    saved_adapter(one, tmp_path / "vanilla", seed=1)
    first = states(one, questions)
    other.adapters.use([tmp_path / "vanilla"])
    assert tokens_read(other, lambda: other.teacher.states(questions)) == []
    states(one, questions, block=0)
    states(one, [replace(example, answer="Another") for example in questions])
    saved_adapter(one, tmp_path / "vanilla", seed=2)
    assert (states(one, questions) - first).abs().max() > 0.1


def test_a_cache_keeps_to_its_limit_on_disk_and_skips_what_another_worker_is_computing(tmp_path):
    pictures = [Picture.generated(number) for number in range(40)]
    cache = Cache(lambda _: {"values": torch.zeros(1000)}, tmp_path, memory=0, disk=50_000)
    with FileLock(tmp_path / f"{pictures[0].key[:2]}.lock"):
        cache.provide(pictures[:3])
    assert cache.missing(pictures[:3]) == pictures[:1]
    cache.provide(pictures)
    assert 30_000 < sum(file.stat().st_size for file in tmp_path.glob("*.safetensors")) <= 50_000
    assert cache.missing(pictures[-1:]) == []


@pytest.mark.parametrize(
    "name", [name for name in SHORT if vars(methods().get(name, object)).get("length_only")]
)
def test_where_a_setting_claims_it_a_short_run_is_the_beginning_of_a_long_one(
    name, load_model, task, people_task
):
    task = people_task if name in ON_PEOPLE_ALONE else task
    model = load_model()
    brief, long = (short(name, steps=steps, schedule="constant") for steps in (2, 4))
    assert (
        brief.run_key_and_length()[0]
        == long.run_key_and_length()[0]
        != short(name, schedule="constant", lr=1).run_key_and_length()[0]
    )
    expected, _ = trained(model, brief, task)
    model.adapters.use([])
    steps = train(model, long, leaking(task, model), Strategy())
    state = [next(steps) for _ in range(2)][-1].state()
    assert torch.equal(flat(model.adapters.trained.named(state["engine"]["weights"]).values()), expected)
    steps.close()
