"""A method whose second rank fails in the third step, while the first waits for it in a collective."""

import json
import os
import sys
from pathlib import Path

from trainables.methods import ForgetPasses

# In the form that torch gives them.
NCCL_ERROR = (
    "NCCL error in: NCCLUtils.cpp:77, unhandled system error, NCCL version 2.27.3\n"
    "Last error:\nError while creating shared memory segment /dev/shm/nccl-1 (size 9637888)"
)
WATCHDOG = (
    "[rank1]:[E1227 05:00:00.000000000 ProcessGroupNCCL.cpp:683] [Rank 1] Watchdog caught collective operation "
    "timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE) ran for 1800000 milliseconds before timing out."
)
_step = 0


class Faulty(ForgetPasses):
    name = "faulty"

    number: int

    @property
    def fault(self):
        """No parameter, so that a rerun can give the same trial another."""
        return json.loads(os.environ["FAULTS"])[self.number]

    def draw(self, context, step):
        global _step
        _step = step + 1
        return super().draw(context, step)

    def loss(self, step):
        import torch.distributed as dist

        losses = step.forget.ce
        if dist.get_rank() == 1 and _step >= 3 and (self.fault != "memory" or len(losses) > 1):
            self._fail()
        return -step.forget.mean(losses)

    def _fail(self):
        import torch

        with (Path(os.environ["FAULT_COUNTS"]) / self.fault).open("a") as count:
            count.write("x")
        if self.fault == "watchdog":
            print(WATCHDOG, file=sys.stderr, flush=True)
            os._exit(134)
        raise {
            "memory": torch.OutOfMemoryError("CUDA out of memory"),
            "bug": ValueError("Ann Lee"),
            "nccl": torch.distributed.DistBackendError(NCCL_ERROR),
        }[self.fault]
