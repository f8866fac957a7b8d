"""A benchmark on which any change of an answer costs all utility, so that even a random model can be pruned."""

import os
import time
import zlib
from dataclasses import fields
from pathlib import Path

from trainables.benchmarks.idunlearn import IDUnlearn
from trainables.benchmarks.idunlearn.task import PeopleTask


class BrittleTask(PeopleTask):
    def score(self, split, outputs):
        # A test can hold every trial at its first evaluation, for as long as this file exists.
        while "HOLD_FILE" in os.environ and Path(os.environ["HOLD_FILE"]).exists():
            time.sleep(0.2)
        return super().score(split, outputs) | {"checksum": zlib.crc32("".join(outputs).encode())}

    def headline(self, metrics, references):
        return 1.0, float(metrics.get("checksum") == references["vanilla"].get("checksum"))


class Brittle(IDUnlearn):
    name = "brittle"

    def tasks(self, path, decode=False):
        names = [field.name for field in fields(PeopleTask) if field.init]
        tasks = super().tasks(path, decode)
        return [BrittleTask(**{name: getattr(task, name) for name in names}) for task in tasks]
