"""Keeps a second run out of a folder: by a file lock, or on an object store by a lease that its holder renews."""

import _thread
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from sweeper.store import storage
from sweeper.store.storage import Location, Remote
from trainables.errors import InputError

_RENEWAL_S = 3
_LEASE_S = 20


def _busy(folder: Location) -> InputError:
    return InputError(f"Another run is using {folder}. Wait for it, or name another with --out.")


def _lease(folder: Remote) -> tuple[str, float]:
    """Its holder, and the time of its last renewal."""
    try:
        holder, renewed = (folder / ".lock").read_bytes().decode().split()
        return holder, float(renewed)
    except (FileNotFoundError, ValueError):
        return "", 0


def in_use(folder: Location) -> bool:
    if isinstance(folder, Remote):
        return time.time() < _lease(folder)[1] + _LEASE_S
    try:
        with FileLock(folder / ".lock", timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # a folder that is read-only here
        return False


@contextmanager
def claimed(folder: Location) -> Iterator[None]:
    if isinstance(folder, Remote):
        with _leased(folder):
            yield
        return
    try:
        lock = FileLock(folder / ".lock", timeout=1).acquire()
    except Timeout:
        raise _busy(folder) from None
    with lock:
        yield


@contextmanager
def _leased(folder: Remote) -> Iterator[None]:
    own, ended, lost = uuid.uuid4().hex, threading.Event(), threading.Event()

    def sign() -> None:
        storage.write(folder / ".lock", f"{own} {time.time()}")

    def renew() -> None:
        while not ended.wait(_RENEWAL_S):
            with suppress(OSError):
                if _lease(folder)[0] not in (own, ""):
                    lost.set()
                    return _thread.interrupt_main()
                sign()

    # Clocks differ, so a lease counts as dead only once it has been seen to stand still.
    found, deadline = _lease(folder), time.monotonic() + _LEASE_S
    while found[0] and time.monotonic() < deadline:
        time.sleep(0.5)
        if (now := _lease(folder)) != found and now[0]:
            raise _busy(folder)
        found = now
    sign()
    time.sleep(1)  # of two runs that sign together, the later one wins
    if _lease(folder)[0] != own:
        raise _busy(folder)
    (thread := threading.Thread(target=renew, daemon=True)).start()
    try:
        yield
    except KeyboardInterrupt:
        if lost.is_set():
            raise _busy(folder) from None
        raise
    finally:
        ended.set()
        thread.join()
        if not lost.is_set():
            storage.remove(folder / ".lock")
