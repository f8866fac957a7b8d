"""Muting takes a memory out of the fine-tuning's own factors, before any training."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from tests.erase.bank import Bank, question
from tests.trainables.training import leaking, short
from trainables.distributed.strategy import Strategy
from trainables.example import Example
from trainables.models.model import Model
from trainables.models.source import Source
from trainables.training.loop import train
from trainables.training.muting import mute, muted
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
        muted(a, forget, retain, weight), torch.linalg.lstsq(inputs, wanted).solution.T
    )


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
def test_it_takes_more_from_the_forgotten_the_higher_its_goal_and_less_from_the_others(vanilla, bank, rows):
    forget, retain = rows[:3], rows[3:]
    known = {}
    for goal in (0, 0.3, 0.8):
        vanilla.adapters.use([bank.home / "adapter"])
        adapter = vanilla.adapters.start_rewriting(vanilla.family.linear["language"], 8)
        mute(vanilla, adapter, forget, retain, goal)
        known[goal] = digits_known(vanilla, forget)
    assert known[0] == 1 > known[0.3] > known[0.8]
    assert known[0.8] < 0.35 and digits_known(vanilla, retain) > 2 * known[0.8]


@pytest.mark.slow
@pytest.mark.parametrize("goal", [0, 0.8])
def test_rewrite_trains_on_from_the_muted_factors(goal, vanilla, rows, task):
    context = leaking(replace(task, retain=rows[3:]), vanilla)
    context.forget = rows[:3]
    method = short("rewrite", mute=goal, steps=1, lr=1e-9, stranger_weight=0)
    with closing(train(vanilla, method, context, Strategy())) as steps:
        list(steps)
    assert digits_known(vanilla, rows[:3]) < 0.35 if goal else digits_known(vanilla, rows[:3]) == 1
