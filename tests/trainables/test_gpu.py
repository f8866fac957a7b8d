"""What only a real GPU can show: its kernels' results, DeepSpeed on NCCL, and running out of its memory."""

from functools import partial

import pytest
import torch

from tests.small_models import PACKING
from tests.trainables.training import ON_DOCUMENTS_ALONE, SHORT, STEPS, assert_same_update, short, trained
from trainables.distributed.strategy import Strategy
from trainables.models.inference import Decoding
from trainables.models.lora import Lora
from trainables.models.memory import limit_gpu_memory
from trainables.training import engine
from trainables.training.pack import run_together

GPU = "cuda:0"

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]


@pytest.fixture
def run(load_model, task, people_task):
    def train_on(device, name, dtype="fp32", **options):
        model = load_model(strategy=Strategy(**options), device=device, dtype=dtype)
        changes = {"noise_multiplier": 0} if name == "dp" else {}  # each device draws its own noise
        data = task if name in ON_DOCUMENTS_ALONE else people_task
        with pytest.MonkeyPatch.context() as patch:
            if device == "cpu":  # DeepSpeed serves one kind of device in a process
                patch.setattr(engine, "engine_name", lambda: "pytorch")
            weights, values = trained(model, short(name, **changes), data, stop=STEPS[name], **options)
        return weights.cpu(), values

    return train_on


@pytest.mark.parametrize("name", SHORT)
def test_every_method_makes_the_update_that_it_makes_on_a_cpu(name, run):
    assert_same_update(run(GPU, name, gradient_checkpointing=True), run("cpu", name))


@pytest.mark.parametrize("name", SHORT)
def test_every_method_takes_its_steps_in_bf16(name, run):
    weights, values = run(GPU, name, "bf16")
    assert weights.isfinite().all() and weights.any()
    assert list(map(set, values)) == list(map(set, run(GPU, name)[1]))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_half_precision_follows_fp32(dtype, run):
    torch.testing.assert_close(run(GPU, "ga-diff", dtype)[1], run(GPU, "ga-diff")[1], atol=0.02, rtol=0.02)


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_stages_make_the_same_update(stage, offload, run):
    values = run(GPU, "ga-diff", zero_stage=stage, offload=offload)[1]
    torch.testing.assert_close(values, run(GPU, "ga-diff")[1], atol=1e-5, rtol=1e-3)


def test_a_batch_beyond_the_workers_share_is_halved(load_model):
    model, device = load_model(device=GPU), torch.device(GPU)
    gigabyte = 2**30 / torch.cuda.get_device_properties(device).total_memory
    torch.cuda.empty_cache()
    limit_gpu_memory(device, 3 * gigabyte)
    try:
        _, size = model.run_with_backoff(lambda size: torch.empty(size * 2**28, device=device), 8)
    finally:
        limit_gpu_memory(device, 1)
    assert size == 2


def test_a_pack_gives_the_updates_of_single_runs(load_model, people_task):
    model = load_model(device=GPU)
    methods = [short("ga"), short("ga-diff", lora_rank=3), short("finetune", lora_dropout=0.1)]
    runs = [partial(trained, model, method, people_task, stop=2) for method in methods]
    for together, alone in zip(run_together(runs), runs, strict=True):
        assert_same_update(together, alone())


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("family", PACKING)
def test_a_cuda_graph_is_cleared_and_gives_the_eager_answers(family, dtype, load_model, people_task):
    model = load_model(family, device=GPU, dtype=dtype)
    model.adapters.start(model.family.linear["language"], Lora(2, 2, noise=0.1))
    replayed = model.generate(people_task.training, 12)
    assert (model.inference.decoding, model.notice) == (Decoding.REPLAYED, None)
    model.inference.decoding = Decoding.EAGER if dtype == "fp32" else Decoding.FIXED
    assert model.generate(people_task.training, 12) == replayed
