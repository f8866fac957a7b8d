"""The quantities that the release's example methods ask of a batch."""

import torch
from trainables.step import Batch

from tests.plain import Plain
from trainables.models.lora import Lora


def test_a_batch_still_has_the_quantities_that_moved_to_their_methods(load_model, model_folder, task):
    model, rows = load_model(), task.training[:3]
    weights = model.adapters.start(model.family.linear["language"], Lora(4, 4)).weights
    batch = Batch(model, rows[:2], rows)  # the new adapter changes nothing yet, so the student is Base

    torch.testing.assert_close(batch.kl_from_base(), torch.zeros(2), atol=1e-5, rtol=0)
    torch.testing.assert_close(batch.excess_over_base(), torch.full((2,), 2.0).log())
    torch.testing.assert_close(batch.pooled, batch.teacher_pooled())
    torch.testing.assert_close(batch.pooled, batch.teacher_pooled(whole=True)[:2])
    assert len(batch.teacher_pooled(whole=True)) == 3
    assert torch.equal(batch.ce_of_random_labels(1), batch.ce_of_random_labels(1))
    assert not torch.equal(batch.ce_of_random_labels(1), batch.ce_of_random_labels(2))

    targets, log_probs = Plain(model_folder()).answer(rows[0])
    nll = torch.nn.functional.nll_loss(log_probs, targets, reduction="none")
    inside = {index for start, stop in model.chat.tokens(rows[0]).spans for index in range(start, stop)}
    torch.testing.assert_close(batch.span_nll[0], nll[sorted(inside)].sum(), atol=1e-3, rtol=1e-4)

    gradients = torch.autograd.grad(batch.clipped(batch.ce, 1e-3)[0], weights)
    torch.testing.assert_close(torch.cat([part.flatten() for part in gradients]).norm(), torch.tensor(1e-3))
