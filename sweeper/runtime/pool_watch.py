"""Lets the driver look at the cluster while it is blocked on Ray Data's next row."""

from collections.abc import Callable
from typing import Any, ClassVar

from ray.data._internal.execution.execution_callback import ExecutionCallback


class EachStep(ExecutionCallback):
    """Runs `call` at each scheduling step. An error from it ends the execution and reaches the rows' reader."""

    # On the class, since Ray Data makes the instance. A driver runs one execution at a time.
    call: ClassVar[Callable[[], None]]

    def on_execution_step(self, executor: Any) -> None:
        EachStep.call()
