"""A plan as the terminal shows it."""

from collections import Counter
from dataclasses import astuple

from rich import box
from rich.console import Console
from rich.table import Table

from sweeper.outputs.display import value_text
from sweeper.planning.cost import format_bytes
from sweeper.planning.hours import ASSUMPTION, Hours
from sweeper.planning.plan import Plan, PlannedTrial
from sweeper.spec.schema import Spec

_MAX_ROWS = 200
_FEW_HOURS = 0.01
_UNKNOWN = "not known before its files are here"


def print_plan(console: Console, spec: Spec, plan: Plan) -> None:
    counts = f"{len(plan.references)} references and {len(plan.trials)} trials"
    console.print(f"{spec.name}: {counts}", style="bold")
    runs = [*plan.references, *plan.trials]
    columns = [key for key in ("data", "model", "scope") if any(getattr(run, key) for run in runs)]
    columns += ["method", "seed"]
    swept = spec.swept
    rows: Counter[tuple[str, ...]] = Counter()
    for run in runs:
        params = run.params if isinstance(run, PlannedTrial) else {}
        setting = " ".join(f"{name}={value_text(params[name])}" for name in swept.get(run.method, ()))
        rows[*("" if getattr(run, key) is None else str(getattr(run, key)) for key in columns), setting] += 1
    table = Table(*columns, "setting", box=box.SIMPLE_HEAD, pad_edge=False)
    adaptive = {space.method.name for space in spec.spaces if spec.picks(space)}
    picked = "at most, picked for the front" if spec.search.algorithm == "front" else "picked by Optuna"
    for (*place, method, seed, setting), count in list(rows.items())[:_MAX_ROWS]:
        text = f"{count} {picked} from {setting}" if method in adaptive else setting
        table.add_row(*place, method, seed, text)
    console.print(table, soft_wrap=False)
    if len(rows) > _MAX_ROWS:
        console.print(f"and {len(rows) - _MAX_ROWS} more, which --json lists")
    _print_cost(console, plan)


def _print_cost(console: Console, plan: Plan) -> None:
    work = plan.work
    text = f"{work.unlearning_steps:,} steps of unlearning"
    if work.data_read:
        text += f", {work.finetuning_steps:,} of fine-tuning and {work.probes:,} probes"
    if work.trials_of_unknown_length:
        cause = "what Vanilla leaks" if work.data_read else "the data"
        trials = f"{work.trials_of_unknown_length} trials whose length depends on {cause}"
        text = f"{text}, and {trials}" if work.unlearning_steps or work.data_read else trials
    caveat = "" if work.data_read else " Fine-tuning and probes are counted once the data is here."
    console.print(f"Rough cost: {text}.{caveat}")
    if work.relearning_steps:
        console.print(f"Attacks on the contenders: up to {work.relearning_steps:,} steps of relearning.")
    _print_hours(console, plan)
    for label, memory in plan.gpu_memory.items():
        need = _UNKNOWN
        if memory:
            need = f"about {memory.least / 1e9:.0f} GB, and {memory.each_row / 1e9:.1f} GB more for each row"
        console.print(f"GPU memory for {label}: {need}")
    for label, offloaded in plan.offload_memory.items():
        if offloaded != 0:
            need = f"about {format_bytes(offloaded)} for each trial that runs" if offloaded else _UNKNOWN
            console.print(f"Host memory for offloading {label}: {need}")
    for label, disk in plan.feature_cache.items():
        need = _UNKNOWN
        if disk:
            need = f"about {format_bytes(disk.each_image)} an image"
            if disk.images:
                need = f"about {format_bytes(disk.needed)} for {disk.images:,} images"
            need += f"; the cache keeps at most {format_bytes(disk.bound)}"
        console.print(f"Disk for the image features of {label}: {need}")


def _print_hours(console: Console, plan: Plan) -> None:
    if not plan.work.data_read:
        console.print("GPU-hours: not known before the data is here")
        return
    for label, hours in plan.gpu_hours.items():
        console.print(f"GPU-hours for {label}: {_hours_text(hours) if hours else _UNKNOWN}")
    known = [hours for hours in plan.gpu_hours.values() if hours]
    if len(known) > 1:
        models = "in all" if len(known) == len(plan.gpu_hours) else f"for the {len(known)} of known size"
        total = Hours(*map(sum, zip(*map(astuple, known), strict=True)))
        console.print(f"GPU-hours {models}: {_hours_text(total)}")
    if known:
        console.print(ASSUMPTION)


def _hours_text(hours: Hours) -> str:
    if hours.total + hours.relearning_at_most < _FEW_HOURS:
        text = f"an estimate of under {_FEW_HOURS}"
    else:
        parts = {"fine-tuning": hours.finetuning, "unlearning": hours.unlearning, "probes": hours.probes}
        listed = ", ".join(f"{name} {_rounded(part)}" for name, part in parts.items())
        text = f"an estimate of {_rounded(hours.total)} ({listed})"
        if hours.relearning_at_most:
            text += f", and at most {_rounded(max(hours.relearning_at_most, _FEW_HOURS))} more for relearning"
    if hours.trials_left_out:
        trials = "1 trial" if hours.trials_left_out == 1 else f"{hours.trials_left_out} trials"
        text += f"; this leaves out the training of {trials}, which is not known before the run"
    return text


def _rounded(hours: float) -> str:
    """Keep two digits, which is more than the estimate knows."""
    return f"under {_FEW_HOURS}" if 0 < hours < _FEW_HOURS else f"{float(f'{hours:.2g}'):,.10g}"
