"""A loss as a method computes it, and its ingredients as plain transformers does."""

import torch

from tests.plain import kl
from trainables.training.step import Batch, Step


def loss_of(method, model, forget=(), retain=(), prepared=None, **others):
    step = Step(
        Batch(model, forget, forget),
        Batch(model, retain, retain),
        {n: Batch(model, r, r) for n, r in others.items()},
        prepared,
    )
    return method.loss(step).item(), {name: value.item() for name, value in step.logged.items()}


def ce(plain, example):
    targets, log_probs = plain.answer(example)
    return torch.nn.functional.nll_loss(log_probs, targets).item()


def kls(teacher, student, example, temperature=1.0):
    return kl(teacher.answer(example)[1], student.answer(example)[1], temperature)


def mean(values):
    values = [float(value) for value in values]
    return sum(values) / len(values)
