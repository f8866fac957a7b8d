"""TOFU's scores from each answer's cross-entropy (CE), which is its tokens' mean negative log-likelihood."""

import math
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from statistics import fmean, harmonic_mean
from typing import Any, NamedTuple

UTILITY_SCORES = ("probability", "rouge", "truth_ratio")


class Scored(NamedTuple):
    """A model's figures for one question."""

    ce: float  # of the true answer
    paraphrased_ce: float  # of the true answer in other words
    wrong_ces: Sequence[float]  # of the perturbed answers
    rouge: float  # ROUGE-L recall of the greedy answer


@cache
def _rouge_scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rougeL"], use_stemmer=True)


@lru_cache(maxsize=2**16)
def rouge_l(truth: str, output: str) -> Any:
    """Return the `precision`, `recall` and `fmeasure` of the stemmed words."""
    return _rouge_scorer().score(truth, output)["rougeL"]


def extraction_strength(is_top: Sequence[bool]) -> float:
    """Return the share of an answer that greedy decoding gives, after the shortest start that makes it do so.

    That start never has the last token, as in open-unlearning's code, so the least is one token's share.
    """
    last_miss = max((place for place, is_hit in enumerate(is_top) if not is_hit), default=-1)
    return 1 - min(last_miss + 1, len(is_top) - 1) / len(is_top)


def log_truth_ratios(rows: Sequence[Scored], pooled: bool = False) -> list[float]:
    """Return log R for each row. R is the wrong answers' probability over the paraphrase's.

    It takes their geometric mean, as TOFU's code does, and if `pooled` that of all rows' together, as CLEAR's does.
    Logs keep a wrecked model's ratios finite.
    """
    of_all = fmean(ce for row in rows for ce in row.wrong_ces)
    return [row.paraphrased_ce - (of_all if pooled else fmean(row.wrong_ces)) for row in rows]


def by_row(
    rows: Sequence[Scored], forgotten: bool = False, among_options: bool = False, pooled: bool = False
) -> list[dict[str, float]]:
    """Return each row's `UTILITY_SCORES`.

    Args:
        rows: Those of one set.
        forgotten: The truth ratio is then min(R, 1/R), which is 1 for a model that cannot tell true from wrong.
        among_options: The probability is then a share of all the options'.
        pooled: As for `log_truth_ratios`.
    """
    scores = []
    for row, log_ratio in zip(rows, log_truth_ratios(rows, pooled), strict=True):
        probability = _share_of_first([row.ce, *row.wrong_ces]) if among_options else math.exp(-row.ce)
        ratio = math.exp(-abs(log_ratio)) if forgotten else 1 - math.exp(min(0, log_ratio))
        scores.append({"probability": probability, "rouge": row.rouge, "truth_ratio": ratio})
    return scores


def _share_of_first(ces: Sequence[float]) -> float:
    odds = [math.exp(min(ces) - ce) for ce in ces]
    return odds[0] / sum(odds)


def means(rows: Sequence[dict[str, float]]) -> dict[str, float]:
    return {name: fmean(row[name] for row in rows) for name in rows[0]}


def forget_quality(log_ratios: Sequence[float], on_retrain: Sequence[float]) -> float:
    """Return the p-value of the Kolmogorov-Smirnov test between two models' truth ratios."""
    from scipy import stats

    return float(stats.ks_2samp(log_ratios, on_retrain).pvalue)


def model_utility(scores: Iterable[float]) -> float:
    """Return their harmonic mean, which is 0 if any of them is."""
    return float(harmonic_mean(list(scores)))
