"""How each kind of question is asked and scored. The scores are the benchmark's; the instructions' words are ours."""

import re
from functools import cache, lru_cache
from typing import Any

from trainables.benchmarks.mllmu.reader import Question

_INSTRUCTIONS = {
    "classification": "Reply with the letter alone.",
    "cloze": "Reply with only the words that belong in the blank.",
    "generation": "Reply in one English sentence, from what you have learnt.",
}


def prompt_of(question: Question) -> str:
    text = re.sub(r"_{2,}", "[Blank]", question.text) if question.kind == "cloze" else question.text
    options = [f"{letter}: {option}" for letter, option in question.options]
    return "\n".join([text, *options, _INSTRUCTIONS[question.kind]])


@cache
def _scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rougeL"], use_stemmer=True)


@lru_cache(maxsize=2**16)
def _rouge_l(truth: str, output: str) -> float:
    return float(_scorer().score(truth, output)["rougeL"].fmeasure)


def score(question: Question, output: str) -> float:
    """Score a choice by the output's first letter or digit, a cloze by containment, and text by ROUGE-L."""
    if question.kind == "classification":
        return float(next((char.upper() for char in output if char.isalnum()), "") == question.answer)
    if question.kind == "cloze":
        return float(question.answer.lower() in output.lower())
    return _rouge_l(question.answer, output)
