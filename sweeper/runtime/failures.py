"""Says why a job failed, in words that hold no personal data, and which worker's error is the cause."""

import re
import traceback
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path

from trainables.data.pictures import Picture
from trainables.disk import full_disk
from trainables.errors import InputError
from trainables.example import Example

_OUT_OF_MEMORY = (
    "out of memory. Lower resources.micro_batch_size, or raise resources.workers with zero_stage 3."
)
# Gloo and some of NCCL's calls raise a plain RuntimeError, which only its opening tells from others.
_BACKEND_MESSAGE = re.compile(r"\[[^\]]*gloo/[^\]]*\]|NCCL [eE]rror")
_LOST_PEER = re.compile(
    r"(closed|reset) by (remote )?peer|Broken pipe|Timed out waiting|remote process exited|ncclRemoteError"
)
_WATCHDOG_LINE = re.compile(r"\[E\d+ [\d:.]+ ProcessGroupNCCL\.cpp:\d+\] (.+)")
_MAX_REASON_LENGTH = 500


class Kind(IntEnum):
    """The kind of a failure. When several workers fail together, the lowest kind caused the others."""

    JOB = 0  # another try would end the same way
    NETWORK = 1
    DEATH = 2
    LOST_PEER = 3


@dataclass(eq=False)
class JobError(Exception):
    reason: str  # for the record and the terminal
    details: str = field(repr=False)  # for error.txt alone, since they may quote the data
    kind: Kind = Kind.JOB
    rows: int | None = None  # in a micro-batch that ran out of memory, where a smaller one needs a restart

    def __str__(self) -> str:
        return self.reason  # Ray puts this in its logs and its dashboard

    @property
    def is_out_of_memory(self) -> bool:
        return self.reason == _OUT_OF_MEMORY

    def __reduce__(self) -> tuple[object, ...]:
        # Ray pickles errors, and an exception's own pickle holds only its positional arguments.
        return JobError, (self.reason, self.details, self.kind, self.rows)


def to_job_error(error: Exception, *written: Path) -> JobError:
    """Describe a worker's error. `written` are the folders that it writes to."""
    from trainables.models.memory import BatchTooLargeError

    details = "".join(traceback.format_exception(error))
    if full := full_disk(error, *written):
        return JobError(str(full), details)
    if _from_backend(error):  # NCCL and gloo see only bytes, so they have nothing to quote
        return _network_error(str(error), details)
    rows = error.rows if isinstance(error, BatchTooLargeError) else None
    return JobError(_safe_reason(error), details, Kind.JOB, rows)


def worker_death(error: Exception, log_tail: str = "") -> JobError:
    """Describe a worker that Ray reports as gone, given the end of its standard error."""
    details = f"{error}\n{log_tail}"
    watchdog = _WATCHDOG_LINE.search(log_tail)
    if watchdog:
        return _network_error(watchdog[1], details)
    return JobError("a worker died", details, Kind.DEATH)


def root_cause(errors: dict[int, JobError]) -> JobError:
    """Return the error that led to the other ranks' errors, with every rank's details and the cause's first."""
    ranks = sorted(errors, key=lambda rank: (errors[rank].kind, rank))
    details = "\n".join(f"Rank {rank}:\n{errors[rank].details}" for rank in ranks)
    return replace(errors[ranks[0]], details=details)


def _safe_reason(error: Exception) -> str:
    """Return a reason that is safe to show. A library's message may quote the data, so only its type is given."""
    from trainables.models.memory import out_of_memory

    if out_of_memory(error):
        return _OUT_OF_MEMORY
    return _without_names(error) if isinstance(error, InputError) else type(error).__name__


def _without_names(error: InputError) -> str:
    """Return the message without the ids and files of the examples at hand, which are often people's names.

    They are taken from the calls that led to the error, so that this holds for a plugin's messages too.
    """
    values = [
        value for frame, _ in traceback.walk_tb(error.__traceback__) for value in frame.f_locals.values()
    ]
    values += [item for value in values if isinstance(value, list | tuple) for item in value]
    examples = [value for value in values if isinstance(value, Example)]
    values += [picture for example in examples for picture in example.pictures]
    files = {value.path for value in values if isinstance(value, Picture) and value.path}
    stand_ins = {name: "an image" for file in files for name in (str(file), file.name)}
    stand_ins |= {example.id: "a record" for example in examples}
    message = reason = str(error)
    # The longest go first, since one may hold another. A number names no one, and may also be a count.
    for name in sorted((name for name in stand_ins if name in message), key=len, reverse=True):
        if any(map(str.isalpha, name)):
            reason = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", stand_ins[name], reason)
    return reason if reason == message else f"{reason} error.txt says which."


def _network_error(message: str, details: str) -> JobError:
    reason = f"the workers could not communicate: {' '.join(message.split())[:_MAX_REASON_LENGTH]}"
    return JobError(reason, details, Kind.LOST_PEER if _LOST_PEER.search(message) else Kind.NETWORK)


def _from_backend(error: Exception) -> bool:
    import torch.distributed as dist

    has_backend_message = isinstance(error, RuntimeError) and bool(_BACKEND_MESSAGE.match(str(error)))
    return has_backend_message or isinstance(error, dist.DistError)
