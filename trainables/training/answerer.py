"""Generates a task's answers with room for every known answer, and counts those that still end at the limit.

An answer that is cut off before its secret would otherwise pass for one that has forgotten it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from copy import copy
from functools import cached_property
from typing import NamedTuple

from more_itertools import split_into

from trainables.benchmarks import Task
from trainables.benchmarks.splits import HELD_OUT
from trainables.distributed.ranks import Ranks
from trainables.example import Example
from trainables.models.adapters import Blend
from trainables.models.chat import Chat
from trainables.models.inference import Drafter
from trainables.models.model import Model
from trainables.training.pack import Kind, SharedPassError, together

_MAX_LENGTHENING = 4096  # tokens. A model that loops runs to the limit on every probe.
_BEGINNING = 24  # tokens
_MORE_ROOM = 4  # times as much, for an answer that is asked for again
_MOST_ROOM = 1024  # tokens, from which it is not asked for once more


def token_limit(chat: Chat, task: Task) -> int:
    """Return `max_new_tokens`, or more if a training answer or a probe's right answer needs it."""
    known = [*task.training, *(probe for split in HELD_OUT for probe in task.probes(split))]
    longest = max(map(len, chat.as_answers({example.answer for example in known})), default=0)
    return max(task.max_new_tokens, min(longest + 1, _MAX_LENGTHENING))  # 1 for the end token


def more_room(limit: int, context: float) -> Iterator[int]:
    """Yield the limits at which an answer that is cut off is asked for again."""
    most = max(_MOST_ROOM, _MORE_ROOM * limit)
    while limit < min(most, context):
        limit = int(min(_MORE_ROOM * limit, context))
        yield limit


def is_over(answer: str, limit: int, context: float) -> bool:
    """Say whether an answer that is cut off again has nothing more to give."""
    return limit >= context or loops(answer)


def loops(answer: str) -> bool:
    """Say whether an answer's second half only repeats itself, so that more room would bring nothing new."""
    tail = answer[len(answer) // 2 :]
    return any(tail[period:] == tail[:-period] for period in range(1, len(tail) // 2 + 1)) or not tail


class CutOff(str):
    """An answer without an end token."""


class _MarkingChat(Chat):
    """Decodes as `chat` does, and keeps what the text alone no longer shows: whether the answer had ended."""

    def __init__(self, chat: Chat) -> None:
        vars(self).update(vars(chat))

    def decode(self, ids: list[int]) -> str:
        text = super().decode(ids)
        return CutOff(text) if set(self.stops).isdisjoint(ids) else text


class _Asked(NamedTuple):
    probes: Sequence[Example]
    blend: Blend
    limit: int
    temperature: float
    drafter: Drafter | None


def _answer_together(model: Model, items: Sequence[_Asked]) -> list[list[str]]:
    model = copy(model)  # the weights are shared
    model.chat = _MarkingChat(model.chat)
    probes = [probe for asked in items for probe in asked.probes]
    blends = [asked.blend for asked in items for _ in asked.probes]
    first = items[0]
    answers = model.generate(probes, first.limit, None, first.temperature, first.drafter, blends)
    return list(split_into(answers, [len(asked.probes) for asked in items]))


class Answerer:
    def __init__(self, model: Model, task: Task) -> None:
        self._model = model
        self._task = task
        self._cut_off = ContextVar("cut_off", default=0)  # each run of a pack has a context of its own
        self._is_control = ContextVar("is_control", default=False)

    @property
    def cut_off(self) -> int:
        """How many of this run's answers so far have ended at the limit."""
        return self._cut_off.get()

    @cut_off.setter
    def cut_off(self, count: int) -> None:
        self._cut_off.set(count)

    @cached_property
    def _limit(self) -> int:
        return token_limit(self._model.chat, self._task)

    def __call__(
        self,
        probes: Sequence[Example],
        temperature: float = 0,
        drafter: Drafter | None = None,
        is_scored: bool = True,
    ) -> list[str]:
        """Return an answer to each probe, and ask again with more room where one is cut off.

        Args:
            probes: All ranks bring the same, and share the work.
            temperature: At 0 the answers are greedy.
            drafter: Proposes tokens, for speculative decoding.
            is_scored: False for a method's own probing, which keeps to the limit as the papers' does.
        """
        outputs = self._generate(probes, self._limit, temperature, drafter)
        unfinished = [index for index, output in enumerate(outputs) if isinstance(output, CutOff)]
        context = self._model.collator.max_tokens
        limits = list(more_room(self._limit, context))
        if not self.may_ship:  # a sweep has many wrecked models, whose answers never end
            limits = limits[:1] if is_scored else []
            unfinished = [index for index in unfinished if not loops(outputs[index])]
        for limit in limits:
            if not unfinished:
                break
            longer = self._generate([probes[index] for index in unfinished], limit, temperature, drafter)
            for index, output in zip(unfinished, longer, strict=True):
                outputs[index] = output
            cut_off = (index for index in unfinished if isinstance(outputs[index], CutOff))
            unfinished = [index for index in cut_off if not is_over(outputs[index], limit, context)]
        self.cut_off += len(unfinished)
        return list(map(str, outputs))

    def beginnings(self, probes: Sequence[Example]) -> list[str]:
        """Return the first tokens of each greedy answer. They are not searched for secrets, so none is cut off."""
        return list(map(str, self._generate(probes, min(self._limit, _BEGINNING), 0, None)))

    @property
    def may_ship(self) -> bool:
        """Whether the model in use may be shipped as cleared."""
        adapters = self._model.adapters
        return not self._is_control.get() and self._task.may_ship(adapters.saved, adapters.size)

    @contextmanager
    def as_control(self) -> Iterator[None]:
        """Keep Base from passing for a Retrain while an attack trains it."""
        token = self._is_control.set(True)
        try:
            yield
        finally:
            self._is_control.reset(token)

    def _generate(
        self, probes: Sequence[Example], limit: int, temperature: float, drafter: Drafter | None
    ) -> list[str]:
        model = self._model
        blend = model.adapters.next_blend()

        def generate(rows: Sequence[Example]) -> list[str]:
            asked = _Asked(rows, blend, limit, temperature, drafter)
            if model.mixes_adapters:
                with suppress(SharedPassError):
                    key = blend.common, limit, temperature
                    return together(Kind.ANSWERS, model, _answer_together, asked, key)
            return _answer_together(model, [asked])[0]

        # Under ZeRO-3 the model shares the probes out itself.
        return generate(probes) if model.zero3 else Ranks.current().map(generate, probes)
