"""What the user tells `sweeper erase`, and the keys of the spec that it sets."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainables.errors import InputError, shortened
from trainables.models.precision import TORCH_NAMES

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_RUNS = re.compile(r"(\d{1,6}) ?(?:runs?|trials?)?")
_TIME = re.compile(
    r"(\d{1,6}(?:\.\d+)?) ?(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?|rs?)?|d(?:ays?)?) ?"
)


@dataclass(frozen=True)
class Options:
    forget: Sequence[str] = ()
    model: str | None = None
    base: str | None = None
    data: str | None = None
    people: str | None = None
    eval: str | None = None
    secrets: Sequence[str] = ()
    key: str | None = None
    encoding: str | None = None
    budget: str | None = None
    overrides: Sequence[str] = ()
    show_values: bool = False
    dtype: str | None = None
    reference: str | None = None
    ledger_key: str | None = None
    retrain: bool | None = None  # None leaves it to the folder

    @property
    def key_file(self) -> Path | None:
        return Path(_absolute(self.ledger_key)) if self.ledger_key else None

    def applied_to(self, document: dict[str, Any]) -> dict[str, Any]:
        """Return a spec's document with the options that were given. It remembers the others."""
        files = {key: _absolute(path) for key, path in (("people", self.people), ("eval", self.eval)) if path}
        benchmark = dict(document.get("benchmark") or {}) | files
        if self.secrets:
            benchmark["secrets"] = list(self.secrets)
        if self.key:
            benchmark["key"] = self.key
        if self.retrain is False:
            benchmark["auto_retrain"] = False
        if self.dtype is not None:
            if self.dtype not in TORCH_NAMES:
                raise InputError(
                    f"--dtype is '{shortened(self.dtype, 40)}'. Give one of {', '.join(TORCH_NAMES)}."
                )
            benchmark["dtype"] = self.dtype
        data = benchmark.get("data")
        data = dict(data) if isinstance(data, dict) else {"path": data}
        if self.data:
            data["path"] = self.data if "://" in self.data else _absolute(self.data)
        if self.encoding:
            data["encoding"] = self.encoding
        document = document | {"benchmark": benchmark | {"data": data}}
        if self.budget is not None:
            search = {
                k: v for k, v in (document.get("search") or {}).items() if k not in ("trials", "seconds")
            }
            document["search"] = search | parse_budget(self.budget)
        return document


def comma_separated(entries: Sequence[str] | None) -> list[str]:
    """Return the items of an option that may be repeated, and may list several."""
    items = (item.strip() for entry in entries or () for item in entry.split(","))
    return list(dict.fromkeys(filter(None, items)))


def parse_budget(text: str) -> dict[str, float]:
    """Return the keys of `search` for a number of runs, or for a time such as 30m or 1h30m."""
    budget = text.strip().lower()
    if (runs := _RUNS.fullmatch(budget)) and int(runs[1]):
        return {"trials": int(runs[1])}
    seconds = sum(float(number) * _SECONDS[unit[0]] for number, unit in _TIME.findall(budget))
    if not seconds or _TIME.sub("", budget):
        raise InputError(
            f"--budget is '{shortened(text, 40)}'. Give a time, such as 30m or 2h, or a number of runs, such as 6."
        )
    return {"seconds": seconds}


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
