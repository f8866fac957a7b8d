"""Small training runs that several tests compare."""

from contextlib import closing
from itertools import islice

import torch

from trainables.distributed.strategy import Strategy
from trainables.methods import GradientMethod, PruningMethod, methods
from trainables.methods.finetune import Finetune
from trainables.models.lora import Lora
from trainables.training.context import Context
from trainables.training.gradients import flat, gradient, shaped
from trainables.training.loop import train
from trainables.training.measures import Measures
from trainables.training.reference import Reference

# A few steps of each method, with batches that two workers cannot share evenly.
SHORT = {
    "finetune": {"epochs": 1, "batch_size": 3},
    "ga": {"steps": 3, "batch_size": 1},
    "druf": {"steps": 4, "probe_interval": 2, "probe_size": 3, "gamma": 3, "forget_batch_size": 1},
    "scrub": {"epochs": 1, "forget_epochs": 1, "forget_batch_size": 3, "retain_batch_size": 5},
    "ga-diff": {"steps": 2, "batch_size": 1, "retain_batch_size": 3},
    "kl-min": {"steps": 2, "batch_size": 3},
    "npo": {"steps": 2, "batch_size": 3},
    "simnpo": {"steps": 2, "batch_size": 3},
    "undial": {"steps": 2, "batch_size": 3},
    "wga": {"steps": 2, "batch_size": 3, "beta": 0.2},
    "satimp": {"steps": 2, "batch_size": 3, "beta1": 0.2},
    "ce-u": {"steps": 2, "batch_size": 3},
    "pdu": {"steps": 2, "batch_size": 3, "retain_weight": 1, "dual_lr": 0.1},
    "retrain-short": {"steps": 2, "batch_size": 5},
    "manu": {"alpha": 10},
    "mmun-lang": {"batch_size": 5},
    "mmun-vis": {"batch_size": 5, "weight_decay": 0.1},
    "mmun-both": {"batch_size": 5, "masked": "forget"},
    "rmu": {"steps": 2, "batch_size": 3, "depth": 1},
    "r2mu": {"steps": 2, "batch_size": 3, "trace_tokens": 3},
    "ga-kl": {"steps": 2, "batch_size": 3},
    "dpo": {"steps": 2, "batch_size": 3},
    "ftf": {"steps": 2, "batch_size": 3},
    "dp": {"epochs": 1, "batch_size": 5, "clip_norm": 0.3, "noise_multiplier": 0.01},
    "retrain": {"epochs": 1, "batch_size": 5},
    "lego": {"steps": 2, "gamma": 1, "retain_branch": False},
    "cu": {"steps": 2, "gamma": 3, "forget_batch_size": 1, "forget_set": "static"},
    "rf-entangle": {"steps": 2, "batch_size": 1, "retain_batch_size": 3, "similar_share": 0.3},
    # These runs have no Vanilla to scale. A random model's losses lie above the usual cap.
    "fade": {"steps": 2, "batch_size": 3, "retain_batch_size": 5, "keep": 1, "cap": 100},
    "rewrite": {"steps": 2, "batch_size": 3, "retain_batch_size": 5, "cap": 100, "lora_rank": 16},
    "unlink": {"steps": 3, "batch_size": 3, "retain_batch_size": 5, "probe_interval": 2, "probe_size": 6},
}
# The steps that show all of a method: two, so that the optimiser's state counts, and a third where it is of
# another kind, such as a second stage, a second round of probing, or a batch that leaves a rank empty.
_LONGER = ("druf", "scrub", "mmun-vis", "mmun-both", "rf-entangle", "unlink")
STEPS = {name: 3 if name in _LONGER else 2 for name in SHORT}
ON_DOCUMENTS_ALONE = {"druf", "lego", "dp", "retrain"}
ON_PEOPLE_ALONE = {"unlink"}
_SMALL_BUCKETS = {"reduce_bucket_size": 500, "contiguous_gradients": False, "overlap_comm": True}
# Further ways for two workers to hold a trial.
LAYOUTS = [
    ("mmun-vis", {"zero_stage": 1, "offload": True, "micro_batch_size": 1}),
    ("mmun-vis", {"zero_stage": 2, "offload": True, "micro_batch_size": 1}),
    ("mmun-vis", {"zero_stage": 3, "max_micro_batch_size": 1}),
    ("rf-entangle", {"zero_stage": 3, "offload": True, "micro_batch_size": 1}),
    (
        "ga-diff",
        {
            "zero_stage": 2,
            "deepspeed": {"zero_optimization": _SMALL_BUCKETS | {"round_robin_gradients": True}},
        },
    ),
    (
        "ga-diff",
        {"zero_stage": 3, "deepspeed": {"zero_optimization": _SMALL_BUCKETS | {"sub_group_size": 1000}}},
    ),
]
# Full weights: with masks and uneven images, with steps that must not move masked weights, and without a mask.
FULL_WEIGHTS = [
    ("mmun-both", {"zero_stage": 0}),
    ("mmun-both", {"zero_stage": 2}),
    ("mmun-both", {"zero_stage": 3}),
    ("mmun-both", {"zero_stage": 3, "offload": True, "micro_batch_size": 1}),
    ("mmun-vis", {"zero_stage": 3, "offload": True}),
    ("kl-min", {"zero_stage": 3}),
]
HALF = [("dp", "fp16"), ("kl-min", "bf16")]


def short(name, **changes):
    method = (methods() | {"finetune": Finetune})[name]
    common = {"lr": 1e-3, "init_noise": 0.02} if issubclass(method, GradientMethod) else {}
    return method(**common | SHORT[name] | changes)


def leaking(task, model=None, shared=None):
    """A context whose student gives away the first two training identities, or of people every second answer."""
    outputs = [example.answer for example in task.training[:2]]

    def student(probes):
        return [probe.answer * (n % 2) for n, probe in enumerate(probes)] if task.scope else outputs

    references = {"vanilla": Measures(model, Reference(tuple(model.adapters.saved), shared))} if model else {}
    return Context(task, 0, student, lambda: task.forget(student), references)


def start_adapter(model, name):
    model.adapters.start(model.family.linear["language"], Lora(4, 4, noise=0.2, seed=len(name)))


def prepared(method, model, task, folder, **references):
    """Return the context after `prepare` on the `pair` fixture's Vanilla, with the student's adapter back on."""
    model.adapters.use([folder / "vanilla"])
    context = leaking(task, model)
    context.references |= references
    method.prepare(context)
    start_adapter(model, "student")
    return context


def trainable_weights(model):
    weights = list(named_weights(model).values())
    sharded = [weight for weight in weights if hasattr(weight, "ds_id") and not weight.numel()]
    if not sharded:
        return flat(weights).detach()
    from deepspeed.runtime.zero import GatheredParameters

    with GatheredParameters(sharded):
        return flat(weights).detach()


def named_weights(model):
    """Return the tensors that train, by the names and in the order that PEFT gives them."""
    return model.adapters.trained.named(model.adapters.trained.weights)


def named_gradients(model):
    return model.adapters.trained.named([weight.grad for weight in model.adapters.trained.weights])


def named_gradient(model, loss):
    """Return the loss's gradient as one vector, in PEFT's order."""
    weights = model.adapters.trained.weights
    return flat(
        model.adapters.trained.named(shaped(gradient(loss, weights, model.network.dtype), weights)).values()
    )


def trained(model, method, task, resume=None, stop=None, shared=None, on_step=None, **options):
    """Return the new adapter's weights or the pruned neurons as one vector, and each step's logged values.

    Training ends after `stop` steps. Runs with the same folder `shared` take their measurements once.
    """
    model.adapters.use([])
    values = []
    with closing(train(model, method, leaking(task, model, shared), Strategy(**options), resume)) as steps:
        for progress in islice(steps, stop):
            values.append(progress.values)
            if on_step:
                on_step(progress)
    if isinstance(method, PruningMethod):
        return torch.tensor([float(n) for neurons in model.adapters.pruned.values() for n in neurons]), values
    return trainable_weights(model), values


def assert_same_update(ours, theirs):
    (weights, values), (other_weights, other_values) = ours, theirs
    # Adam turns the rounding error of a gradient near 0 into a whole step, so single weights may differ.
    assert (weights - other_weights).abs().mean() < 1e-6
    torch.testing.assert_close(values, other_values, atol=1e-5, rtol=1e-3)
