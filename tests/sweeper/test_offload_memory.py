"""The plan's figure for the host's memory, against what DeepSpeed holds."""

import gc
import json
import math

import pytest
import torch

from sweeper.planning.cost import full_weights
from sweeper.planning.offload import offload_memory, optimiser_bytes
from sweeper.spec.loading import load_spec
from sweeper.spec.schema import ModelEntry
from tests.sweeper.command import in_process
from tests.trainables.training import short, trained
from trainables.distributed.startup import start_deepspeed

SEVEN_B = "models=[someone/model-7b]"
UNPINNED = "resources.deepspeed={zero_optimization: {offload_optimizer: {pin_memory: false}}}"


def planned_gb(*overrides):
    spec = load_spec("idunlearn-paper", [SEVEN_B, *overrides])
    return offload_memory(spec, spec.models[0]) / 1e9


def fp32_storages():
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    tensors = [each for each in tensors if not each.is_sparse]  # another test's, which has no storage
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    storages = [each.untyped_storage() for each in tensors if each.dtype == torch.float32 and each.is_cpu]
    return {storage.data_ptr(): storage for storage in storages}


@pytest.mark.slow
def test_the_estimate_is_what_deepspeed_holds_and_pins(load_model, people_task, monkeypatch):
    model, pinned, held = load_model(), [], []
    accelerator = start_deepspeed(model.device).get_accelerator()
    monkeypatch.setattr(accelerator, "pin_memory", lambda tensor: pinned.append(tensor.nbytes) or tensor)
    before = fp32_storages()  # kept alive, so that no new one gets their address

    def measure(_):
        deltas = [weight for weight in model.network.parameters() if weight.requires_grad]
        # The deltas themselves would lie on the GPU.
        skipped = before.keys() | {delta.untyped_storage().data_ptr() for delta in deltas}
        least = 4 * sum(delta.numel() for delta in deltas)
        sizes = [storage.nbytes() for at, storage in fp32_storages().items() if at not in skipped]
        held.append(sum(size for size in sizes if size >= least))

    method = short("mmun-both", weights="full")
    options = {"zero_stage": 2, "offload": True, "micro_batch_size": 2}
    weights = len(trained(model, method, people_task, stop=2, on_step=measure, **options)[0])
    assert held[-1] == optimiser_bytes(weights, pinned=False) == 20 * weights
    rounding = sum(2 ** math.ceil(math.log2(size)) - size for size in pinned if size >= 4 * weights)
    assert held[-1] + rounding == optimiser_bytes(weights, pinned=True)


@pytest.mark.parametrize("family", ["llava", "qwen3_vl", "mllama"])
def test_full_weights_are_counted_from_the_checkpoint(family, load_model, model_folder, tmp_path):
    model = load_model(family)
    counted = full_weights(ModelEntry(name=str(model_folder(family))), tmp_path)
    for tower, layers in model.family.linear.items():
        assert counted[tower] == sum(model.network.get_submodule(name).weight.numel() for name in layers)


def test_llavas_full_weights_take_157_gb():
    assert optimiser_bytes(6.8e9, pinned=True) == 3 * 2**35 + 8 * 6.8e9 == pytest.approx(157.5e9, rel=1e-3)


def test_the_figure_follows_the_resources():
    assert round(planned_gb()) == round(planned_gb("resources.workers=2")) == 158
    assert planned_gb("resources.workers=3") == pytest.approx(
        209.5, abs=0.1
    )  # each third is rounded up to 17 GB
    assert round(planned_gb(UNPINNED)) == round(planned_gb("resources.gpus_per_worker=0")) == 137
    assert planned_gb("resources.offload=false") == 0
    assert 0.5 < planned_gb("methods={ga: {}}") < 2
    assert 14.5 < planned_gb("methods={ga: {}}", "resources.zero_stage=3") < 16


def test_plan_shows_it_only_where_something_is_offloaded():
    models = "--set=models=[someone/model-7b, someone/model]"
    out = " ".join(in_process("plan", "idunlearn-paper", models).out.split())
    assert "Host memory for offloading someone/model-7b: about 158 GB" in out
    assert "Host memory for offloading someone/model: not known" in out
    cost = json.loads(in_process("plan", "idunlearn-paper", models, "--json").out)["cost"]
    assert cost["offload_memory"] == {
        "someone/model-7b": pytest.approx(158e9, rel=0.01),
        "someone/model": None,
    }
    assert "Host memory" not in in_process("plan", "druf-gamma").out
