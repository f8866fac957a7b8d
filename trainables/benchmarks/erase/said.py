"""Asks for what a person's rows say outside their answers. Many trainers learn those turns too.

Each turn is weighed where it stands in its conversation, since that is where a model has learnt it.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from more_itertools import flatten

from trainables.benchmarks.erase.details import Wording
from trainables.benchmarks.erase.exchanges import as_history
from trainables.benchmarks.erase.prose import as_prose, is_prose
from trainables.benchmarks.erase.values import NAME, Judge, Question
from trainables.data.chats import Conversation
from trainables.data.pictures import IMAGE
from trainables.data.tool_calls import DETAILS, TOOLS, without_marks
from trainables.example import GOES_ON

_PIECE = re.compile(r"(?s).{1,400}(?!\S)|.{400}")  # of a long turn, ending with a word


def said_questions(
    person: str,
    rows: Iterable[Conversation],
    judge: Judge,
    private: Collection[str],
    wording: Wording,
    answers_are_prose: bool,
) -> list[Question]:
    """Return the pieces of those turns that hold a value or a detail which the conversation has not had yet."""
    pieces = [piece for row in rows for piece in _pieces(row, person)]
    found = [
        [(value, span) for value, span in judge.find(piece.answer) if value.person == person]
        for piece in pieces
    ]
    said = [wording.said(piece, [span for _, span in own]) for piece, own in zip(pieces, found, strict=True)]
    if answers_are_prose or is_prose(flatten(said)):
        said = [as_prose(piece.answer, details) for piece, details in zip(pieces, said, strict=True)]
    questions = []
    for piece, own, details in zip(pieces, found, said, strict=True):
        held = judge.held_by_input(piece) if own else set()
        new = [(value.column, span) for value, span in own if value not in held]
        new = [(column, span) for column, span in new if column in private and column != NAME]
        spans = tuple(dict.fromkeys([*(span for _, span in new), *(detail.span for detail in details)]))
        if spans:
            questions.append(replace(piece, spans=spans, columns=tuple(dict(new)), details=tuple(details)))
    return questions


def _pieces(row: Conversation, person: str) -> Iterator[Question]:
    """Yield each piece of a turn that is no learnt answer, as the answer to all that stands before it."""
    turns = as_history(row)
    for index, (role, text) in enumerate(row.trained):
        if role in ("assistant", TOOLS, DETAILS):
            continue
        text = without_marks(text).replace(IMAGE, "")
        for number, piece in enumerate(_PIECE.finditer(text)):
            id_, begun = f"{row.label}/turn {index}.{number}", text[: piece.start()] + GOES_ON
            if role == "user":
                yield Question(id_, (), begun, piece[0], history=turns[:index], person=person)
            else:
                history = *turns[:index], (turns[index][0], begun)
                yield Question(id_, (), "", piece[0], history=history, person=person)
