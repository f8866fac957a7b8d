import pytest

from tests.plain import Plain
from trainables.models.lora import Lora


@pytest.fixture
def pair(load_model, model_folder, tmp_path):
    """Our model with a student adapter on Vanilla, and the same teacher and student in plain PEFT."""
    model = load_model()
    for name, beneath in (("vanilla", []), ("student", [tmp_path / "vanilla"])):
        model.adapters.use(beneath)
        model.adapters.start(model.family.linear["language"], Lora(4, 4, noise=0.2, seed=len(name)))
        model.adapters.save(tmp_path / name, "small")
    stack = [tmp_path / "vanilla", tmp_path / "student"]
    return model, Plain(model_folder(), stack[:1]), Plain(model_folder(), stack)
