"""What the driver has read of finished models. That no longer changes, and reading it again from a store is slow."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class ReadOnce:
    def __init__(self) -> None:
        self.intact: set[str] = set()  # the ids whose adapters have been hashed
        self.damaged: dict[str, object] = {}  # by id, the record whose adapter was not as it says
        self._values: dict[str, dict[Hashable, Any]] = defaultdict(dict)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ReadOnce, ()  # a worker reads for itself

    def value(self, id_: str, key: Hashable, read: Callable[[], T | None]) -> T | None:
        """Return what `read` gives for a model. None means not yet, and is read again."""
        values = self._values[id_]
        if values.get(key) is None:
            values[key] = read()
        return values[key]

    def forget_values(self, id_: str) -> None:
        self._values.pop(id_, None)

    def forget(self, id_: str) -> None:
        self.forget_values(id_)
        self.intact.discard(id_)
