import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.plain import Plain
from tests.small_models import BUILDERS
from tests.trainables.training import (
    ON_DOCUMENTS_ALONE,
    ON_PEOPLE_ALONE,
    SHORT,
    assert_same_update,
    leaking,
    short,
    trained,
)
from trainables import engine
from trainables.loop import DivergedError, train
from trainables.methods import methods
from trainables.strategy import Strategy
from trainables.trial import Bench

every_method = pytest.mark.parametrize("name", [name for name in SHORT if name != "manu"])


def test_these_tests_cover_every_method():
    assert set(methods()) <= set(SHORT)


@every_method
def test_deepspeed_and_accumulation_give_the_update_of_plain_pytorch(
    name, load_model, task, people_task, monkeypatch
):
    model, method, task = (
        load_model(),
        short(name, clip=0.05),
        people_task if name in ON_PEOPLE_ALONE else task,
    )
    assert engine.engine_name() == "deepspeed"
    options = [{}, {"micro_batch_size": 1}, {"zero_stage": 2, "micro_batch_size": 2}]
    results = [trained(model, method, task, **own) for own in options]
    monkeypatch.setattr(engine, "engine_name", lambda: "pytorch")
    plain = trained(model, method, task)
    assert (plain[0] - trained(model, short(name, lr=1e-12), task)[0]).abs().mean() > 1e-4
    for result in results:
        assert_same_update(result, plain)


def test_a_trial_gives_the_same_weights_after_another_as_alone(load_model, task):
    method = short("druf", lora_dropout=0.1)
    alone = trained(load_model(), method, task)[0]
    warm = load_model()
    trained(warm, short("ga", lora_rank=3), task)
    assert torch.equal(trained(warm, method, task)[0], alone)
    assert not torch.equal(trained(warm, short("druf"), task)[0], alone)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype"),
    [("llava", "fp16"), ("smolvlm", "fp32"), ("idefics2", "fp32"), ("qwen3_vl", "bf16"), ("mllama", "bf16")],
)
def test_every_method_changes_every_family_and_is_read_back(
    family, dtype, load_model, people_task, task, tmp_path
):
    model = load_model(family, dtype=dtype)
    model.gradient_checkpointing = True
    rows = people_task.forget_records
    base = model.log_probs(rows)
    for name in SHORT:
        changes = {} if name == "manu" else {"lr": 0.02, "init_noise": 1e-4}
        trained(model, short(name, **changes), task if name in ON_DOCUMENTS_ALONE else people_task)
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


def test_fine_tuning_stops_once_the_loss_has_not_fallen_for_its_patience(load_model, task):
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
    last = list(Bench(load_model(), task).run(flat, seed=0))[-1]
    assert (last.done, last.total, last.evaluation is not None) == (6, 6, True)


def test_a_bf16_backbone_trains_an_fp32_adapter(load_model, task):
    weights, values = trained(
        load_model(dtype="bf16"), short("finetune", epochs=3, lr=5e-3), task, zero_stage=2
    )
    assert weights.dtype == torch.float32
    assert values[-1]["loss"] < values[0]["loss"] - 0.3


def test_a_loss_that_is_not_finite_ends_the_trial(load_model, task):
    with pytest.raises(DivergedError, match="not finite"):
        trained(load_model(), short("ga", lr=1e30, steps=5), task)


def test_validation_is_spread_over_a_run_and_ends_it(load_model, task):
    updates = list(Bench(load_model(), task).run(short("finetune", batch_size=1), seed=0, evaluations=3))
    assert [update.done for update in updates if update.evaluation] == [4, 7, 10]
    assert {"step", "loss", "val_leak", "val_utility"} == set(updates[-1].point)


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("druf", Strategy()),
        ("druf", Strategy(3, offload=True)),
        ("mmun-both", Strategy(1, offload=True)),
        ("rf-entangle", Strategy(2)),
        ("finetune", Strategy(3)),
    ],
)
def test_a_run_resumed_from_any_step_ends_with_the_very_same_weights(name, strategy, load_model, task):
    model, method = load_model(), short(name, lora_dropout=0.2)

    def run(resume, student=None):
        model.adapters.use([])
        context, states = leaking(task, model), []
        context.student = student or context.student
        for progress in train(model, method, context, strategy, resume):
            states.append(pickle.dumps(progress.state()))
        return states, pickle.loads(states[-1])["engine"]["weights"]

    states, weights = run(None)
    assert len(states) == 4
    assert torch.equal(run(pickle.loads(states[0]))[1], weights)
    # From step 3 DRUF does not probe again, so its forget set has to come from the checkpoint.
    assert torch.equal(run(pickle.loads(states[2]), student=list)[1], weights)


@pytest.fixture(scope="module")
def two_ranks(model_folder, task, people_task, tmp_path_factory):
    """What `two_workers` computed, on each rank."""
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "given").write_bytes(
        pickle.dumps((task, people_task, {name: model_folder(name) for name in BUILDERS}))
    )
    command = [sys.executable, "-m", "tests.trainables.two_workers", folder]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=Path(__file__).parents[2]) for rank in range(2)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder, [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize("name", SHORT)
def test_two_workers_give_the_update_of_one_under_every_zero_stage(
    name, two_ranks, load_model, task, people_task
):
    alone = trained(load_model(), short(name), task if name in ON_DOCUMENTS_ALONE else people_task)
    for rank in two_ranks[1]:
        for stage in (0, 2, 3):
            assert_same_update(rank["updates"][name, stage], alone)


@pytest.mark.slow
@pytest.mark.parametrize("family", BUILDERS)
def test_under_zero_3_a_rank_holds_half_and_its_adapter_loads_in_plain_peft(
    family, two_ranks, load_model, model_folder, people_task
):
    folder, ranks = two_ranks
    model, rows = load_model(family), people_task.forget_records
    whole = sum(weight.numel() for weight in model.network.parameters())
    plain = Plain(model_folder(family), [folder / family])
    alone = trained(model, short("mmun-both"), people_task)
    for held, update, log_probs, answers in (rank[family] for rank in ranks):
        assert 0.5 <= held / whole < 0.51
        assert_same_update(update, alone)
        torch.testing.assert_close(
            log_probs, torch.cat([plain.answer(row)[1] for row in rows]), atol=3e-4, rtol=1e-4
        )
        assert answers == [model.generate(rows[:count], 4) for count in (1, 5)]
