"""An export has the user's own files of settings, and nothing else of their folders."""

import json
import shutil

import pytest
import torch
import transformers

from tests.plain import Plain
from tests.small_models import BUILDERS, GENERAL
from tests.trainables.test_export import peft_adapter, stored_tensors
from tests.trainables.test_fade import save_checkpoint
from tests.trainables.test_inputs import PUBLISHED, image_tokens
from tests.trainables.test_model import families, saved_adapter
from trainables.models.export import write_adapter, write_merged
from trainables.models.source import Source

LEFT_BEHIND = ["README.md", "trainer_state.json", "optimizer.pt", "train.log", "rows.json", "notes.txt"]


def settings_in(folder):
    files = [file for file in folder.rglob("*") if file.is_file() and "safetensors" not in file.name]
    skipped = ("adapter_config.json", *LEFT_BEHIND)
    return {str(file.relative_to(folder)): file.read_bytes() for file in files if file.name not in skipped}


def edit(file, **changes):
    """Write a file as no version of transformers would, so that only a copy can equal it."""
    content = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(content | changes, indent=5))


def as_a_users(folder, temperature=0.3):
    edit(folder / "generation_config.json", do_sample=True, temperature=temperature)
    for file in folder.glob("*config.json"):
        edit(file)
    for name in LEFT_BEHIND:
        (folder / name).write_text("{}")
    return folder


def in_older_files(folder):
    """Move the template and the image settings to where transformers 4 keeps them."""
    edit(folder / "chat_template.json", chat_template=(folder / "chat_template.jinja").read_text())
    (folder / "chat_template.jinja").unlink()
    settings = json.loads((folder / "processor_config.json").read_text())
    edit(folder / "preprocessor_config.json", **settings.pop("image_processor"))
    if "video_processor" in settings:
        edit(folder / "video_preprocessor_config.json", **settings.pop("video_processor"))
    (folder / "processor_config.json").write_text(json.dumps(settings, indent=5))
    return folder


@pytest.fixture
def base(model_folder, tmp_path):
    return as_a_users(shutil.copytree(model_folder(), tmp_path / "base"))


@families(quick=["qwen3_vl", "gemma3"], among=BUILDERS | GENERAL)
def test_a_checkpoints_files_are_copied_and_its_keys_kept(family, load_model, model_folder, tmp_path):
    given = as_a_users(in_older_files(shutil.copytree(model_folder(family), tmp_path / "given")))
    trial = saved_adapter(load_model(family), tmp_path / "trial", seed=1)
    write_merged(Source("x", "x", given), [trial], tmp_path / "out")
    assert settings_in(tmp_path / "out") == settings_in(given)
    assert not any((tmp_path / "out" / name).exists() for name in LEFT_BEHIND)
    assert stored_tensors(tmp_path / "out").keys() == stored_tensors(given).keys()


@pytest.mark.parametrize("is_older", [False, True])
@pytest.mark.parametrize("own", ["nothing", "tokenizer", "template", "processor"])
def test_an_adapters_files_overlay_those_of_its_base(own, is_older, base, tmp_path):
    adapter = peft_adapter(base, tmp_path / "adapter", target_modules=["q_proj"])
    processor = transformers.AutoProcessor.from_pretrained(base)
    if is_older:
        in_older_files(base)
    if own == "template":
        processor.chat_template = "Be brief. " + processor.chat_template
        (adapter / "chat_template.jinja").write_text(processor.chat_template)
    elif own != "nothing":
        (processor if own == "processor" else processor.tokenizer).save_pretrained(adapter)
    expected = settings_in(base) | settings_in(as_a_users(adapter, temperature=0.8))
    if own == "template":
        expected.pop("chat_template.json", None)  # it would hide the adapter's

    write_merged(Source("x", "x", base), [adapter], tmp_path / "merged")
    write_adapter(Source("x", "x", base), [adapter], tmp_path / "lora", "base")
    assert settings_in(tmp_path / "merged") == expected
    assert settings_in(tmp_path / "lora") | {"config.json": expected["config.json"]} == expected
    assert Plain(tmp_path / "merged").processor.chat_template == processor.chat_template


def test_a_whole_checkpoint_keeps_its_own_files_and_gets_none_of_its_bases(base, tmp_path):
    given = as_a_users(save_checkpoint(base, tmp_path / "given"), temperature=0.8)
    edit(in_older_files(base) / "video_preprocessor_config.json", fps=2)
    (given / "additional_chat_templates").mkdir()
    (given / "additional_chat_templates/tools.jinja").write_text("{{ messages }}")
    write_merged(Source("x", "x", base), [given], tmp_path / "out")
    assert settings_in(tmp_path / "out") == settings_in(given)


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_another_precision_changes_only_the_key_that_the_config_uses(key, base, tmp_path):
    config = json.loads((base / "config.json").read_text())
    for part in (config, config["text_config"], config["vision_config"]):
        part.pop("dtype", None)
    del config["text_config"]["rope_parameters"]
    config["text_config"] |= {key: "float32", "rope_theta": 123456.0}
    (base / "config.json").write_text(json.dumps(config | {key: "float32"}))
    write_merged(Source("x", "x", base), [], tmp_path / "out", torch.bfloat16)
    config[key] = config["text_config"][key] = "bfloat16"
    assert json.loads((tmp_path / "out/config.json").read_text()) == config
    assert Plain(tmp_path / "out").network.dtype == torch.bfloat16


def test_a_cap_reaches_the_older_names_of_the_limits_and_no_other_file(model_folder, tmp_path):
    base = as_a_users(in_older_files(shutil.copytree(model_folder("qwen3_vl"), tmp_path / "base")))
    edit(base / "preprocessor_config.json", min_pixels=256, max_pixels=PUBLISHED["longest_edge"])
    assert image_tokens(Plain(base).processor) == 2000
    write_merged(Source("x", "x", base), [], tmp_path / "out")
    assert image_tokens(Plain(tmp_path / "out").processor) == 1280
    changed = settings_in(tmp_path / "out").items() ^ settings_in(base).items()
    assert {name for name, _ in changed} == {"preprocessor_config.json"}
