"""A plan as the terminal shows it."""

from collections import Counter

from rich import box
from rich.console import Console
from rich.table import Table

from sweeper.plan import Plan
from sweeper.spec import Spec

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
