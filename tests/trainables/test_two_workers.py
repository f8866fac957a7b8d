"""Without dropout, two ranks in separate processes give what one worker gives."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.plain import Plain
from tests.small_models import BUILDERS
from tests.trainables.training import (
    FULL_WEIGHTS,
    HALF,
    LAYOUTS,
    ON_DOCUMENTS_ALONE,
    SHORT,
    STEPS,
    assert_same_update,
    leaking,
    short,
    trained,
)
from trainables.training.answerer import token_limit
from trainables.training.gradients import flat

pytestmark = pytest.mark.slow
FAMILIES = [*BUILDERS, "gemma3", "llava_onevision"]  # the last runs the general way


@pytest.fixture(scope="module")
def two_ranks(model_folder, task, people_task, tmp_path_factory):
    """What `two_workers` computed, on each rank."""
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "given").write_bytes(
        pickle.dumps((task, people_task, {name: model_folder(name) for name in FAMILIES}))
    )
    command = [sys.executable, "-m", "tests.trainables.two_workers", folder]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=Path(__file__).parents[2]) for rank in range(2)]
    try:
        assert [rank.wait(900) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder, [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", SHORT)
def test_two_workers_give_the_update_of_one_under_every_zero_stage(name, two_ranks, llava, task, people_task):
    alone = trained(llava, short(name), task if name in ON_DOCUMENTS_ALONE else people_task, stop=STEPS[name])
    for rank in two_ranks[1]:
        for stage in (0, 2, 3):
            assert_same_update(rank["updates"][name, stage], alone)


@pytest.mark.parametrize("index", range(len(LAYOUTS)))
def test_offload_small_passes_and_further_settings_give_that_update_and_resume_to_it(
    index, two_ranks, llava, people_task
):
    name = LAYOUTS[index][0]
    alone = trained(llava, short(name, lora_rank=3), people_task, stop=STEPS[name])
    for update, resumed in (rank["layouts"][index] for rank in two_ranks[1]):
        assert_same_update(update, alone)
        assert torch.equal(resumed, update[0])


@pytest.mark.parametrize("index", range(len(FULL_WEIGHTS)))
def test_full_weights_get_the_update_of_one_worker_and_resume_to_it(index, two_ranks, llava, people_task):
    name = FULL_WEIGHTS[index][0]
    alone = trained(llava, short(name, weights="full"), people_task, stop=STEPS[name])
    for update, resumed in (rank["full_weights"][index] for rank in two_ranks[1]):
        assert_same_update(update, alone)
        assert torch.equal(resumed, update[0])


def test_under_zero_3_a_rank_holds_half_of_the_full_weights_state_and_they_are_saved_whole(
    two_ranks, llava, people_task
):
    folder, ranks = two_ranks
    alone, _ = trained(llava, short("mmun-lang", weights="full"), people_task)
    with torch.no_grad():
        expected = llava.log_probs(people_task.forget_records)
    saved = load_file(folder / "deltas/weight_deltas.safetensors")
    assert (flat(saved[layer] for layer in llava.adapters.trained.layers) - alone).abs().mean() < 1e-6
    halves = dict.fromkeys(("weights", "gradient", "moments", "masks"), len(alone) // 2)
    for held, log_probs in (rank["sharded_state"] for rank in ranks):
        assert held == halves | {"whole gradients": 0}
        torch.testing.assert_close(log_probs, expected, atol=2e-3, rtol=1e-3)


def test_sharded_full_weights_stay_in_fp32_on_a_backbone_in_bf16(two_ranks, load_model, people_task):
    method = short("ga-diff", weights="full")
    alone, exact = (trained(load_model(dtype=kind), method, people_task)[0] for kind in ("bf16", "fp32"))
    for weights in (rank["in_bf16"] for rank in two_ranks[1]):
        assert weights.dtype == torch.float32
        assert (weights - exact).abs().mean() < 2 * (alone - exact).abs().mean()


def test_under_dropout_two_workers_agree_repeat_and_resume_but_differ_from_one(two_ranks, llava, people_task):
    runs = [run for rank in two_ranks[1] for run in rank["dropout"]]
    weights = runs[0][0][0]
    for (repeated, _), resumed in runs:
        assert torch.equal(repeated, weights)
        assert torch.equal(resumed, weights)
    alone, _ = trained(llava, short("ga-diff", lora_dropout=0.2), people_task)
    assert (weights - alone).abs().mean() > 1e-5


@pytest.mark.parametrize(("name", "dtype"), HALF)
def test_in_half_precision_zero_3_differs_from_one_worker_by_no_more_than_rounding(
    name, dtype, two_ranks, load_model, task, people_task
):
    data = task if name in ON_DOCUMENTS_ALONE else people_task
    alone, exact = (trained(load_model(dtype=kind), short(name), data)[0] for kind in (dtype, "fp32"))
    for weights, _ in (rank["half_precision"][name, dtype] for rank in two_ranks[1]):
        assert weights.dtype == torch.float32
        assert (weights - exact).abs().mean() < 2 * (alone - exact).abs().mean()


@pytest.mark.parametrize("family", FAMILIES)
def test_under_zero_3_a_rank_holds_half_and_its_adapter_loads_in_plain_peft(
    family, two_ranks, load_model, model_folder, people_task, tmp_path
):
    folder, ranks = two_ranks
    model, rows = load_model(family), people_task.forget_records
    total = sum(weight.numel() for weight in model.network.parameters())
    plain = Plain(model_folder(family), [folder / family])
    vision, alone = (
        trained(model, short(name), people_task, stop=STEPS[name], shared=tmp_path)
        for name in ("mmun-vis", "mmun-both")
    )
    answers = [model.generate(rows[:count], token_limit(model.chat, people_task)) for count in (1, 5)]
    for found in (rank[family] for rank in ranks):
        assert 0.5 <= found["partition"] / total < 0.51
        assert (found["gathered"], found["way"]) == (0, model.way)
        assert_same_update(found["vision"], vision)
        assert_same_update(found["update"], alone)
        torch.testing.assert_close(
            found["log_probs"], torch.cat([plain.answer(row)[1] for row in rows]), atol=3e-4, rtol=1e-4
        )
        # Where the model fits, no pass of a round gathers anything. Otherwise each token does.
        assert found["unsharded"] == (answers, 0)
        assert found["synced"][0] == answers and found["synced"][1] > 2


def test_under_zero_3_a_measure_that_only_one_rank_has_stored_is_computed_by_both(
    two_ranks, llava, people_task
):
    alone = leaking(people_task, llava).references["vanilla"].nll(people_task.retain)
    for rank in two_ranks[1]:
        assert rank["shared_measures"] == [pytest.approx(list(alone.values()), rel=1e-4)] * 2


def test_under_zero_3_ranks_with_unequal_shares_may_run_one_row_at_a_time(two_ranks, load_model, people_task):
    alone = trained(load_model("llava_onevision"), short("kl-min"), people_task, stop=2)
    for rank in two_ranks[1]:
        assert_same_update(rank["alone"], alone)


def test_under_zero_3_no_rank_tries_a_smaller_pass_alone(two_ranks):
    assert [rank["out_of_memory"] for rank in two_ranks[1]] == [3, 3]


def test_each_rank_writes_and_reads_its_own_part_of_a_checkpoint(two_ranks):
    for rank in two_ranks[1]:
        found = rank["checkpoint_parts"]
        assert (found["same"], found["files"]) == (True, ["state", "state-of-rank-1"])
        assert found["sent"] < 100 and found["without a part"] is None
