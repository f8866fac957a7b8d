"""Runs a harness on the loaded model, with its adapters in effect."""

import math
from copy import deepcopy
from importlib import import_module
from typing import Any

from trainables.errors import InputError
from trainables.harness.settings import HarnessSettings
from trainables.models.model import Model
from trainables.models.swapping import swapped

_BATCH_SIZE = 8


def harness_scores(model: Model, settings: HarnessSettings) -> dict[str, float]:
    """Return each task's metrics, named as in `harness_arc_easy_acc`."""
    options: dict[str, Any] = {}
    if settings.library == "lm-eval":
        wrapped, options["apply_chat_template"] = _for_lm_eval(model), settings.chat_template
    else:
        from trainables.harness.lmms import for_lmms_eval

        wrapped = for_lmms_eval(model)
    results = import_module(f"{settings.package}.evaluator").simple_evaluate(
        model=wrapped,
        tasks=settings.tasks,
        task_manager=settings.task_manager(),
        limit=settings.limit,
        num_fewshot=settings.num_fewshot,
        bootstrap_iters=0,
        **options,
    )["results"]
    scores = {}
    for task, metrics in results.items():
        for key, value in metrics.items():
            metric, has_filter, applied = key.partition(",")  # as in "exact_match,strict-match"
            if (
                has_filter
                and isinstance(value, int | float)
                and math.isfinite(value)
                and "stderr" not in metric
            ):
                scores[f"harness_{task}_{metric}" + ("" if applied == "none" else f"_{applied}")] = float(
                    value
                )
    if not scores:
        raise InputError(f"{settings.library} gave no number for these tasks.")
    return scores


def _for_lm_eval(model: Model) -> Any:
    from lm_eval.models.huggingface import HFLM

    processor = model.family.processor
    tokenizer = deepcopy(processor.tokenizer)  # lm-eval changes how it pads
    with swapped(model.network, "tie_weights", lambda: None):  # a user's checkpoint may have untied them
        return HFLM(model.network, backend="causal", tokenizer=tokenizer, batch_size=_BATCH_SIZE)
