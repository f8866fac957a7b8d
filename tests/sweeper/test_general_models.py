"""Sweeps on architectures without a family of their own."""

import pytest

from sweeper import load_results
from sweeper.planning.image_cost import image_cost
from tests.plain import Plain
from tests.small_models import GENERAL
from tests.sweeper.command import in_process, sweeper
from trainables.data.pictures import Picture
from trainables.example import Example
from trainables.models.model_settings import ModelSettings


def test_plan_takes_them_and_names_a_misspelt_family(small_spec, model_folder):
    assert in_process("plan", small_spec(models=[str(model_folder(name)) for name in GENERAL])).out
    misspelt = small_spec(models=[{"name": str(model_folder("gemma3")), "family": "generl"}])
    assert "Did you mean 'general'" in in_process("plan", misspelt, code=2).err


@pytest.mark.parametrize("family", GENERAL)
def test_plan_estimates_an_images_tokens_within_a_third(family, model_folder):
    plain = Plain(model_folder(family))
    for size in ((64, 64), (96, 32), (100, 200)):
        row = Example("", (Picture("shapes-1", box=(0, 0, *size)),), "?")
        tokens = (
            plain.inputs(row, with_answer=False)["input_ids"] == plain.network.config.image_token_id
        ).sum()
        estimate = image_cost(ModelSettings(name="x"), model_folder(family), 32, [size])
        assert estimate.tokens == pytest.approx(int(tokens), rel=1 / 3)


@pytest.mark.slow
def test_five_architectures_run_one_sweep_and_the_slower_one_gets_one_notice(
    small_spec, model_folder, tmp_path
):
    spec = small_spec(
        models=[str(model_folder(name)) for name in GENERAL],
        methods={"ga": {"steps": 2, "lr": 1e-2}},
        exposure={"rates": 1e-3, "steps": 1, "knows": "others", "trains": "both"},
    )
    out = tmp_path / "run"
    printed = sweeper("run", spec, "--out", out).out
    assert " ".join(printed.split()).count("did not equal the plain call") == 1
    trials = load_results(out).query("method == 'ga'")
    assert list(trials["status"]) == ["finished"] * 5
    assert trials["exposed"].notna().any()
    trial = trials[trials["model"] == str(model_folder("llava_onevision"))]["trial"].iloc[0]
    in_process("export", out, trial, tmp_path / "merged", "--merge")
    assert Plain(tmp_path / "merged").network.config.model_type == "llava_onevision"
