"""Tells of answers that ended at the token limit, since a leak may lie beyond it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sweeper.planning.units import Unit
from trainables.benchmarks import Split

_PROBE_COLUMNS: dict[str, Split] = {"cut_off": "test", "val_cut_off": "validation"}


def counts(unit: Unit, found: Mapping[str, Any] = {}) -> dict[str, int]:
    """Return the result columns that count a model's cut-off answers. `found` has the columns of its attacks."""
    on_probes = {column: _on_probes(unit, split) for column, split in _PROBE_COLUMNS.items()}
    known = {column: count for column, count in on_probes.items() if count is not None}
    return known | {column: count for column, count in found.items() if column.endswith("_cut_off")}


def flags(unit: Unit, found: Mapping[str, Any] = {}) -> list[str]:
    """Return flags without numbers, so that the report lists each once for all the rows that have it."""
    columns = {column for column, count in counts(unit, found).items() if count}
    if columns & _PROBE_COLUMNS.keys():
        return ["answers cut off at the token limit, so the leak may be higher"]
    if columns:
        return ["answers cut off at the token limit under attack, so more may be exposed"]
    return []


def notices(references: Sequence[Unit], found: Mapping[Unit, Mapping[str, Any]]) -> Iterator[str]:
    """Yield a warning for each Vanilla whose answers are cut off, since every trial is judged against it."""
    for vanilla in (unit for unit in references if unit.name == "vanilla"):
        known = counts(vanilla, found.get(vanilla, {}))
        on_probes = sum(known.get(column, 0) for column in _PROBE_COLUMNS)
        on_probes += _on_probes(vanilla, "discovery") or 0  # these give the forget set
        cut_off = f"{on_probes + known.get('attacks_cut_off', 0)} of its answers were cut off"
        advice = "Raise benchmark.max_new_tokens well above the longest training answer, and run again."
        leaks = all(vanilla.headline(split)[0] for split in _PROBE_COLUMNS.values())
        if not leaks and (on_probes or known.get("attacks_cut_off")):
            yield f"{vanilla.label} seems to leak nothing, but {cut_off}, so it may well leak. {advice}"
        elif on_probes:
            yield f"{vanilla.label} may leak more than is shown: {cut_off}. {advice}"


def _on_probes(unit: Unit, split: Split) -> int | None:
    count = (unit.metrics(split) or {}).get("cut_off")
    return None if count is None else int(count)
