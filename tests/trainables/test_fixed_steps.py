# ruff: noqa: F811
"""Decoding as on a GPU. Without one, a recording of the step's operators stands in for the CUDA graph."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.plain import Plain
from tests.small_models import PACKING
from tests.trainables.test_model import families, saved_adapter
from tests.trainables.test_packing import questions, tokens_read  # noqa: F401
from trainables.models.inference import Decoding, fixed_steps
from trainables.models.lora import Lora
from trainables.training.gradients import gradient

aten = torch.ops.aten
# These read a tensor on the host, or bring one from it.
NEEDS_THE_HOST = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.lift_fresh}


class Recording(TorchDispatchMode):
    """Like a graph, it replays the same operators on the same tensors, and none of the Python between them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.overloadpacket not in NEEDS_THE_HOST, operator
        self.calls.append((operator, args, kwargs or {}, operator(*args, **kwargs or {})))
        return self.calls[-1][-1]

    def replay(self):
        fresh = {}

        def current(tensor):
            return fresh.get(id(tensor), tensor)

        for operator, args, kwargs, recorded in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, current, (args, kwargs))
            results = zip(tree_leaves(recorded), tree_leaves(operator(*args, **kwargs)), strict=True)
            fresh.update({id(old): new for old, new in results})


def record(step, device):
    with Recording() as recording:
        step()
    return recording.replay


@pytest.fixture
def recorded(monkeypatch):
    monkeypatch.setattr(fixed_steps, "capture", record)


@families(quick=["llava", "qwen3_vl"], among=PACKING)
@pytest.mark.parametrize("decoding", [Decoding.FIXED, Decoding.REPLAYED])
def test_fixed_steps_give_plain_generation(
    family,
    decoding,
    load_model,
    model_folder,
    questions,
    recorded,
    tmp_path,
    monkeypatch,
):
    model = load_model(family)
    adapter = saved_adapter(model, tmp_path, seed=1)
    plain = Plain(model_folder(family), [adapter])
    model.chat.stops += range(10, 300, 17)  # so that answers end at many lengths
    expected = [plain.generate(example, 12, model.chat.stops) for example in questions]
    assert len(set(map(len, expected))) > 3
    sampled = model.generate(questions, 12, temperature=0.7)
    model.inference.decoding = decoding
    assert model.generate(questions, 12) == model.generate(questions, 12, batch_size=5) == expected
    assert model.generate(questions, 12, temperature=0.7) == sampled
    assert model.generate(questions, 1) == [plain.generate(each, 1, model.chat.stops) for each in questions]
    passes = tokens_read(model, lambda: model.generate(questions, 12)).count(len(questions) - 1)
    assert passes == (1 if decoding == Decoding.REPLAYED else 11)


def test_a_replay_serves_many_adapters_and_notices_a_broken_one(load_model, questions, recorded):
    model, blends, alone = load_model(), [], []
    for seed, noise in enumerate([0.1, 0.2, torch.nan]):
        model.adapters.use([])
        model.adapters.start(model.family.linear["language"], Lora(2, 4, noise=noise, seed=seed))
        blends += [model.adapters.next_blend()] * 4
        alone += model.generate(questions[:4], 8)
    model.inference.decoding = Decoding.REPLAYED
    assert model.generate(questions[:4] * 2, 8, blends=blends[:8]) == alone[:8]
    assert alone[:4] != alone[4:8]
    with pytest.raises(FloatingPointError):
        model.generate(questions[:4] * 3, 8, blends=blends)


def test_decoding_ends_soon_after_the_last_row(llava, questions, monkeypatch):
    monkeypatch.setattr(llava.inference, "decoding", Decoding.FIXED)
    monkeypatch.setattr(llava.chat, "stops", list(range(0, 1000, 2)))
    assert len(tokens_read(llava, lambda: llava.generate(questions[:2], 200))) <= 20


def test_a_step_that_cannot_be_captured_is_launched_from_python(load_model, questions):
    model = load_model()
    expected = model.generate(questions, 8)
    model.inference.decoding = Decoding.REPLAYED  # and a CPU has no CUDA graphs
    assert (model.generate(questions, 8), model.inference.decoding) == (expected, Decoding.FIXED)


@families(quick=["llava", "qwen3_vl"], among=PACKING)
def test_batched_attention_gives_the_packed_ones_states_and_gradient(family, load_model, questions):
    model, found = load_model(family), []
    weights = model.adapters.start(model.family.linear["language"], Lora(2, 2, noise=0.1)).weights
    for model.saves_launches in (False, True):
        with torch.profiler.profile() as profile:
            log_probs = model.log_probs(questions[1::2])
        calls = sum(event.name == "aten::scaled_dot_product_attention" for event in profile.events())
        found.append((log_probs, gradient(log_probs[:, 7].mean(), weights, torch.float32), calls))
    torch.testing.assert_close(found[0][:2], found[1][:2], atol=1e-4, rtol=1e-3)
    assert found[1][2] < found[0][2]


def stale_replay(step, device):
    step()
    return lambda: None


def blind_to_new_tokens(self):
    self._in_cache.add_(self._slots)


@pytest.mark.parametrize(
    ("fault", "decoding", "notice"),
    [
        ((fixed_steps, "capture", record), Decoding.REPLAYED, None),
        ((fixed_steps, "capture", fixed_steps.capture), Decoding.FIXED, "no CUDA graph holds it"),
        ((fixed_steps, "capture", stale_replay), Decoding.FIXED, "other tokens from a CUDA graph"),
        ((fixed_steps.FixedAttention, "advance", blind_to_new_tokens), Decoding.EAGER, "while generating"),
    ],
)
def test_the_check_at_load_clears_only_what_gives_the_same(
    fault, decoding, notice, load_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(*fault)
    monkeypatch.setattr("trainables.models.model._saves_launches", lambda device: True)
    for _ in range(2):  # the second reads the first one's choice
        model = load_model(features=tmp_path)
        assert model.inference.decoding == decoding
        assert notice in model.notice if notice else model.notice is None
