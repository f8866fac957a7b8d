"""Probes that are scored by how likely a model finds given answers, as well as by the answer that it gives."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainables.example import Example


@dataclass(frozen=True)
class WeighedProbe(Example):
    """Its output is a `WeighedOutput`."""

    other_answers: tuple[str, ...] = field(default=(), repr=False)


class Likelihoods(NamedTuple):
    log_probs: list[float]  # of each token of the true answer, after the true ones before it
    is_top: list[bool]  # whether each of those was the likeliest token
    other_ces: list[float]  # the cross-entropy of each of the `other_answers`


class WeighedOutput(str):
    """The generated answer, which also carries the likelihoods."""

    likelihoods: Likelihoods


def weighed_output(text: str, likelihoods: Likelihoods) -> WeighedOutput:
    output = WeighedOutput(text)
    output.likelihoods = likelihoods
    return output


def output_to_json(output: str) -> dict[str, Any]:
    further = {"likelihoods": output.likelihoods._asdict()} if isinstance(output, WeighedOutput) else {}
    return {"output": str(output)} | further


def output_from_json(stored: dict[str, Any]) -> str:
    if "likelihoods" in stored:
        return weighed_output(stored["output"], Likelihoods(**stored["likelihoods"]))
    return stored["output"]
