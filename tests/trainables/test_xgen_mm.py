"""The port of xGen-MM, on a tiny checkpoint in the published layout."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.plain import Plain
from tests.small_xgen_mm import save_xgen_mm
from tests.trainables.test_general_family import ROWS, assert_equals_plain
from tests.trainables.test_model import saved_adapter
from tests.trainables.training import named_gradients, short, trained
from trainables.errors import InputError
from trainables.models.export import write_adapter, write_merged
from trainables.models.families.modes import RunMode
from trainables.models.families.xgen_mm import XGenMM, missing_code
from trainables.models.locating import check_checkpoint, locate
from trainables.models.lora import Lora
from trainables.models.model import Model
from trainables.models.model_settings import ModelSettings
from trainables.models.xgen_mm.network import XGenMMConfig, XGenMMModelForConditionalGeneration
from trainables.replay import Replay
from trainables.training.step import Batch


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = save_xgen_mm(tmp_path_factory.mktemp("xgen"))
    return locate(ModelSettings(name=str(folder)), folder, folder, on_gpu=False)


@pytest.fixture(scope="module")
def loaded(source):
    return Model.load(source)


@pytest.fixture
def model(loaded):
    yield loaded
    loaded.adapters.use([])


@pytest.fixture
def copy(source, tmp_path):
    return shutil.copytree(source.path, tmp_path / "model")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_the_full_size_has_as_many_weights_as_the_published_index_says():
    with torch.device("meta"):
        network = XGenMMModelForConditionalGeneration(XGenMMConfig())
    assert sum(tensor.numel() for tensor in network.state_dict().values()) == 17_437_028_876 // 4


def test_logits_are_those_of_the_published_code(model):
    # What that code gave on transformers 4.41.1 for this checkpoint: the next token's first and last two logits.
    published = {
        "one": [2.6426, -1.1798, -0.9548, -1.9743],
        "none": [0.3491, -0.727, 0.0335, -1.2549],
        "two": [1.9794, -0.5355, -0.8809, -1.5771],
    }
    for row in ROWS[:1] + ROWS[2:4]:
        logits = model.network(**model.chat.processed([row])).logits[0, -1, [0, 1, -2, -1]]
        assert logits.tolist() == pytest.approx(published[row.id], abs=5e-4)


def test_the_prompt_is_the_model_cards_and_the_labels_are_the_answer_and_its_end(model):
    tokenizer = model.family.processor.tokenizer

    def text(ids):
        return "".join(tokenizer.convert_ids_to_tokens(ids)).replace("<0x0A>", "\n").replace("▁", " ")

    prompt, answer = model.collator.encode(ROWS[4])
    assert text(prompt) == (
        " <|system|>A chat between a curious user and an artificial intelligence assistant. The assistant gives "
        f"helpful, detailed, and polite answers to the user's questions.<|end|><|user|>{'<image>' * 2 * 4}\n"
        "Name?<|end|><|assistant|>"
    )
    assert text(answer) == "Bo<|end|>"
    prompt, _ = model.collator.encode(replace(ROWS[2], history=(("system", "Be brief."),)))
    assert text(prompt) == " <|system|>Be brief.<|end|><|user|>Who is it?<|end|><|assistant|>"


@pytest.mark.parametrize("way", [RunMode.PACKED, RunMode.CACHED])
def test_batches_give_what_each_row_gives_alone_by_forward_and_generate(way, model, source):
    assert (model.way, model.notice) == (RunMode.PACKED, None)
    assert_equals_plain(Model(model.family, source, way=way), Plain(source.path), ROWS[1:4] + ROWS[6:7])


def test_a_step_trains_every_layer_that_the_family_lists(model, task):
    assert [len(layers) for layers in model.family.mlp_outputs.values()] == [2, 1]
    layers = [*model.family.linear["language"], *model.family.linear["vision"]]
    assert len(layers) == 2 * 4 + 6 + 6 * 5 + 1
    model.adapters.start(layers, Lora(2, 2, noise=0.1))
    model.log_probs(ROWS[2:4])[:, 5].sum().backward()
    assert all(each.abs().max() > 0 for each in named_gradients(model).values())

    model.adapters.use([])
    rows = task.training[:3]

    def loss():
        return float(Batch(model, rows, rows).ce.mean().detach())

    before = loss()
    trained(model, short("finetune", lr=1e-2, init_noise=0), task, stop=2)
    assert loss() < before


@pytest.mark.parametrize("trusted", [False, True])
def test_a_merged_export_keeps_the_published_names_files_and_code(trusted, model, source, tmp_path):
    adapter = saved_adapter(model, tmp_path / "adapter", seed=1, towers=["language", "vision"])
    merged = tmp_path / "merged"
    write_merged(replace(source, trust_remote_code=trusted), [adapter], merged)
    assert (
        load_file(merged / "model.safetensors").keys() == load_file(source.path / "model.safetensors").keys()
    )
    for file in source.path.iterdir():
        if file.name not in ("config.json", "model.safetensors"):
            assert (merged / file.name).read_bytes() == file.read_bytes()
    config = json.loads((merged / "config.json").read_text())
    assert (config["torch_dtype"], "rope_parameters" in config["text_config"]) == ("float32", False)
    expected = model.log_probs(ROWS[2:4])
    torch.testing.assert_close(Plain(merged).log_probs(ROWS[2:4]), expected, atol=5e-4, rtol=1e-4)
    model.adapters.use([])
    assert (model.log_probs(ROWS[2:4]) - expected).abs().max() > 0.1
    assert missing_code(merged) == []
    (merged / "modeling_xgenmm.py").unlink()
    assert missing_code(merged) == ["modeling_xgenmm.py"]


@pytest.mark.parametrize("online", [True, False])
def test_a_hub_models_code_is_fetched_for_its_export(online, source, copy, tmp_path, monkeypatch):
    for code in copy.glob("*.py"):
        code.unlink()

    def hub(name, revision, allow_patterns, local_files_only=False, **options):
        if not (online or local_files_only):
            raise OSError("offline")
        for code in source.path.glob("*.py") if "*.py" in allow_patterns else ():
            shutil.copy(code, copy)
        return copy

    monkeypatch.setattr("huggingface_hub.snapshot_download", hub)
    write_merged(replace(source, name="owner/xgen", path=None), [], tmp_path / "merged")
    assert len(missing_code(tmp_path / "merged")) == (0 if online else 2)


def test_both_kinds_of_export_replay_with_the_users_own_grids(source, task, tmp_path):
    source = replace(source, image_processor={"grids": [[32, 96]]})
    model = Model.load(source)
    adapter = saved_adapter(model, tmp_path / "adapter", seed=1)
    write_merged(source, [adapter], tmp_path / "merged")
    write_adapter(source, [adapter], tmp_path / "lora", "base")
    config = json.loads((tmp_path / "merged/config.json").read_text())
    assert config["vision_encoder_config"]["anyres_grids"] == [[32, 96]]
    for folders in ((tmp_path / "merged", None), (source.path, tmp_path / "lora")):
        replay = Replay(source, *folders, "fp32", "cpu", task)
        replay._limit = 8
        assert [replay.answer(ROWS[0])] == model.generate(ROWS[:1], 8)
    with pytest.raises(InputError, match="`grids` of its multiples"):
        Model.load(replace(source, image_processor={"grids": [[40, 64]]}))


def test_a_users_adapter_or_checkpoint_goes_on_its_base(model, source, tmp_path):
    adapter = saved_adapter(model, tmp_path / "adapter", seed=1)
    expected = model.log_probs(ROWS[:1])
    model.family.processor.tokenizer.save_pretrained(adapter)  # with the added tokens, and Phi-3's template
    write_merged(source, [adapter], tmp_path / "whole")
    source.require_base_of(tmp_path / "whole")
    for change in (adapter, tmp_path / "whole"):
        given = Model.load(source.with_processor_of(change))
        given.adapters.use([change])
        torch.testing.assert_close(given.log_probs(ROWS[:1]), expected, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "tensor", "fault"),
    [
        ("vlm.lang_model.lm_head.bias", None, "1 missing"),
        ("vlm.image_newline", torch.ones(2), "1 unknown"),
        ("vlm.vision_tokenizer.latents", torch.ones(3, 16), "1 of another shape"),
    ],
)
def test_any_other_tensor_is_an_error(name, tensor, fault, copy):
    tensors = load_file(copy / "model.safetensors") | {name: tensor}
    tensors = {key: value.clone() for key, value in tensors.items() if value is not None}
    save_file(tensors, copy / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(InputError, match=f"{fault}, such as {name}"):
        XGenMM.load(copy, torch.float32, trust_remote_code=False)


def test_a_tokenizer_that_gives_the_image_another_id_is_an_error(copy):
    text = json.loads((copy / "config.json").read_text())["text_config"]
    edit(copy / "config.json", text_config=text | {"initial_tokenizer_len": 300})
    with pytest.raises(InputError, match="does not have the 300 tokens"):
        XGenMM.load(copy, torch.float32, trust_remote_code=False)


@pytest.mark.parametrize(
    ("file", "changes", "family", "cause"),
    [
        ("config.json", {"model_type": "blip_3"}, None, "SigLIP"),
        ("config.json", {"vision_encoder_config": {"model_name": "ViT-H-14-378-quickgelu"}}, None, "SigLIP"),
        ("preprocessor_config.json", {"size": [378, 378]}, None, "SigLIP"),
        ("preprocessor_config.json", {"grids": None}, None, "tiles"),
        ("config.json", {}, "llava", "Leave `family` out"),
    ],
)
def test_other_releases_are_refused_before_their_weights_are_read(file, changes, family, cause, copy):
    edit(copy / file, **changes)
    (copy / "model.safetensors").unlink()
    with pytest.raises(InputError, match=f"is an xGen-MM.*{cause}"):
        check_checkpoint(ModelSettings(name=str(copy), family=family), copy)
