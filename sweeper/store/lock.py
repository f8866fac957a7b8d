"""Keeps a second run out of a folder: by a file lock, or on an object store by a lease that its holder renews."""

import _thread
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from filelock import FileLock, Timeout

from sweeper.store import storage
from sweeper.store.storage import Location, Remote
from trainables.errors import InputError

_RENEWAL_S = 3
_LEASE_S = 20


def _busy(folder: Location) -> InputError:
    return InputError(f"Another run is using {folder}. Wait for it, or name another with --out.")


def _read_lease(folder: Remote) -> tuple[str, float]:
    """Return the lease's holder, and the time of its last renewal."""
    try:
        holder, renewed = (folder / ".lock").read_bytes().decode().split()
        return holder, float(renewed)
    except (FileNotFoundError, ValueError):
        return "", 0


def in_use(folder: Location) -> bool:
    if isinstance(folder, Remote):
        return time.time() < _read_lease(folder)[1] + _LEASE_S
    try:
        with FileLock(folder / ".lock", timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # a folder that is read-only here
        return False


def acquire(folder: Location) -> AbstractContextManager[object]:
    if isinstance(folder, Remote):
        return _hold_lease(folder)
    try:
        return FileLock(folder / ".lock", timeout=1).acquire()
    except Timeout:
        raise _busy(folder) from None


@contextmanager
def _hold_lease(folder: Remote) -> Iterator[None]:
    holder = uuid.uuid4().hex
    ended, lost = threading.Event(), threading.Event()

    def sign() -> None:
        storage.write(folder / ".lock", f"{holder} {time.time()}")

    def renew() -> None:
        while not ended.wait(_RENEWAL_S):
            with suppress(OSError):
                if _read_lease(folder)[0] not in (holder, ""):
                    lost.set()
                    return _thread.interrupt_main()
                sign()

    # Clocks differ, so a lease counts as dead only once it has been seen to stand still.
    lease = _read_lease(folder)
    deadline = time.monotonic() + _LEASE_S
    while lease[0] and time.monotonic() < deadline:
        time.sleep(0.5)
        earlier, lease = lease, _read_lease(folder)
        if lease[0] and lease != earlier:
            raise _busy(folder)
    sign()
    time.sleep(1)  # of two runs that sign together, the later one wins
    if _read_lease(folder)[0] != holder:
        raise _busy(folder)
    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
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
