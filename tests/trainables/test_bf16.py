"""The shortcuts in bf16, which is what a GPU runs. They run on one where there is one.

Two right computations round differently there, so no fixed tolerance tells right from wrong.
The yardstick is plain transformers and PEFT: their error in bf16, against themselves in fp32 on the same weights.
"""

from dataclasses import replace
from functools import cache

import pytest
import torch
from peft import PeftModel

from tests.plain import BEST_DEVICE, Plain
from tests.small_models import PACKING
from tests.trainables.test_model import families, saved_adapter
from tests.trainables.test_packing import questions, tokens_read  # noqa: F401
from tests.trainables.training import named_gradient
from trainables.models.inference import Drafter, PlainInference, fast
from trainables.models.lora import Lora
from trainables.models.model import Model
from trainables.models.source import Source
from trainables.training.gradients import flat

# A shortcut rounds about as often as the plain call, so its error is another draw of the same size.
MARGIN = 1.5

pytestmark = pytest.mark.gpu


@pytest.fixture
def rows(questions):  # noqa: F811
    """Pairs that share a long prefix, with no, one and two images."""
    return [questions[index] for index in (0, 1, 4, 5, 8, 9)]


def references(folder, adapter):
    """Return the plain model in fp32 and in bf16. Both have bf16's weights, and the adapter unmerged."""
    exact, rough = (Plain(folder, dtype=torch.bfloat16, device=BEST_DEVICE) for _ in range(2))
    exact.network.float()
    for plain in (exact, rough):
        plain.network = PeftModel.from_pretrained(plain.network, adapter, is_trainable=True).eval()
    return exact, rough


@pytest.fixture(scope="module")
def vanilla_of(model_folder, tmp_path_factory):
    """A function from a family's name to a saved adapter, and the two plain models with that adapter."""

    @cache
    def build(family):
        model = Model.load(Source(family, family, model_folder(family), "bf16"))
        adapter = saved_adapter(model, tmp_path_factory.mktemp("vanilla"), seed=1)
        return adapter, references(model_folder(family), adapter)

    return build


def assert_as_near_as_plain(ours, exact, rough):
    error, plain_error = ((values.float() - exact).norm() for values in (ours, rough))
    assert 0 < plain_error < 0.05 * (exact - exact.mean()).norm()  # or the yardstick would pass anything
    assert error < MARGIN * plain_error


@families(quick=["qwen3_vl"])
def test_packing_shared_prefixes_fused_lora_and_recomputed_blocks(
    family, load_model, model_folder, rows, tmp_path
):
    model = load_model(family, dtype="bf16", device=BEST_DEVICE)
    layers = model.family.linear["language"] + model.family.linear["vision"]
    model.adapters.start(layers, Lora(2, 2, noise=0.1))
    model.adapters.save(tmp_path, "small")
    distributions, gradients = [], []
    for plain in references(model_folder(family), tmp_path):
        distributions.append(torch.cat([Plain.answer.__wrapped__(plain, row)[1] for row in rows]))
        trained = [weight for weight in plain.network.parameters() if weight.requires_grad]
        loss = distributions[-1][:, 7].mean()
        gradients.append(flat(torch.autograd.grad(loss, trained, materialize_grads=True)))
    for inference, checkpointing in ((model.inference, True), (PlainInference(model), False)):
        model.inference, model.gradient_checkpointing = inference, checkpointing
        ours = model.log_probs(rows)
        assert_as_near_as_plain(ours, *distributions)
        assert_as_near_as_plain(named_gradient(model, ours[:, 7].mean()), *gradients)


@families(quick=["qwen3_vl"])
def test_cached_features_and_teacher_states(family, load_model, vanilla_of, rows, tmp_path):
    computing, reading = (
        load_model(family, tmp_path / "cache", dtype="bf16", device=BEST_DEVICE) for _ in range(2)
    )
    vanilla, plains = vanilla_of(family)
    for model in (computing, reading):
        model.adapters.use([vanilla])
    expected = [plain.log_probs(rows) for plain in plains]
    fresh = computing.log_probs(rows)
    assert_as_near_as_plain(fresh, *expected)
    reading.family.encode_images = None  # it must find every image on disk
    assert torch.equal(reading.log_probs(rows), fresh)

    computing.adapters.start(computing.family.linear["language"], Lora(2, 2, noise=0.3))
    states = computing.teacher.states(rows)
    assert_as_near_as_plain(computing.predictions(states), *expected)
    assert tokens_read(reading, lambda: reading.teacher.states(rows)) == []
    assert torch.equal(reading.teacher.states(rows), states)
    blocks = [torch.cat([plain.block_output(row, 0) for row in rows]) for plain in plains]
    assert_as_near_as_plain(computing.teacher.states(rows, block=0), *blocks)


def logits_along(plain, row, tokens):
    """Return the plain model's logits at each step, when it is forced to generate these tokens."""
    inputs = plain.inputs(row, with_answer=False)
    start = inputs["input_ids"].shape[1]
    output = plain.network.generate(
        **inputs,
        max_new_tokens=len(tokens),
        do_sample=False,
        prefix_allowed_tokens_fn=lambda _, ids: [tokens[len(ids) - start]],
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(output.logits).float()


@families(quick=["qwen3_vl"])
def test_batched_generation_and_draft_tokens(family, load_model, vanilla_of, rows, monkeypatch):
    """Rounding may turn a near tie, and all that follows. So each token is judged after those before it."""
    model = load_model(family, dtype="bf16", device=BEST_DEVICE)
    rows = [replace(row, answer="") for row in rows]
    vanilla, plains = vanilla_of(family)
    model.adapters.use([vanilla])
    model.chat.stops += range(10, 300, 11)  # so that rows retire

    def without_padding(ids):
        return tuple(ids[: next((n for n, token in enumerate(ids, 1) if token in model.chat.stops), None)])

    monkeypatch.setattr(model.chat, "decode", without_padding)
    monkeypatch.setitem(fast._CHEAP_TOKENS, model.device.type, 0)
    outputs, speculative = [], []
    passes = len(tokens_read(model, lambda: outputs.extend(model.generate(rows, 6))))
    if family in PACKING:
        monkeypatch.setitem(fast._CHEAP_TOKENS, model.device.type, 200)
        drafter = Drafter(map(list, outputs))
        read = tokens_read(model, lambda: speculative.extend(model.generate(rows, 6, drafter=drafter)))
        assert len(read) < passes
    for row, tokens in {*zip(rows, outputs, strict=True), *zip(rows, speculative, strict=False)}:
        exact, rough = (logits_along(plain, row, tokens) for plain in plains)
        shortfall = exact.amax(1) - exact[range(len(tokens)), tokens]
        # The chosen token's logit may be too high by bf16's error, and the best one's too low.
        assert shortfall.max() <= 2 * (rough - exact).abs().max()
