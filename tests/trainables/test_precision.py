import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from trainables.models.model import DTYPES
from trainables.models.precision import stored_precision


@pytest.mark.parametrize(
    ("weights", "config", "expected"),
    [
        ("bf16", {"dtype": "bfloat16"}, "bf16"),
        ("fp16", {}, "fp16"),
        ("fp32", {"dtype": None}, "fp32"),
        ("bf16", {"torch_dtype": "float32"}, "bf16"),
        ("bf16", {"torch_dtype": "float16"}, "bf16"),
        ("fp32", {"torch_dtype": "bfloat16"}, "bf16"),
        ("fp32", {"text_config": {"dtype": "float16"}}, "fp16"),
        ("fp32", {"dtype": "float32", "text_config": {"dtype": "bfloat16"}}, "fp32"),
    ],
)
def test_most_weights_decide_unless_the_config_has_them_rounded(weights, config, expected, tmp_path):
    norms = {f"norm{number}": torch.ones(4) for number in range(5)}
    shards = {
        "first.safetensors": norms | {"positions": torch.arange(500)},
        "second.safetensors": {"matrix": torch.ones(8, 8, dtype=DTYPES[weights])},
    }
    for name, tensors in shards.items():
        save_file(tensors, tmp_path / name)
    index = {"weight_map": {key: name for name, tensors in shards.items() for key in tensors}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert stored_precision(tmp_path) == expected


def test_telling_the_precision_needs_no_torch(tmp_path):
    save_file({"matrix": torch.ones(2, dtype=torch.bfloat16)}, tmp_path / "model.safetensors")
    script = (
        "import pathlib, sys; from trainables.models.precision import stored_precision;"
        "print(stored_precision(pathlib.Path(sys.argv[1])), {'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "bf16 set()\n"
