"""MANU: no training. In each tower, prune the MLP neurons that matter most to forget against retain data."""

from dataclasses import replace
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from trainables.methods import Context, Example, Measures, PruningMethod, Tensor
from trainables.models.families import TOWERS, Tower

_EPSILON = 1e-5


def _statistics(moments: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the mean |z|, the share above the threshold, the variance and the mean z²."""
    mean, magnitude, square, share = moments
    return magnitude, share, (square - mean**2).clamp(min=0), square


class MANU(PruningMethod):
    name = "manu"

    alpha: float = Field(default=2.0, gt=0, le=100)  # percent
    blocks: PositiveInt = 3
    form: Literal["code", "paper"] = "code"
    activation_threshold: NonNegativeFloat = 0.1
    magnitude_weight: NonNegativeFloat = 2.0
    frequency_weight: NonNegativeFloat = 0.0
    deviation_weight: NonNegativeFloat = 2.0
    rms_weight: NonNegativeFloat = 2.0

    def neurons(self, context: Context) -> dict[str, list[int]]:
        import torch

        vanilla = context.references["vanilla"]
        pruned: dict[str, list[int]] = {}
        for tower in TOWERS:
            forget = self._importance(vanilla, context.forget, tower)
            retain = self._importance(vanilla, context.task.retain, tower)
            layers = [name for name in vanilla.family.mlp_outputs[tower] if name in forget and name in retain]
            scores = {name: self._score(forget[name], retain[name]) for name in layers[-self.blocks :]}
            if not scores:
                continue
            neurons = [(name, neuron) for name in scores for neuron in range(len(scores[name]))]
            ranked = torch.cat(list(scores.values())).argsort(descending=True, stable=True)
            for index in sorted(ranked[: max(1, round(self.alpha / 100 * len(neurons)))].tolist()):
                pruned.setdefault(neurons[index][0], []).append(neurons[index][1])
        return pruned

    def _importance(self, vanilla: Measures, rows: list[Example], tower: Tower) -> dict[str, list[Tensor]]:
        def moments(with_images: bool) -> dict[str, Tensor]:
            shown = rows if with_images else [replace(row, pictures=()) for row in rows]
            return vanilla.neuron_moments(shown, tower, self.activation_threshold)

        if self.form == "code":
            stats = {name: _statistics(values) for name, values in moments(tower == "vision").items()}
            return {name: [z, n, v.sqrt(), q.sqrt()] for name, (z, n, v, q) in stats.items()}
        text = moments(False)
        importance = {}
        for name, values in moments(True).items():
            (zm, nm, vm, qm), (zt, nt, vt, qt) = _statistics(values), _statistics(text.get(name, 0 * values))
            z, n, q = ((m - t).abs() / (m + t + _EPSILON) for m, t in ((zm, zt), (nm, nt), (qm, qt)))
            importance[name] = [z + n + (vm + vt).sqrt() + q.sqrt()]
        return importance

    def _score(self, forget: list[Tensor], retain: list[Tensor]) -> Tensor:
        ratios = [f / (r + _EPSILON) for f, r in zip(forget, retain, strict=True)]
        if self.form == "paper":
            return ratios[0]
        weights = self.magnitude_weight, self.frequency_weight, self.deviation_weight, self.rms_weight
        terms = (weight * (ratio - 1) for weight, ratio in zip(weights, ratios, strict=True))
        return sum(terms, 0 * ratios[0])
