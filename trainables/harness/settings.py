"""The spec's `harness` section."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from trainables.errors import InputError, suggest
from trainables.keys import file_key, key_of
from trainables.settings import Settings


class HarnessSettings(Settings):
    library: Literal["lm-eval", "lmms-eval"] = "lm-eval"
    tasks: list[str] = Field(min_length=1)
    include_path: str | None = None  # a folder of your own tasks
    limit: PositiveInt | None = None  # rows of each task
    num_fewshot: NonNegativeInt | None = None
    chat_template: bool = False  # for lm-eval. lmms-eval's questions always go through it.

    @field_validator("tasks", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @property
    def package(self) -> str:
        return self.library.replace("-", "_")

    @property
    def key(self) -> str:
        """A hash of all that shapes the scores, but for data that lies outside `include_path`."""
        files = sorted(Path(self.include_path).rglob("*")) if self.include_path else []
        own = [file_key(file) for file in files if file.is_file() and file.suffix != ".pyc"]
        return key_of(self.resolved() | {"include_path": None}, own)

    def task_manager(self) -> Any:
        return import_module(f"{self.package}.tasks").TaskManager(include_path=self.include_path)

    def check(self) -> None:
        """Refuse, before any training, what the library could not run."""
        if not find_spec(self.package):
            raise InputError(
                f"harness: {self.library} is missing. Run pip install 'unlearn-sweeper[{self.library}]'."
            )
        if self.include_path and not Path(self.include_path).is_dir():
            raise InputError(f"harness.include_path: {self.include_path} is no folder.")
        known = self.task_manager().all_tasks
        for task in self.tasks:
            if task not in known:
                hint = suggest(task, known)
                hint = hint if hint.startswith("Did") else "Name the folder of your own as include_path."
                raise InputError(f"harness.tasks: {self.library} has no task '{task}'. {hint}")
