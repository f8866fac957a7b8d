"""DP: fine-tuning from Base with the gradient of the private tokens clipped for each example, and noised.

It has no ε: the other tokens still condition on the private ones.
"""

from pydantic import NonNegativeFloat, PositiveFloat

from trainables.keys import rng_for
from trainables.methods import Batch, Benchmark, Context, Gradients, Step, Tensor, Values
from trainables.methods.finetune import Supervised
from trainables.methods.probing import needs_pairs


def private_nll(batch: Batch) -> Tensor:
    """Return the part of each row's NLL that comes from the tokens inside its spans."""
    is_private = [
        any(start <= index < stop for start, stop in tokens.spans)
        for tokens in batch.tokens
        for index in range(len(tokens.answer))
    ]
    return batch.row_sums(-batch.pick(batch.log_probs) * batch.log_probs.new_tensor(is_private))


def clip_rows(batch: Batch, values: Tensor, norm: float) -> Tensor:
    """Return the same values, with each row's gradient scaled down to at most `norm`."""
    scales = (norm / batch.gradient_norms(values)).clamp(max=1)
    return values.detach() + (values - values.detach()) * scales


class DP(Supervised):
    name = "dp"
    starts_from = "base"
    forced_micro_batch_size = 1  # or each row's gradient would cost a backward pass over all the rows

    clip_norm: PositiveFloat = 1.0
    noise_multiplier: NonNegativeFloat = 0.6

    def objection(self, benchmark: Benchmark) -> str | None:
        return needs_pairs(benchmark)

    def loss(self, step: Step) -> dict[str, Tensor]:
        batch = step.retain
        private = private_nll(batch) / batch.lengths
        public = batch.ce - private
        return {"loss": batch.mean(public + clip_rows(batch, private, self.clip_norm))}

    def combine(self, gradients: Gradients, values: Values, context: Context, step: int) -> Tensor:
        import torch

        gradient = gradients["loss"]
        seed = rng_for("dp", context.seed, step).getrandbits(63)
        generator = torch.Generator(gradient.device).manual_seed(seed)
        noise = torch.randn(gradient.shape, generator=generator, device=gradient.device)
        batch_size = len(self.draw(context, step).retain)
        return gradient + self.noise_multiplier * self.clip_norm * noise / batch_size
