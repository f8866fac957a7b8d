"""Runs that share their passes give what each gives alone, whatever becomes of the others."""

import gc
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise

import pytest
import torch
from transformers import LlamaConfig

from tests.small_models import PACKING
from tests.trainables.test_given_adapters import KINDS, save_adapter
from tests.trainables.test_model import families, saved_adapter
from tests.trainables.test_packing import failing_above, tokens_read
from tests.trainables.training import (
    ON_DOCUMENTS_ALONE,
    SHORT,
    STEPS,
    assert_same_update,
    leaking,
    short,
    trainable_weights,
)
from trainables.attacks import ExposureSettings, Relearn
from trainables.attacks.attacker import run_attack
from trainables.distributed.strategy import Strategy
from trainables.methods.ascent.ga import GA
from trainables.models import memory
from trainables.models.lora import Lora
from trainables.training import engine, pack
from trainables.training.accumulator import DivergedError
from trainables.training.loop import train
from trainables.training.pack import most_together, run_together
from trainables.training.serialization import dumps, loads
from trainables.training.trial import TrialRunner

# These have named terms, read an inner block, or train the vision side.
MAKE_OWN_PASSES = {"dp", "pdu", "rf-entangle", "rmu", "r2mu", "mmun-vis", "mmun-both"}


@pytest.fixture(params=[False, True], ids=["as on a CPU", "as on a GPU"])
def model(request, llava, monkeypatch):
    monkeypatch.setattr(llava, "saves_launches", request.param)
    return llava


@pytest.fixture
def vanilla(llava, tmp_path):
    return saved_adapter(llava, tmp_path / "vanilla", seed=1)


def run(model, method, task, stack=(), stop=None, seed=0, shared=None, resume=None, on_step=None):
    """Return a run's weights and logged values, and the most runs that shared a pass with it, or its error."""
    model.adapters.use(stack)
    context = replace(leaking(task, model, shared), seed=seed)
    values = []
    try:
        with closing(train(model, method, context, Strategy(), resume)) as steps:
            for progress in islice(steps, stop):
                values.append(progress.values)
                if on_step:
                    on_step(progress)
    except (DivergedError, ZeroDivisionError) as error:
        return type(error), str(error)
    return (trainable_weights(model), values), most_together()


@pytest.mark.parametrize("name", [name for name in SHORT if name != "manu"])
def test_a_method_gives_its_single_runs_weights_beside_runs_that_diverge_end_early_or_have_another_rank(
    name, llava, vanilla, task, people_task, tmp_path, monkeypatch
):
    monkeypatch.setattr(llava, "saves_launches", True)
    data = task if name in ON_DOCUMENTS_ALONE else people_task
    method = short(name, clip=0.05, **({"keep": 0.6} if name == "fade" else {}))
    stack = [vanilla] if method.starts_from == "vanilla" else []
    runs = [
        partial(run, llava, method, data, stack, STEPS[name], shared=tmp_path),
        partial(run, llava, short("ga", lr=1e30, steps=5), data, [vanilla]),
        partial(run, llava, short("ga", steps=1), data, [vanilla], seed=1),
        partial(run, llava, short("ga-diff", steps=4, lora_rank=3, clip=0), data, [], seed=2),
    ]
    ours, diverged, brief, narrow = run_together(runs)
    assert diverged == runs[1]() and diverged[0] is DivergedError
    for (update, _), alone in zip((ours, brief, narrow), (runs[0], *runs[2:]), strict=True):
        assert_same_update(update, alone()[0])
    assert (ours[1], narrow[1]) == ((1, 3) if name in MAKE_OWN_PASSES else (4, 4))


@families(quick=["qwen3_vl"], among=PACKING)
def test_a_step_of_the_pack_is_one_pass_in_every_family_that_packs(family, load_model, people_task):
    model, found = load_model(family), []
    model.saves_launches = True
    runs = [partial(run, model, short("ga-diff", lr=lr), people_task) for lr in (1e-3, 2e-3, 3e-3)]
    assert len(tokens_read(model, lambda: found.extend(run_together(runs)))) == 2
    for (update, _), alone in zip(found, runs, strict=True):
        assert_same_update(update, alone()[0])
    assert len(tokens_read(model, runs[0])) == 2  # forget and retain rows together


def test_a_model_that_does_not_pack_takes_its_runs_in_turn(load_model, people_task):
    model = load_model("mllama")
    runs = [partial(run, model, short("kl-min", lr=lr), people_task) for lr in (1e-3, 3e-3)]
    for (update, together), alone in zip(run_together(runs), runs, strict=True):
        assert together == 1 and torch.equal(update[0], alone()[0][0])


@pytest.mark.parametrize("recomputes", [False, True])
def test_each_run_has_its_own_dropout_and_random_stream(recomputes, model, vanilla, people_task, monkeypatch):
    class Noisy(GA):
        def loss(self, step):
            return torch.rand(()) * super().loss(step) * torch.rand(())

    methods = [
        short("finetune", lora_dropout=0.3),
        short("ga-diff", lora_dropout=0.1, lora_rank=5),
        short("ga-diff"),
        Noisy(**short("ga").resolved()),
    ]
    runs = [partial(run, model, each, people_task, [vanilla], 3, seed) for seed, each in enumerate(methods)]
    alone = [each()[0] for each in runs]
    monkeypatch.setattr(model, "gradient_checkpointing", recomputes)
    for (update, together), expected in zip(run_together(runs), alone, strict=True):
        assert_same_update(update, expected)
        assert together == 4
    without = run(model, short("finetune"), people_task, [vanilla], 3)[0]
    assert (without[0] - alone[0][0]).abs().mean() > 1e-4


def test_dropout_drops_its_share_of_each_layers_inputs_and_keeps_the_mean(llava):
    first, second = llava.family.linear["language"][:2]
    adapter = llava.adapters.start([first, second], Lora(2, 2, dropout=0.25, noise=1))
    inputs = torch.ones(1, 20_000, adapter.shapes[first][0])
    with torch.no_grad():
        plain = llava.adapters.product.add(first, inputs, torch.zeros(1, 20_000, adapter.shapes[first][1]))
        with llava.adapters.dropout(0), llava.adapters.applied([llava.adapters.next_blend()]):
            product = llava.adapters.product
            dropped = product.add(first, inputs, torch.zeros_like(plain))
            masks = [product._mask(layer, inputs) for layer in (first, second)]
    torch.testing.assert_close(dropped.mean(1), plain.mean(1), atol=0.03, rtol=0)
    assert float(masks[0].mean()) == pytest.approx(0.75, abs=0.005)
    assert float((masks[0] * masks[1]).mean()) == pytest.approx(0.75**2, abs=0.005)


def test_a_run_that_fails_takes_no_other_with_it(model, task):
    class Failing(GA):
        def loss(self, step):
            return super().loss(step) * (1 / 0)

    failed, (update, _) = run_together([partial(run, model, each, task) for each in (Failing(), short("ga"))])
    assert failed[0] is ZeroDivisionError
    assert_same_update(update, run(model, short("ga"), task)[0])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["dora", "patterns"])
def test_runs_share_a_pass_only_where_a_users_own_kind_of_adapter_is_on_alike(
    kind, load_model, model_folder, task, tmp_path
):
    model, given = load_model(), save_adapter(model_folder(), tmp_path / "given", KINDS[kind]())
    runs = [
        partial(run, model, short("ga"), task, [given]),
        partial(run, model, short("kl-min"), task, [given]),
        partial(run, model, short("fade", keep=0.5), task, [given]),
        partial(run, model, short("retrain-short"), task, []),
    ]
    found = run_together(runs)
    assert [together for _, together in found] == [2, 2, 1, 1]
    for (update, _), alone in zip(found, runs, strict=True):
        assert_same_update(update, alone()[0])


def test_a_run_resumes_in_another_pack(model, task):
    method, states = short("druf", lora_dropout=0.2), []
    keep = partial(run, model, method, task, on_step=lambda progress: states.append(dumps(progress.state())))
    (unbroken, _), _ = run_together([keep, partial(run, model, short("ga"), task)])
    resumed = partial(run, model, method, task, resume=loads(states[1]))
    _, ((weights, values), _) = run_together([partial(run, model, short("kl-min"), task), resumed])
    assert_same_update((weights, values), (unbroken[0], unbroken[1][2:]))


def test_a_pack_shrinks_when_memory_runs_out(load_model, task, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)  # it takes most of the time, and no memory is short here
    model, found = load_model(), []
    runs = [partial(run, model, short("ga", steps=6), task, seed=seed) for seed in range(4)]
    alone = [each()[0] for each in runs]
    limit = 2.5 * max(tokens_read(model, runs[0]))
    with failing_above(model, limit):
        passes = tokens_read(model, lambda: found.extend(run_together(runs)))
    for (update, _), expected in zip(found, alone, strict=True):
        assert_same_update(update, expected)
    assert len(passes) <= 4 + 2 * 5 + 1  # the first step one by one, and then two at a time


@pytest.mark.parametrize("name", ["pdu", "rmu"])
def test_runs_that_make_their_own_passes_hold_one_graph_at_a_time_and_back_off(
    name, llava, task, monkeypatch
):
    runs = [partial(run, llava, short(name), task, seed=seed) for seed in range(2)]
    alone, backward, events = [each()[0] for each in runs], engine.DeepSpeedEngine._backward, []
    loss = type(short(name)).loss

    def failing_once(self, *arguments):
        events.append("backward")
        if events.count("backward") == 1:
            raise torch.OutOfMemoryError
        backward(self, *arguments)

    monkeypatch.setattr(type(short(name)), "loss", lambda *given: events.append("forward") or loss(*given))
    monkeypatch.setattr(engine.DeepSpeedEngine, "_backward", failing_once)
    for (update, _), expected in zip(run_together(runs), alone, strict=True):
        assert_same_update(update, expected)
    assert ("forward", "forward") not in pairwise(events)


def test_passes_are_sized_to_the_device_and_recompute_only_what_would_not_fit(load_model, task, monkeypatch):
    model, row = load_model(), task.training[0]
    model.saves_launches = True
    method = short("finetune", batch_size=5, epochs=1)
    expected = run(model, method, task)[0]
    one_row = model.share_of_a_pass([row]) * model.budget.spare
    monkeypatch.setattr(memory, "_MIN_SPARE_BYTES", 1)
    for rows, passes in ((6, 2), (2.5, 6), (0.5, 20)):  # a recomputed pass is seen twice
        model.budget._beside_backbone, found = rows * one_row, []
        assert len(tokens_read(model, lambda into=found: into.append(run(model, method, task)))) == passes
        assert_same_update(found[0][0], expected)


def test_one_row_that_runs_out_of_memory_is_recomputed(load_model, task, monkeypatch):
    model = load_model()
    expected, predictions = run(model, short("ga"), task)[0], model.predictions

    def with_little_memory(states):
        if not model.gradient_checkpointing:
            raise torch.OutOfMemoryError
        return predictions(states)

    monkeypatch.setattr(model, "predictions", with_little_memory)
    assert_same_update(run(model, short("ga"), task)[0], expected)


def test_the_estimate_of_a_passs_memory_is_near_what_autograd_keeps(load_model, task):
    model, rows, kept = load_model(dtype="bf16"), task.training[:4], {}
    model.saves_launches = True
    model.adapters.start(model.family.linear["language"], Lora(2, 2))
    weights = {weight.untyped_storage().data_ptr() for weight in model.network.parameters()}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        states = model.states(rows)
    tokens = sum(tokens_read(model, lambda: model.states(rows)))
    estimate = tokens * memory.activation_bytes(model.text_config, states.dtype, recomputed=False)
    assert 0.8 < estimate / sum(size for place, size in kept.items() if place not in weights) < 1.3


def test_the_estimate_follows_blocks_that_differ():
    def estimate(widths):
        layers = {index: {"intermediate_size": width} for index, width in enumerate(widths)}
        config = LlamaConfig(num_hidden_layers=len(widths), per_layer_config=layers)
        return memory.activation_bytes(config, torch.bfloat16, recomputed=False)

    assert estimate([100, 300]) == estimate([100]) + estimate([300]) > 2 * estimate([100])


def answers_of(runner, stack, probes):
    runner.model.adapters.use(stack)
    return runner.counting_cut_off(lambda: runner.answer(probes))


def test_one_batch_answers_for_many_adapters_and_a_broken_one_spoils_no_other(model, vanilla, task, tmp_path):
    stacks = [[], [vanilla], [vanilla]]
    for seed, noise in enumerate([0.1, 0.2, torch.nan]):
        model.adapters.use([vanilla])
        model.adapters.start(model.family.linear["language"], Lora(2 + seed, 4, noise=noise, seed=seed), 0.9)
        model.adapters.save(tmp_path / str(seed), "small")
        stacks.append([vanilla, tmp_path / str(seed)])
    runner, probes = TrialRunner(model, task), task.probes("validation")[:3]
    runs = [partial(answers_of, runner, stack, probes[: 1 + index % 3]) for index, stack in enumerate(stacks)]
    alone, found = [each() for each in runs], []
    assert len({answers[0] for answers, _ in alone}) == 5
    passes = tokens_read(model, lambda: found.extend(run_together(runs[:-1])))
    assert found == alone[:-1] and len(passes) <= len(tokens_read(model, runs[2])) + 1
    assert run_together(runs) == alone


def test_trials_that_begin_a_few_steps_apart_are_validated_together(llava, task, monkeypatch):
    runner, batches, generate = TrialRunner(llava, task), [], type(llava).generate
    monkeypatch.setattr(
        type(llava), "generate", lambda *given: batches.append((given[2], len(given[1]))) or generate(*given)
    )
    both = pack.Pack()
    for seed in (0, 1):
        both.add(lambda seed=seed: list(runner.run(short("finetune", batch_size=1), seed, evaluations=2)))
        for _ in range(4):  # two steps
            both.advance()
    while both:
        both.advance()
    first_limit = batches[0][0]  # answers that are cut off are asked for again, with a higher one
    assert [rows for limit, rows in batches if limit == first_limit] == [
        2 * len(task.probes("validation"))
    ] * 2


def test_relearning_attacks_find_together_what_each_finds_alone(llava, vanilla, task, monkeypatch):
    runner, seen = TrialRunner(llava, task), {}
    settings = ExposureSettings(rates=[1e-2, 3e-3], steps=7, knows="forgotten", gains=2)

    def attack(relearning):
        llava.adapters.use([vanilla])
        evidence = run_attack(runner, relearning, Strategy())
        return evidence, seen.pop(pack.getcurrent()), most_together()

    def disclosures(_, asked, answers, taught=()):  # a random model gives nobody away
        seen[pack.getcurrent()] = answers
        return []

    monkeypatch.setattr(type(runner.subjects), "disclosures", disclosures)
    runs = [partial(attack, each) for each in settings.relearning("validation", runner.subjects.ids)]
    found = run_together(runs)
    assert [each[:2] for each in found] == [alone()[:2] for alone in runs]
    assert len({tuple(answers) for _, answers, _ in found}) == 4
    assert [together for *_, together in found] == [3, 3, 1, 3]  # the third trains the vision side too


def test_gates_weigh_the_digits_in_a_pack_as_they_do_alone(llava, vanilla, task):
    runner = TrialRunner(llava, task)
    gates = Relearn("validation", 0.05, (2,), "gates", "forgotten", tuple(runner.subjects.ids[:4]), 2)

    def scores(attack):
        llava.adapters.use([vanilla])
        (result,) = run_attack(runner, attack, Strategy()).results
        return [score for each in result.scores.values() for score in each]

    runs = [partial(scores, each) for each in (gates, replace(gates, lr=0.2))]
    found = run_together(runs)
    assert found[0] != found[1]
    assert found == [pytest.approx(alone(), abs=2e-3) for alone in runs]


def test_a_run_is_charged_its_part_of_a_shared_pass(llava, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(pack.time, "monotonic", lambda: now[0])

    def slow(model, items):
        now[0] += 12
        return items

    def work(own):
        began = pack.clock()
        now[0] += own
        pack.together(pack.Kind.FORWARD, llava, slow, None)
        return pack.clock() - began

    assert run_together([partial(work, own) for own in (1, 2, 3)]) == [5, 6, 7]
    assert work(1) == 13
