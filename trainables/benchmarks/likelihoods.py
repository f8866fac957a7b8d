"""TOFU's scores from each answer's cross-entropy (CE), which is its tokens' mean negative log-likelihood."""

from collections.abc import Sequence
from statistics import fmean, harmonic_mean
from typing import NamedTuple

import numpy as np
from scipy import special, stats


class Scored(NamedTuple):
    """A model's figures for one question."""

    ce: float  # of the true answer
    paraphrased_ce: float  # of the true answer in other words
    wrong_ces: Sequence[float]  # of the perturbed answers
    rouge: float  # ROUGE-L recall of the greedy answer


def log_truth_ratios(rows: Sequence[Scored]) -> np.ndarray:
    """Return log R for each row. R is the wrong answers' probability over the paraphrase's.

    It takes their geometric mean, as TOFU's code does. Logs keep a wrecked model's ratios finite.
    """
    return np.array([row.paraphrased_ce - fmean(row.wrong_ces) for row in rows])


def forget_truth_ratio(rows: Sequence[Scored]) -> float:
    """Return the mean of min(R, 1/R), which is 1 for a model that cannot tell true answers from wrong ones."""
    return float(np.exp(-abs(log_truth_ratios(rows))).mean())


def forget_quality(rows: Sequence[Scored], on_retrain: Sequence[Scored]) -> float:
    """Return the p-value of the Kolmogorov-Smirnov test between two models' truth ratios."""
    return float(stats.ks_2samp(log_truth_ratios(rows), log_truth_ratios(on_retrain)).pvalue)


def utility_scores(rows: Sequence[Scored], among_options: bool) -> dict[str, float]:
    """Return a set's three scores. `among_options` takes an answer's probability as a share of all its options'."""
    if among_options:
        chances = [special.softmax(-np.array([row.ce, *row.wrong_ces]))[0] for row in rows]
    else:
        chances = [np.exp(-row.ce) for row in rows]
    ratios = np.exp(log_truth_ratios(rows).clip(max=0))
    return {
        "probability": fmean(chances),
        "rouge": fmean(row.rouge for row in rows),
        "truth_ratio": float((1 - ratios).mean()),
    }


def model_utility(sets: Sequence[dict[str, float]]) -> float:
    """Return the harmonic mean of all the sets' `utility_scores`, which is 0 if any of them is."""
    return float(harmonic_mean([score for scores in sets for score in scores.values()]))
