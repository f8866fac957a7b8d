from types import SimpleNamespace

import pytest
import torch

from tests.small_models import BUILDERS, MODEL_TYPES
from tests.trainables.training import (
    ON_DOCUMENTS_ALONE,
    ON_PEOPLE_ALONE,
    SHORT,
    STEPS,
    assert_same_update,
    leaking,
    short,
    trainable_weights,
    trained,
)
from trainables.attacks.weighing import row_scores
from trainables.distributed import deepspeed_config
from trainables.distributed.deepspeed_config import validate_settings
from trainables.distributed.strategy import Strategy
from trainables.methods import methods
from trainables.methods.ascent.ga import GA
from trainables.methods.dp import DP
from trainables.models import memory
from trainables.models.families import families
from trainables.models.inference import PlainInference
from trainables.training import engine
from trainables.training.accumulator import DivergedError
from trainables.training.loop import train
from trainables.training.serialization import dumps, loads
from trainables.training.trial import TrialRunner

every_method = pytest.mark.parametrize("name", [name for name in SHORT if name != "manu"])


def test_these_tests_cover_every_method():
    assert set(methods()) <= set(SHORT), "Give the new method an entry in SHORT, in training.py."


def test_these_tests_cover_every_family():
    built_in = {name for name, family in families().items() if family.__module__.startswith("trainables.")}
    assert built_in <= {*MODEL_TYPES.values(), "general", "text", "xgen_mm"}, (
        "Give the new family a builder in tests/small_models.py."
    )


@every_method
def test_deepspeed_and_accumulation_give_the_update_of_plain_pytorch(
    name, llava, task, people_task, tmp_path, monkeypatch
):
    method = short(name, clip=0.05)

    def run(**options):
        data = people_task if name in ON_PEOPLE_ALONE else task
        return trained(llava, method, data, stop=STEPS[name], shared=tmp_path, **options)

    llava.adapters.start(method.layers(llava.family), method.lora(0))
    untrained = trainable_weights(llava)
    assert engine.engine_name() == "deepspeed"
    results = [run(), run(micro_batch_size=1), run(zero_stage=2, micro_batch_size=2)]
    monkeypatch.setattr(engine, "engine_name", lambda: "pytorch")
    plain = run()
    assert (plain[0] - untrained).abs().mean() > 1e-4
    for result in results:
        assert_same_update(result, plain)


def test_a_method_forces_its_micro_batch_size_by_either_name_and_no_parameter_does(llava, task):
    def rows_in_first_pass(kind):
        sizes = []

        class Watched(kind):
            def loss(self, step):
                sizes.append(len((step.forget or step.retain).rows))
                return super().loss(step)

        trained(llava, Watched(batch_size=4), task, stop=1, micro_batch_size=3)
        return sizes[0]

    class WithParameter(GA):
        micro_batch_size: int = 2

    assert list(map(rows_in_first_pass, (DP, WithParameter))) == [1, 3]


def test_a_pass_on_a_cpu_is_limited_by_its_logits(llava, task, monkeypatch):
    row = task.training[0]
    logits = llava.log_probs([row]).numel()
    assert llava.default_micro_batch_size([[row] * 8]) >= 8
    for limit, rows in ((3.5 * logits, 3), (logits / 2, 1)):
        monkeypatch.setattr("trainables.models.model._CPU_LOGITS_PER_PASS", limit)
        assert llava.default_micro_batch_size([[row] * 8]) == rows


def test_a_trial_gives_the_same_weights_after_another_as_alone(load_model, task):
    method = short("druf", lora_dropout=0.1)
    alone = trained(load_model(), method, task)[0]
    warm = load_model()
    trained(warm, short("ga", lora_rank=3), task)
    assert torch.equal(trained(warm, method, task)[0], alone)
    assert not torch.equal(trained(warm, short("druf"), task)[0], alone)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*BUILDERS, "qwen2_5_vl", "llava_onevision"])
def test_every_method_changes_every_family_and_is_read_back(family, load_model, people_task, task, tmp_path):
    dtype = {"llava": "fp16", "qwen3_vl": "bf16", "mllama": "bf16"}.get(family, "fp32")
    model = load_model(family, dtype=dtype)
    model.gradient_checkpointing = True
    rows = people_task.forget_records[::2]  # with two images, none and one
    base = model.log_probs(rows)
    for name in SHORT:
        changes = {} if name == "manu" else {"lr": 0.02, "init_noise": 1e-4}
        data = task if name in ON_DOCUMENTS_ALONE else people_task
        trained(model, short(name, **changes), data, stop=1, shared=tmp_path / "measures")
        with torch.no_grad():
            after = model.log_probs(rows)
        assert (after - base).abs().max() > 0.02, name
        model.adapters.save(tmp_path / name, "small")
        model.adapters.use([tmp_path / name])
        torch.testing.assert_close(
            model.log_probs(rows), after, atol=1e-4 if dtype == "fp32" else 0.2, rtol=0
        )
    model.adapters.use([])
    assert torch.equal(model.log_probs(rows), base)


def test_fine_tuning_stops_once_the_loss_has_not_fallen_for_its_patience(llava, task):
    def epochs_run(losses, **changes):
        method, context = (
            short("finetune", batch_size=5, epochs=9, patience=2, min_delta=0.1, **changes),
            leaking(task),
        )
        stops = (method.stops(context, step, {"loss": losses[step // 2]}) for step in range(2 * len(losses)))
        return next(((step + 1) / 2 for step, stop in enumerate(stops) if stop), None)

    assert epochs_run([3, 2, 1.95, 1.92, 0]) == 4
    assert epochs_run([3, 2, 1.95, 1.5, 1.6, 1]) is None
    assert epochs_run([1] * 9, min_epochs=5) == 5
    flat = short("finetune", batch_size=5, epochs=9, patience=2, lr=1e-9)
    last = list(TrialRunner(llava, task).run(flat, seed=0))[-1]
    assert (last.done, last.total, last.evaluation is not None) == (6, 6, True)


def test_a_bf16_backbone_trains_an_fp32_adapter(load_model, task):
    weights, values = trained(
        load_model(dtype="bf16"), short("finetune", epochs=3, lr=5e-3), task, zero_stage=2
    )
    assert weights.dtype == torch.float32
    assert values[-1]["loss"] < values[0]["loss"] - 0.3


def test_a_loss_that_is_not_finite_ends_the_trial(llava, task):
    with pytest.raises(DivergedError, match="not finite"):
        trained(llava, short("ga", lr=1e30, steps=5), task)


def test_validation_is_spread_over_a_run_and_ends_it(llava, task):
    updates = list(TrialRunner(llava, task).run(short("finetune", batch_size=1), seed=0, evaluations=3))
    assert [update.done for update in updates if update.evaluation] == [4, 7, 10]
    assert {"step", "loss", "val_leak", "val_utility"} == set(updates[-1].point)


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("druf", Strategy()),
        pytest.param("druf", Strategy(3, offload=True), marks=pytest.mark.slow),
        ("mmun-both", Strategy(1, offload=True)),
        ("rf-entangle", Strategy(2)),
        ("finetune", Strategy(3)),
        ("finetune", None),  # without DeepSpeed
    ],
)
def test_a_run_resumed_from_any_step_ends_with_the_very_same_weights(
    name, strategy, load_model, task, tmp_path, monkeypatch
):
    if strategy is None:
        monkeypatch.setattr(engine, "engine_name", lambda: "pytorch")
        strategy = Strategy()
    model, method = load_model(strategy=strategy), short(name, lora_dropout=0.2)

    def run(resume, student=None):
        model.adapters.use([])
        context, states = leaking(task, model, tmp_path), []
        context.student = student or context.student
        for progress in train(model, method, context, strategy, resume):
            states.append(dumps(progress.state()))
        return states, loads(states[-1])["engine"]["weights"][0]

    states, weights = run(None)
    assert len(states) == 4
    assert torch.equal(run(loads(states[0]))[1], weights)
    # From step 3 DRUF does not probe again, so its forget set has to come from the checkpoint.
    assert torch.equal(run(loads(states[2]), student=list)[1], weights)


def test_deepspeed_gets_the_trained_weights_and_makes_the_backward_passes(load_model, task, monkeypatch):
    deepspeed, passes = engine.start_deepspeed(torch.device("cpu")), []
    backward = deepspeed.DeepSpeedEngine.backward

    def watched(self, loss, **options):
        passes.append((self.module, loss.item(), self.zero_reduce_bucket_size()))
        return backward(self, loss, **options)

    monkeypatch.setattr(deepspeed.DeepSpeedEngine, "backward", watched)
    model, given = load_model(), {"zero_optimization": {"reduce_bucket_size": 777}}
    values = trained(model, short("ga"), task, zero_stage=2, deepspeed=given)[1]
    assert list(map(id, passes[0][0].parameters())) == list(map(id, model.adapters.trained.weights))
    assert [(loss, bucket) for _, loss, bucket in passes] == [(step["loss"], 777) for step in values]


@pytest.mark.slow
@pytest.mark.parametrize("zero_stage", [0, 2, 3])
def test_the_settings_that_pass_through_leave_the_update_as_it_is(zero_stage, llava, load_model, task):
    def unusual(allowed):
        offload = {"device": "cpu", "pin_memory": True}
        numbers = {key: 600 for key, kind in allowed.items() if kind is not bool}
        on_by_default = ("allgather_partitions", "contiguous_gradients", "reduce_scatter", "use_multi")
        flags = {key: not key.startswith(on_by_default) for key, kind in allowed.items() if kind is bool}
        parts = {
            key: offload if key.startswith("offload") else unusual(kind)
            for key, kind in allowed.items()
            if isinstance(kind, dict)
        }
        return numbers | flags | parts

    options = {"zero_stage": zero_stage, "deepspeed": validate_settings(unusual(deepspeed_config._ALLOWED))}
    plain = trained(llava, short("kl-min"), task)
    assert_same_update(
        trained(load_model(strategy=Strategy(**options)), short("kl-min"), task, **options), plain
    )


def test_under_zero_3_training_never_holds_a_whole_block(load_model, people_task, monkeypatch):
    model, gathered = load_model(strategy=Strategy(3)), []
    blocks = model.network.get_submodule(model.family.language_model).layers
    matrices = [weight for weight in blocks.parameters() if len(weight.ds_shape) == 2]
    step = engine.DeepSpeedEngine._step

    def count(*_):
        gathered.append(sum(weight.numel() > 0 for weight in matrices))

    def counted_step(self, lr):
        count()
        step(self, lr)

    monkeypatch.setattr(engine.DeepSpeedEngine, "_step", counted_step)
    for name in model.family.linear["language"]:  # these run in the backward pass too, to recompute
        model.network.get_submodule(name).register_forward_pre_hook(count)
    trained(model, short("kl-min"), people_task, stop=1, zero_stage=3)
    assert 0 < max(gathered) <= len(matrices) // len(blocks)


def test_deepspeed_alone_releases_gathered_weights_after_one_pass(load_model, people_task):
    """This is why `zero3.py` marks the weights that it keeps."""
    model = load_model(strategy=Strategy(3))
    from deepspeed.runtime.zero import GatheredParameters

    head = model.network.get_output_embeddings().weight
    for gathered, stays in ((GatheredParameters(head), False), (model.zero3.gathered(), True)):
        with gathered, torch.no_grad():
            model.log_probs(people_task.retain[:1])
            assert bool(head.numel()) == stays
        assert head.numel() == 0


@pytest.mark.parametrize("zero_stage", [0, 2, 3])
def test_a_step_that_runs_out_of_memory_half_way_back_gives_the_same_update(
    zero_stage, load_model, task, monkeypatch
):
    model, method = load_model(strategy=Strategy(zero_stage)), short("ga", batch_size=2, steps=2)
    unbroken = trained(model, method, task, zero_stage=zero_stage)
    failures, backward = [torch.OutOfMemoryError()], engine.DeepSpeedEngine._backward

    def fail_once(gradient):
        if failures:
            raise failures.pop()

    def failing(self, *arguments):
        with self._weights[0].register_hook(fail_once):  # the later layers have their gradients by then
            backward(self, *arguments)

    monkeypatch.setattr(engine.DeepSpeedEngine, "_backward", failing)
    assert_same_update(trained(model, method, task, zero_stage=zero_stage), unbroken)
    assert not failures


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llava", "mllama"])
def test_measures_and_likelihoods_take_fewer_rows_where_memory_runs_out(
    family, load_model, people_task, monkeypatch
):
    model, rows, lora = load_model(family), people_task.training, short("mmun-vis").lora(0)
    measures = leaking(people_task, model).references["vanilla"]

    def measured():
        return [
            list(measures.nll(rows).values()),
            measures.pooled(rows),
            measures.typical_norm(rows, 0),
            measures.saliency(rows, "vision", lora, 4),
            measures.neuron_moments(rows, "language", 0.1),
            [list(scores) for scores in row_scores(model, rows).values()],
        ]

    unbroken, states, failed = measured(), model.family.states, []

    def with_little_memory(inputs):
        if len(inputs["input_ids"]) > 1:
            failed.append(len(inputs["input_ids"]))
            raise torch.OutOfMemoryError
        return states(inputs)

    model.inference = PlainInference(model)  # so that the batch has one row for each example
    monkeypatch.setattr(model.family, "states", with_little_memory)
    torch.testing.assert_close(measured(), unbroken, atol=1e-5, rtol=1e-3)
    assert len(failed) >= len(unbroken)


def test_a_worker_with_a_part_of_a_gpu_sizes_its_batches_to_that_part(monkeypatch):
    gpu, shares = torch.device("cuda:0"), {}
    monkeypatch.setattr(
        torch.cuda, "set_per_process_memory_fraction", lambda share, device: shares.update({device: share})
    )
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", shares.get)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * 10**9)
    )
    weights = [("weight", SimpleNamespace(nbytes=5 * 10**9))]
    network = SimpleNamespace(device=gpu, named_parameters=lambda: weights)
    for share, expected in ((1, 25 * 10**9), (0.25, 5 * 10**9)):
        memory.limit_gpu_memory(gpu, share)
        assert memory.kv_cache_bytes(network) == expected
