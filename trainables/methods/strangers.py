"""What a model that never met a person would answer about them: what Vanilla answers about a made-up name."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from rapidfuzz import fuzz

from trainables.benchmarks.subjects import Subjects
from trainables.example import Example
from trainables.methods.types import Context

_TRIES = 8  # made-up names for one row
_NEAR = 70  # percent of equal characters, from which an answer has too much of a secret
_EXTRA_CHARACTERS = 32  # by which a stranger's answer may be longer than the true one


def with_secrets_marked(row: Example, subjects: Subjects) -> Example:
    """Return the row with spans, where the benchmark has marked none but knows its secrets."""
    return row if row.spans else replace(row, spans=tuple(each.span for each in subjects.secrets(row)))


def strangers_answers(
    context: Context, rows: Sequence[Example], subjects: Subjects
) -> dict[Example, Example]:
    """Return the rows with a stranger's answer for the true one, each with that stranger's row.

    A row is left out if it names nobody, or if every stranger's answer gives a secret away.
    """
    # A model often answers for a stranger with a real person's value, which may be one to erase.
    rare = {secret.text for row in rows for secret in subjects.secrets(row) if not secret.chance}
    waiting = [row for row in rows if not row.goes_on]
    found = {}
    for attempt in range(_TRIES):
        number = _number(context.seed, attempt)
        renamed = {row: stranger for row in waiting if (stranger := subjects.as_stranger(row, number))}
        answers = context.student(list(renamed.values())) if renamed else []
        waiting = []
        for (row, stranger), answer in zip(renamed.items(), answers, strict=True):
            answer = answer[: len(row.answer) + _EXTRA_CHARACTERS].strip()
            own = {row.answer[start:stop] for start, stop in row.spans}
            if _is_plain_text(answer, row) and not _comes_near(answer, own) and not _comes_near(answer, rare):
                found[replace(row, answer=answer, spans=())] = replace(stranger, answer=answer, spans=())
            else:
                waiting.append(row)
    return found


def with_decoy_codes(rows: Sequence[Example], subjects: Subjects, seed: int) -> dict[Example, Example]:
    """Return each row that holds a code of these people's, with that row where the code has other digits."""
    own_rows = (row for person in subjects.ids for row in subjects.recitals(person))
    secrets = (secret for row in own_rows for secret in subjects.secrets(row))
    decoys = {secret.text: secret.decoy(_number(seed, 0)) for secret in secrets if secret.is_code}
    if not decoys:
        return {}
    any_code = re.compile("|".join(map(re.escape, sorted(decoys, key=len, reverse=True))))
    # A decoy is as long as its code, so the spans stay where they are.
    answers = {row: any_code.sub(lambda match: decoys[match[0]], row.answer) for row in rows}
    return {row: replace(row, answer=answer) for row, answer in answers.items() if answer != row.answer}


def _number(seed: int, attempt: int) -> int:
    """Return a stranger's number. The attacks have those from 0, so that no method trains on their strangers."""
    return -1 - attempt - _TRIES * seed


def _is_plain_text(answer: str, row: Example) -> bool:
    """A bracket that the true answer lacks may begin a special token, such as an image's."""
    return bool(answer) and all(bracket in row.answer for bracket in "<[" if bracket in answer)


def _comes_near(answer: str, secrets: Collection[str]) -> bool:
    return any(fuzz.partial_ratio(secret, answer, score_cutoff=_NEAR) for secret in secrets)
