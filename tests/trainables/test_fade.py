"""`fade` trains Base + keep·Δ + LoRA, wherever that model is used, and leaves Vanilla as it was."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from tests.plain import Plain
from tests.trainables.test_given_adapters import (  # noqa: F401
    KINDS,
    assert_close,
    rows,
    save_adapter,
    tied,
    with_peft,
)
from tests.trainables.training import leaking, named_gradients, named_weights, short, trainable_weights
from trainables.distributed.strategy import Strategy
from trainables.errors import InputError
from trainables.example import Example
from trainables.methods import methods
from trainables.methods.fade import Fade
from trainables.models.export import write_adapter, write_merged
from trainables.models.lora import Lora
from trainables.models.model import Model
from trainables.models.rounding import quantized
from trainables.models.source import Source
from trainables.training.context import Context
from trainables.training.loop import train
from trainables.training.serialization import dumps, loads
from trainables.training.step import Batch, Step

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
KEEP = 0.6


def save_checkpoint(base, folder, changed=("q_proj", "linear_1", "input_layernorm", "embed_tokens"), seed=0):
    """Save a whole model with plain transformers, in which the weights with these names have moved."""
    torch.manual_seed(seed)
    plain = Plain(base)
    for name, weight in plain.network.named_parameters():
        if any(part in name for part in changed):
            weight.data = weight.data + 0.05 * torch.randn_like(weight)
    plain.network.save_pretrained(folder)
    plain.processor.save_pretrained(folder)
    return folder


def plainly_faded(base, vanilla, trial, keep=KEEP):
    """Return Base + keep·(Vanilla − Base) + B·A of the trial, whose alpha is its rank."""
    plain = Plain(base, dtype=torch.float32)
    tuned = vanilla.network.state_dict()
    weights = {name: w + keep * (tuned[name] - w) for name, w in plain.network.state_dict().items()}
    factors = load_file(trial / "adapter_model.safetensors")
    for name in (name for name in factors if "lora_A" in name):
        layer = name.removeprefix("base_model.model.").replace(".lora_A", "")
        weights[layer] += factors[name.replace("lora_A", "lora_B")] @ factors[name]
    plain.network.load_state_dict(weights, assign=True)
    return plain


def check_fade(model, base, change, vanilla, examples, folder):
    """Hold a trial on `change` to the plain computation, and return its stack and log-probabilities."""
    unscaled, untouched = vanilla.log_probs(examples), Plain(base, dtype=torch.float32).log_probs(examples)
    model.adapters.use([change])
    assert_close(model.log_probs(examples), unscaled)
    model.adapters.start(model.family.linear["language"], Lora(2, 2, noise=0.05), KEEP)
    model.adapters.save(folder / "trial", "x")
    plain = plainly_faded(base, vanilla, folder / "trial")
    expected = plain.log_probs(examples)
    assert_close(Batch(model, examples, examples).teacher_log_probs, unscaled)
    assert_close(Batch(model, examples, examples).base_log_probs, untouched)
    assert_close(model.log_probs(examples), expected)
    model.adapters.use([change])  # as the next trial finds it
    assert_close(model.log_probs(examples), unscaled)

    stack = [change, folder / "trial"]
    model.adapters.use(stack)
    assert_close(model.log_probs(examples), expected)
    with quantized(model, 20):
        torch.testing.assert_close(model.log_probs(examples), expected, atol=5e-3, rtol=1e-3)
    model.adapters.start(model.family.linear["language"], Lora(2, 2))  # as a relearning attack does
    assert_close(model.log_probs(examples), expected)
    assert_close(Batch(model, examples, examples).teacher_log_probs, expected)
    model.adapters.use([])
    assert_close(model.log_probs(examples), untouched)

    write_merged(Source("x", "x", base), stack, folder / "merged")
    torch.testing.assert_close(Plain(folder / "merged").network.state_dict(), plain.network.state_dict())
    return stack, expected


@pytest.mark.parametrize("kind", ["patterns", "lora_bias", "dora", "pissa", "saved modules", "ia3"])
def test_an_adapter_is_scaled(kind, llava, model_folder, rows, tmp_path):  # noqa: F811
    base = model_folder()
    adapter = save_adapter(base, tmp_path / "adapter", KINDS[kind]())
    stack, expected = check_fade(llava, base, adapter, Plain(base, [adapter]), rows, tmp_path)
    if kind in ("patterns", "lora_bias"):
        write_adapter(Source("x", "x", base), stack, tmp_path / "export", "x")
        assert_close(with_peft(base, tmp_path / "export").log_probs(rows), expected)


@pytest.mark.parametrize("family", ["llava", "smolvlm", "mllama"])
def test_a_whole_checkpoint_is_scaled(family, load_model, model_folder, rows, tmp_path):  # noqa: F811
    base = model_folder(family)
    checkpoint = save_checkpoint(base, tmp_path / "checkpoint")
    stack, _ = check_fade(load_model(family), base, checkpoint, Plain(checkpoint), rows, tmp_path)
    with pytest.raises(InputError, match=r"whole checkpoint.*--merge"):
        write_adapter(Source("x", "x", base), stack, tmp_path / "export", "x")


@pytest.mark.parametrize("untied", ["neither", "base", "checkpoint"])
def test_tied_embeddings_are_scaled(untied, tied, rows, tmp_path):  # noqa: F811
    plain = Plain(tied)
    plain.network.config.tie_word_embeddings = False
    plain.network.lm_head.weight = torch.nn.Parameter(plain.network.lm_head.weight * 1.5)
    for part in (plain.network, plain.processor):
        part.save_pretrained(tmp_path / "untied")
    base = tmp_path / "untied" if untied == "base" else tied
    checkpoint = save_checkpoint(tmp_path / "untied" if untied == "checkpoint" else tied, tmp_path / "own")
    check_fade(Model.load(Source("x", "x", base)), base, checkpoint, Plain(checkpoint), rows, tmp_path)
    assert ("lm_head.weight" in load_file(tmp_path / "merged/model.safetensors")) == (untied != "neither")


def test_a_bf16_base_carries_an_fp32_checkpoint(model_folder, rows, tmp_path):  # noqa: F811
    plain = Plain(model_folder(), dtype=torch.bfloat16)
    for part in (plain.network, plain.processor):
        part.save_pretrained(base := tmp_path / "base")
    checkpoint = save_checkpoint(model_folder(), tmp_path / "checkpoint")
    check_fade(Model.load(Source("x", "x", base)), base, checkpoint, Plain(checkpoint), rows, tmp_path)


def test_exports_of_exports_neither_drift_nor_grow(llava, model_folder, tmp_path):
    base = model_folder()
    checkpoint = save_checkpoint(base, tmp_path / "0")
    start, first = Plain(base).network.state_dict(), Plain(checkpoint).network.state_dict()
    sizes = set()
    for request in range(1, 11):
        llava.adapters.use([checkpoint])
        llava.adapters.start(llava.family.linear["language"], Lora(2, 2), 0.9 if request % 2 else 1)
        llava.adapters.save(trial := tmp_path / f"trial {request}", "x")
        write_merged(Source("x", "x", base), [checkpoint, trial], checkpoint := tmp_path / str(request))
        sizes.add(sum(file.stat().st_size for file in checkpoint.iterdir()))
    assert len(sizes) == 1
    for name, weight in Plain(checkpoint).network.state_dict().items():
        if torch.equal(first[name], start[name]):
            assert torch.equal(weight, start[name])
        torch.testing.assert_close(
            weight, start[name] + 0.9**5 * (first[name] - start[name]), atol=1e-6, rtol=0
        )


def test_the_gradient_is_that_of_the_plain_loss(llava, model_folder, task, tmp_path):
    base = model_folder()
    adapter = save_adapter(base, tmp_path / "adapter", KINDS["patterns"]())
    llava.adapters.use([adapter])
    llava.adapters.start(llava.family.linear["language"], Lora(2, 2, noise=0.05), KEEP)
    llava.adapters.save(tmp_path / "trial", "x")
    marked = [(), task.training[1].spans[:1], task.training[2].spans]  # none, one and three
    forget = [replace(row, spans=spans) for row, spans in zip(task.training, marked, strict=False)]
    retain = task.training[3:5]
    plain = plainly_faded(base, Plain(base, [adapter]), tmp_path / "trial")

    def nll(row):
        ids, log_probs = Plain.answer.__wrapped__(plain, row)  # with its gradient
        return torch.nn.functional.nll_loss(log_probs, ids, reduction="none")

    losses = list(map(nll, forget))
    marks = [torch.zeros(len(loss), dtype=torch.bool) for loss in losses]
    for row, marked in zip(forget, marks, strict=True):
        for a, b in llava.chat.tokens(row).spans:
            marked[a:b] = True
    odds = [-torch.logit(torch.exp(-loss)) for loss in losses]
    cap = float(odds[2][marks[2]].detach().mean())  # between the tokens of one row
    expected = sum(nll(row).mean() for row in retain) / 2
    for loss, marked, row_odds in zip(losses, marks, odds, strict=True):
        if not marked.any():
            expected = expected - 0.3 * min(loss.mean(), cap) / 3
            continue
        expected = expected - 0.3 * sum(min(each, cap) for each in row_odds[marked]) / marked.sum() / 3
        expected = expected + 0.1 * loss[~marked].mean() / 3
    expected.backward()

    method = Fade(push=0.3, cap=cap, rest_weight=0.1)
    ours = method.loss(Step(Batch(llava, forget, forget), Batch(llava, retain, retain)))
    ours.backward()
    assert_close(ours, expected)
    weights, gradients = named_weights(llava), named_gradients(llava)
    for name, a in ((name, weight) for name, weight in weights.items() if "lora_A" in name):
        b = weights[name.replace("lora_A", "lora_B")]
        full = plain.network.get_parameter(name.removeprefix("base_model.model.").replace(".lora_A", "")).grad
        ours = gradients[name], gradients[name.replace("lora_A", "lora_B")]
        torch.testing.assert_close(ours, (b.T @ full, full @ a.T), atol=1e-5, rtol=1e-3)
    assert any(each.abs().max() > 1e-3 for each in gradients.values())


def test_a_resumed_run_is_scaled_as_an_unbroken_one(llava, model_folder, people_task, tmp_path):
    checkpoint = save_checkpoint(model_folder(), tmp_path)

    def run(keep, resume=None):
        llava.adapters.use([checkpoint])
        method = short("fade", keep=keep)
        with closing(train(llava, method, leaking(people_task, llava), Strategy(), resume)) as steps:
            states = [dumps(progress.state()) for progress in steps]
        return trainable_weights(llava), states

    unbroken, states = run(KEEP)
    assert not torch.allclose(run(1)[0], unbroken)
    assert torch.equal(run(KEEP, loads(states[0]))[0], unbroken)


def test_without_a_base_nothing_is_scaled_in_silence(llava, people_task):
    with pytest.raises(InputError, match="whose Base is known"):
        next(train(llava, short("fade", keep=KEEP), leaking(people_task, llava), Strategy()))


def rows_with(*counts):
    return [
        Example(f"{answer}-{n}", (), "?", str(answer))
        for answer, count in enumerate(counts)
        for n in range(count)
    ]


@pytest.mark.parametrize(("balance", "each_epoch"), [(0, [100, 9, 1]), (0.5, [10, 3, 1]), (1, [1, 1, 1])])
def test_an_epoch_takes_fewer_of_the_rows_that_share_an_answer(balance, each_epoch, task):
    retain, size = rows_with(100, 9, 1), sum(each_epoch)
    context = Context(task, 3, list, list)
    epochs = [context.balanced(retain, "retain", step, size, balance) for step in range(200)]
    for epoch in epochs:
        assert len(set(epoch)) == size
        assert [sum(row.answer == str(answer) for row in epoch) for answer in range(3)] == each_epoch
    assert len(set().union(*epochs)) > 90  # and other ones each time
    # A worker that resumes draws the same, whatever the size of its batches.
    resumed = Context(task, 3, list, list).balanced(retain, "retain", 7, 2 * size, balance)
    assert resumed == epochs[14] + epochs[15]


@pytest.mark.parametrize(
    "name", ["fade", "ga-diff", "wga", "satimp", "undial", "ce-u", "pdu", "retrain-short"]
)
def test_the_rivals_can_draw_their_rows_as_fade_does(name, task):
    rows = rows_with(400, 1)  # noqa: F811
    context = Context(replace(task, retain=rows), 0, list, lambda: rows)
    method = methods()[name](balance=1, batch_size=2, steps=1)
    for batch in filter(None, method.draw(context, 5).batches):
        assert batch.count(rows[-1]) == len(batch) / 2
    assert "balance" not in methods()[name](balance=0).identity()  # so earlier trials keep their ids
