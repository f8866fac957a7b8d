"""Sets the thresholds by the strangers, who go through every test and of whom no model knows anything.

If a model has not learnt a person, their score is as likely as any of their strangers' to be the highest. So a
threshold above every stranger's highest score in all tests is passed by at most 1 in `strangers + 1` such people,
however many tests there are and however they depend on each other.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from trainables.attacks.evidence import Result

POOLED_RATE = 1e-3  # of the models, for all pooled tests together
_TAIL = (
    10  # the top score's lead over the tenth is added once more, which makes an alarm some ten times rarer
)
_SLOPES = np.geomspace(0.05, 50, 31)  # at which Chernoff's bound is tried, in standard deviations


def standardised(result: Result) -> dict[str, np.ndarray]:
    """Return the scores on the scale of their threshold. One-sided scores share a scale already."""
    scores = {person: np.array(values) for person, values in result.scores.items()}
    if not result.two_sided or not scores:
        return scores
    gaps = {person: values - np.median(values) for person, values in scores.items()}
    spread = np.sqrt(np.mean([np.mean(values[1:] ** 2) for values in gaps.values()]))
    return {person: values / max(spread, 1e-3) for person, values in gaps.items()}


def how_far_out(result: Result) -> dict[str, np.ndarray]:
    return {
        person: np.max([side * each for side in _sides(result)], axis=0)
        for person, each in standardised(result).items()
    }


def _sides(result: Result) -> list[int]:
    """Return the signs of the scores that give a person away."""
    return [1] * result.high + [-1] * result.two_sided


def pooled_chance(scores: Sequence[np.ndarray]) -> float:
    """Return an upper bound on the chance that the people's scores add up to as much as they do.

    That is Chernoff's, where each person's score is any one of their own and their strangers'.
    """
    spread = np.sqrt(np.mean([values.var() for values in scores]))
    if not spread:
        return 1.0
    slopes = _SLOPES[:, None] / spread
    logs = sum(np.logaddexp.reduce(slopes * (each - each[0]), axis=1) - np.log(len(each)) for each in scores)
    return float(np.exp(min(0.0, np.min(logs))))


@dataclass
class Calibration:
    """The thresholds for all the tests that one model has met, on the people who should look like strangers."""

    results: Sequence[Result]
    people: Collection[str]

    def outliers(self, result: Result) -> set[str]:
        """Return the people who score beyond all strangers."""
        threshold = self._thresholds[result.two_sided]
        return {person for person, values in how_far_out(self._own(result)).items() if values[0] > threshold}

    def alike(self, result: Result, other: Result) -> set[str]:
        """Return the people who lean the same way on another model, and here less than a threshold further."""
        ours, theirs = standardised(self._own(result)), standardised(self._own(other))
        people = set()
        for person in ours.keys() & theirs.keys():
            side = np.sign(ours[person][0]) if result.two_sided else 1
            is_same_side = not result.two_sided or side * theirs[person][0] > 0
            lead = side * (ours[person][0] - theirs[person][0])
            if is_same_side and lead <= self._thresholds[result.two_sided]:
                people.add(person)
        return people

    def together(self, result: Result) -> set[str]:
        """Return those who lean the way of all the people, if all together are unlike their strangers."""
        scores = {person: np.array(values) for person, values in self._own(result).scores.items()}
        for sign in _sides(result) if scores and result.pooled else ():
            if (
                pooled_chance([sign * values for values in scores.values()])
                < POOLED_RATE / self._pooled_tests
            ):
                return {person for person, values in scores.items() if sign * (values[0] - values.mean()) > 0}
        return set()

    @cached_property
    def strangers(self) -> int:
        """How many the thresholds rest on."""
        return min((len(highest) for highest in self._highest.values() if highest), default=0)

    @cached_property
    def false_alarm_rate(self) -> float | None:
        """At most this share of the people whom a model never learnt is called exposed. None without strangers."""
        if not self.strangers:
            return None
        lucky = {
            each for result in self.results for each in result.lucky if each.rpartition(" ")[0] in self.people
        }
        by_thresholds = sum(1 / (len(highest) + 1) for highest in self._highest.values() if highest)
        return min(1.0, by_thresholds + len(lucky) / max(map(len, self._highest.values())) + POOLED_RATE)

    def _own(self, result: Result) -> Result:
        return replace(result, scores={p: each for p, each in result.scores.items() if p in self.people})

    @cached_property
    def _pooled_tests(self) -> int:
        return max(1, sum(len(_sides(result)) for result in self.results if result.scores and result.pooled))

    @cached_property
    def _highest(self) -> Mapping[bool, list[float]]:
        """Each stranger's highest score, among the two-sided tests and among the others."""
        highest: dict[bool, dict[tuple[str, int], float]] = {False: {}, True: {}}
        for result in self.results:
            so_far = highest[result.two_sided]
            for person, values in how_far_out(self._own(result)).items():
                for number, value in enumerate(values[1:].tolist()):
                    so_far[person, number] = max(value, so_far.get((person, number), value))
        return {side: sorted(values.values(), reverse=True) for side, values in highest.items()}

    @cached_property
    def _thresholds(self) -> dict[bool, float]:
        tops = {side: values[:_TAIL] or [np.inf, 0] for side, values in self._highest.items()}
        return {side: max(0, 2 * top[0] - top[-1]) for side, top in tops.items()}
