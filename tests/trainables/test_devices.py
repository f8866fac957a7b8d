"""No tensor is left on the wrong device. Without a GPU it uses a pretended one, so this runs on any machine."""

from dataclasses import replace

import pytest
import torch

from tests.small_models import PACKING
from tests.trainables.pretend_gpu import GPU, PretendGpu, stand_in_for_cuda
from tests.trainables.test_given_adapters import KINDS, save_adapter, with_peft
from tests.trainables.test_model import families, saved_adapter
from tests.trainables.training import ON_DOCUMENTS_ALONE, SHORT, leaking, short
from trainables.attacks import Membership, Relearn, Weigh
from trainables.attacks.attacker import run_attack
from trainables.distributed.strategy import Strategy
from trainables.models.families import TOWERS
from trainables.models.inference import Drafter, PlainInference, attention, decoding
from trainables.models.lora import Lora
from trainables.models.model import Model
from trainables.models.rounding import quantized
from trainables.models.source import Source
from trainables.training import engine
from trainables.training.loop import train
from trainables.training.measures import Measures
from trainables.training.reference import Reference
from trainables.training.trial import TrialRunner

WRONG_DEVICE = "same device|to numpy|generator"

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu(monkeypatch):
    if torch.cuda.is_available():
        yield
        return
    monkeypatch.setattr(engine, "engine_name", lambda: "pytorch")
    stand_in_for_cuda(monkeypatch)
    with PretendGpu():
        yield


@pytest.fixture
def on_gpu(gpu, model_folder, tmp_path):
    """A function from a family's name to its model on the GPU, with Vanilla in use."""

    def load(family="llava"):
        model = Model.load(Source(family, family, model_folder(family)), tmp_path / "features", str(GPU))
        model.adapters.use([saved_adapter(model, tmp_path / "vanilla", seed=1)])
        assert {weight.device for weight in model.network.parameters()} == {GPU}
        return model

    return load


@pytest.mark.parametrize(
    "mistake",
    [
        lambda here, there: here + there,
        lambda here, there: torch.cat([here, there]),
        lambda here, there: torch.stack([here.sum(), there.sum()]),
        lambda here, there: here[there.long()],
        lambda here, there: there.index_select(0, here.long()),
        lambda here, there: there.__setitem__(there.long(), here),
        lambda here, there: here.sum().add_(there.sum()),
        lambda here, there: there.numpy(),
        lambda here, there: there.normal_(generator=torch.Generator()),
        lambda here, there: torch.autograd.grad(there.requires_grad_().sum(), there)[0] * here,
    ],
)
def test_the_pretended_gpu_refuses_what_cuda_refuses(mistake, gpu):
    with pytest.raises((RuntimeError, TypeError), match=WRONG_DEVICE):
        mistake(torch.ones(2), torch.ones(2, device=GPU))


def test_a_planted_bug_is_caught(on_gpu, people_task, monkeypatch):
    model = on_gpu()
    model.log_probs(people_task.training)
    monkeypatch.setattr(attention, "on_device", lambda values, device: torch.tensor(values))
    with pytest.raises(RuntimeError, match=WRONG_DEVICE):
        model.log_probs(people_task.training)


@families(quick=["qwen3_vl"])
def test_forward_passes_generation_and_rounding(family, on_gpu, people_task, monkeypatch):
    monkeypatch.setattr(decoding, "_SHORT_SUFFIX", 5)  # so that rows form prefix groups
    model = on_gpu(family)
    rows = people_task.forget_records
    rows = [*rows, replace(rows[0], prompt=f"{rows[0].prompt} Now?")]
    model.chat.stops += range(10, 300, 5)  # so that rows retire
    implementations = [model.inference, PlainInference(model)] if family in PACKING else [model.inference]
    for model.inference in implementations:
        assert model.log_probs(rows).device == model.states(rows, block=0).device == GPU
        for temperature in (0, 1):
            assert any(model.generate(rows, 5, None, temperature, Drafter([list(range(300))])))
    with quantized(model, 4):
        assert model.log_probs(rows[:1]).device == GPU
    assert {weight.device for weight in model.network.parameters()} == {GPU}


@families(quick=["qwen3_vl"])
def test_measures_and_a_vision_side_that_trains(family, on_gpu, people_task):
    model = on_gpu(family)
    rows = people_task.forget_records[::2]
    measures = Measures(model, Reference(tuple(model.adapters.saved), None))
    assert min(measures.nll(rows).values()) > 0 and measures.typical_norm(rows, 0) > 0
    assert len(measures.pooled(rows)) == len(measures.answers(rows, 2)) == len(rows)
    for tower in TOWERS:
        assert measures.saliency(rows, tower, Lora(2, 2, noise=0.1), 2)
        assert measures.neuron_moments(rows, tower, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHORT)
def test_every_method_prepares_trains_and_saves(name, on_gpu, task, people_task, tmp_path):
    model = on_gpu()
    task = task if name in ON_DOCUMENTS_ALONE else people_task
    before = model.log_probs(task.training[:1])
    list(train(model, short(name), leaking(task, model), Strategy(gradient_checkpointing=True)))
    model.adapters.save(tmp_path / "trial", "small")
    model.adapters.use([tmp_path / "vanilla", tmp_path / "trial"])
    assert not torch.equal(model.log_probs(task.training[:1]), before)


@pytest.mark.parametrize(
    ("name", "changes"), [("mmun-both", {"weights": "full"}), ("manu", {"prunes": "outputs"})]
)
def test_full_weights_and_pruned_outputs_are_made_read_back_and_rounded(
    name, changes, on_gpu, people_task, tmp_path
):
    model, rows = on_gpu(), people_task.forget_records[:1]
    task = replace(people_task, forget_records=rows, retain=people_task.retain[:1])
    before = model.log_probs(rows)
    list(train(model, short(name, **changes), leaking(task, model), Strategy()))
    model.adapters.save(tmp_path / "trial", "small")
    model.adapters.use([tmp_path / "vanilla", tmp_path / "trial"])
    assert not torch.equal(model.log_probs(rows), before)
    with quantized(model, 8):
        assert model.log_probs(rows).device == GPU


def test_the_attacks_on_likelihoods(on_gpu, task, monkeypatch):
    monkeypatch.setattr(type(task.subjects()), "strangers", 2)
    runner, people = TrialRunner(on_gpu(), task), tuple(task.subjects().ids[:1])
    attacks = Weigh("test", people), Membership("test", people)
    results = [result for attack in attacks for result in run_attack(runner, attack, Strategy()).results]
    assert len(results) == 6 and all(result.scores for result in results)


def test_the_attacks_on_the_weights(on_gpu, task, monkeypatch):
    runner = TrialRunner(on_gpu(), task)
    monkeypatch.setattr(runner, "answer", lambda probes: [""] * len(probes))
    attack = Relearn("test", 0.05, (1,), "gates", "others", start=(2, 0))
    assert [result.step for result in run_attack(runner, attack, Strategy()).results] == [0, 1]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["dora", "saved modules", "tokens", "vera"])
def test_a_users_adapter_that_peft_loads_on_the_cpu_moves_to_the_gpu(
    kind, on_gpu, model_folder, task, tmp_path
):
    model, rows = on_gpu(), task.training[:1]
    model.adapters.use([save_adapter(model_folder(), tmp_path / "own", KINDS[kind]())])
    expected = with_peft(model_folder(), tmp_path / "own").log_probs(rows)
    torch.testing.assert_close(model.log_probs(rows).cpu(), expected, atol=5e-4, rtol=1e-4)
    with quantized(model, 20):
        torch.testing.assert_close(model.log_probs(rows).cpu(), expected, atol=5e-3, rtol=1e-3)
