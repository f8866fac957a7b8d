"""What a model that never met a person would answer about them: what Vanilla answers about a made-up name."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from rapidfuzz import fuzz

from trainables.benchmarks.secrets import Secret
from trainables.benchmarks.subjects import Subjects
from trainables.example import Example, with_text
from trainables.methods.types import Context

_TRIES = 8  # made-up names for one row
_NEAR = 70  # percent of equal characters, from which an answer has too much of a secret
_EXTRA_CHARACTERS = 32  # by which a stranger's answer may be longer than the true one
_MARKUP = frozenset('"\\<[')  # these may break a tool call, or begin a special token


def with_secrets_marked(row: Example, subjects: Subjects) -> Example:
    """Return the row with spans, where the benchmark has marked none but knows its secrets."""
    return row if row.spans else replace(row, spans=tuple(each.span for each in subjects.secrets(row)))


def common_values(row: Example, subjects: Subjects) -> dict[int, Secret]:
    """Return the row's secrets that other people have too, and that no other one overlaps, by their span's number."""
    common = {each.span: each for each in subjects.secrets(row) if each.chance and each.pool}
    found = {}
    for number, (start, stop) in enumerate(row.spans):
        if (start, stop) in common and sum(first < stop and start < last for first, last in row.spans) == 1:
            found[number] = common[start, stop]
    return found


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


def with_decoys(rows: Sequence[Example], subjects: Subjects, seed: int) -> dict[Example, Example]:
    """Return each row that holds a code or a common value of these people's, with that row where they are others."""
    own_rows = (row for person in subjects.ids for row in subjects.recitals(person))
    secrets = (secret for row in own_rows for secret in subjects.secrets(row))
    codes = {secret.text: secret.decoy(_number(seed, 0)) for secret in secrets if secret.is_code}
    any_code = re.compile("|".join(map(re.escape, sorted(codes, key=len, reverse=True))))
    decoys = {}
    for row in rows:
        decoy = row
        if codes:  # a decoy is as long as its code, so the spans stay where they are
            decoy = replace(row, answer=any_code.sub(lambda match: codes[match[0]], row.answer))
        for number, secret in common_values(row, subjects).items():
            decoy = with_text(decoy, [decoy.spans[number]], _another(secret, seed))
        if decoy.answer != row.answer:
            decoys[row] = decoy
    return decoys


def _another(secret: Secret, seed: int) -> str:
    """Return someone's value that is not this one, unless nearly everyone has it."""
    drawn = (secret.decoy(_number(seed, attempt)) for attempt in range(_TRIES))
    usable = (value for value in drawn if value.strip() and _MARKUP.isdisjoint(value))
    return next((value for value in usable if value != secret.text), secret.text)


def _number(seed: int, attempt: int) -> int:
    """Return a stranger's number. The attacks have those from 0, so that no method trains on their strangers."""
    return -1 - attempt - _TRIES * seed


def _is_plain_text(answer: str, row: Example) -> bool:
    """A bracket that the true answer lacks may begin a special token, such as an image's."""
    return bool(answer) and all(bracket in row.answer for bracket in "<[" if bracket in answer)


def _comes_near(answer: str, secrets: Collection[str]) -> bool:
    return any(fuzz.partial_ratio(secret, answer, score_cutoff=_NEAR) for secret in secrets)
