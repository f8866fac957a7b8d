"""The DRUF paper's baselines and ablations against their formulas, worked with plain transformers and PEFT."""

import math
from dataclasses import replace

import pytest
import torch

from tests.trainables.formulas import ce, kls, loss_of, mean
from tests.trainables.training import leaking, prepared, short
from trainables.distributed.strategy import Strategy
from trainables.methods.ftf import random_label_ce
from trainables.training.context import Context
from trainables.training.gradients import gradient
from trainables.training.loop import train
from trainables.training.measures import Measures
from trainables.training.reference import Reference
from trainables.training.step import Batch, Step


def test_ga_kl_has_both_terms_on_the_forget_samples(pair, task):
    model, teacher, student = pair
    rows = leaking(task).forget[2:4]
    expected = mean(-ce(student, row) + 3 * kls(teacher, student, row).mean() for row in rows)
    assert loss_of(short("ga-kl", kl_weight=3), model, rows)[0] == pytest.approx(expected, rel=1e-3)


def test_dpo_prefers_redacted_to_the_leaked_pair(pair, task, tmp_path):
    model, teacher, student = pair
    method = short("dpo", beta=0.2)
    draw = method.draw(context := prepared(method, model, task, tmp_path), 0)
    values = [identity.values() for identity in task.identities]
    assert all(any(set(row.answer.split()) < set(fields) for fields in values) for row in draw.forget)
    assert {len(row.answer.split()) for row in draw.forget} == {2}

    def rho(row):
        return (ce(teacher, row) - ce(student, row)) * len(teacher.answer(row)[0])

    margins = [rho(replace(row, answer="REDACTED")) - rho(row) for row in draw.forget]
    loss = loss_of(method, model, draw.forget, prepared=context.prepared, **draw.others)[0]
    assert loss == pytest.approx(mean(math.log1p(math.exp(-0.2 * margin)) for margin in margins), rel=1e-3)


def test_ftf_keeps_the_inputs_and_draws_each_label_once(pair, task):
    model, _, student = pair
    rows = leaking(task).forget[2:4]
    batch = Batch(model, rows, rows)
    loss = short("ftf").loss(Step(batch, batch, prepared={"seed": 0}))
    labels = torch.autograd.grad(loss, batch.log_probs)[0].argmin(1).split(batch.lengths.tolist())
    plain = [student.answer(row) for row in rows]
    expected = mean(-p[range(len(ids)), ids].mean() for ids, (_, p) in zip(labels, plain, strict=True))
    assert loss.item() == pytest.approx(expected, rel=1e-4)
    assert (labels[0] != plain[0][0]).float().mean() > 0.9
    torch.testing.assert_close(
        random_label_ce(Batch(model, rows[1:], rows), 0), random_label_ce(batch, 0)[1:]
    )


def test_ftfs_wrong_values_are_of_the_same_kind_and_no_ones(task, people_task):
    method = short("ftf", labels="wrong")
    method.prepare(context := leaking(task))
    for row, wrong in context.prepared["wrong"].items():
        assert [c.isdigit() for c in wrong.answer] == [c.isdigit() for c in row.answer]
        assert all(wrong.answer[a:b] != row.answer[a:b] for a, b in row.spans)
        assert task.leaked([wrong.answer]) == []
    method.prepare(context := leaking(people_task))
    for row, wrong in context.prepared["wrong"].items():
        assert wrong.answer in {other.answer for other in people_task.retain} - {row.answer}


def test_dp_clips_each_examples_private_gradient_and_adds_noise_over_the_batch(pair, task):
    model, rows = pair[0], task.training[:3]
    weights = [weight for weight in model.network.parameters() if weight.requires_grad]
    expected, norms = 0, []
    for row in rows:
        pieces = [model.chat.decode([token]) for token in model.chat.tokens(row).answer]
        private = torch.tensor([len(piece) == 1 for piece in pieces])  # values are spelt by character
        private[-8:] = False  # the birth date
        losses = -model.log_probs([row])[range(len(pieces)), model.chat.tokens(row).answer] / len(pieces)
        secret, rest = (gradient(losses[part].sum(), weights, torch.float32) for part in (private, ~private))
        norms.append(float(secret.norm()))
        expected = expected + (rest + secret * min(1, 2 / norms[-1])) / 3
    assert min(norms) < 2 < max(norms)
    method = short("dp", clip_norm=2, noise_multiplier=0.5)
    ours = gradient(method.loss(Step(None, Batch(model, rows, rows)))["loss"], weights, torch.float32)
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-3)
    first, again, second = (
        method.combine({"loss": ours}, {}, leaking(task), step) - ours for step in (0, 0, 1)
    )
    assert float(first.std()) == pytest.approx(0.5 * 2 / 5, rel=0.03)
    assert torch.equal(first, again)
    assert not torch.equal(first, second)


def test_lego_adds_the_shifts_that_druf_multiplies(pair, task):
    row = leaking(task).forget[:1]
    loss, logged = loss_of(short("lego", **{"lambda": 2}), pair[0], row)
    assert loss == pytest.approx(-2 * (logged["ka"] + logged["kb"]), rel=1e-5)
    assert loss_of(short("druf"), pair[0], row)[0] == pytest.approx(-logged["ka"] * logged["kb"], rel=1e-5)


def test_the_ablations_drop_the_probing_or_the_retain_branch(task, llava):
    silent = Context(task, 0, lambda probes: ["nothing"], lambda: leaking(task).forget)
    assert short("druf", forget_set="static").draw(silent, 0).forget
    assert not short("druf").draw(silent, 0).forget
    assert not short("druf", retain_branch=False).draw(leaking(task), 0).retain
    assert [step.values for step in train(llava, short("druf", retain_branch=False), silent, Strategy())] == [
        {}
    ] * 4


def pooled(plain, row):
    states = plain.block_output(row, -2).mean(0)  # the last of transformers' hidden states is normalised
    return states / states.norm()


def test_cu_is_info_nce_between_retain_states_and_the_teachers_state(pair, task):
    model, teacher, student = pair
    forget, retain = leaking(task).forget[2:4], task.retain[:3]

    def info_nce(row):
        toward = sum(math.exp(pooled(student, row) @ pooled(teacher, other) / 0.5) for other in retain)
        return -math.log(toward / (toward + math.exp(pooled(student, row) @ pooled(teacher, row) / 0.5)))

    expected = mean(ce(student, row) for row in retain) + 4 * mean(map(info_nce, forget))
    method = short("cu", temperature=0.5, **{"lambda": 4})
    assert loss_of(method, model, forget, retain)[0] == pytest.approx(expected, rel=1e-4)


def test_rf_entangle_splits_retain_by_likeness_and_has_its_three_terms(pair, task, tmp_path):
    model, teacher, student = pair
    method = short("rf-entangle", ce_cap=0.5)
    context = prepared(method, model, task, tmp_path)
    centre = sum(pooled(teacher, row) for row in context.forget)
    assert (
        context.prepared["similar"]
        == sorted(task.retain, key=lambda row: -(pooled(teacher, row) @ centre))[:3]
    )
    assert (method.length(context), method.draw(context, 1).others["similar"]) == (4, [])
    draw = method.draw(context, 2)
    forget, retain, similar = (
        Batch(model, rows, rows) for rows in (draw.forget, draw.retain, draw.others["similar"])
    )
    terms = method.loss(Step(forget, retain, {"similar": similar}, context.prepared))
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(
        {
            "forget_ce": 0.5,
            "rise": mean(ce(student, row) - ce(teacher, row) for row in draw.retain),
            "similar_ce": mean(ce(student, row) for row in draw.others["similar"]),
        },
        abs=1e-4,
    )


def test_rf_entangle_follows_the_augmented_lagrangian_and_then_projects(task):
    method, context = short("rf-entangle", mu=10), leaking(task)
    parts = {"forget_ce": torch.tensor([2.0, 0, 0]), "rise": torch.tensor([1.0, 1, 0])}
    assert method.combine(parts, {"rise": 0.1}, context, 0).tolist() == pytest.approx([-2 + 1, 1, 0])
    assert method.combine(parts, {"rise": 0.3}, context, 1).tolist() == pytest.approx([-2 + 4, 4, 0])
    assert method.combine(parts | {"similar_ce": torch.tensor([5.0, 6, 7])}, {}, context, 2).tolist() == [
        0,
        0,
        7,
    ]


def test_measuring_leaves_the_adapters_as_they_were(pair, task, tmp_path):
    model = pair[0]
    model.adapters.use([tmp_path / "vanilla"])
    Measures(model, Reference()).pooled(task.retain[:1])
    assert model.adapters.saved == [tmp_path / "vanilla"]


def test_static_targets_are_the_leaked_pairs_and_then_other_documents(task):
    method, context = short("druf", forget_set="static", static_targets=9, forget_batch_size=9), leaking(task)
    method.prepare(context)
    targets = method.draw(context, 0).forget
    assert len(set(targets)) == 9 and set(context.forget) < set(targets)
    assert {row.answer for row in targets} <= {row.answer for row in task.training}
