"""The token-by-token methods have the gradients of their formulas, written out on plain transformers and PEFT."""

import pytest
import torch
from peft import PeftModel

from tests.plain import Plain
from tests.trainables.training import leaking, short
from trainables.training.step import Batch, Step


def undial(logits, teacher, token):
    lowered = teacher - 3 * torch.eye(len(teacher))[token]
    return -(lowered.softmax(0) * logits.log_softmax(0)).sum()


def ce_u(logits, teacher, token):
    others = logits.detach().softmax(0) * (1 - torch.eye(len(logits))[token])
    return -(others / others.sum() * logits.log_softmax(0)).sum()


def wga(logits, teacher, token):
    p = logits.softmax(0)[token]
    return p.item() ** 0.3 * p.log()


def satimp(logits, teacher, token):
    p = logits.softmax(0)[token]
    return p.item() ** 0.2 * (1 - p.item()) ** 30 * p.log()


def pdu(logits, teacher, token):
    return (logits.max() - logits.mean()) ** 2


def ce(logits, teacher, token):
    return -logits.log_softmax(0)[token]


def plain_mean(formula, student, teacher, rows):
    means = []
    for row in rows:
        tokens, teachers = teacher.answer(row)
        start = student.inputs(row, with_answer=False)["input_ids"].shape[1] - 1
        logits = student.network(**student.inputs(row, with_answer=True)).logits[0, start:]
        means.append(sum(map(formula, logits, teachers, tokens)) / len(tokens))
    return sum(means) / len(means)


def our_gradient(loss, model):
    trained = model.adapters.trained
    named = trained.named(torch.autograd.grad(loss, trained.weights))
    return torch.cat([each.flatten() for _, each in sorted(named.items())])


def gradient(loss, network):
    weights = [weight for _, weight in sorted(network.named_parameters()) if weight.requires_grad]
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, weights)])


@pytest.mark.parametrize(
    ("name", "settings", "formula"),
    [
        ("undial", {"penalty": 3}, undial),
        ("ce-u", {}, ce_u),
        ("wga", {"beta": 0.3}, wga),
        ("satimp", {"beta1": 0.2, "beta2": 30}, satimp),
        ("pdu", {}, pdu),
    ],
)
def test_the_gradient_is_the_formulas(pair, people_task, model_folder, tmp_path, name, settings, formula):
    model, teacher, _ = pair
    model.adapters.save(tmp_path / "student", "small")
    student = Plain(model_folder(), [tmp_path / "vanilla"])
    student.network = PeftModel.from_pretrained(student.network, tmp_path / "student", is_trainable=True)
    forget, retain = people_task.forget_records[1:4], people_task.retain[:2]
    expected = plain_mean(formula, student, teacher, forget) + 0.1 * plain_mean(ce, student, teacher, retain)

    method = short(name, retain_weight=0.1, **settings)
    loss = method.loss(Step(Batch(model, forget, forget), Batch(model, retain, retain)))
    if isinstance(loss, dict):
        gradients = {key: our_gradient(term, model) for key, term in loss.items()}
        ours = method.combine(gradients, {"retain_ce": 1}, leaking(people_task), 0)
    else:
        ours = our_gradient(loss, model)
    theirs = gradient(expected, student.network)
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def test_pdu_raises_its_weight_while_the_bound_is_broken_and_never_lets_it_fall_below_0(people_task):
    method = short("pdu", retain_weight=1, dual_lr=2, epsilon=0.5, warmup_steps=1)
    context, gradients = leaking(people_task), {"margin": torch.zeros(1), "retain_ce": torch.ones(1)}
    weights = [
        method.combine(gradients, {"retain_ce": value}, context, step).item()
        for step, value in enumerate([9, 1, 0, 0, 0, 0])
    ]
    assert weights == [1, 1, 2, 1, 0, 0]


def test_ce_u_draws_no_retain_set_by_default(people_task):
    assert not short("ce-u").draw(leaking(people_task), 0).retain
