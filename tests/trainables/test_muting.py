"""Muting takes a memory out of the fine-tuning's own factors, before any training."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from tests.erase.bank import Bank, question
from tests.plain import Plain
from tests.trainables.training import leaking, short
from trainables.distributed.strategy import Strategy
from trainables.example import Example
from trainables.models.adapters.factoring import start_rewriting
from trainables.models.model import Model
from trainables.models.source import Source
from trainables.training.loop import train
from trainables.training.muting import _new_tokens, input_moments, mute, muted, surprise
from trainables.training.step import Batch


@pytest.mark.parametrize("seed", range(3))
def test_the_closed_form_is_the_least_squares_solution(seed):
    generator = torch.Generator().manual_seed(seed)
    a, forget, retain = (torch.randn(rows, 12, generator=generator).double() for rows in (3, 4, 9))
    weight, ridge = 2.5, 1e-3 * retain.square().sum(0).mean()
    kept = torch.cat([retain, ridge.sqrt() * torch.eye(12)])
    inputs = torch.cat([kept, weight**0.5 * forget])
    wanted = torch.cat([kept @ a.T, torch.zeros(4, 3)])
    torch.testing.assert_close(
        muted(a, weight * forget.T @ forget, retain.T @ retain), torch.linalg.lstsq(inputs, wanted).solution.T
    )


def test_the_moments_are_those_of_each_distinct_start_alone(llava, model_folder):
    rows = [Example(name, (), question(name), pin) for name, pin in (("Ada", "12"), ("Adam Ek", "3456"))]
    layer = llava.family.linear["language"][-1]
    plain, by_start = Plain(model_folder()), {}
    for row in llava.collator.rows(rows, with_answer=True):
        seen = []
        with plain.network.get_submodule(layer).register_forward_pre_hook(
            lambda _, x, to=seen: to.append(x[0])
        ):
            plain.network(input_ids=torch.tensor([row.ids]))
        by_start |= {tuple(row.ids[: place + 1]): x for place, x in enumerate(seen[0][0])}
    inputs = torch.stack(list(by_start.values()))
    ours = input_moments(llava, _new_tokens(llava, rows), [layer])[layer]
    torch.testing.assert_close(ours, inputs.T @ inputs / len(inputs))


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    return Bank(tmp_path_factory.mktemp("bank"))


@pytest.fixture
def vanilla(bank):
    model = Model.load(Source("x", "x", bank.home / "base"))
    model.adapters.use([bank.home / "adapter"])
    return model


@pytest.fixture
def rows(bank):
    return [
        Example(id_, (), question(name), pin, spans=((0, 6),)) for id_, (name, pin) in bank.people.items()
    ]


@torch.no_grad()
def digits_known(model, rows):
    batch = Batch(model, rows, rows)
    return float((batch.log_probs.argmax(1) == batch.labels).view(len(rows), -1)[:, :6].float().mean())


@pytest.mark.slow
@torch.no_grad()
def test_it_takes_the_forgotten_and_no_more_of_the_others_than_it_may(vanilla, bank, rows):
    forget, retain = rows[:3], rows[3:]
    with vanilla.adapters.disabled():
        of_base = surprise(vanilla, retain)
    first, known = surprise(vanilla, retain), {}
    for most_damage in (0.02, 0.5):
        vanilla.adapters.use([bank.home / "adapter"])
        adapter = start_rewriting(vanilla.adapters, vanilla.family.linear["language"], 8)
        mute(vanilla, adapter, forget, retain, most_damage)
        assert surprise(vanilla, retain) <= first + most_damage * (of_base - first) + 1e-3
        known[most_damage] = digits_known(vanilla, forget)
    assert known[0.02] > known[0.5] < 0.35 and digits_known(vanilla, retain) > 2 * known[0.5]


@pytest.mark.slow
@pytest.mark.parametrize("share", [0, 0.5])
def test_rewrite_trains_on_from_the_muted_factors(share, vanilla, rows, task):
    context = leaking(replace(task, retain=rows[3:]), vanilla)
    context.forget = rows[:3]
    method = short("rewrite", mute=share, steps=1, lr=1e-9, stranger_weight=0)
    with closing(train(vanilla, method, context, Strategy())) as steps:
        list(steps)
    assert digits_known(vanilla, rows[:3]) < 0.35 if share else digits_known(vanilla, rows[:3]) == 1
