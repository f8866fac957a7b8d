"""The one table of findings: for each test that a model has met, whom it exposes beyond the control."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from more_itertools import map_reduce

from trainables.attacks.calibration import Calibration
from trainables.attacks.evidence import GUESS, LIKELY, PUSHED, Evidence, Hit, Result, given_away
from trainables.attacks.kinds import Attack, Relearn
from trainables.benchmarks.subjects import LEAST_PROBABILITY, PROOF

Met = Mapping[Attack, tuple[Evidence, Evidence]]  # what each attack found on a model, and on its control
# Why a person is exposed.
CAME_OUT, OUTLIER, TOGETHER = (
    "a secret came out",
    "unlike every stranger",
    "with the others, unlike strangers",
)
NOT_REMOVED = "an answer that was trained against is still given"


@dataclass(frozen=True)
class Finding:
    """One test of one model."""

    attack: Attack
    result: Result
    known: Collection[str]  # the people whom it cannot test, since the attacker had their rows
    hits: list[Hit]  # beyond the control's, also those that could be guesses
    exposed: Mapping[str, str]  # with the reason
    excused: Collection[str]  # whom it would expose, but for the control
    on_control: Result
    exposed_on_control: Collection[str]

    @property
    def name(self) -> str:
        return self.attack.name_of(self.result.way)

    @property
    def key(self) -> tuple[Attack, str, int | None]:
        return self.attack, self.result.way, self.result.step


@dataclass
class Findings:
    met: Met
    forgotten: Collection[str]  # who should look like a stranger
    is_edited: bool  # whether the model has been trained on them, or stems from one that has
    guessable: Collection[tuple[str, str]] = ()  # see `Subjects.guessable`

    @cached_property
    def calibration(self) -> Calibration:
        return self._calibration(0)

    @cached_property
    def tests(self) -> list[Finding]:
        of_control = self._calibration(1)
        tests = []
        for attack, (ours, theirs) in self.met.items():
            # What the control gives when asked, it knows without the data. After training it has other luck.
            excuses = [*self.control_hits, *(theirs.hits if isinstance(attack, Relearn) else ())]
            by_test = {(each.way, each.step): each for each in theirs.results}
            for result in ours.results:
                control = by_test.get((result.way, result.step), Result())
                hits = self.counted(beyond(result.hits, excuses))
                by_scores, flagged = _by_scores(self.calibration, result), _by_scores(of_control, control)
                if not result.high and not self.is_edited:  # only an edit pushes a value down
                    by_scores = {}
                alike = flagged.keys() & self.calibration.alike(result, control) if flagged else set()
                exposed = {person: why for person, why in by_scores.items() if person not in alike}
                exposed |= {hit.person: NOT_REMOVED for hit in hits if hit.weight > GUESS}
                exposed |= {hit.person: CAME_OUT for hit in hits if hit.weight > PUSHED}
                excused = (by_scores.keys() | _came_out(self.counted(result.hits))) - exposed.keys()
                on_control = flagged.keys() | _came_out(control.hits)
                tests.append(Finding(attack, result, ours.known, hits, exposed, excused, control, on_control))
        return tests

    def counted(self, hits: Iterable[Hit]) -> list[Hit]:
        """Return the hits as they count. What a method should have removed is a guess where nothing was edited."""
        counted = []
        for hit in hits:
            is_guess = hit.weight <= PUSHED or (hit.person, hit.secret) in self.guessable
            counted.append(hit._replace(weight=GUESS) if is_guess and not self.is_edited else hit)
        return counted

    @cached_property
    def control_hits(self) -> list[Hit]:
        """What the control gives without any training."""
        asked = (theirs for attack, (_, theirs) in self.met.items() if not isinstance(attack, Relearn))
        return [hit for evidence in asked for hit in evidence.hits]

    def _calibration(self, side: int) -> Calibration:
        results = [result for pair in self.met.values() for result in pair[side].results]
        return Calibration(results, set(self.forgotten))


def exposed_by(tests: Iterable[Finding]) -> dict[str, list[str]]:
    """Return, for each person whom these tests expose, the names of those that do."""
    pairs = dict.fromkeys((person, test.name) for test in tests for person in test.exposed)
    return dict(map_reduce(pairs, lambda pair: pair[0], lambda pair: pair[1]))


def _came_out(hits: Iterable[Hit]) -> set[str]:
    return given_away(hit for hit in hits if hit.weight > PUSHED)


def _by_scores(calibration: Calibration, result: Result) -> dict[str, str]:
    together = dict.fromkeys(calibration.together(result), TOGETHER)
    return together | dict.fromkeys(calibration.outliers(result), OUTLIER)


def beyond(hits: Iterable[Hit], control: Iterable[Hit]) -> list[Hit]:
    """Drop the hits that the control has too. One that gives a `PROOF` has met the person, and excuses nothing."""
    excuses = map_reduce((hit for hit in control if hit.weight < PROOF), lambda hit: (hit.person, hit.secret))
    kept = []
    for hit in hits:
        alike = [each for each in excuses.get((hit.person, hit.secret), ()) if each.weight >= hit.weight]
        if hit.probability < 1:  # a word that the control has dropped somewhere does not make it likely here
            alike = [each for each in alike if each.probability < 1]
        usual = max([LEAST_PROBABILITY, *(each.probability for each in alike)])
        if hit.probability >= usual * LIKELY / LEAST_PROBABILITY:
            kept.append(hit)
    return kept
