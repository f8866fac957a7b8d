"""Users' own methods, families and benchmarks, and checkpoints that bring their own code."""

import json
from pathlib import Path

import pytest
import torch

from tests.sweeper.command import in_process, sweeper
from trainables.errors import InputError
from trainables.models.locating import locate
from trainables.models.model import Model
from trainables.models.model_settings import ModelSettings

PLUGINS = Path(__file__).parents[1] / "plugins"


def test_a_checkpoints_code_runs_only_where_the_spec_opts_in(
    remote_code_model, load_model, task, tmp_path, monkeypatch
):
    monkeypatch.setenv("OWN_CODE_RAN", str(tmp_path / "ran"))

    def source(**options):
        return locate(ModelSettings(name=str(remote_code_model), **options), tmp_path, tmp_path, on_gpu=False)

    with pytest.raises(InputError, match="trust_remote_code: true"):
        source(family="llava")
    with pytest.raises(InputError, match="set its `family`"):
        source(trust_remote_code=True)
    assert not (tmp_path / "ran").exists()
    trusted = source(trust_remote_code=True, family="llava")
    rows = task.training[:2]
    torch.testing.assert_close(Model.load(trusted).states(rows), -load_model().states(rows))
    assert (tmp_path / "ran").exists()
    (remote_code_model / "own_code.py").write_text("# changed")
    assert source(trust_remote_code=True, family="llava").key != trusted.key


def test_an_xgen_mm_that_is_not_ported_is_refused_unless_a_plugin_has_its_family(
    remote_code_model, small_spec, tmp_path
):
    config = remote_code_model / "config.json"
    for model_type in ("blip_3", "xgenmm"):
        config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": model_type}))
        for options in ({}, {"trust_remote_code": True, "family": "llava"}, {"trust_remote_code": True}):
            spec = small_spec(models=[{"name": str(remote_code_model), **options}])
            assert "is an xGen-MM" in in_process("plan", spec, code=2).err
    (tmp_path / "port.py").write_text((PLUGINS / "my_unlearning.py").read_text().replace("own-vlm", "xgenmm"))
    sweeper("plan", spec, "--set", "plugins=../port.py")


def test_a_plugin_that_is_not_installed_is_named():
    assert (
        "'no_such' cannot be imported" in in_process("plan", "demo", "--set", "plugins=no_such", code=2).err
    )


def test_the_docs_show_the_tested_plugin():
    assert (PLUGINS / "my_unlearning.py").read_text() in (
        PLUGINS.parents[1] / "docs/extending.md"
    ).read_text()
