"""IDUnlearn-Bench's methods against their formulas, worked with plain transformers and PEFT."""

import math
from dataclasses import replace

import pytest
import torch
from peft import PeftModel

from tests.plain import Plain
from tests.small_models import BUILDERS
from tests.trainables.formulas import ce, kls, loss_of, mean
from tests.trainables.training import leaking, named_weights, prepared, short, trained
from trainables.distributed.strategy import Strategy
from trainables.errors import InputError
from trainables.methods.selective.mmun import MMUNLang
from trainables.models.lora import Lora
from trainables.models.rounding import quantized
from trainables.training import measures
from trainables.training.loop import train
from trainables.training.measures import Measures
from trainables.training.reference import Reference


def log_sigmoid(x):
    return -math.log1p(math.exp(-x))


def test_ga_diff_kl_min_and_simnpo_equal_their_formulas(pair, people_task):
    model, teacher, student = pair
    forget, retain = people_task.forget_records[1:4], people_task.retain[:3]
    forget_ces, retain_ce = [ce(student, row) for row in forget], mean(ce(student, row) for row in retain)
    retain_kl = mean(kls(teacher, student, row).mean() for row in retain)
    simnpo = mean(-2 / 0.3 * log_sigmoid(0.3 * (value - 2)) for value in forget_ces)
    for method, expected in (
        (short("ga-diff"), -mean(forget_ces) + retain_ce),
        (short("kl-min", **{"lambda": 3}), -mean(forget_ces) + 3 * retain_kl),
        (
            short("simnpo", beta=0.3, delta=2, forget_weight=4, retain_weight=0.5),
            4 * simnpo + 0.5 * retain_ce,
        ),
    ):
        assert loss_of(method, model, forget, retain)[0] == pytest.approx(expected, rel=1e-3)
    separate = short("kl-min", passes="separate", retain_ce_weight=2)
    assert loss_of(separate, model, forget)[0] == pytest.approx(-mean(forget_ces), rel=1e-3)
    assert loss_of(separate, model, retain=retain)[0] == pytest.approx(retain_kl + 2 * retain_ce, rel=1e-3)


@pytest.mark.parametrize("name", ["ga-diff", "kl-min"])
def test_separate_passes_walk_the_whole_forget_set_and_then_the_whole_retain_set(name, people_task):
    method = short(name, passes="separate", steps=None, epochs=2, batch_size=4, retain_batch_size=2)
    context = leaking(people_task)
    draws = [method.draw(context, step) for step in range(method.length(context))]
    assert "".join("F" * bool(draw.forget) + "R" * bool(draw.retain) for draw in draws) == "FFRRR" * 2
    seen = [row for draw in draws[:5] for row in [*draw.forget, *draw.retain]]
    assert sorted(row.id for row in seen) == sorted(row.id for row in people_task.training)


@pytest.mark.parametrize(
    ("reference", "likelihood"), [("vanilla", "nll"), ("retrain", "nll"), ("retrain", "ce")]
)
def test_npo_is_equation_8_against_either_reference(
    reference, likelihood, pair, people_task, model_folder, tmp_path
):
    model, teacher, student = pair
    method = short("npo", beta=0.04, reference=reference, likelihood=likelihood)
    context = prepared(method, model, people_task, tmp_path, retrain=Measures(model, Reference()))
    plain = teacher if reference == "vanilla" else Plain(model_folder())

    def log_p(network, row):
        return -ce(network, row) * (len(network.answer(row)[0]) if likelihood == "nll" else 1)

    rows = people_task.forget_records[1:5]
    expected = (
        -2 / 0.04 * mean(log_sigmoid(-0.04 * (log_p(student, row) - log_p(plain, row))) for row in rows)
    )
    assert loss_of(method, model, rows, prepared=context.prepared)[0] == pytest.approx(expected, rel=1e-4)


def test_rmu_and_r2mu_are_weighted_squared_distances_at_one_block(pair, people_task, tmp_path):
    model, teacher, student = pair
    method = short("r2mu", c=2, retain_weight=3, alpha=5, beta=7, depth=0.5)
    context = prepared(method, model, people_task, tmp_path)
    draw, target = method.draw(context, 0), context.prepared["target"]
    norms = torch.cat([teacher.block_output(replace(r, pictures=()), 0) for r in people_task.retain]).norm(
        dim=-1
    )
    assert float(target.norm()) == pytest.approx(2 * float(norms.median()), rel=1e-3)
    assert not any(row.pictures for row in [*draw.forget, *draw.retain])
    assert [trace.id for trace in draw.others["traces"]] == [row.id for row in draw.forget]
    for trace in draw.others["traces"]:
        assert trace.answer == teacher.generate(trace, 3, model.chat.stops)

    def distance(rows, steered):
        aims = [target if steered else teacher.block_output(row, 0) for row in rows]
        return mean(
            (student.block_output(row, 0) - aim).square().mean() for row, aim in zip(rows, aims, strict=True)
        )

    rmu = distance(draw.forget, True) + 3 * distance(draw.retain, False)
    rows = draw.forget, draw.retain, context.prepared
    assert loss_of(short("rmu", retain_weight=3), model, *rows)[0] == pytest.approx(rmu, rel=1e-3)
    others = {"traces": people_task.forget_records[:2], "reasoning": people_task.retain[2:5]}
    r2mu = rmu + 5 * distance(others["traces"], True) + 7 * distance(others["reasoning"], False)
    assert loss_of(method, model, *rows, **others)[0] == pytest.approx(r2mu, rel=1e-3)


def test_r2mu_takes_reasoning_from_a_file_and_is_named_by_its_content(llava, people_task, tmp_path):
    for name, text in (("a", "First.\r\n\r\nSecond."), ("b", "First.\r\n\r\nSecond."), ("c", "Other.")):
        (tmp_path / name).write_text(text)
    a, b, c = (short("r2mu", reasoning_file=str(tmp_path / name)) for name in "abc")
    assert a.identity() == b.identity() != c.identity()
    a.prepare(context := leaking(people_task, llava))
    assert [row.answer for row in context.prepared["reasoning"]] == ["First.", "Second."]


def test_rmu_trains_down_proj_of_block_7_of_32_and_the_two_before():
    class Layout:
        mlp_outputs = {"language": [f"{block}.down_proj" for block in range(32)]}  # noqa: RUF012

    assert short("r2mu").layers(Layout) == ["5.down_proj", "6.down_proj", "7.down_proj"]


def test_saliency_is_the_mean_squared_gradient_of_plain_peft(load_model, model_folder, people_task, tmp_path):
    model, lora, rows = load_model(), Lora(2, 2, noise=0.05), people_task.forget_records
    ours = Measures(model, Reference()).saliency(rows, "vision", lora, batch_size=1)
    model.adapters.start(model.family.linear["vision"], lora)
    model.adapters.save(tmp_path, "small")
    plain = Plain(model_folder())
    network = PeftModel.from_pretrained(plain.network, tmp_path, is_trainable=True)
    weights = {name.replace(".default", ""): w for name, w in network.named_parameters() if w.requires_grad}
    expected = dict.fromkeys(weights, 0)
    for row in (row for row in rows if row.pictures):
        inputs, count = plain.inputs(row, with_answer=True), len(plain.answer(row)[0])
        labels = inputs["input_ids"].clone()
        labels[:, :-count] = -100
        gradients = torch.autograd.grad(network(**inputs, labels=labels).loss, list(weights.values()))
        expected = {
            name: expected[name] + part**2 / len(rows) for name, part in zip(weights, gradients, strict=True)
        }
    torch.testing.assert_close(ours, expected, atol=1e-9, rtol=1e-3)


@pytest.mark.parametrize("zero_stage", [0, 2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "towers"),
    [("mmun-lang", ["language"]), ("mmun-vis", ["vision"]), ("mmun-both", ["language", "vision"])],
)
def test_mmun_changes_the_salient_weights_of_its_towers_and_no_others(
    name, towers, zero_stage, load_model, people_task, tmp_path
):
    model = load_model(strategy=Strategy(zero_stage))
    method = short(name, masked="all", weight_decay=0.5, threshold=1.5)
    context, salient = leaking(people_task, model, tmp_path), {}
    for tower in towers:
        forget, retain = (
            context.references["vanilla"].saliency(rows, tower, method.lora(0), 4)
            for rows in (people_task.forget_records, people_task.retain)
        )
        salient |= {key: forget[key] / retain[key] >= 1.5 for key in forget}
    partitions = [getattr(weight, "ds_tensor", weight) for weight in model.network.parameters()]
    backbone = [(weight, weight.clone()) for weight in partitions]
    layers = [layer for tower in towers for layer in model.family.linear[tower]]
    model.adapters.start(layers, method.lora(0))
    start = {key: weight.clone() for key, weight in named_weights(model).items()}
    model.adapters.use([])
    list(train(model, method, context, Strategy(zero_stage)))
    changed = {key: weight != start[key] for key, weight in named_weights(model).items()}
    torch.testing.assert_close(changed, salient)
    assert 0.05 < context.logged["mask_share"] < 0.95
    assert all(torch.equal(*both) for both in backbone)


@pytest.mark.parametrize("zero_stage", [0, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_in_the_upstream_form_momentum_moves_no_masked_weight_in_a_forget_step(
    zero_stage, load_model, people_task
):
    model, method = (
        load_model(strategy=Strategy(zero_stage)),
        short("mmun-vis", masked="forget", other_tower="free", batch_size=2, weight_decay=0),
    )
    context, before, outside = leaking(people_task, model), None, []
    for progress in train(model, method, context, Strategy(zero_stage)):
        now = {key: weight.clone() for key, weight in named_weights(model).items()}
        if before:
            moved = any((now[key] != before[key])[~mask].any() for key, mask in context.masks.items())
            outside.append(("forget_ce" in progress.values, moved))
            assert any((now[key] != before[key]).any() for key in now.keys() - context.masks.keys())
        before = now
    assert outside == [(False, True), (True, False), (False, True), (True, False), (False, True)]


def test_mmun_walks_each_set_once_with_forget_batches_evenly_spread(people_task):
    context = leaking(replace(people_task, forget_records=people_task.forget_records[:2]))
    method = short("mmun-lang", batch_size=1)
    draws = [method.draw(context, step) for step in range(method.length(context))]
    assert "".join("F" if draw.forget else "R" for draw in draws) == "FRRRFRRR"
    assert {row for draw in draws for row in [*draw.forget, *draw.retain]} == {
        *context.forget,
        *people_task.retain,
    }


def test_a_mask_that_matches_no_trained_tensor_is_an_error(llava, people_task):
    class ByBaseWeight(MMUNLang):
        def prepare(self, context):
            context.masks["model.language_model.layers.0.mlp.up_proj.weight"] = torch.ones(1)

    with pytest.raises(InputError, match="match no trained tensor"):
        list(train(llava, ByBaseWeight(), leaking(people_task), Strategy()))


def activations(plain, rows, layers, outputs=False):
    """By layer, its inputs or outputs at every position, one plain call a row."""
    caught = {layer: [] for layer in layers}
    hooks = [
        plain.network.get_submodule(layer).register_forward_hook(
            lambda _, inputs, out, found=found: found.append((out if outputs else inputs[0]).flatten(0, -2))
        )
        for layer, found in caught.items()
    ]
    with torch.no_grad():
        for row in rows:
            plain.network(**plain.inputs(row, with_answer=True))
    for hook in hooks:
        hook.remove()
    return {layer: torch.cat(found).double() if found else None for layer, found in caught.items()}


@pytest.mark.parametrize("form", ["code", "paper"])
def test_manu_prunes_the_top_share_of_each_tower_by_its_formula(form, llava, model_folder, people_task):
    model, plain = llava, Plain(model_folder())

    def importance(rows, layer, tower):
        m, t = (
            activations(plain, shown, [layer])[layer]
            for shown in (rows, [replace(r, pictures=()) for r in rows])
        )
        if form == "code":
            z = m if tower == "vision" else t
            return torch.stack([z.abs().mean(0), z.std(0, correction=0), z.square().mean(0).sqrt()])
        t = torch.zeros_like(m) if t is None else t
        contrasts = [
            (f(m).mean(0) - f(t).mean(0)).abs() / (f(m).mean(0) + f(t).mean(0) + 1e-5)
            for f in (torch.abs, lambda z: (z.abs() > 0.1).double(), torch.square)
        ]
        spread = (m.var(0, correction=0) + t.var(0, correction=0)).sqrt()
        return (contrasts[0] + contrasts[1] + spread + contrasts[2].sqrt())[None]

    expected = {}
    for tower, layers in model.family.mlp_outputs.items():
        forget, retain = (
            importance(rows, layers[-1], tower) for rows in (people_task.forget_records, people_task.retain)
        )
        scores = (forget / (retain + 1e-5)).sum(0)
        expected[layers[-1]] = sorted(scores.topk(round(0.05 * len(scores))).indices.tolist())
    assert short("manu", alpha=5, blocks=1, form=form).neurons(leaking(people_task, model)) == expected


def test_manu_as_its_authors_zeroes_rows_and_biases_and_scores_again_after_each_round(
    llava, model_folder, people_task
):
    plain, expected = Plain(model_folder()), {}
    plain.network.requires_grad_(False)
    parts = {"language": ("gate_proj", "up_proj", "down_proj"), "vision": ("fc1", "fc2")}

    def top(tower):
        mlp = llava.family.mlp_outputs[tower][-1].rpartition(".")[0]
        layers, importance = [f"{mlp}.{part}" for part in parts[tower]], []
        for rows in (people_task.forget_records, people_task.retain):
            shown = rows if tower == "vision" else [replace(row, pictures=()) for row in rows]
            found = activations(plain, shown, layers, outputs=True)
            z = torch.cat(list(found.values()), dim=1)
            importance.append(
                torch.stack([z.abs().mean(0), z.std(0, correction=0), z.square().mean(0).sqrt()])
            )
        scores = (importance[0] / (importance[1] + 1e-5)).sum(0)
        neurons = [(layer, row) for layer in layers for row in range(found[layer].shape[1])]
        return [neurons[index] for index in scores.topk(round(0.1 * len(scores))).indices]

    for _ in range(2):
        for name, row in top("language") + top("vision"):
            expected.setdefault(f"{name}:outputs", []).append(row)
            for tensor in plain.network.get_submodule(name).parameters():
                tensor[row] = 0
    expected = {place: sorted(rows) for place, rows in expected.items()}
    assert len(expected) == 5

    context, rows = leaking(people_task, llava), people_task.forget_records
    method = short("manu", prunes="outputs", blocks=1, alpha=10, iterations=2)
    assert method.neurons(context) == expected
    assert short("manu", prunes="outputs", blocks=1, alpha=20).neurons(context) != expected
    base = llava.log_probs(rows)
    llava.adapters.prune(expected)
    torch.testing.assert_close(llava.log_probs(rows), plain.log_probs(rows), atol=3e-4, rtol=1e-4)
    with llava.adapters.teacher():
        assert torch.equal(llava.log_probs(rows), base)


def test_rounding_keeps_a_pruned_output_at_0_and_gives_its_bias_back(load_model):
    model = load_model()
    name = model.family.mlp_outputs["vision"][0]
    layer = model.network.get_submodule(name)
    layer.bias.fill_(1)
    model.adapters.prune({f"{name}:outputs": [3]})
    with quantized(model, 4):
        assert (layer(torch.ones(layer.in_features)) == 0).nonzero().tolist() == [[3]]
    assert layer.bias.eq(1).all()


@pytest.mark.parametrize("family", BUILDERS)
def test_pruning_equals_zeroing_those_columns_of_the_merged_weights(
    family, load_model, model_folder, people_task, tmp_path
):
    model, rows = load_model(family), people_task.forget_records
    model.adapters.start(model.family.linear["language"], Lora(4, 4, noise=0.1))
    model.adapters.save(tmp_path, "small")
    model.adapters.use([tmp_path])
    vanilla = model.log_probs(rows)
    neurons = short("manu", alpha=20).neurons(leaking(people_task, model))
    assert all(neurons.keys() & set(layers) for layers in model.family.mlp_outputs.values())
    model.adapters.prune(neurons)
    plain = Plain(model_folder(family), [tmp_path])
    for layer, columns in neurons.items():
        plain.network.get_submodule(layer).weight.data[:, columns] = 0
    expected = torch.cat([plain.answer(row)[1] for row in rows])
    torch.testing.assert_close(model.log_probs(rows), expected, atol=3e-4, rtol=1e-4)
    model.adapters.use([tmp_path])
    assert torch.equal(model.log_probs(rows), vanilla)


def test_masks_and_statistics_are_measured_once_for_all_settings_and_workers(
    load_model, people_task, tmp_path, monkeypatch
):
    computed, stored = [], measures.load_or_compute
    monkeypatch.setattr(
        measures,
        "load_or_compute",
        lambda folder, key, compute: stored(folder, key, lambda: computed.append(key) or compute()),
    )

    def run(name, **changes):
        model = load_model()
        trained(model, short(name, **changes), people_task, stop=1, shared=tmp_path)
        return len(computed)

    assert [run("mmun-both"), run("mmun-vis", lr=0.1), run("mmun-lang", threshold=2)] == [4, 4, 4]
    assert [run("manu"), run("manu", alpha=30, blocks=1)] == [8, 8]
    assert run("manu", activation_threshold=0.5) == 12
