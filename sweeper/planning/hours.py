"""Estimates GPU-hours from a model's size and the tokens of its work. No figure here was measured on a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass

from sweeper.planning.cost import block_count, count_parameters, full_weights, image_tokens, kv_cache_values
from sweeper.planning.image_cost import Size
from sweeper.planning.offload import offloaded
from sweeper.planning.work import Answering, Training, Workload
from sweeper.spec.schema import ModelEntry, Spec

_HALF_FLOPS = 312e12
_FP32_FLOPS = 19.5e12
_FLOPS_SHARE = 0.4
_MEMORY_BYTES_A_SECOND = 2e12
_MEMORY_SHARE = 0.6
_HOST_BYTES_A_SECOND = 25e9  # over the bus, and in the CPU's AdamW
_LAUNCH_SECONDS = 1e-3  # to start one block's kernels, which bounds a pass over few tokens
_DECODED_TOGETHER = 32  # rows, which share one reading of the weights
_ADAM_BYTES = 28  # for each weight: it reads four fp32 values and writes three
_BUS_BYTES = 8  # for each offloaded weight: the gradient goes to the host, and the weight comes back

ASSUMPTION = (
    f"GPU-hours are an estimate, and have not been measured on a GPU. They assume an A100 at {_FLOPS_SHARE:.0%} "
    f"of its {_HALF_FLOPS / 1e12:g} TFLOP/s in bf16, and for decoding, which is bound by memory traffic, "
    f"at {_MEMORY_SHARE:.0%} of its {_MEMORY_BYTES_A_SECOND / 1e12:g} TB/s."
)


@dataclass(frozen=True)
class Hours:
    """One model's GPU-hours. The fields are keys of `plan --json`."""

    total: float  # without relearning
    finetuning: float
    unlearning: float
    probes: float
    relearning_at_most: float
    trials_left_out: int  # their length or their rows are not known before they run


@dataclass(frozen=True)
class _Clock:
    """Gives the seconds that a GPU spends on one model's work."""

    parameters: int
    value_bytes: int
    image_tokens: float
    full_weights: dict[str, float]
    workers: int
    recomputes: bool
    offloads: bool

    def training(self, training: Training) -> float:
        if training.step is None:
            return 0
        full = sum(self.full_weights[tower] for tower in training.full_weight_towers)
        # Going back through frozen weights costs what going forward does.
        # A full weight's delta is a second matrix in each pass, and its gradient is one more product.
        passes = 3 if self.recomputes else 2
        weights = passes * (self.parameters + full) + full
        tokens = training.step.tokens(self.image_tokens)
        launching = passes * block_count(self.parameters) * _LAUNCH_SECONDS
        # Workers share the tokens, but each reads all the weights and starts all the kernels.
        least = self.workers * max(_reading(weights * self.value_bytes), launching)
        step = max(self._computing(weights, tokens), least)
        update = _reading(full * _ADAM_BYTES)
        if self.offloads:  # the GPU waits meanwhile
            update = full * (_ADAM_BYTES + _BUS_BYTES) / _HOST_BYTES_A_SECOND
        return training.runs * training.length * (step + update)

    def answering(self, answering: Answering) -> float:
        rows, new_tokens = answering.asked.count, answering.new_tokens
        prompts = answering.asked.tokens(self.image_tokens)
        # Every new token reads its share of the weights, and its row's keys and values so far.
        values = rows * self.parameters / _DECODED_TOGETHER
        values += (prompts + rows * new_tokens / 2) * kv_cache_values(self.parameters)
        return self._computing(self.parameters, prompts) + _reading(new_tokens * values * self.value_bytes)

    def _computing(self, weights: float, tokens: float) -> float:
        peak = _FP32_FLOPS if self.value_bytes == 4 else _HALF_FLOPS
        return 2 * weights * tokens / (peak * _FLOPS_SHARE)


def _reading(count: float) -> float:
    return count / (_MEMORY_BYTES_A_SECOND * _MEMORY_SHARE)


def gpu_hours(spec: Spec, model: ModelEntry, workload: Workload, sizes: Sequence[Size]) -> Hours | None:
    """Estimate the hours for images of these sizes, or return None for a model of unknown size."""
    parameters = count_parameters(model, spec.home)
    if parameters is None:
        return None
    resources = spec.resources_for(model)
    clock = _Clock(
        parameters=parameters,
        value_bytes=4 if model.dtype == "fp32" else 2,
        image_tokens=image_tokens(spec, model, parameters, sizes),
        full_weights=full_weights(model, spec.home),
        workers=resources.workers,
        # By default only a pass that would not fit is recomputed.
        recomputes=bool(resources.gradient_checkpointing) or resources.zero_stage == 3,
        offloads="optimizer" in offloaded(spec, model),
    )

    def hours(trainings: Sequence[Training] = (), answerings: Sequence[Answering] = ()) -> float:
        return (sum(map(clock.training, trainings)) + sum(map(clock.answering, answerings))) / 3600

    parts = hours(workload.finetuning), hours(workload.unlearning), hours(answerings=workload.probes)
    relearning = hours(workload.relearning, workload.relearning_questions)
    unknown_rows = sum(training.runs for training in workload.unlearning if training.step is None)
    return Hours(sum(parts), *parts, relearning, workload.trials_of_unknown_length + unknown_rows)
