"""Small training runs that several tests compare."""

from dataclasses import replace

import torch

from trainables.context import Context
from trainables.loop import train
from trainables.methods import methods
from trainables.methods.finetune import Finetune

# A few steps of each method, with batches that two workers cannot share evenly.
SHORT = {
    "finetune": {"epochs": 1, "batch_size": 3},
    "ga": {"steps": 3, "batch_size": 1},
    "druf": {"steps": 4, "probe_interval": 2, "probe_size": 3, "gamma": 3, "forget_batch_size": 1},
    "scrub": {"epochs": 1, "forget_epochs": 1, "forget_batch_size": 3, "retain_batch_size": 5},
}


def short(name, **changes):
    return (methods() | {"finetune": Finetune})[name](
        **{"lr": 1e-3, "init_noise": 0.02} | SHORT[name] | changes
    )


def leaking(task):
    """A context whose student gives away the first two training identities."""
    outputs = [example.answer for example in task.training[:2]]
    return Context(replace(task), 0, lambda probes: outputs, lambda: task.leaked(outputs))


def trained(model, method, task, **options):
    """The new adapter's weights as one vector, and each step's logged values."""
    model.adapters.use([])
    values = [progress.values for progress in train(model, method, leaking(task), **options)]
    return torch.cat([w.detach().flatten() for w in model.network.parameters() if w.requires_grad]), values


def assert_same_update(ours, theirs):
    (weights, values), (other_weights, other_values) = ours, theirs
    # Adam turns the rounding error of a gradient near 0 into a whole step, so single weights may differ.
    assert (weights - other_weights).abs().mean() < 1e-6
    torch.testing.assert_close(values, other_values, atol=1e-5, rtol=1e-3)
