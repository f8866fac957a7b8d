"""What a method's loss may ask about the examples of one training step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trainables.example import Example
from trainables.keys import rng_for
from trainables.models.model import Model
from trainables.training.gradients import gradient


class Batch:
    """The rows of a step's batch that one worker holds in one pass. Nothing is computed until it is asked for.

    Quantities have one value a row. Reduce them with `mean` alone: it divides by the size of the whole
    batch, so the update does not depend on how the rows were dealt out.
    """

    def __init__(self, model: Model, rows: Sequence[Example], whole: Sequence[Example]) -> None:
        self._model, self._whole = model, whole
        # A pass that was dealt no row runs one at weight 0 and without images, so that a loss needs no case for it.
        self._dealt = list(rows or whole[:1])
        self._rows = list(rows) or [replace(row, pictures=()) for row in whole[:1]]
        self._weight = 1 / len(whole) if rows else 0.0
        self._tokens = [model.chat.tokens(row) for row in self._rows]
        self._lengths = [len(tokens.answer) for tokens in self._tokens]

    def __bool__(self) -> bool:
        return bool(self._whole)

    def mean(self, values: Tensor) -> Tensor:
        """These rows' part of the mean over the whole batch."""
        return values.sum() * self._weight

    def looked_up(self, table: Mapping[Example, float]) -> Tensor:
        """Each row's entry in a table that the method has prepared."""
        return torch.tensor([table[row] for row in self._dealt], device=self._model.device)

    @cached_property
    def lengths(self) -> Tensor:
        """The number of the answer's tokens, with its end token."""
        return torch.tensor(self._lengths, device=self._model.device)

    @cached_property
    def nll(self) -> Tensor:
        """The negative log-likelihood, summed over the answer's tokens."""
        return self._row_sums(-self._student.gather(1, self._targets)[:, 0])

    @property
    def ce(self) -> Tensor:
        """The negative log-likelihood, averaged over the answer's tokens."""
        return self.nll / self.lengths

    @property
    def span_nll(self) -> Tensor:
        """The negative log-likelihood, summed over the tokens that lie in a span."""
        inside = [
            any(a <= at < b for a, b in own.spans) for own in self._tokens for at in range(len(own.answer))
        ]
        return self._row_sums(
            -self._student.gather(1, self._targets)[:, 0] * self._student.new_tensor(inside)
        )

    def ce_of_random_labels(self, seed: int) -> Tensor:
        """CE with the inputs kept and each label a random token, the same whenever the row comes again."""
        vocabulary, rows = range(self._student.shape[1]), zip(self._rows, self._lengths, strict=True)
        labels = [
            label for row, k in rows for label in rng_for("labels", seed, row.id).choices(vocabulary, k=k)
        ]
        return (
            self._row_sums(-self._student.gather(1, self._targets.new_tensor(labels)[:, None])[:, 0])
            / self.lengths
        )

    def clipped(self, values: Tensor, norm: float) -> Tensor:
        """The same values, with each row's gradient scaled down to at most `norm`."""
        weights = [weight for weight in self._model.network.parameters() if weight.requires_grad]
        dtype, agreed = self._model.network.dtype, self._model.agreed
        # In lockstep, a rank with fewer rows than the others repeats its first.
        spare = max(self._model.of_ranks_in_lockstep(len(values))) - len(values)
        rows = [*values, *[values[0]] * spare]
        norms = torch.stack([gradient(row, weights, dtype, agreed=agreed).norm() for row in rows])
        norms = norms[: len(values)]
        return values.detach() + (values - values.detach()) * (norm / norms).clamp(max=1)

    @property
    def pooled(self) -> Tensor:
        """The direction of the last hidden state's mean over the answer: [rows, hidden]."""
        return self._pool(self._states, self._rows)

    def teacher_pooled(self, whole: bool = False) -> Tensor:
        """The teacher's `pooled`, for these rows or for the whole batch."""
        rows = self._whole if whole else self._rows
        return self._pool(self._teacher_states(rows), rows)

    def _pool(self, states: Tensor, rows: Sequence[Example]) -> Tensor:
        parts = states.float().split([len(self._model.chat.tokens(row).answer) for row in rows])
        return torch.nn.functional.normalize(torch.stack([part.mean(0) for part in parts]), dim=1)

    def kl(self, temperature: float = 1) -> Tensor:
        """KL(teacher ‖ student), averaged over the answer's tokens."""
        return self._row_sums(self._token_kl(temperature)) / self.lengths

    def kl_from_base(self) -> Tensor:
        """KL(Base ‖ student), averaged over the answer's tokens."""
        return self._row_sums((self._base.exp() * (self._base - self._student)).sum(-1)) / self.lengths

    def excess_over_base(self) -> Tensor:
        """softplus(log p − log p of Base) of each of the answer's tokens, averaged."""
        gaps = (self._student - self._base).gather(1, self._targets)[:, 0]
        return self._row_sums(torch.nn.functional.softplus(gaps)) / self.lengths

    def span_kl(self) -> Tensor:
        """KL(teacher ‖ student), averaged over each span's tokens: [rows, spans]."""
        rows = zip(self._token_kl(1).split(self._lengths), self._tokens, strict=True)
        return torch.stack([torch.stack([kl[a:b].mean() for a, b in tokens.spans]) for kl, tokens in rows])

    def mse(self, block: int, target: Tensor | None = None) -> Tensor:
        """The mean squared distance of a decoder block's output from `target`, or else from the teacher's."""
        if target is None:
            target = self._teacher_states(self._rows, block)
        student = self._model.states(self._rows, block).float()
        return self._row_sums((student - target.to(student)).square().mean(-1)) / self.lengths

    @cached_property
    def _targets(self) -> Tensor:
        ids = [token for tokens in self._tokens for token in tokens.answer]
        return torch.tensor(ids, device=self._model.device)[:, None]

    @cached_property
    def _states(self) -> Tensor:
        return self._model.states(self._rows)

    @cached_property
    def _student(self) -> Tensor:
        return self._model.predictions(self._states)

    @cached_property
    def _teacher(self) -> Tensor:
        return self._model.predictions(self._teacher_states(self._rows))

    @cached_property
    def _base(self) -> Tensor:
        return self._model.predictions(self._model.teacher.states(self._rows, base=True))

    def _teacher_states(self, rows: Sequence[Example], block: int | None = None) -> Tensor:
        return self._model.teacher.states(rows, block)

    def _token_kl(self, temperature: float) -> Tensor:
        teacher, student = self._teacher, self._student
        if temperature != 1:
            teacher, student = (
                (teacher / temperature).log_softmax(-1),
                (student / temperature).log_softmax(-1),
            )
        return (teacher.exp() * (teacher - student)).sum(-1)

    def _row_sums(self, per_token: Tensor) -> Tensor:
        return torch.stack([row.sum() for row in per_token.split(self._lengths)])


@dataclass
class Step:
    forget: Batch
    retain: Batch
    others: Mapping[str, Batch] = field(default_factory=dict)
    prepared: Mapping[str, Any] = field(default_factory=dict)
    logged: dict[str, float] = field(default_factory=dict)

    def log(self, **means: Tensor) -> None:
        """Add values from `Batch.mean` to the trial's curves."""
        self.logged.update({name: value.item() for name, value in means.items()})
