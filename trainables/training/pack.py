"""A pack: several runs in one process, whose passes over the backbone are made together.

Each run is ordinary code that knows nothing of the others, in a greenlet of its own. It runs until it needs a pass,
and then waits in `together`. Once all wait, the pack makes one pass for as many of them as can share it.
Only one greenlet ever runs, and it gives way only in `together`, so nothing needs a lock.
"""

import math
import time
import traceback
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any, TypeVar

import torch
from greenlet import getcurrent, greenlet

from trainables.models.memory import out_of_memory
from trainables.models.model import Model

T = TypeVar("T")
Service = Callable[[Model, Sequence[Any]], Sequence[Any]]  # from the runs' items to a result for each

# Training passes that a run's probes wait for those of others. Runs that began a few steps apart then fall into step.
_PATIENCE = 4


class Kind(IntEnum):
    """What a run waits for. The lowest comes first."""

    BACKWARD = 0  # it frees the activations
    ANSWERS = 1
    FORWARD = 2


class SharedPassError(Exception):
    """A pass for several runs has failed, through any one of them. Each has to find out by itself."""


@dataclass(eq=False)
class _Request:
    kind: Kind
    model: Model
    service: Service
    key: Hashable  # equal among those that can share a pass
    item: Any
    share: float  # of a pass's memory
    waited: int = 0  # in training passes


@dataclass(eq=False)
class _Member:
    work: greenlet
    seconds: float = 0  # its own time, and its part of the shared passes
    resumed: float = 0
    most_together: int = 1
    request: _Request | None = field(default=None, repr=False)


class _MemberGreenlet(greenlet):
    member: _Member


def _current() -> _Member | None:
    current = getcurrent()
    return current.member if isinstance(current, _MemberGreenlet) else None


def in_pack() -> bool:
    return _current() is not None


def most_together() -> int:
    """Return the most runs that have shared one training pass with this one, itself included."""
    member = _current()
    return member.most_together if member else 1


def clock() -> float:
    """Return seconds as `time.monotonic` does. In a pack they are only those that this run is charged for."""
    member = _current()
    return member.seconds + time.monotonic() - member.resumed if member else time.monotonic()


def together(
    kind: Kind, model: Model, service: Service, item: Any, key: Hashable = None, share: float = 0
) -> Any:
    """Return `service`'s result for this item. In a pack, one call of it serves the items of several runs."""
    if not in_pack():
        return service(model, [item])[0]
    devices = [model.device] if model.device.type == "cuda" else []
    # What torch and the model keep for "the" run must be this one's again afterwards.
    with model.adapters.set_aside(), torch.random.fork_rng(devices), torch.enable_grad():
        scheduler = getcurrent().parent
        assert scheduler is not None
        return scheduler.switch(_Request(kind, model, service, (id(model), service, key), item, share))


def give_way(model: Model) -> None:
    """Let the pack's other runs have their turn. A run that makes its own passes would otherwise never wait."""
    together(Kind.FORWARD, model, lambda model, items: items, None)


class Pack:
    """Runs are added at any time, and go on with each call of `advance`."""

    def __init__(self) -> None:
        self._waiting: list[_Member] = []  # the longest wait first
        self._latest_share = 1.0  # of the memory, that the latest training pass took

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, work: Callable[[], object]) -> None:
        """Start a run, which goes as far as its first pass. An error that it lets out reaches the caller."""
        runner = _MemberGreenlet(work)
        runner.member = _Member(runner)
        self._resume(runner.member, runner.switch)

    def advance(self) -> None:
        """Make one pass, and let the runs that it served go on to their next."""
        served = self._next_to_serve()
        requests = [member.request for member in served if member.request]
        first = requests[0]
        if first.kind == Kind.FORWARD:
            self._latest_share = sum(request.share for request in requests)
        began = time.monotonic()
        results: Sequence[Any] = ()
        error = None
        try:
            results = first.service(first.model, [request.item for request in requests])
        except Exception as failure:
            error = failure if len(served) == 1 else None
            # The run gets the error without its traceback, which would keep the failed pass's tensors.
            failure.add_note("".join(traceback.format_tb(failure.__traceback__)))
            if error is None and out_of_memory(failure) and first.kind != Kind.ANSWERS:
                first.model.budget.lower(self._latest_share)
        seconds = time.monotonic() - began

        self._waiting = [member for member in self._waiting if member not in served]
        if first.kind == Kind.FORWARD:
            for member in self._waiting:
                assert member.request is not None
                member.request.waited += 1
            for member in served:
                member.most_together = max(member.most_together, len(served))
        del requests, first
        for index, member in enumerate(served):
            member.seconds += seconds / len(served)
            if results:
                self._resume(member, member.work.switch, results[index])
            else:
                self._resume(member, member.work.throw, error or SharedPassError())

    def _resume(self, member: _Member, switch: Callable[..., Any], *value: object) -> None:
        member.request, member.resumed = None, time.monotonic()
        request = switch(*value)
        member.seconds += time.monotonic() - member.resumed
        if not member.work.dead:
            member.request = request
            self._waiting.append(member)

    def _next_to_serve(self) -> list[_Member]:
        requests = {member: member.request for member in self._waiting if member.request}

        def urgency(request: _Request) -> float:
            return math.inf if request.kind == Kind.ANSWERS and request.waited < _PATIENCE else request.kind

        first = min(requests.values(), key=urgency)
        served, share = [], 0.0
        for member, request in requests.items():
            if request.key == first.key and (request is first or share + request.share <= 1):
                served.append(member)
                share += request.share
        return served


def run_together(works: Sequence[Callable[[], T]]) -> list[T]:
    """Run these as one pack, and return their results."""
    if len(works) == 1:
        return [works[0]()]
    pack = Pack()
    results: dict[int, T] = {}

    def run(index: int) -> None:
        results[index] = works[index]()

    for index in range(len(works)):
        pack.add(partial(run, index))
    while pack:
        pack.advance()
    return [results[index] for index in range(len(works))]
