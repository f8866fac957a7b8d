"""The plan's GPU-hours, against sums by hand and the rows that training really draws."""

import json
from dataclasses import replace

import pytest

from sweeper.planning.hours import gpu_hours
from sweeper.planning.plan import make_plan
from sweeper.planning.rows import Rows, mean_step, measure
from sweeper.planning.work import Answering, Training, Workload, list_work
from sweeper.spec.loading import load_spec
from tests.sweeper.command import in_process
from trainables.example import Example
from trainables.methods import GradientMethod, methods
from trainables.training.context import Context

SEVEN_B = "models=[someone/llava-7b]"
RATE, TRAFFIC = 0.4 * 312e12, 0.6 * 2e12
STEP = Rows(count=8, images=8, text_tokens=800)
TOKENS = 8 * 576 + 800


def seconds(workload, *overrides):
    spec = load_spec("demo", [SEVEN_B, *overrides])
    return 3600 * gpu_hours(spec, spec.models[0], workload, []).total


@pytest.fixture
def small(cards):
    return [SEVEN_B, f"benchmark={{name: docprivacy, data: '{cards}', split: {{train: 10}}}}"]


def hours_of(*overrides):
    (hours,) = make_plan(load_spec("demo", overrides)).gpu_hours.values()
    return hours


@pytest.mark.parametrize(
    ("overrides", "flops", "rate"),
    [
        ([], 4, RATE),
        (["resources.workers=4"], 4, RATE),
        (["resources.gradient_checkpointing=true"], 6, RATE),
        (["models=[{name: someone/llava-7b, dtype: fp32}]"], 4, 0.4 * 19.5e12),
    ],
)
def test_training_costs_its_flops(overrides, flops, rate):
    workload = Workload(finetuning=[Training(3, 100, STEP)])
    assert seconds(workload, *overrides) == pytest.approx(300 * flops * 7e9 * TOKENS / rate)


def test_a_step_of_few_tokens_still_starts_every_blocks_kernels_on_every_worker():
    workload = Workload(unlearning=[Training(1, 1, Rows(1, 0, 20))])
    assert seconds(workload) == pytest.approx(2 * 32e-3, rel=0.05)
    assert seconds(workload, "resources.workers=2") == pytest.approx(2 * seconds(workload))


def test_full_weights_cost_more_and_the_gpu_waits_for_an_offloaded_step():
    workload, full = Workload(unlearning=[Training(1, 1, STEP, ("language",))]), 0.93 * 7e9
    passes = (4 * 7e9 + 6 * full) * TOKENS / RATE
    assert seconds(workload) == pytest.approx(passes + 28 * full / TRAFFIC)
    assert seconds(workload, "resources.offload=true") == pytest.approx(passes + 36 * full / 25e9)


def test_decoding_costs_the_traffic_of_the_weights_and_the_keys_and_values():
    asked = Rows(count=32, images=64, text_tokens=32 * 48)  # 1,200 tokens a row
    prefill = seconds(Workload(probes=[Answering(asked, 0)]))
    assert prefill == pytest.approx(2 * 7e9 * 32 * 1200 / RATE)
    cache = 32 * 1210 * 2 * 32 * 4096 * 2  # Llama-7B has 32 blocks of width 4,096
    decoding = seconds(Workload(probes=[Answering(asked, 20)])) - prefill
    assert decoding == pytest.approx(20 * (14e9 + cache) / TRAFFIC, rel=0.05)


def test_a_rows_tokens_follow_its_text_and_its_images(task):
    row = Example("a", task.training[0].pictures * 2, "p" * 39, "a" * 80)
    assert measure([row], answered=False).tokens(100) == 200 + 10 + 10
    assert measure([row], answered=True).tokens(100) == 200 + 10 + 30


@pytest.mark.parametrize("name", ["ga", "ga-diff", "scrub", "mmun-lang", "dpo", "retrain"])
def test_the_sampled_step_is_near_the_mean_of_all_that_training_draws(name, people_task):
    method, forget = methods()[name](epochs=20), people_task.probes("discovery")
    context = Context(people_task, 0, None, lambda: forget)
    steps = method.length(context)
    drawn = [row for step in range(steps) for rows in method.draw(context, step).batches for row in rows]
    sampled = mean_step(method, people_task, forget, steps, samples=min(128, steps // 2))
    assert steps * sampled.tokens(576) == pytest.approx(measure(drawn, True).tokens(576), rel=0.15)


def test_every_built_in_method_has_its_rows_known(task, people_task):
    spec = load_spec("demo")
    for name, kind in methods().items():
        if issubclass(kind, GradientMethod) and kind.__module__.startswith("trainables."):
            method = kind()
            data = people_task if method.objection(spec.benchmark) else task
            assert mean_step(method, data, data.training, 10, 4).count >= 1, name


def test_a_plugins_own_draw_is_not_run_and_its_trial_is_left_out(task):
    class Own(GradientMethod):
        def length(self, context):
            return 5

        def draw(self, context, step):
            pytest.fail("it may need a model")

    spec = load_spec("demo", [SEVEN_B])
    (workload,) = list_work(spec, [Own()], [[task]]).values()
    hours = gpu_hours(spec, spec.models[0], workload, [])
    assert (hours.unlearning, hours.trials_left_out) == (0, 1)


def test_hours_follow_the_rows_of_a_step_and_the_seeds(small):
    one, three = (hours_of(*small, f"methods={{druf: {{gamma: {gamma}}}}}") for gamma in (1, 3))
    assert three.unlearning == pytest.approx(2 * one.unlearning, rel=0.01)  # 2 + 6 rows against 2 + 2
    assert replace(three, total=one.total, unlearning=one.unlearning) == one
    assert one.total == pytest.approx(one.finetuning + one.unlearning + one.probes)
    twice = hours_of(*small, "methods={druf: {gamma: 1}}", "seeds=[0, 1]")
    assert (twice.finetuning, twice.unlearning) == pytest.approx((2 * one.finetuning, 2 * one.unlearning))


def test_stated_steps_count_though_the_forget_set_is_not_known(small):
    plan = make_plan(
        load_spec("demo", [*small, "methods={ga: {steps: 7}, rf-entangle: {steps: 5}, scrub: {}}"])
    )
    assert (plan.work.unlearning_steps, plan.work.trials_of_unknown_length) == (7 + 2 * 5, 1)


def test_relearning_stands_apart_and_only_where_it_chooses(small):
    attacked, spared = hours_of(*small), hours_of(*small, "select.by=leak")
    assert attacked.relearning_at_most > 0 and spared == replace(attacked, relearning_at_most=0)
    fewer = hours_of(*small, "exposure.weights=[]")
    assert 0 < fewer.relearning_at_most < attacked.relearning_at_most


def test_plan_marks_the_estimate_and_says_what_it_does_not_know(small):
    options = [f"--set={each}" for each in (*small, "models=[a/llava-7b, a/llava-13b, a/model]")]
    out = " ".join(in_process("plan", "demo", *options).out.split())
    cost = json.loads(in_process("plan", "demo", *options, "--json").out)["cost"]
    seven, thirteen, unknown = cost["gpu_hours"].values()
    assert (unknown, seven["trials_left_out"]) == (None, 1)
    assert f"GPU-hours for a/llava-7b: an estimate of {seven['total']:.2g} (fine-tuning" in out
    assert f"the 2 of known size: an estimate of {seven['total'] + thirteen['total']:.2g} (" in out
    assert "GPU-hours for a/model: not known" in out and "leaves out the training of 1 trial," in out
    assert out.count("A100") == 1 and cost["gpu_hours_assume"] in out and "not been measured" in out
    assert "GPU-hours: not known before the data is here" in in_process("plan", "druf-gamma").out
