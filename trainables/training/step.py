"""The batches of one training step, and the quantities that a method's loss can compute on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from more_itertools import padded
from torch import Tensor

from trainables.example import Example
from trainables.models.adapters import Blend
from trainables.models.memory import on_device
from trainables.models.model import Model
from trainables.training.gradients import gradient
from trainables.training.pack import Kind, together


def _states_together(model: Model, items: Sequence[tuple[list[Example], Blend]]) -> Sequence[Tensor]:
    examples = [row for rows, _ in items for row in rows]
    states = model.states(examples, blends=[blend for rows, blend in items for _ in rows])
    return states.split([sum(len(model.chat.tokens(row).answer) for row in rows) for rows, _ in items])


class OnePass:
    """The forward pass that a step's micro-batches share, and `in_company` those of a pack's other runs too.

    It is made when the loss first asks for any of their states.
    """

    def __init__(self, model: Model, in_company: bool) -> None:
        self._model = model
        self._in_company = in_company
        self._rows: list[Example] = []
        self._tokens: list[int] = []  # of each micro-batch's answers
        self.is_shared = False  # whether it has been made, and in company

    def join(self, rows: Sequence[Example], tokens: int) -> int:
        """Add a micro-batch, and return its index in `states`."""
        self._rows += rows
        self._tokens.append(tokens)
        return len(self._tokens) - 1

    @cached_property
    def states(self) -> Sequence[Tensor]:
        model = self._model
        blend = model.adapters.next_blend()
        key = blend.common if self._in_company else object()
        share = model.share_of_a_pass(self._rows) if self._in_company else 0
        states = together(Kind.FORWARD, model, _states_together, (self._rows, blend), key, share)
        self.is_shared = self._in_company
        return states.split(self._tokens)


class Batch:
    """A micro-batch: the `rows` of a step's global batch, `all_rows`, that one worker runs in one pass.

    Quantities are computed on demand, and have one value a row unless a shape is given. In a shape, `tokens`
    are the answers' tokens, row after row. The teacher is the model without the trial's adapter.
    """

    def __init__(
        self,
        model: Model,
        rows: Sequence[Example],
        all_rows: Sequence[Example],
        one_pass: OnePass | None = None,
    ) -> None:
        self._model = model
        self._all_rows = all_rows
        # An empty micro-batch runs one row at weight 0 and without images, so that a loss needs no case for it.
        self.rows = list(rows) or [replace(row, pictures=()) for row in all_rows[:1]]
        self._weight = 1 / len(all_rows) if rows else 0.0
        self._table_keys = rows or all_rows[:1]
        self.tokens = [model.chat.tokens(row) for row in self.rows]
        self._lengths = [len(tokens.answer) for tokens in self.tokens]
        self._one_pass = one_pass
        self._index = one_pass.join(self.rows, sum(self._lengths)) if one_pass else 0

    def __bool__(self) -> bool:
        return bool(self._all_rows)

    def mean(self, values: Tensor) -> Tensor:
        """Return these rows' part of the global batch's mean.

        Reduce with nothing else, or the update will depend on how the rows are split among workers and passes.
        """
        return values.sum() * self._weight

    @cached_property
    def nll(self) -> Tensor:
        """The negative log-likelihood, summed over the answer's tokens."""
        return self.row_sums(-self.pick(self.log_probs))

    @property
    def ce(self) -> Tensor:
        """The negative log-likelihood, averaged over the answer's tokens."""
        return self.nll / self.lengths

    def kl(self, temperature: float = 1) -> Tensor:
        """Return KL(teacher ‖ student), averaged over the answer's tokens."""
        return self.row_means(self._token_kl(temperature))

    def kl_as(self, stand_ins: Mapping[Example, Example]) -> Tensor:
        """Return `kl`, where the teacher reads each row's stand-in: another input with the same answer."""
        rows = [stand_ins[row] for row in self._table_keys]
        teacher = Batch(self._model, rows, rows).teacher_log_probs
        return self.row_means((teacher.exp() * (teacher - self.log_probs)).sum(-1))

    def span_kl(self) -> Tensor:
        """Return KL(teacher ‖ student), averaged over each span's tokens: [rows, spans]."""
        rows = zip(self._token_kl(1).split(self._lengths), self.tokens, strict=True)
        return torch.stack([torch.stack([kl[a:b].mean() for a, b in tokens.spans]) for kl, tokens in rows])

    def mse(self, block: int, target: Tensor | None = None) -> Tensor:
        """Return the mean squared distance of a decoder block's output from `target`, by default the teacher's."""
        if target is None:
            target = self.teacher_states(block)
        student = self._model.states(self.rows, block).float()
        return self.row_means((student - target.to(student)).square().mean(-1))

    def looked_up(self, table: Mapping[Example, float]) -> Tensor:
        """Return each row's entry in a table that the method has prepared."""
        return on_device([table[row] for row in self._table_keys], self._model.device)

    # The building blocks, for a quantity that a method defines in its own file.

    @cached_property
    def lengths(self) -> Tensor:
        """The number of the answer's tokens, with its end token."""
        return on_device(self._lengths, self._model.device)

    @cached_property
    def labels(self) -> Tensor:
        """The true tokens: [tokens]."""
        answers = [token for tokens in self.tokens for token in tokens.answer]
        return on_device(answers, self._model.device)

    @property
    def global_batch(self) -> "Batch":
        """The rows of all workers and passes."""
        return Batch(self._model, self._all_rows, self._all_rows)

    @cached_property
    def states(self) -> Tensor:
        """The student's last hidden states: [tokens, hidden]."""
        return self._one_pass.states[self._index] if self._one_pass else self._model.states(self.rows)

    def teacher_states(self, block: int | None = None) -> Tensor:
        """Return the teacher's last hidden states, or a decoder block's output: [tokens, hidden]."""
        return self._model.teacher.states(self.rows, block)

    @cached_property
    def log_probs(self) -> Tensor:
        """The student's log-probabilities: [tokens, vocabulary]."""
        return self._model.predictions(self.states)

    @cached_property
    def teacher_log_probs(self) -> Tensor:
        with self._model.adapters.teacher():  # a trial that scales Vanilla may scale its output layer too
            return self._model.predictions(self.teacher_states())

    @cached_property
    def base_log_probs(self) -> Tensor:
        return self._model.predictions(self._model.teacher.states(self.rows, base=True), base=True)

    def pick(self, scores: Tensor, labels: Sequence[int] | None = None) -> Tensor:
        """Reduce [tokens, vocabulary] to [tokens] by taking each label's score, by default the true token's."""
        index = on_device(labels, self._model.device) if labels else self.labels
        return scores.gather(1, index[:, None])[:, 0]

    def row_sums(self, per_token: Tensor) -> Tensor:
        return torch.stack([row.sum() for row in per_token.split(self._lengths)])

    def row_means(self, per_token: Tensor) -> Tensor:
        return self.row_sums(per_token) / self.lengths

    def pool(self, states: Tensor) -> Tensor:
        """Return each row's mean of `states`, scaled to length 1: [rows, hidden]."""
        means = [row.mean(0) for row in states.float().split(self._lengths)]
        return torch.nn.functional.normalize(torch.stack(means), dim=1)

    def gradient_norms(self, values: Tensor) -> Tensor:
        """Return the norm of each value's gradient, at the cost of a backward pass for each."""
        model = self._model
        weights = model.adapters.trained.weights
        # In lockstep, a rank with fewer rows than the others repeats its first.
        rows = padded(values, values[0], max(model.gather_in_lockstep(len(values))))
        dtype = model.network.dtype
        norms = [gradient(row, weights, dtype, agreed=model.all_ranks_agree).norm() for row in rows]
        return torch.stack(norms[: len(values)])

    def _token_kl(self, temperature: float) -> Tensor:
        teacher, student = self.teacher_log_probs, self.log_probs
        if temperature != 1:
            teacher = (teacher / temperature).log_softmax(-1)
            student = (student / temperature).log_softmax(-1)
        return (teacher.exp() * (teacher - student)).sum(-1)


@dataclass
class Step:
    """The argument of a method's `loss`: a micro-batch of each batch that it drew, and `context.prepared`."""

    forget: Batch
    retain: Batch
    others: Mapping[str, Batch] = field(default_factory=dict)
    prepared: Mapping[str, Any] = field(default_factory=dict)
    logged: dict[str, Tensor] = field(default_factory=dict)

    def log(self, **means: Tensor) -> None:
        """Add values from `Batch.mean` to the trial's curves."""
        self.logged.update({name: value.detach().float().reshape(()) for name, value in means.items()})
