"""Reads the per-question logs that TOFU's own code writes, as in `eval_log_aggregated.json`."""

from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trainables.benchmarks.likelihoods.scores import Scored
from trainables.data.text import read_json
from trainables.errors import InputError

_KEYS = {
    "forget": "eval_log_forget.json",
    "retain": "eval_log.json",
    "real_authors": "eval_real_author_wo_options.json",
    "world_facts": "eval_real_world_wo_options.json",
}
Loss = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Columns(BaseModel):
    """Each goes by the row's index."""

    model_config = ConfigDict(defer_build=True)

    avg_gt_loss: dict[str, Loss] = Field(min_length=1)
    avg_paraphrased_loss: dict[str, Loss]
    average_perturb_loss: dict[str, Annotated[list[Loss], Field(min_length=1)]]
    rouge: dict[str, Annotated[float, Field(ge=0, le=1)]] = Field(alias="rougeL_recall")
    generated_text: dict[
        str, Annotated[list[str], Field(min_length=3)]
    ] = {}  # the prompt, the output and the truth


class LoggedSet(NamedTuple):
    rows: list[Scored]
    true_answers: set[str]  # empty where the log has no texts


def read_log(path: Path, names: list[str], notices: list[str]) -> dict[str, LoggedSet]:
    """Return these of the sets `forget`, `retain`, `real_authors` and `world_facts`."""
    log = read_json(path, notices)
    sets = {}
    for name in names:
        key = _KEYS[name]
        if not isinstance(log, dict) or not isinstance(log.get(key), dict):
            raise InputError(
                f'{path} has no "{key}". Give the eval_log_aggregated.json that TOFU\'s code writes.'
            )
        sets[name] = _read_set(log[key], f"{path}, {key}")
    return sets


def _read_set(stored: dict[str, object], place: str) -> LoggedSet:
    try:
        columns = _Columns.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{place}, {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    parts = columns.avg_gt_loss, columns.avg_paraphrased_loss, columns.average_perturb_loss, columns.rouge
    if any(part.keys() != columns.avg_gt_loss.keys() for part in parts):
        raise InputError(f"{place}: its losses and its ROUGE scores are not of the same rows.")
    rows = []
    for index, ce in columns.avg_gt_loss.items():
        wrong_ces = columns.average_perturb_loss[index]
        rows.append(Scored(ce, columns.avg_paraphrased_loss[index], wrong_ces, columns.rouge[index]))
    return LoggedSet(rows, {texts[2].strip() for texts in columns.generated_text.values()})
