"""Says why a job failed, in words that hold no personal data, and whose fault counts among several workers."""

import errno
import re
import traceback
from dataclasses import dataclass, field
from enum import IntEnum

from trainables.errors import InputError

_OUT_OF_MEMORY = (
    "out of memory. Lower resources.micro_batch_size, or raise resources.workers with zero_stage 3."
)
# Gloo and some of NCCL's calls raise a plain RuntimeError, which only its opening tells from others.
_BACKEND_MESSAGE = re.compile(r"\[[^\]]*gloo/[^\]]*\]|NCCL [eE]rror")
_LOST_PEER = re.compile(
    r"(closed|reset) by (remote )?peer|Broken pipe|Timed out waiting|remote process exited|ncclRemoteError"
)
_WATCHDOG_LINE = re.compile(r"\[E\d+ [\d:.]+ ProcessGroupNCCL\.cpp:\d+\] (.+)")
_LONGEST_CAUSE = 500


class Kind(IntEnum):
    """When several workers fail together, the lowest is the cause and the others are its effects."""

    JOB = 0  # another try would end the same way
    NETWORK = 1
    DEATH = 2
    LOST_PEER = 3


@dataclass(eq=False)
class Fault(Exception):
    reason: str  # for the record and the terminal
    details: str = field(repr=False)  # for error.txt alone, since they may quote the data
    kind: Kind = Kind.JOB
    rows: int | None = None  # of a pass that ran out of memory, where a smaller one needs a restart

    def __str__(self) -> str:
        """Ray puts this in its logs and its dashboard."""
        return self.reason


def fault_of(error: Exception) -> Fault:
    from trainables.models.memory import BatchTooLargeError

    kind = _network_kind(str(error)) if _from_backend(error) else Kind.JOB
    rows = error.rows if isinstance(error, BatchTooLargeError) else None
    return Fault(reason_for(error), "".join(traceback.format_exception(error)), kind, rows)


def death(error: Exception, last_words: str = "") -> Fault:
    """Of a worker that Ray reports as gone, with the end of its standard error."""
    details = f"{error}\n{last_words}"
    if line := _WATCHDOG_LINE.search(last_words):
        return Fault(_network_reason(line[1]), details, _network_kind(line[1]))
    return Fault("a worker died", details, Kind.DEATH)


def true_cause(faults: dict[int, Fault]) -> Fault:
    """The fault that led to the other ranks' faults. Its details are those of all, with its own first."""
    ranks = sorted(faults, key=lambda rank: (faults[rank].kind, rank))
    cause = faults[ranks[0]]
    details = "\n".join(f"Rank {rank}:\n{faults[rank].details}" for rank in ranks)
    return Fault(cause.reason, details, cause.kind, cause.rows)


def reason_for(error: Exception) -> str:
    """A library's message may quote the data, so it stays in the folder, and only its type goes further."""
    from trainables.models.memory import out_of_memory

    if _from_backend(error):  # NCCL and gloo see only bytes, so they have nothing to quote
        return _network_reason(str(error))
    if out_of_memory(error):
        return _OUT_OF_MEMORY
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left on device" in str(
        error
    ):
        return "the disk is full"
    return str(error) if isinstance(error, InputError) else type(error).__name__


def _network_kind(message: str) -> Kind:
    return Kind.LOST_PEER if _LOST_PEER.search(message) else Kind.NETWORK


def _network_reason(message: str) -> str:
    return f"the workers could not communicate: {' '.join(message.split())[:_LONGEST_CAUSE]}"


def _from_backend(error: Exception) -> bool:
    import torch.distributed as dist

    if isinstance(error, dist.DistError):
        return True
    return isinstance(error, RuntimeError) and bool(_BACKEND_MESSAGE.match(str(error)))
