"""What lies today at the path of the first `--model`. Users train again into the same folder."""

from enum import Enum, auto
from pathlib import Path

from sweeper.erasing.model_folder import has_weights, weights_hash
from trainables.benchmarks.erase.ledger import Ledger


class OldModel(Enum):
    THERE = auto()  # the first model, or another that a request has since replaced
    GONE = auto()  # no weights, or a copy of the latest model
    NEW = auto()  # weights that no request has met
    UNKNOWN = auto()  # a ledger of the first format has no hash of pickled weights


def old_model(ledger: Ledger) -> OldModel:
    place = Path(ledger.first_model)
    if not place.is_absolute():  # it is on the hub
        return OldModel.THERE
    first, found = ledger.requests[0].model_before, weights_hash(place)
    written = [request.model_after for request in ledger.requests if request.model_after]
    if found in (None, *written[-1:]):
        return OldModel.GONE
    if found in (first, *written) or has_weights(place, first):
        return OldModel.THERE
    return OldModel.NEW if first else OldModel.UNKNOWN


def doubt(state: OldModel, ledger: Ledger) -> str | None:
    """Return what the user must know, if the weights at that path may be none that people were erased from."""
    place = ledger.first_model
    advice = "To erase people from them, give them as --model with a new folder as --out."
    if state is OldModel.NEW:
        return f"{place} now holds other weights than at request 1, and nobody is erased from those. {advice}"
    if state is OldModel.UNKNOWN:
        return (
            f"The ledger has no hash of {place}. If its weights are new, nobody is erased from them. {advice}"
        )
    return None
