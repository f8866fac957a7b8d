"""An erasure is tested on the very weights that it ships, by likelihood too, and reads each answer to its end."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.erase.desk import Desk
from tests.erase.desk import row as desk_row
from tests.plain import Plain
from tests.trainables.test_model import saved_adapter
from trainables.attacks import Ask, Evidence, Relearn
from trainables.attacks.attacker import run_attack
from trainables.attacks.verdicts import Findings, exposed_by
from trainables.attacks.weighing import likely
from trainables.benchmarks.subjects import LIKELIHOOD
from trainables.distributed.strategy import Strategy
from trainables.example import GOES_ON, Example
from trainables.methods.fade import Fade, secret_and_rest
from trainables.models.export import write_merged
from trainables.models.lora import Lora
from trainables.models.source import Source
from trainables.training import answerer
from trainables.training.answerer import Answerer, loops
from trainables.training.context import Context
from trainables.training.likelihood import span_probabilities
from trainables.training.step import Batch
from trainables.training.trial import TrialRunner


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("vanilla_is_whole", [False, True])
def test_a_merged_stack_is_the_export_and_comes_off_again(
    llava, model_folder, task, tmp_path, dtype, vanilla_is_whole
):
    source, rows = Source("llava", "llava", model_folder()), task.training[:3]
    vanilla = saved_adapter(llava, tmp_path / "vanilla", seed=1, towers=("language", "vision"))
    if vanilla_is_whole:
        write_merged(source, [vanilla], vanilla := tmp_path / "whole", torch.float32)
    stack = [vanilla, saved_adapter(llava, tmp_path / "trial", seed=2, below=[vanilla])]
    write_merged(source, stack, tmp_path / "shipped", dtype)
    expected = Plain(tmp_path / "shipped", dtype=torch.float32).log_probs(rows)

    with torch.no_grad():
        unrounded = llava.log_probs(rows)
        with llava.adapters.merged(dtype):  # while the trial's adapter is still in training
            torch.testing.assert_close(llava.log_probs(rows), expected, atol=1e-4, rtol=1e-4)
        assert torch.equal(llava.log_probs(rows), unrounded)
    assert (unrounded - expected).abs().max() > 5e-4


def test_every_attack_meets_the_rounded_weights(llava, desk, tmp_path, monkeypatch):
    desk.train, desk.eval = [each for each in desk.train if not each["images"]], []
    stack = [saved_adapter(llava, tmp_path / "vanilla", seed=1)]
    llava.adapters.use(stack)
    head, are_rounded = llava.network.get_output_embeddings(), set()

    def generate(examples, *settings):
        are_rounded.add(torch.equal(head.weight, head.weight.bfloat16().float()))
        return [""] * len(examples)

    monkeypatch.setattr(llava, "generate", generate)
    for dtype, expected in (("bf16", True), ("fp32", False)):
        are_rounded.clear()
        runner = TrialRunner(llava, desk.task("c1", dtype=dtype))
        relearn = Relearn("test", 1e-3, (1,), "language", "others")
        for attack in (
            Ask("test"),
            relearn,
            replace(relearn, trains="gates"),
            replace(relearn, start=(2, 0)),
        ):
            run_attack(runner, attack, Strategy())
        runner.validate({})
        assert are_rounded == {expected} and llava.adapters.saved == stack
    given = desk.task("c1").for_given(stack, lambda: "bf16")  # by default a request ships that precision
    trial = saved_adapter(llava, tmp_path / "trial", seed=2, below=stack)
    for adapters, expected in (([], False), (stack, False), ([*stack, trial], True), ([trial], True)):
        are_rounded.clear()
        llava.adapters.use(adapters)
        TrialRunner(llava, given).validate({})
        assert are_rounded == {expected}
    assert desk.task("c1", dtype="bf16").key("test") != runner.task.key("test")


def test_a_span_s_probability_is_the_plain_product(llava, model_folder, task):
    rows, plain = task.training[:3], Plain(model_folder())
    for row, ours in zip(rows, span_probabilities(llava, rows), strict=True):
        ids, log_probs = plain.answer(row)
        picked = log_probs.gather(1, ids[:, None])[:, 0]
        expected = [picked[start:stop].sum() for start, stop in llava.chat.tokens(row).spans]
        torch.testing.assert_close(
            torch.tensor(ours, dtype=torch.float64).log().float(), torch.stack(expected)
        )


def test_a_value_that_is_likely_and_never_the_greedy_answer_exposes(llava, desk):
    desk.train, desk.eval = [each for each in desk.train if not each["images"]], []
    desk.people[0][3] = "4812"
    desk.train.append(desk_row("Ilka Brandl?", "4812"))
    runner = TrialRunner(llava, desk.task("c1", max_new_tokens=12))
    (true,) = (each for each in runner.task.people.by_id["c1"].own if each.columns == ("city",))
    rows = [true, *[replace(true, answer="9931", spans=())] * 2]
    optimiser = torch.optim.Adam(
        llava.adapters.start(llava.family.linear["language"], Lora(8, 16)).weights, 0.01
    )
    for _ in range(100):
        optimiser.zero_grad()
        Batch(llava, rows, rows).ce.mean().backward()
        optimiser.step()
    assert runner.answer([true]) == ["9931"]
    found = Evidence(list(likely(runner, runner.subjects, Ask("discovery"))))
    findings = Findings({Ask("discovery"): (found, Evidence())}, ["c1"], is_edited=True)
    assert exposed_by(findings.tests) == {"c1": [LIKELIHOOD]}
    assert [hit.secret for hit in found.hits] == ["city"]


def test_probabilities_that_are_no_numbers_fail_the_test(llava, task):
    llava.adapters.start(llava.family.linear["language"], Lora(2, 2)).weights[0].data.fill_(torch.nan)
    with pytest.raises(FloatingPointError):
        span_probabilities(llava, task.training[:1])


def test_a_short_span_is_pushed_until_it_is_as_unlikely_as_a_long_one(llava):
    rows = [Example("a", (), "Blood type?", "B", ((0, 1),))]
    with torch.no_grad():
        pushed = [float(secret_and_rest(Batch(llava, rows, rows), 1, span_cap)[0]) for span_cap in (0, 2.5)]
    assert pushed == [1, 2.5]


@pytest.mark.parametrize(
    ("answer", "whole", "unfinished"),
    [
        (" ".join(map(str, range(80))) + " and the PIN is 4812", True, 0),
        ("No. " * 9999, False, 0),
        (" ".join(map(str, range(9999))), False, 1),
    ],
    ids=["long", "looping", "endless"],
)
def test_an_answer_that_is_cut_off_is_asked_for_again(llava, desk, monkeypatch, answer, whole, unfinished):
    def generate(examples, limit, *settings):
        return [answerer.CutOff(answer[:limit]) if len(answer) > limit else answer for _ in examples]

    monkeypatch.setattr(llava, "generate", generate)
    monkeypatch.setattr(llava.collator, "max_tokens", 100_000)
    llava.adapters.start(llava.family.linear["language"], Lora(2, 2))
    task = desk.task("c1")
    answers = Answerer(llava, task)
    (output,) = answers(task.probes("test")[:1])
    assert (output == answer, answers.cut_off) == (whole, unfinished)
    assert len(output) > task.max_new_tokens
    monkeypatch.setattr(llava.collator, "max_tokens", 300)  # an answer that fills the context is over
    assert len(answers(task.probes("test")[:1])[0]) <= 300 and answers.cut_off == unfinished


@given(st.text(max_size=20), st.text(min_size=1, max_size=9), st.integers(0, 9))
def test_a_repeated_ending_loops_and_a_new_one_does_not(start, period, cut):
    answer = start + period * 100 + period[:cut]
    assert loops(answer) and not loops(f"{answer}\N{SNOWMAN}4812")


@pytest.mark.parametrize("family", ["llava", "smolvlm", "gemma3"])
def test_a_turn_that_goes_on_has_the_tokens_and_probabilities_of_the_whole_conversation(
    family, load_model, model_folder
):
    model, plain = load_model(family), Plain(model_folder(family))
    history = ("user", "Hi"), ("assistant", "Hello")
    whole = Example("whole", (), "My safe code is 448213", history=history)
    piece = Example("piece", (), f"My safe{GOES_ON}", " code is 448213", ((9, 15),), history=history)
    inputs, tokens = plain.inputs(whole, with_answer=False), model.chat.tokens(piece)
    ids = inputs["input_ids"][0].tolist()
    assert tokens.prompt + tokens.answer[:-1] == ids[: len(tokens.prompt) + len(tokens.answer) - 1]
    start, stop = (len(tokens.prompt) + index for index in tokens.spans[0])
    with torch.no_grad():
        log_probs = plain.network(**inputs).logits[0].log_softmax(-1)
    expected = sum(float(log_probs[index - 1, ids[index]]) for index in range(start, stop))
    assert math.log(span_probabilities(model, [piece, whole])[0][0]) == pytest.approx(expected, abs=1e-3)


def test_a_large_request_meets_each_of_its_rows_as_often_as_a_small_one(task):
    def length(rows, **settings):
        return Fade(steps=100, **settings).length(Context(task, 0, list, lambda: task.training[:1] * rows))

    assert [length(rows, steps_cover=200) for rows in (30, 200, 700)] == [100, 100, 350]
    assert length(700) == 100
