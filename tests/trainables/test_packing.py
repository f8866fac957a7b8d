"""Shared beginnings, kept teacher states and batches that fit, each against the computation that it spares."""

from dataclasses import replace

import pytest
import torch
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

from tests.plain import Plain
from tests.small_models import BUILDERS
from tests.trainables.test_model import saved_adapter
from tests.trainables.training import ON_PEOPLE_ALONE, SHORT, assert_same_update, leaking, short, trained
from trainables.data.pictures import BLANK, Picture
from trainables.distributed.strategy import Strategy
from trainables.example import Example
from trainables.methods import methods
from trainables.models.cache.tensors import Cache
from trainables.models.inference import attention, decoding, generation
from trainables.models.inference.packing import Row, Tree
from trainables.models.inference.speculative import Drafter
from trainables.models.lora import Lora
from trainables.training.gradients import gradient
from trainables.training.loop import train

PACKING = [family for family in BUILDERS if family != "mllama"]


@pytest.fixture
def asked(monkeypatch):
    """Questions that share no image, one or two, and a part of their text. Every limit is small enough to be met."""
    monkeypatch.setattr(attention, "_BLOCK", 40)
    monkeypatch.setattr(decoding, "_SHORT", 30)
    monkeypatch.setitem(generation._TOKENS_A_PASS, "cpu", 150)
    one, two = Picture.generated(1), Picture.generated(2)
    texts = ("Tell me all that you know about Ann", "Tell me all that you know about Bo", "Who?", "Why not?")
    shown = [(pictures, text) for pictures in ((BLANK,), (one, two), (), (one,)) for text in texts]
    shown += [((two,), "Alone"), ((BLANK,), "Who?"), ((one, one), "Twice")]
    return [Example(str(n), *pair, "An answer"[: 2 + n % 7]) for n, pair in enumerate(shown)]


def tokens_read(model, work):
    counts = []
    layer = model.network.get_submodule(model.family.linear["language"][0])
    with layer.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[:-1].numel())):
        work()
    return counts


@given(
    st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=9), st.integers(0, 3)), min_size=1)
)
def test_every_row_is_the_path_to_its_leaf_and_a_token_reaches_just_those_that_continue_it(drawn):
    rows = [Row(prompt + [0] * more, len(prompt), {}) for prompt, more in drawn]
    tree = Tree(rows)
    line = tree.ids(tree.segments)
    for index, (row, leaf) in enumerate(zip(rows, tree.leaves, strict=True)):
        assert [line[place] for own in leaf.path() for place in own.places] == row.ids
        assert [line[place] for place in tree.outputs(index)] == row.ids[row.prompt - 1 :]
        assert [own for own in tree.segments if own.offset <= leaf.offset < own.reach] == leaf.path()


@pytest.mark.parametrize("family", PACKING)
def test_shared_beginnings_give_the_plain_distributions_and_the_padded_gradient(
    family, load_model, model_folder, asked, tmp_path
):
    model = load_model(family)
    layers = model.family.linear["language"] + model.family.linear["vision"]
    weights = list(model.adapters.start(layers, Lora(2, 2, noise=0.1)).values())
    model.adapters.save(tmp_path, "small")
    plain = Plain(model_folder(family), [tmp_path])
    expected = torch.cat([plain.answer(example)[1] for example in asked])
    torch.testing.assert_close(model.log_probs(asked), expected, atol=3e-4, rtol=1e-4)
    gradients, read = [], []
    for model.packing in (True, False):
        gradients.append(gradient(model.log_probs(asked)[:, 7].mean(), weights, torch.float32))
        read += tokens_read(model, lambda: model.states(asked))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    assert read[0] / 0.75 < sum(len(row.ids) for row in model.rows(asked, answered=True)) < read[1]


@pytest.mark.parametrize("family", PACKING)
def test_generation_that_shares_prompts_and_retires_rows_equals_plain_generation(
    family, load_model, model_folder, asked
):
    model, plain = load_model(family), Plain(model_folder(family))
    model.chat.stops += range(10, 300, 7)  # so that answers end at many lengths
    expected = [plain.generate(example, 12, model.chat.stops) for example in asked]
    assert len(set(map(len, expected))) > 3
    assert model.generate(asked, 12) == model.generate(asked, 12, batch_size=5) == expected
    assert tokens_read(model, lambda: model.generate(asked, 12))[-1] < 0.75 * len(asked)


@pytest.mark.parametrize("family", PACKING)
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_right_and_wrong_guesses_change_no_answer_and_right_ones_spare_passes(
    family, temperature, load_model, asked, monkeypatch
):
    model, said, asked = load_model(family), [], asked[::2]
    model.chat.stops += range(10, 300, 23)
    monkeypatch.setattr(model.chat, "decode", lambda ids: ids)
    monkeypatch.setitem(generation._CHEAP_TOKENS, "cpu", 0)
    unguessed = tokens_read(model, lambda: said.extend(model.generate(asked, 20, temperature=temperature)))
    monkeypatch.setitem(generation._CHEAP_TOKENS, "cpu", 200)

    def passes(known):
        answers = []
        read = tokens_read(
            model, lambda: answers.extend(model.generate(asked, 20, None, temperature, Drafter(known)))
        )
        assert answers == said
        return len(read)

    spoilt = [[token + (at % (3 + row) == 2) for at, token in enumerate(own)] for row, own in enumerate(said)]
    assert passes([own + [5] * 9 for own in said]) < passes(spoilt) <= len(unguessed)


TOKENS = st.lists(st.integers(0, 3), min_size=1, max_size=8)


@given(st.lists(TOKENS, max_size=5), TOKENS, TOKENS, st.integers(0, 5))
def test_a_guess_continues_a_known_text_and_the_expected_one_comes_first(known, said, rest, most):
    drafter = Drafter(known)
    guess = drafter.following(said, [], most)
    pieces = [text[at : at + len(guess) + 1] for text in known for at in range(len(text))]
    assert len(guess) <= most and (not guess or [said[-1], *guess] in pieces)
    assert drafter.following(said, said + rest, most) == rest[: min(most, 2 * len(said) + 2)]


def test_rows_share_nothing_under_dropout_or_beyond_a_sliding_window(load_model, asked):
    model = load_model("idefics2")
    model.adapters.start(model.family.linear["language"], Lora(2, 2, dropout=0.5, noise=0.1))
    model.adapters.set_dropout(True)
    rows = model.rows(asked, answered=True)
    assert tokens_read(model, lambda: model.states(asked)) == [sum(len(row.ids) for row in rows)]
    assert model.packs(rows)
    model.network.config.text_config.sliding_window = 20
    assert not model.packs(rows)


@pytest.mark.parametrize("family", ["llava", "mllama"])
def test_samples_follow_the_models_distribution_whatever_their_batch(family, load_model, asked):
    model = load_model(family)
    again = [replace(asked[0], id=str(number)) for number in range(600)]
    chances = (model.log_probs(asked[:1])[0] / 0.5).softmax(-1)
    likeliest = model.chat.decode([int(chances.argmax())])
    expected = sum(p for token, p in enumerate(chances.tolist()) if model.chat.decode([token]) == likeliest)
    assert model.generate(again, 1, temperature=0.5).count(likeliest) / 600 == pytest.approx(
        expected, abs=0.06
    )
    together = model.generate(again[:6], 5, temperature=1)
    assert len(set(together)) == 6
    assert together == model.generate(again[:6], 5, batch_size=1, temperature=1)


@pytest.mark.parametrize("family", ["llava", "mllama"])
def test_a_begun_answer_is_continued_by_the_likeliest_token(family, load_model, asked):
    model, example = load_model(family), replace(asked[0], answer="xyzw", given=3)
    begun = model.chat.tokens(example).answer[:-2]
    likeliest = int(model.log_probs([example])[len(begun)].argmax())
    assert model.generate([example], 1) == [model.chat.decode([*begun, likeliest])]


def failing_above(model, most):
    def check(_, inputs):
        if inputs[0].shape[:-1].numel() > most:
            raise torch.OutOfMemoryError

    return model.network.get_submodule(model.family.linear["language"][0]).register_forward_pre_hook(check)


def test_generation_and_training_back_off_when_memory_runs_out(load_model, task):
    model, probes, method = load_model(), task.probes("validation"), short("finetune", batch_size=5)
    answers, update = model.generate(probes, 6), trained(model, method, task)
    with failing_above(model, 170):
        assert_same_update(trained(model, method, task), update)
        model.adapters.use([])
        assert model.generate(probes, 6) == answers
    with failing_above(model, 5), pytest.raises(torch.OutOfMemoryError):
        model.generate(probes, 6)


def test_teacher_states_are_kept_for_these_very_weights_and_examples(load_model, asked, tmp_path):
    def states(model, examples, block=None):
        model.adapters.use([])
        model.adapters.use([tmp_path / "vanilla"])
        expected = model.states(examples, block)
        model.adapters.start(model.family.linear["language"], Lora(2, 2, noise=0.3))
        torch.testing.assert_close(model.teacher.states(examples, block), expected, atol=1e-4, rtol=1e-4)
        return expected

    one, other = (load_model(features=tmp_path / "cache") for _ in range(2))
    saved_adapter(one, tmp_path / "vanilla", seed=1)
    first = states(one, asked)
    other.adapters.use([tmp_path / "vanilla"])
    assert tokens_read(other, lambda: other.teacher.states(asked)) == []
    states(one, asked, block=0)
    states(one, [replace(example, answer="Another") for example in asked])
    saved_adapter(one, tmp_path / "vanilla", seed=2)
    assert (states(one, asked) - first).abs().max() > 0.1


def test_a_cache_keeps_to_its_limit_on_disk_and_passes_over_what_another_worker_is_at(tmp_path):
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
    model, (brief, long) = load_model(), (short(name, steps=steps, schedule="constant") for steps in (2, 4))
    assert (
        brief.but_length()[0]
        == long.but_length()[0]
        != short(name, schedule="constant", lr=1).but_length()[0]
    )
    expected, _ = trained(model, brief, task)
    model.adapters.use([])
    steps = train(model, long, leaking(task, model), Strategy())
    assert torch.equal([next(steps) for _ in range(2)][-1].state()["engine"]["weights"], expected)
    steps.close()
