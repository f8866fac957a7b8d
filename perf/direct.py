"""Sweeper's side of a workload in one process, without Ray: python -m perf.direct SPEC OUT DEVICE"""

import json
import sys
import tempfile
import time
from pathlib import Path

from perf.workloads import Work
from trainables.models.memory import keep_freed_memory, peak_memory
from trainables.models.model import Model
from trainables.models.source import Source
from trainables.training.reference import Reference
from trainables.training.trial import TrialRunner


def main(spec: str, out: str, device: str) -> None:
    keep_freed_memory()
    work, losses, answers = Work.read(Path(spec)), [], []
    with tempfile.TemporaryDirectory() as cache:
        source = Source("vanilla", "vanilla", work.model, work.spec.models[0].dtype)
        runner = TrialRunner(Model.load(source, Path(cache), device), work.task)
        began, references = time.monotonic(), {"vanilla": Reference(shared=Path(cache) / "shared")}
        for adapter, method in work.jobs:
            runner.model.adapters.use([adapter] if adapter else [])
            updates = list(runner.run(method, 0, references=references)) if method else []
            losses.append([update.point["loss"] for update in updates if update.point])
            validation = updates[-1].evaluation if updates else runner.validate({})
            assert validation is not None
            test = runner.answer(work.task.probes("test"))
            work.task.score("test", test)  # the recipe's time includes its scoring too
            answers.append(validation.outputs + test)
        result = {"model_seconds": time.monotonic() - began, "memory": peak_memory(runner.model.device)}
    Path(out).write_text(json.dumps(result | {"losses": losses, "answers": answers}))


if __name__ == "__main__":
    main(*sys.argv[1:])
