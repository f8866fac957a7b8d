"""The first thing that a user reads, in three lines: what to ship, what it costs, and how sure that is."""

from math import isnan

from analysis.findings import doubts, lost_references, recommendation
from analysis.rows import Setting
from analysis.sweep import Case


def verdict(case: Case) -> list[str]:
    """Return the three lines. Where nothing is chosen, there is only the decision."""
    sentences = recommendation(case)
    chosen = case.chosen
    if chosen is None:
        return sentences
    return [sentences[0], f"Cost: {_cost(case, chosen)}", f"Certainty: {_certainty(case, chosen)}"]


def _cost(case: Case, chosen: Setting) -> str:
    text = f"utility {chosen.utility:.3f} against Vanilla's {case.vanilla.utility:.3f}"
    if isnan(chosen.train_seconds):
        return f"{text}."
    return f"{text}, and {chosen.cost_text} of training."


def _certainty(case: Case, chosen: Setting) -> str:
    if case.by_exposure and not isnan(chosen.exposed):
        measured = f"{chosen.exposure_text} exposed after {chosen.attacks:.0f} attacks"
    else:
        measured = f"a leak of {chosen.leak_text} against Vanilla's {case.vanilla.leak_text}"
    seeds = "one seed" if chosen.seeds == 1 else f"{chosen.seeds} seeds"
    return " ".join([f"{measured}, on {seeds}.", *doubts(case), *lost_references(case)])
