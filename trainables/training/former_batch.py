"""Quantities that `Batch` had in earlier releases, kept for plugins. Each now lives in its method's file."""

from typing import Any

from torch import Tensor

from trainables.methods import dp, ftf, unlink


class FormerQuantities:
    ce_of_random_labels = ftf.random_label_ce
    kl_from_base = unlink.kl_from_base
    excess_over_base = unlink.excess_over_base
    clipped = dp.clip_rows
    span_nll = property(dp.private_nll)

    @property
    def pooled(self: Any) -> Tensor:
        return self.pool(self.states)

    def teacher_pooled(self: Any, whole: bool = False) -> Tensor:
        batch = self.global_batch if whole else self
        return batch.pool(batch.teacher_states())
