"""A run that an earlier release left at a checkpoint goes on from there."""

from pathlib import Path

import pytest

from tests.trainables.training import assert_same_update, short, trained
from trainables.training.serialization import loads


@pytest.mark.parametrize("stage", [0, 2])
def test_a_checkpoint_of_806b28a_leads_to_the_weights_of_an_unbroken_run(stage, load_model, task):
    """The files hold the state of this very run after its second step."""
    model, method = load_model(), short("ga", lora_rank=2, steps=4)
    state = loads((Path(__file__).parent / f"states/806b28a-zero{stage}.safetensors").read_bytes())
    weights, values = trained(model, method, task, zero_stage=stage)
    assert_same_update(trained(model, method, task, state, zero_stage=stage), (weights, values[2:]))
