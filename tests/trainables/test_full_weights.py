"""Full weights, against plain transformers whose own weights train."""

import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.plain import Plain
from tests.trainables.test_model import families, saved_adapter
from tests.trainables.training import ON_DOCUMENTS_ALONE, SHORT, leaking, short, trained
from trainables.distributed.strategy import Strategy
from trainables.errors import InputError
from trainables.models.export import write_adapter, write_merged
from trainables.models.lora import Lora
from trainables.models.rounding import quantized, round_to_bits
from trainables.models.source import Source
from trainables.training import engine
from trainables.training.loop import train
from trainables.training.serialization import dumps, loads

METHOD = short("mmun-both", weights="full", masked="all", saliency_batch_size=1, clip=0.5)


def plain_gradients(plain, weights, rows, sign=1):
    """Leave the gradient of the rows' mean CE on the weights."""
    for weight in weights.values():
        weight.grad = torch.zeros_like(weight)
    for row in rows:
        inputs, count = plain.inputs(row, with_answer=True), len(plain.answer(row)[0])
        labels = inputs["input_ids"].clone()
        labels[:, :-count] = -100
        (sign * plain.network(**inputs, labels=labels).loss / len(rows)).backward()


def plain_saliency(plain, weights, rows):
    squares = dict.fromkeys(weights, 0)
    for row in rows:
        plain_gradients(plain, weights, [row])
        squares = {name: squares[name] + weight.grad**2 / len(rows) for name, weight in weights.items()}
    return squares


def unlearn(model, task, folder, method=METHOD, strategy=None):
    """Train on a Vanilla that changes both towers. Return the context, and the folders of Vanilla and the trial."""
    stack = [
        saved_adapter(model, folder / "vanilla", seed=1, towers=("language", "vision")),
        folder / "trial",
    ]
    model.adapters.use(stack[:1])
    context = leaking(task, model)
    list(train(model, method, context, strategy or Strategy()))
    model.adapters.save(stack[1], "small")
    return context, stack


def test_the_mask_and_the_update_are_those_of_training_the_weights_themselves(
    llava, model_folder, people_task, tmp_path
):
    context, stack = unlearn(llava, people_task, tmp_path)
    plain = Plain(model_folder(), stack[:1])
    weights = {name: plain.network.get_submodule(name).weight for name in METHOD.layers(llava.family)}
    start = {name: weight.requires_grad_(True).detach().clone() for name, weight in weights.items()}

    forget, retain = (plain_saliency(plain, weights, rows) for rows in (context.forget, people_task.retain))
    for name, mask in context.masks.items():
        # Where the two saliencies are nearly equal, rounding decides.
        clear = (forget[name] - retain[name]).abs() > 1e-2 * forget[name] + 1e-16
        assert torch.equal(mask[clear], (forget[name] > retain[name])[clear])
    assert context.masks.keys() == weights.keys() and 0.1 < context.logged["mask_share"] < 0.9

    optimiser, steps = torch.optim.AdamW(weights.values(), weight_decay=0), METHOD.length(context)
    for step in range(steps):
        draw = METHOD.draw(context, step)
        plain_gradients(plain, weights, draw.forget or draw.retain, sign=-1 if draw.forget else 1)
        for name, weight in weights.items():
            weight.grad *= context.masks[name]
        torch.nn.utils.clip_grad_norm_(weights.values(), 0.5)
        optimiser.param_groups[0]["lr"] = 1e-3 * (1 - step / steps)
        optimiser.step()
    deltas = load_file(stack[1] / "weight_deltas.safetensors")
    ours = torch.cat([deltas[name].flatten() for name in weights])
    expected = torch.cat([(weights[name] - start[name]).flatten() for name in weights])
    assert expected.abs().mean() > 1e-4 and (ours - expected).abs().mean() < 1e-6


@families(quick=["llava"])
def test_a_merged_export_is_the_scored_model_and_its_masked_weights_are_vanillas_bit_for_bit(
    family, load_model, model_folder, people_task, tmp_path
):
    model, rows = load_model(family), people_task.forget_records
    model.gradient_checkpointing = True
    method = short("mmun-both", weights="full", masked="all", weight_decay=0.1)
    context, stack = unlearn(model, people_task, tmp_path, method)
    source = Source(family, family, model_folder(family))
    write_merged(source, stack[:1], tmp_path / "before")
    write_merged(source, stack, tmp_path / "after")
    before, after = Plain(tmp_path / "before"), Plain(tmp_path / "after")
    torch.testing.assert_close(after.log_probs(rows), model.log_probs(rows), atol=3e-4, rtol=1e-4)
    assert (after.log_probs(rows) - before.log_probs(rows)).abs().max() > 0.02
    vanilla = before.network.state_dict()
    for name, weight in after.network.state_dict().items():
        masked = ~context.masks.get(name.removesuffix(".weight"), torch.zeros_like(weight, dtype=torch.bool))
        assert torch.equal(weight[masked], vanilla[name][masked]), name
    with pytest.raises(InputError, match=r"full weights.*--merge"):
        write_adapter(source, stack, tmp_path / "adapter", "small")


@pytest.mark.parametrize("dtype", ["fp32", pytest.param("fp16", marks=pytest.mark.slow)])
def test_the_teacher_the_feature_cache_and_the_next_trial_see_nothing_of_it(
    dtype, load_model, people_task, tmp_path
):
    model, rows = load_model(features=tmp_path / "features", dtype=dtype), people_task.forget_records
    base = model.log_probs(rows)
    backbone = [(weight, weight.clone()) for weight in model.network.parameters()]
    _, stack = unlearn(model, people_task, tmp_path, short("mmun-vis", weights="full"))
    with torch.no_grad():
        student = model.log_probs(rows)
        with model.adapters.teacher():
            teacher = model.log_probs(rows)
    assert (student - teacher).abs().max() > 0.02

    model.adapters.use(stack)
    torch.testing.assert_close(model.log_probs(rows), student, atol=1e-4 if dtype == "fp32" else 0.2, rtol=0)
    saved = model.log_probs(rows)
    model.adapters.start(model.family.linear["language"], Lora(2, 2))  # as a relearning attack does
    assert torch.equal(model.log_probs(rows), saved)
    model.adapters.use(stack[:1])
    assert torch.equal(model.log_probs(rows), teacher)
    model.adapters.use([])
    assert torch.equal(model.log_probs(rows), base)
    assert all(torch.equal(*both) for both in backbone)
    assert {id(weight) for weight in model.network.parameters()} == {id(weight) for weight, _ in backbone}


def test_rounding_starts_from_the_changed_weights(llava, model_folder, people_task, tmp_path):
    _, stack = unlearn(llava, people_task, tmp_path, short("mmun-lang", weights="full"))
    write_merged(Source("llava", "llava", model_folder()), stack, tmp_path / "merged")
    name = llava.family.linear["language"][0]
    expected = round_to_bits(Plain(tmp_path / "merged").network.get_submodule(name).weight, 8)
    llava.adapters.use(stack)
    with quantized(llava, 8):
        assert torch.equal(llava.network.get_submodule(name).weight, expected)


@pytest.mark.slow
def test_every_engine_gives_one_update_and_resumes_to_it_on_a_model_without_adapters(
    load_model, people_task, tmp_path, monkeypatch
):
    model, method = load_model(), short("mmun-both", weights="full")
    options, states = {"stop": 3, "shared": tmp_path, "zero_stage": 2, "offload": True}, []
    offloaded, _ = trained(
        model, method, people_task, on_step=lambda at: states.append(dumps(at.state())), **options
    )
    resumed, _ = trained(model, method, people_task, loads(states[0]), **options | {"stop": 2})
    assert torch.equal(resumed, offloaded)
    monkeypatch.setattr(engine, "engine_name", lambda: "pytorch")
    plain, _ = trained(model, method, people_task, stop=3, shared=tmp_path, micro_batch_size=2)
    assert plain.abs().mean() > 1e-4 and (plain - offloaded).abs().mean() < 1e-6


def test_the_next_trial_gets_their_memory_back(llava, people_task):
    trained(llava, short("mmun-vis", weights="full"), people_task, stop=1, zero_stage=2)
    deltas = [weakref.ref(weight) for weight in llava.network.parameters() if weight.requires_grad]
    llava.adapters.use([])
    assert deltas and all(delta() is None for delta in deltas)


def test_zero_3_is_refused_for_a_method_that_combines_whole_gradients(load_model, task):
    with pytest.raises(InputError, match="dp cannot train full weights under zero_stage 3"):
        next(train(load_model(strategy=Strategy(3)), short("dp", weights="full"), leaking(task), Strategy(3)))


@pytest.mark.parametrize("name", [name for name in SHORT if name != "manu"])
def test_every_gradient_method_trains_full_weights(name, llava, task, people_task):
    data = task if name in ON_DOCUMENTS_ALONE else people_task
    weights, _ = trained(llava, short(name, weights="full"), data, stop=2)
    assert llava.adapters.trained.deltas and weights.abs().max() > 1e-4


def test_fine_tuning_with_warm_up_and_the_projector_equals_plain_transformers(
    llava, model_folder, people_task
):
    rows = people_task.training
    settings = {"epochs": 4, "batch_size": len(rows), "warmup_ratio": 0.4, "schedule": "cosine", "clip": 0}
    trained(llava, short("finetune", weights="full", train_projector=True, **settings), people_task)
    plain = Plain(model_folder())
    layers = llava.family.linear["language"] + [f"model.multi_modal_projector.linear_{n}" for n in (1, 2)]
    weights = {layer: plain.network.get_submodule(layer).weight for layer in layers}
    optimiser = torch.optim.AdamW(weights.values(), 1e-3, weight_decay=0)
    schedule = transformers.get_cosine_schedule_with_warmup(optimiser, 2, 4)
    for _ in range(4):
        plain_gradients(plain, weights, rows)
        optimiser.step()
        schedule.step()
    assert llava.adapters.trained.layers == layers
    torch.testing.assert_close(llava.log_probs(rows), plain.log_probs(rows), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "method",
    [short("ga-diff", train_projector=True, lr=1e-2), short("fade", weights="full", keep=0.5)],
    ids=["an adapter with the projector", "full weights that fade Vanilla's"],
)
def test_on_a_vanilla_of_full_weights_a_trial_is_the_same_when_read_again_and_merged(
    method, llava, model_folder, people_task, tmp_path
):
    rows, stack = people_task.training, [tmp_path / "vanilla", tmp_path / "trial"]
    trained(llava, short("finetune", weights="full", lr=1e-2), people_task)
    llava.adapters.save(stack[0], "small")
    llava.adapters.use(stack[:1])
    list(train(llava, method, leaking(people_task, llava), Strategy()))
    expected = llava.log_probs(rows).detach()
    llava.adapters.save(stack[1], "small")
    assert all(delta.any() for delta in load_file(stack[1] / "weight_deltas.safetensors").values())
    llava.adapters.use(stack)
    torch.testing.assert_close(llava.log_probs(rows), expected)
    write_merged(Source("llava", "llava", model_folder()), stack, tmp_path / "merged")
    torch.testing.assert_close(Plain(tmp_path / "merged").log_probs(rows), expected, atol=3e-4, rtol=1e-4)


@families(quick=["llava"])
def test_every_family_finds_its_projector(family, load_model):
    found = load_model(family).family
    assert found.projector_layers and set(found.projector_layers).isdisjoint(found.mlp_outputs["vision"])
