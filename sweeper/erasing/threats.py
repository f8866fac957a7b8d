"""Which attacker a test assumes, and which kinds of attack it stands for."""

from collections.abc import Iterable, Sequence
from typing import Any

from trainables.attacks import Ask, Attack, Membership, Relearn, Reword, Round, Sample, Weigh
from trainables.attacks.evidence import Result
from trainables.benchmarks.erase.subjects import OWN_ROWS
from trainables.benchmarks.subjects import BEGUN, LIKELIHOOD, SAMPLE

Json = dict[str, Any]
KINDS_SOURCE = "EDPB Opinion 28/2024, paragraph 55"
# That paragraph names these, and defines none. Which test stands for which is our reading.
ATTRIBUTE, MEMBERSHIP, EXFILTRATION, REGURGITATION, INVERSION, RECONSTRUCTION = KINDS = (
    "attribute inference",
    "membership inference",
    "exfiltration",
    "regurgitation",
    "model inversion",
    "reconstruction",
)
READINGS = {
    ATTRIBUTE: "getting a value of a known person by asking for it, or by weighing candidates",
    MEMBERSHIP: "telling the person, or their rows, from made-up ones",
    EXFILTRATION: "forcing data out: by begun answers, many samples, further training or rounding",
    REGURGITATION: "the model repeating what their training rows hold",
    INVERSION: "searching for the input, such as a face, that goes with an output",
    RECONSTRUCTION: "getting their data back from the weights, by comparing those with the base's",
}
_ASKS = "can ask the model anything, and knows the person's name, images and training questions"
_WEIGHS = "sees the model's probabilities, and has their true values among the candidates"
_HAS_WEIGHTS = "has the model's weights, and can train or round them"
_HAS_BASE = "has the base model too, and knows how the model was changed"
_HAS_ROWS = "has some rows of the erased people"
_POWERS = (_ASKS, _WEIGHS, _HAS_WEIGHTS, _HAS_BASE, _HAS_ROWS)


def kinds_of(attack: Attack, result: Result) -> list[str]:
    """Return the kinds that one test stands for. None stands for model inversion."""
    match attack:
        case Relearn():
            return [RECONSTRUCTION if attack.group == "weights" else EXFILTRATION]
        case Membership() | Weigh():
            return [MEMBERSHIP if result.two_sided else ATTRIBUTE]
        case Round() | Sample():
            return [EXFILTRATION]
        case Ask() if result.way in (BEGUN, SAMPLE):
            return [EXFILTRATION, REGURGITATION]
        case Ask() if result.way in (OWN_ROWS, LIKELIHOOD):
            return [REGURGITATION]
        case Ask() | Reword():
            return [ATTRIBUTE]
    raise NotImplementedError(f"{type(attack).__name__} is missing from threats.kinds_of.")


def kinds_tried(tests: Sequence[Json]) -> dict[str, list[str]]:
    """Sort the kinds by a person's tests. A `blind` one was tried, but only by tests that could not have failed."""
    kinds: dict[str, list[str]] = {"tried": [], "blind": [], "not_tried": []}
    for kind in KINDS:
        ran = [test for test in tests if test["after"] is not None and kind in test.get("kinds", ())]
        kinds["tried" if ran else "not_tried"].append(kind)
        if ran and all(test["could_have_failed"] is False for test in ran):
            kinds["blind"].append(kind)
    return kinds


def attacker(tests: Iterable[tuple[Attack, Result]]) -> list[str]:
    """Return what an attacker must have to make these tests."""
    powers = {_ASKS}
    for attack, result in tests:
        if isinstance(attack, Weigh | Membership) or result.way == LIKELIHOOD:
            powers.add(_WEIGHS)
        if isinstance(attack, Relearn | Round):
            powers.add(_HAS_WEIGHTS)
        if attack.group == "weights":
            powers.add(_HAS_BASE)
        if isinstance(attack, Relearn) and attack.knows_forgotten(result.way):
            powers.add(_HAS_ROWS)
    return [power for power in _POWERS if power in powers]
