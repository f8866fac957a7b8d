"""A row of training data, whatever layout it came in."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from trainables.data.pictures import Picture

UNLEARNT = "unlearnt"  # the role of an assistant's turn that the trainer was told not to learn


@dataclass(frozen=True)
class Conversation:
    """Turns of system, user and assistant. In their text, `IMAGE` stands for each of the pictures, in order."""

    label: str  # where the row stands, such as "line 17"
    # Kept out of the repr, which reaches tracebacks and logs.
    turns: tuple[tuple[str, str], ...] = field(repr=False)
    pictures: tuple[Picture, ...] = field(default=(), repr=False)
    fields: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)  # the row's other keys
    held_out: bool = False  # it is in the data's own validation or test split
    # Every string of the record as it is stored, known field or not. It is searched, and never trained on.
    stored: tuple[str, ...] = field(default=(), repr=False, compare=False)
    file: str = field(default="", repr=False, compare=False)  # its path, which may be a person's name
    place: str = field(default="", compare=False)  # in that file, such as "line 17" or "sheet 2, row 5"
    # The turns with the roles of `tool_calls.py` and `UNLEARNT`, where the row needs any of them.
    detailed: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    @property
    def trained(self) -> tuple[tuple[str, str], ...]:
        """The turns as the trainer took them. `turns` has the same as plain text, to search and to know it by."""
        return self.detailed or self.turns

    @property
    def answers(self) -> int:
        """How many answers the model learnt from it."""
        return sum(role == "assistant" for role, _ in self.trained)


@dataclass
class Conversations:
    rows: list[Conversation] = field(default_factory=list)
    layout: str = ""
    notices: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # they stop a run
