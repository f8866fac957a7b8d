"""A plan as the terminal shows it."""

from collections import Counter
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from sweeper.planning.plan import Plan, in_bytes
from sweeper.spec.schema import Spec

_MOST_ROWS = 200


def print_plan(console: Console, spec: Spec, plan: Plan) -> None:
    console.print(
        f"{spec.name}: {len(plan.references)} references and {len(plan.trials)} trials", style="bold"
    )
    places = [
        key for key in ("data", "model", "scope") if any(row[key] for row in plan.references + plan.trials)
    ]
    table = Table(*places, "method", "seed", "setting", box=box.SIMPLE_HEAD, pad_edge=False)
    adapted, swept = {space.method.name for space in spec.spaces if spec.adapts(space)}, spec.swept
    rows: Counter[tuple[str, ...]] = Counter()
    for row in plan.references + plan.trials:
        values = ((name, row["params"][name]) for name in swept.get(row["method"], ()))
        setting = " ".join(
            f"{n}={v:.3g}" if isinstance(v, float) and not v.is_integer() else f"{n}={v}".removesuffix(".0")
            for n, v in values
        )
        rows[
            *("" if row[key] is None else str(row[key]) for key in (*places, "method", "seed")), setting
        ] += 1
    for (*cells, setting), count in list(rows.items())[:_MOST_ROWS]:
        table.add_row(*cells, f"{count} picked by Optuna from {setting}" if cells[-2] in adapted else setting)
    console.print(table, soft_wrap=False)
    if len(rows) > _MOST_ROWS:
        console.print(f"and {len(rows) - _MOST_ROWS} more, which --json lists")
    _print_cost(console, plan.cost)


def _print_cost(console: Console, cost: dict[str, Any]) -> None:
    line = f"Rough cost: {cost['unlearning_steps']:,} steps of unlearning"
    if cost["data_read"]:
        line += f", {cost['finetuning_steps']:,} of fine-tuning and {cost['probes']:,} probes"
    if unknown := cost["trials_of_unknown_length"]:
        cause = "what Vanilla leaks" if cost["data_read"] else "the data"
        trials = f"{unknown} trials whose length depends on {cause}"
        counted = cost["unlearning_steps"] or cost["data_read"]
        line = f"{line}, and {trials}" if counted else f"Rough cost: {trials}"
    console.print(
        f"{line}." + " Fine-tuning and probes are counted once the data is here." * (not cost["data_read"])
    )
    for label, own in cost["gpu_memory"].items():
        need = "not known before its files are here"
        if own:
            need = f"about {own['least'] / 1e9:.0f} GB, and {own['each_row'] / 1e9:.1f} more for each row in a pass"
        console.print(f"GPU memory for {label}: {need}")
    for label, own in cost.get("feature_cache", {}).items():
        need = "not known before its files are here"
        if own:
            need = f"about {in_bytes(own['each_image'])} an image"
            if own["images"]:
                need = f"about {in_bytes(own['needed'])} for {own['images']:,} images"
            need += f"; the cache keeps at most {in_bytes(own['bound'])}"
        console.print(f"Disk for the image features of {label}: {need}")
