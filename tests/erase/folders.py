"""Stand-ins for what a request writes, for the tests that need no sweep."""

import shutil

import torch
from safetensors.torch import load_file, save_file


def changed_copy(model, target, step):
    shutil.copytree(model, target)
    tensors = load_file(target / "model.safetensors")
    name = next(name for name in sorted(tensors) if "q_proj.weight" in name and "vision" not in name)
    tensors[name] = tensors[name] + torch.tensor(step)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return target


def flags(options):
    return [f"--{name}={value}" for name, value in options.items()]


def person(id_, request=1, **entries):
    """Return a cleared person's entry in the evidence."""
    test = {"attack": "rewordings", "used_for": "held out", "questions": 4, "before": ["iban"]}
    return {
        "id": id_,
        "request": request,
        "date": "2026-01-01",
        "exposed_before": True,
        "exposed_after": False,
        "remaining": [],
        "not_at_hand": [],
        "values": ["iban"],
        "rows": 3,
        "unsure_rows": 0,
        "not_in_rows": [],
        "attacks": [test | {"after": [], "control": []}],
        "rank": {"after": None, "control": None},
    } | entries


def evidence(*people, **entries):
    return {
        "model_sha256": "after-1",
        "model_before_sha256": "before-1",
        "data_sha256": "data-1",
        "sweeper_version": "7.7",
        "request": 1,
        "date": "2026-01-03",
        "status": "erased",
        "attack_failed": False,
        "check_skipped": None,
        "passed_choice": True,
        "control": "base",
        "settings_tried": 1,
        "shows_values": False,
        "utility": {"after": 1.0, "floor": 0.95},
        "limits": [],
        "caches": ["cache"],
        "people": list(people),
    } | entries


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != ".lock")
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
