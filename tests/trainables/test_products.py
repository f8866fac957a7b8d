"""Linear layers on oneDNN give PyTorch's own outputs and gradients."""

import copy

import pytest
import torch

from tests.trainables.training import assert_same_update, short, trained
from trainables.models.inference import products

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch lacks oneDNN here")


@pytest.mark.parametrize("shape", [(40, 300), (2, 33, 300), (3, 300), (0, 300)])
@pytest.mark.parametrize("trains", [None, "weight", "bias"])
def test_a_layer_gives_the_same_values_and_gradients(shape, trains):
    torch.manual_seed(0)
    plain = torch.nn.Linear(300, 256).requires_grad_(False)
    if trains:
        getattr(plain, trains).requires_grad_(True)
    ours = copy.deepcopy(plain)
    products.install(ours)
    inputs = torch.randn(*shape[:-1], 600)[..., ::2].requires_grad_(True)  # not contiguous

    def run(layer):
        output = layer(inputs)
        wanted = [inputs, *(weight for weight in layer.parameters() if weight.requires_grad)]
        return output, torch.autograd.grad(output.square().sum() + output.sum(), wanted)

    torch.testing.assert_close(run(ours), run(plain), atol=1e-4, rtol=1e-4)
    assert ("Frozen" in type(ours(inputs).grad_fn).__name__) == (not trains and inputs.numel() > 900)


@pytest.mark.parametrize("name", ["kl-min", "mmun-both"])
def test_a_method_makes_the_same_update(name, load_model, people_task, monkeypatch):
    expected = trained(load_model(), short(name), people_task)
    monkeypatch.setattr(products, "_MIN_WEIGHTS", 0)
    monkeypatch.setattr(products, "_MIN_MULTIPLICATIONS", 1)
    model = load_model()
    products.install(model.network)
    assert_same_update(trained(model, short(name), people_task), expected)
