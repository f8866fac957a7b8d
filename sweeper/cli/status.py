"""`sweeper status`: how far a sweep has come, from its folder alone."""

from collections import Counter

from rich.console import Console

from sweeper.durations import duration
from sweeper.store.folder import RunFolder


def print_status(console: Console, folder: RunFolder) -> None:
    manifest = folder.manifest()
    live = folder.in_use()
    state = "running" if live else manifest.get("state", "running").replace("running", "interrupted")
    console.print(f"{manifest.get('name', folder.path.name)}: {state}", style="bold")
    for title, slot, keys, planned in (
        ("Fine-tunings", folder.reference, manifest.get("references", []), None),
        ("Trials", folder.trial, manifest.get("trials", []), manifest.get("planned")),
    ):
        records = {key: record for key in keys if (record := slot(key).record())}
        counts = Counter(
            r.status if live or r.status != "running" else "interrupted" for r in records.values()
        )
        total = len(keys) if planned is None else planned
        counts["waiting"] = max(0, total - len(records))
        others = "".join(
            f", {count} {status}" for status, count in counts.items() if count and status != "finished"
        )
        console.print(f"{title}: {counts['finished']} of {total} finished{others}")
        for key, record in records.items():
            if record.status == "running" and live and record.total and record.done:
                left = duration(record.seconds * (record.total / record.done - 1))
                console.print(
                    f"  {key} {record.method}: step {record.done} of {record.total}, about {left} left"
                )
            elif record.status in ("failed", "diverged"):
                console.print(f"  {key} {record.method} {record.status}: {record.reason}")
    if state == "interrupted":
        console.print("Run the same command again to finish what is missing.")
    elif not live:
        from analysis.sweep import Sweep
        from sweeper.cli.summary import print_results

        print_results(console, Sweep.read(folder.result))
