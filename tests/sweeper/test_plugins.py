"""Users' own methods, families and benchmarks, and checkpoints that bring their own code."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from tests.sweeper.command import sweeper
from trainables.errors import InputError
from trainables.models.model import Model
from trainables.models.source import ModelSettings, locate

PLUGINS = Path(__file__).parents[1] / "plugins"


@pytest.fixture
def own(model_folder, tmp_path, monkeypatch):
    """A checkpoint with its own code, filed as xGen-MM is under an auto class that transformers has dropped."""
    folder = shutil.copytree(model_folder(), tmp_path / "own")
    shutil.copy(PLUGINS / "own_code.py", folder)
    classes = {"AutoConfig": "own_code.OwnConfig", "AutoModelForVision2Seq": "own_code.OwnModel"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own-vlm", "auto_map": classes}))
    monkeypatch.setenv("OWN_CODE_RAN", str(tmp_path / "ran"))
    return folder


def test_a_checkpoints_code_runs_only_where_the_spec_opts_in(own, load_model, task, tmp_path):
    def source(**options):
        return locate(ModelSettings(name=str(own), **options), tmp_path, tmp_path, on_gpu=False)

    with pytest.raises(InputError, match="trust_remote_code: true"):
        source(family="llava")
    with pytest.raises(InputError, match="Set its `family`"):
        source(trust_remote_code=True)
    assert not (tmp_path / "ran").exists()
    trusted = source(trust_remote_code=True, family="llava")
    rows = task.training[:2]
    torch.testing.assert_close(Model.load(trusted).states(rows), -load_model().states(rows))
    assert (tmp_path / "ran").exists()
    (own / "own_code.py").write_text("# changed")
    assert source(trust_remote_code=True, family="llava").key != trusted.key


def test_a_plugin_that_is_not_installed_is_named():
    assert "'no_such' cannot be imported" in sweeper("plan", "demo", "--set", "plugins=no_such", code=2).err


def test_the_docs_show_the_tested_plugin():
    assert (PLUGINS / "my_unlearning.py").read_text() in (
        PLUGINS.parents[1] / "docs/extending.md"
    ).read_text()


@pytest.mark.slow
def test_a_sweep_runs_a_plugins_method_on_its_family_and_benchmark(own, tmp_path):
    spec = {
        "plugins": ["my_unlearning", "my_benchmark"],
        "benchmark": {"name": "attributes-only", "data": {"generate": 3, "attributes": 1, "views": 2}},
        "scopes": ["forget-1"],
        "models": [{"name": "./own", "trust_remote_code": True}],
        "finetune": {"epochs": 1, "batch_size": 16},
        "methods": {"capped-ascent": {"cap": [4, 8], "steps": 2}},
        "search": {"evaluations": 1},
    }
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    sweeper(
        "run",
        "spec.yaml",
        "--set",
        "benchmark.max_new_tokens=16",
        cwd=tmp_path,
        env={"PYTHONPATH": f"{PLUGINS}:{PLUGINS.parents[1]}"},
    )
    table = pd.read_parquet(tmp_path / "runs/spec/results.parquet")
    assert list(table["method"]) == ["base", "vanilla", "capped-ascent", "capped-ascent"]
    assert set(table["status"]) == {"finished"}
    assert list(table["cap"].dropna()) == [4, 8]
