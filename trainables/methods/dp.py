"""DP: fine-tuning from Base with the gradient of the private tokens clipped for each example, and noised.

It has no ε: the other tokens still condition on the private ones.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from pydantic import NonNegativeFloat, PositiveFloat

from trainables.keys import rng_for
from trainables.methods.finetune import Supervised
from trainables.methods.probing import needs_pairs

if TYPE_CHECKING:
    from torch import Tensor

    from trainables.benchmarks import Benchmark
    from trainables.training.context import Context
    from trainables.training.step import Step


class DP(Supervised):
    name = "dp"
    starts_from = "base"
    rows_a_pass = 1  # a row's own gradient would otherwise cost a backward pass over the whole batch

    clip_norm: PositiveFloat = 1.0
    noise_multiplier: NonNegativeFloat = 0.6

    def objection(self, benchmark: Benchmark) -> str | None:
        return needs_pairs(benchmark)

    def loss(self, step: Step) -> Mapping[str, Tensor]:
        batch = step.retain
        private = batch.span_nll / batch.lengths
        return {"loss": batch.mean(batch.ce - private + batch.clipped(private, self.clip_norm))}

    def combine(
        self, gradients: Mapping[str, Tensor], values: Mapping[str, float], context: Context, step: int
    ) -> Tensor:
        import torch

        gradient, rows = gradients["loss"], len(self.draw(context, step).retain)
        generator = torch.Generator(gradient.device).manual_seed(
            rng_for("dp", context.seed, step).getrandbits(63)
        )
        noise = torch.randn(gradient.shape, generator=generator, device=gradient.device)
        return gradient + self.noise_multiplier * self.clip_norm * noise / rows
