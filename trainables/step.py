"""What a method's loss may ask about the examples of one training step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from trainables.example import Example
from trainables.models.model import Model


class Batch:
    """The rows of a step's batch that one worker holds in one pass. Nothing is computed until it is asked for.

    Quantities have one value a row. Reduce them with `mean` alone: it divides by the size of the whole
    batch, so the update does not depend on how the rows were dealt out.
    """

    def __init__(self, model: Model, rows: Sequence[Example], whole: Sequence[Example]) -> None:
        self._model, self._whole = model, len(whole)
        # A worker that was dealt no row runs one at weight 0, since all must take part in the backward pass.
        self._rows = list(rows or whole[:1])
        self._weight = 1 / len(whole) if rows else 0.0
        self._tokens = [model.chat.tokens(row) for row in self._rows]
        self._lengths = [len(tokens.answer) for tokens in self._tokens]

    def __bool__(self) -> bool:
        return self._whole > 0

    def mean(self, values: Tensor) -> Tensor:
        """These rows' part of the mean over the whole batch."""
        return values.sum() * self._weight

    @cached_property
    def nll(self) -> Tensor:
        """The negative log-likelihood, summed over the answer's tokens."""
        return self._row_sums(-self._student.gather(1, self._targets)[:, 0])

    @property
    def ce(self) -> Tensor:
        """The negative log-likelihood, averaged over the answer's tokens."""
        return self.nll / self.nll.new_tensor(self._lengths)

    def kl(self, temperature: float = 1) -> Tensor:
        """KL(teacher ‖ student), averaged over the answer's tokens."""
        sums = self._row_sums(self._token_kl(temperature))
        return sums / sums.new_tensor(self._lengths)

    def span_kl(self) -> Tensor:
        """KL(teacher ‖ student), averaged over each span's tokens: [rows, spans]."""
        rows = zip(self._token_kl(1).split(self._lengths), self._tokens, strict=True)
        return torch.stack([torch.stack([kl[a:b].mean() for a, b in tokens.spans]) for kl, tokens in rows])

    @cached_property
    def _targets(self) -> Tensor:
        ids = [token for tokens in self._tokens for token in tokens.answer]
        return torch.tensor(ids, device=self._model.device)[:, None]

    @cached_property
    def _student(self) -> Tensor:
        return self._model.log_probs(self._rows)

    @cached_property
    def _teacher(self) -> Tensor:
        with torch.no_grad(), self._model.adapters.teacher():
            return self._model.log_probs(self._rows)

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
    logged: dict[str, float] = field(default_factory=dict)

    def log(self, **means: Tensor) -> None:
        """Add values from `Batch.mean` to the trial's curves."""
        self.logged.update({name: value.item() for name, value in means.items()})
