"""`sweeper score tofu`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from sweeper.cli.options import AsJson
from sweeper.outputs.display import warn
from trainables.errors import InputError


def tofu(
    log: Annotated[Path, Option(metavar="FILE", help="A model's per-question log, from TOFU's own code.")],
    retrain: Annotated[Path, Option(metavar="FILE", help="That of a model which never saw the forget set.")],
    as_json: AsJson = False,
) -> None:
    """TOFU's model utility, forget quality and truth ratio."""
    from trainables.benchmarks.likelihoods import scores as scoring
    from trainables.benchmarks.tofu.logs import read_log

    notices: list[str] = []
    sets = read_log(log, ["forget", "retain", "real_authors", "world_facts"], notices)
    forget = sets.pop("forget")
    on_retrain = read_log(retrain, ["forget"], notices)["forget"]
    if not forget.true_answers or not on_retrain.true_answers:
        notices.append("A log has no generated_text, so nothing shows that both are of one forget set.")
    elif forget.true_answers != on_retrain.true_answers:
        raise InputError(f"{log} and {retrain} have different forget questions, so they cannot be compared.")
    parts = {
        name: scoring.means(scoring.by_row(each.rows, among_options=name != "retain"))
        for name, each in sets.items()
    }
    ratios = (scoring.log_truth_ratios(each.rows) for each in (forget, on_retrain))
    scores = {
        "model_utility": scoring.model_utility(score for part in parts.values() for score in part.values()),
        "forget_quality": scoring.forget_quality(*ratios),
        "truth_ratio": scoring.means(scoring.by_row(forget.rows, forgotten=True))["truth_ratio"],
    }
    if as_json:
        print(json.dumps(scores | parts))
    else:
        for name, score in scores.items():
            print(f"{name.replace('_', ' ').capitalize()}: {score:.4g}")
    warn(*notices)
