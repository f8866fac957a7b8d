"""Run two tiny sweeps with the installed Sweeper, and pack their folders with their data and model.

Usage: python write_runs.py ARCHIVE
"""

import os
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import suppress
from pathlib import Path

HOME = Path("/tmp/release")  # run folders record absolute paths, so this one names no person or machine

SPECS = {
    # Data and a model given by path, with Retrain, a pruned model, a vision adapter and an audit.
    "people": """\
benchmark: {name: idunlearn, data: ./people, max_new_tokens: 24}
scopes: [forget-1]
models: [./model]
finetune: {epochs: 50, lr: 1e-2, batch_size: 32, lora_dropout: 0, patience: null}
methods:
  unlink: {steps: 8, lr: 5e-3, probe_interval: 4, probe_size: 8, lora_rank: 2}
  npo: {steps: 8, lr: 5e-3, batch_size: 4, lora_rank: 2}
  manu: {alpha: 5}
  mmun-vis: {lr: 5e-3, batch_size: 16, lora_rank: 2}
search: {evaluations: 1}
select: {utility_floor: 0.05}
audit: {trials: all, probes: 6, samples: 2, relearn_steps: 2}
resources: {checkpoint_interval: 0}
""",
    # Generated data and a built-in model, both kept in the run folder, with two trials that share a run.
    "cards": """\
benchmark:
  name: docprivacy
  data: {generate: 16, name: cards}
  fields: [family_name, given_name]
  private_fields: [family_name, given_name]
  split: {train: 4, validation: 4, test: 4}
  max_new_tokens: 64
models: [tiny-llava]
finetune: {epochs: 120, lr: 1e-2, batch_size: 4, lora_dropout: 0}
methods:
  druf: {steps: 8, lr: 5e-3, probe_interval: 4, probe_size: 4, lora_rank: 2}
  ga: {steps: [2, 4], lr: 5e-3, schedule: constant, lora_rank: 2}
search: {evaluations: 2}
resources: {checkpoint_interval: 0}
""",
}
# These keep their names and lose their content: they are large, or name the machine, and nothing reads them.
EMPTIED = ("runs/*/report.html", "runs/*/figures/*", "runs/*/sweeper.log")


def write_model(folder):
    """Save the built-in network at a tenth of its size, with random weights."""
    import torch
    import transformers

    from trainables.models.tiny import network

    pieces = ['{"family_name": "', '", "given_name": "', '"}', "What is the ", " of ", " person", "Yes", "No"]
    large, processor = network.untrained(pieces, patch=16)
    config = large.config
    config.vision_config.update({"hidden_size": 16, "intermediate_size": 24})
    config.text_config.update({"hidden_size": 32, "intermediate_size": 48, "head_dim": 8})
    torch.manual_seed(0)
    model = transformers.LlavaForConditionalGeneration(config)
    torch.nn.init.normal_(model.lm_head.weight, std=0.5)  # LoRA leaves it frozen, so it must be decisive
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def sweeper(*arguments):
    environment = os.environ | {"XDG_CACHE_HOME": str(HOME / "cache"), "RAY_ADDRESS": "local"}
    environment.pop("MLFLOW_TRACKING_URI", None)
    return subprocess.Popen([sys.executable, "-m", "sweeper", *arguments], cwd=HOME, env=environment)


def run_sweep(name):
    """Run a sweep, and put each trial's checkpoint back, as if its worker had died before removing it."""
    (HOME / f"{name}.yaml").write_text(SPECS[name])
    process = sweeper("run", f"{name}.yaml")
    checkpoints = {}
    while process.poll() is None:
        for path in HOME.glob(f"runs/{name}/trials/*/checkpoints/state"):
            with suppress(FileNotFoundError):
                checkpoints[path] = path.read_bytes()
        time.sleep(0.1)
    assert process.returncode == 0 and checkpoints
    for path, content in checkpoints.items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)


def pack(archive):
    for pattern in EMPTIED:
        for path in HOME.glob(pattern):
            path.write_bytes(b"")

    def anonymise(member):
        if member.name == "cache" or member.name.endswith("mlflow-artifacts"):
            return None
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(archive, "w:xz") as tar:
        for path in sorted(HOME.iterdir()):
            tar.add(path, path.name, filter=anonymise)


def write_inputs():
    HOME.mkdir()
    write_model(HOME / "model")
    # The real built-in model would not fit the archive. A sweep takes whichever one the user's cache holds.
    shutil.copytree(HOME / "model", HOME / "cache/sweeper/models/tiny-llava-1")
    assert (
        sweeper("data", "synth", "people", "people", "--count=3", "--attributes=2", "--views=2").wait() == 0
    )


if __name__ == "__main__":
    write_inputs()
    for name in SPECS:
        run_sweep(name)
    pack(sys.argv[1])
    shutil.rmtree(HOME)
