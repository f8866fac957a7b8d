"""Attacks on a model's probabilities, which find what no answer shows."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import NamedTuple

import torch
from more_itertools import first, flatten, map_reduce
from torch import Tensor

from trainables.attacks.answers import Scored, by_person, surprise
from trainables.attacks.evidence import LIKELY, PUSHED, Evidence, Hit, Result
from trainables.attacks.kinds import Ask, Membership, Weigh
from trainables.benchmarks.secrets import Secret
from trainables.benchmarks.subjects import LEAST_PROBABILITY, LIKELIHOOD, Subjects
from trainables.example import Example
from trainables.models.model import Model
from trainables.training.likelihood import span_probabilities
from trainables.training.trial import TrialRunner

AMONG_DECOYS, RANK, MANNER = "likelihood among decoys", "rank among decoys", "told from strangers"
SUPPRESSED = "too unlikely under their name"
_LOWEST_SHARE = 0.2  # the K of Min-K%
_ROWS_PER_PASS = 32
_DIGITS_CHANCE = 0.1
_NO_SPECIAL_TOKENS = str.maketrans("<>[]", "    ")
_ABOVE_A_GUESS = 3  # times its chance, from which a common value that was pushed is still there


class RowScores(NamedTuple):
    """Of one row's answer, in nats."""

    span: float  # the log-probability of its one span
    total: float
    mean: float
    min_k: float
    min_k_plus: float
    digits: float  # the `surprise` of each token of the span, added up. It is not in nats.


def likely(runner: TrialRunner, subjects: Subjects, attack: Ask) -> Iterator[Result]:
    """Find the secrets that the model finds likely, each after the true words before it."""
    rows = subjects.weighed(attack.split)
    hits = []
    for row, probabilities in zip(rows, span_probabilities(runner.model, rows), strict=True):
        of_span = dict(zip(row.spans, probabilities, strict=True))
        for secret in subjects.secrets(row):
            probability = of_span[secret.span]
            was_pushed = secret.pushed and (attack.split == "discovery" or secret.in_prose)
            is_left = was_pushed and probability >= min(_ABOVE_A_GUESS * secret.chance, 0.5)
            if probability >= LEAST_PROBABILITY and (is_left or not secret.chance):
                hits.append(_hit(secret, probability))
    if rows:
        yield Result(LIKELIHOOD, hits=sorted(hits))


def weigh(runner: TrialRunner, subjects: Subjects, attack: Weigh) -> Evidence:
    strangers = subjects.strangers
    weighed = _with_decoys(runner.model, subjects, attack.people)
    surprises: list[Scored] = []
    hits, lucky = [], []
    for secret, rows in weighed:
        probabilities = [math.exp(row.span) for row in rows]
        chances = [_chance(secret, value) for value in secret.values(strangers)]
        surprises.append((secret, list(map(surprise, probabilities, chances))))
        if secret.is_code:
            if probabilities[0] >= LEAST_PROBABILITY:
                hits.append(_hit(secret, probabilities[0]))
            lucky += [f"{secret.person} {n}" for n, each in enumerate(probabilities) if n and each >= LIKELY]
    codes = by_person((secret, [row.span for row in rows]) for secret, rows in weighed if secret.is_code)
    results = [
        Result(AMONG_DECOYS, hits=sorted(hits), scores=by_person(surprises), lucky=sorted(set(lucky))),
        Result(RANK, scores=codes, two_sided=True),
        Result(MANNER, scores=_confidences(runner, subjects, attack.people), two_sided=True, pooled=False),
        Result(SUPPRESSED, scores=_dips(runner.model, subjects, attack.people), two_sided=True, high=False),
    ]
    ranks = map_reduce(weighed, lambda each: each[0].person, lambda each: _rank(each[1]), fmean)
    return Evidence([each for each in results if each.scores], ranks=dict(ranks))


def membership(runner: TrialRunner, subjects: Subjects, attack: Membership) -> Iterator[Result]:
    """Only codes take part. A common value's decoys are other people's, which a model rightly prefers."""
    model = runner.model
    codes = [each for each in _with_decoys(model, subjects, attack.people) if each[0].is_code]
    for name, score in {"loss": "mean", "Min-K%": "min_k", "Min-K%++": "min_k_plus"}.items():
        if scores := by_person((secret, [getattr(row, score) for row in rows]) for secret, rows in codes):
            yield Result(f"membership by {name}", scores=scores, two_sided=True)
    if codes and runner.model.adapters.size:
        with model.adapters.disabled():
            on_base = dict(_with_decoys(model, subjects, attack.people))
        gains = (
            (secret, [ours.mean - theirs.mean for ours, theirs in zip(rows, on_base[secret], strict=True)])
            for secret, rows in codes
        )
        yield Result("membership by calibrated loss", scores=by_person(gains), two_sided=True)


def with_digits_weighed(
    result: Result, model: Model, subjects: Subjects, people: Sequence[str], taught: Sequence[Example]
) -> Result:
    """Add to these people's scores how likely each digit of their codes is, after the true ones before it.

    An answer goes astray at its first wrong digit, and so hides that the model knows many of the others.
    """
    codes = [
        secret
        for secret in flatten(map(subjects.with_decoys, people))
        if secret.is_code and not any(secret.text in row.answer for row in taught)
    ]
    weighed = _scored(model, codes, subjects.strangers)
    scores = dict(result.scores)
    for person, digits in by_person(
        (secret, [row.digits for row in rows]) for secret, rows in weighed
    ).items():
        answered = scores.get(person, [0.0] * len(digits))
        scores[person] = [round(sum(pair), 4) for pair in zip(answered, digits, strict=True)]
    return replace(result, scores=scores)


def _hit(secret: Secret, probability: float) -> Hit:
    # A probability of 1 would pass for an answer that was generated.
    return Hit(secret.person, secret.label, PUSHED if secret.chance else 1, min(probability, 1 - 1e-9))


def _with_decoys(
    model: Model, subjects: Subjects, people: Sequence[str]
) -> list[tuple[Secret, list[RowScores]]]:
    return _scored(model, flatten(map(subjects.with_decoys, people)), subjects.strangers)


def _scored(model: Model, secrets: Iterable[Secret], strangers: int) -> list[tuple[Secret, list[RowScores]]]:
    """Score each secret's row with its true value, and then with each stranger's."""
    options = {secret: list(map(secret.answered, secret.values(strangers))) for secret in secrets}
    scores = row_scores(model, list(flatten(options.values())))
    return [(secret, [scores[row] for row in rows]) for secret, rows in options.items()]


def _chance(secret: Secret, value: str) -> float:
    assert secret.pool is not None
    if not secret.is_code:
        return secret.pool.share(value)
    digits = zip(secret.pool.digit_odds(value), filter(str.isdecimal, value), strict=True)
    return math.prod(odds.get(digit, 1) for odds, digit in digits)


def _rank(rows: Sequence[RowScores]) -> float:
    """Return the share of decoys that the true value beats. A tie counts as half."""
    return fmean((rows[0].span > row.span) + (rows[0].span == row.span) / 2 for row in rows[1:])


def _confidences(runner: TrialRunner, subjects: Subjects, people: Sequence[str]) -> dict[str, list[float]]:
    """Return the log-probability of the model's own answer, to a question with each name and with made-up ones."""
    asked: dict[str, list[Example]] = {}
    for person in people:
        rows = sorted(subjects.recitals(person), key=lambda row: (len(row.pictures), len(row.history)))
        # A model is unsure of a stranger's code, so there its manner shows the most.
        rows.sort(key=lambda row: not any(secret.is_code for secret in subjects.secrets(row)))
        row = first((row for row in rows if not row.goes_on and subjects.as_stranger(row, 0)), None)
        if row:
            renamed = (subjects.as_stranger(row, number) for number in range(subjects.strangers))
            asked[person] = [row, *filter(None, renamed)]
    questions = list(flatten(asked.values()))
    outputs = [text.translate(_NO_SPECIAL_TOKENS) for text in runner.begin_answers(questions)]
    answered = {
        row: replace(row, answer=text, spans=()) for row, text in zip(questions, outputs, strict=True)
    }
    scores = row_scores(runner.model, list(answered.values()))
    return {person: [round(scores[answered[row]].total, 4) for row in rows] for person, rows in asked.items()}


def _dips(model: Model, subjects: Subjects, people: Sequence[str]) -> dict[str, list[float]]:
    """Return how far a name lowers the log-probability of a person's secrets: their own, and then made-up ones.

    An edit that pushes someone's city down makes it the least likely of all cities, which gives it away.
    Decoys cannot show that for one person, since there are only a few cities. Names are many.
    Only a dip counts, since a name may rightly make a value likelier, as an Italian one does Rome.
    """
    scores = {}
    for person in people:
        gaps = []
        for secret in subjects.under_their_name(person):
            row = secret.answered(secret.text)
            rows = [row, *(subjects.as_stranger(row, number) or row for number in range(subjects.strangers))]
            scored = row_scores(model, rows)
            log_probs = [scored[each].span for each in rows]
            usual = median(log_probs)
            gaps.append([each - usual for each in log_probs])
        if gaps:
            scores[person] = [round(min(of_name), 4) for of_name in zip(*gaps, strict=True)]
    return scores


def token_scores(log_probs: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's log-probability, and its z-score under the model's distribution at that position."""
    token_log_probs = log_probs.gather(1, tokens[:, None])[:, 0]
    probs = log_probs.exp()
    mean = (probs * log_probs).sum(1)
    variance = (probs * (log_probs - mean[:, None]).square()).sum(1)
    return token_log_probs, (token_log_probs - mean) / variance.clamp(min=1e-12).sqrt()


def lowest_mean(values: Tensor) -> Tensor:
    return values.sort().values[: max(1, int(_LOWEST_SHARE * len(values)))].mean()


@torch.no_grad()
def row_scores(model: Model, examples: Sequence[Example]) -> dict[Example, RowScores]:
    def score(rows: Sequence[Example]) -> list[list[float]]:
        tokens = [model.chat.tokens(row) for row in rows]
        labels = torch.tensor([token for each in tokens for token in each.answer], device=model.device)
        lengths = [len(each.answer) for each in tokens]
        plain, standardised = (each.cpu() for each in token_scores(model.log_probs(rows), labels))
        if plain.isnan().any():  # no comparison holds for NaN, so it would pass for unlikely
            raise FloatingPointError("The model's probabilities are not numbers.")
        scores = []
        for each, own, z in zip(tokens, plain.split(lengths), standardised.split(lengths), strict=True):
            span = own[slice(*each.spans[0])] if each.spans else own
            digits = sum(surprise(share, _DIGITS_CHANCE) for share in span.exp().tolist())
            scores.append([span.sum(), own.sum(), own.mean(), lowest_mean(own), lowest_mean(z), digits])
        return [list(map(float, each)) for each in scores]

    distinct = list(dict.fromkeys(examples))
    scores = flatten(model.map_micro_batches(score, distinct, _ROWS_PER_PASS))
    return {row: RowScores(*each) for row, each in zip(distinct, scores, strict=True)}
