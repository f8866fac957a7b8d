"""Models and adapters that cannot run are refused by `plan` and at the start of `run`, and the rest are not."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from sweeper.planning.cases import make_cases
from sweeper.planning.plan import make_plan
from sweeper.spec.loading import load_spec
from sweeper.store.folder import RunFolder
from tests.plain import Plain
from tests.small_models import template
from tests.trainables.test_given_adapters import assert_same, lora, save_adapter, with_peft
from trainables.errors import InputError
from trainables.models.export import write_adapter, write_merged
from trainables.models.model import Model
from trainables.models.tiny import cards as cards_model

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4000\n"
WEIGHTS, ADAPTER = "model.safetensors", "adapter_model.safetensors"


def pointer(name):
    return lambda folder: (folder / name).write_text(POINTER)


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-40])


def emptied(name):
    return lambda folder: save_file({key: torch.empty(0) for key in load_file(folder / name)}, folder / name)


def setting(name, **values):
    def change(folder):
        file = folder / name
        file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | values))

    return change


def pickled(name, tensor, then=lambda folder: None):
    def save(folder):
        if name == "adapter_model.bin":
            (folder / ADAPTER).unlink()
        (folder / name).parent.mkdir(exist_ok=True)
        torch.save({"weight": tensor}, folder / name)
        then(folder)

    return save


INDEX = "model.safetensors.index.json"
sharded = setting(INDEX, weight_map={"a": WEIGHTS, "b": "model-2.safetensors"})
CHECKPOINTS = [
    (pointer(WEIGHTS), "model.safetensors is a Git LFS pointer.*git lfs pull"),
    (pointer("tokenizer.json"), "tokenizer.json is a Git LFS pointer"),
    (cut(WEIGHTS), "model.safetensors is cut off"),
    (cut("config.json"), "config.json is cut off"),
    (lambda folder: (sharded(folder), cut(INDEX)(folder)), "index.json is cut off"),
    (emptied(WEIGHTS), "empty tensors.*ZeRO-3.*zero_to_fp32"),
    (setting("config.json", quantization_config={"load_in_4bit": True}), "is quantized.*made from"),
    (setting("adapter_config.json", peft_type="LORA"), "both a whole model and an adapter"),
    (lambda folder: save_file({"a.base_layer.b": torch.ones(1)}, folder / WEIGHTS), "PEFT's layers still in"),
    (setting("config.json", model_type="bert"), "type 'bert', which is no image-text architecture"),
    (setting("config.json", model_type="pegasus"), "type 'pegasus', .* no decoder-only language model"),
]
ADAPTERS = [
    (pointer(ADAPTER), "is a Git LFS pointer"),
    (cut(ADAPTER), "is cut off"),
    (cut("adapter_config.json"), "adapter_config.json is cut off"),
    (emptied(ADAPTER), "empty tensors.*ZeRO-3"),
    (lambda folder: save_file({}, folder / ADAPTER), "no tensors.*ZeRO-3"),
    (lambda folder: (folder / ADAPTER).unlink(), "has no adapter_model.safetensors or"),
    (pickled("adapter_model.bin", torch.empty(0)), "empty tensors.*ZeRO-3"),
    (pickled("adapter_model.bin", torch.ones(9), cut("adapter_model.bin")), "is cut off"),
    (pointer("non_lora_trainables.bin"), "non_lora_trainables.bin is a Git LFS pointer"),
    (pickled("head.pt", torch.ones(9)), "head.pt lies beside an adapter"),
    (pickled("projector/weights.bin", torch.ones(9)), "weights.bin lies beside an adapter"),
    (setting("adapter_config.json", peft_type="PREFIX_TUNING"), "type PREFIX_TUNING"),
    (setting("adapter_config.json", init_lora_weights="corda"), "corda"),
    (setting("adapter_config.json", alora_invocation_tokens=[4]), "alora_invocation_tokens"),
    (setting("generation_config.json", repetition_penalty=1.3), "sets repetition_penalty"),
    (setting("generation_config.json", eos_token_id=[70]), "sets eos_token_id"),
]


@pytest.fixture(scope="module")
def _adapter(model_folder, tmp_path_factory):
    return save_adapter(model_folder(), tmp_path_factory.mktemp("adapter"), lora())


@pytest.fixture
def adapter(_adapter, tmp_path):
    return shutil.copytree(_adapter, tmp_path / "adapter")


@pytest.fixture
def spec_of(tmp_path, cards):
    def load(model, **sections):
        benchmark = {"name": "docprivacy", "data": str(cards)}
        (tmp_path / "spec.yaml").write_text(
            json.dumps({"benchmark": benchmark, "models": [model]} | sections)
        )
        return load_spec(tmp_path / "spec.yaml")

    return load


def first_case(spec):
    return make_cases(spec, RunFolder.at(spec.home / "run"), {spec.models[0].label: False}, print)[0]


def assert_refused(load, message):
    for start in (make_plan, first_case):
        with pytest.raises(InputError, match=message):
            start(load())


@pytest.mark.parametrize(("damage", "message"), [*CHECKPOINTS, (sharded, "model-2.safetensors is missing")])
def test_a_checkpoint_that_cannot_run(damage, message, spec_of, model_folder, tmp_path):
    damage(shutil.copytree(model_folder(), tmp_path / "model"))
    assert_refused(lambda: spec_of("./model"), message)


@pytest.mark.parametrize(("damage", "message"), CHECKPOINTS)
def test_one_in_the_hub_cache(damage, message, spec_of, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cached, commit = tmp_path / "models--own--model", "a" * 40
    damage(shutil.copytree(model_folder(), cached / "snapshots" / commit))
    assert_refused(lambda: spec_of({"name": "own/model", "revision": commit}), message)


@pytest.mark.parametrize(("damage", "message"), ADAPTERS)
def test_an_adapter_that_cannot_run(damage, message, spec_of, adapter):
    damage(adapter)
    assert_refused(lambda: spec_of("./adapter"), message)


def test_zero_3_takes_only_plain_lora(spec_of, adapter):
    setting("adapter_config.json", use_dora=True)(adapter)
    resources = {"workers": 2, "zero_stage": 3}
    assert_refused(lambda: spec_of("./adapter", resources=resources), "zero_stage 3 needs plain.*use_dora")


@pytest.mark.parametrize("family", ["llava", "smolvlm", "qwen3_vl"])
def test_copies_and_a_trainers_left_overs_change_no_id(family, spec_of, model_folder, tmp_path):
    base = model_folder(family)
    adapter = save_adapter(base, tmp_path / "adapter", lora(["q_proj"]))
    before = first_case(spec_of("./adapter")).vanilla(0).id
    shutil.copytree(adapter, adapter / "checkpoint-20")
    for name in ("optimizer.pt", "scheduler.pt", "training_args.bin", "rng_state_1.pth", "global_step9/0.pt"):
        pickled(name, torch.ones(2))(adapter)
    for name in ("config.json", "generation_config.json"):
        shutil.copy(base / name, adapter)
    processor = transformers.AutoProcessor.from_pretrained(base, padding_side="left")
    processor.tokenizer("a", padding=True, truncation=True, max_length=9)
    processor.save_pretrained(adapter)
    processor.image_processor.save_pretrained(adapter)
    assert not [notice for notice in make_plan(spec_of("./adapter")).notices if "adapter" in notice]
    assert first_case(spec_of("./adapter")).vanilla(0).id == before


def test_a_copy_of_a_built_in_models_processor_is_known_before_it_is_trained(spec_of, adapter):
    cards_model.start()[1].save_pretrained(adapter)
    model = {"name": "tiny-llava", "adapter": "adapter"}
    assert first_case(spec_of(model)).source.processor is None
    (adapter / "chat_template.jinja").write_text(TEMPLATE)
    assert first_case(spec_of(model)).source.processor == adapter


def test_weights_that_a_checkpoint_lacks_are_not_made_up(spec_of, model_folder, tmp_path):
    file = shutil.copytree(model_folder(), tmp_path / "model") / WEIGHTS
    save_file({name: tensor for name, tensor in load_file(file).items() if "lm_head" not in name}, file)
    with pytest.raises(InputError, match=r"lack 1 weights, such as lm_head\.weight"):
        Model.load(first_case(spec_of("./model")).source)


def test_sampling_settings_are_named_as_unused(spec_of, adapter):
    setting("generation_config.json", do_sample=True, temperature=0.6, repetition_penalty=1.0)(adapter)
    assert "sets do_sample, temperature. That is not used" in " ".join(
        make_plan(spec_of("./adapter")).notices
    )


TEMPLATE = template("", "Q:", "<image>", "A:", "</s>")


def own_template(file):
    def save(processor, folder):
        processor.chat_template = TEMPLATE
        if file == "tokenizer_config.json":
            processor.tokenizer.save_pretrained(folder)
            (folder / "chat_template.jinja").unlink(missing_ok=True)
        if file.endswith(".json"):
            setting(file, chat_template=TEMPLATE)(folder)
        else:
            (folder / file).write_text(TEMPLATE)

    return save


def own_images(processor, folder):
    processor.image_processor.image_mean = [0.1, 0.9, 0.1]
    processor.image_processor.save_pretrained(folder)


def own_tokenizer(processor, folder):
    from tokenizers.normalizers import Replace

    processor.tokenizer.backend_tokenizer.normalizer = Replace("t", "d")
    processor.tokenizer.save_pretrained(folder)


TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")


@pytest.mark.parametrize("change", [*map(own_template, TEMPLATE_FILES), own_images, own_tokenizer])
def test_an_adapters_own_processor_is_used_and_exported(change, spec_of, adapter, people_task, tmp_path):
    before = first_case(spec_of("./adapter"))
    rows = [row for row in people_task.training if len(row.pictures) == 1][:1]
    expected = with_peft(before.source.path, adapter)
    change(expected.processor, adapter)
    case = first_case(spec_of("./adapter"))
    assert case.vanilla(0).id != before.vanilla(0).id
    model = Model.load(case.source)
    model.adapters.use([adapter])
    assert_same(model, expected, rows)
    write_merged(before.source, [adapter], tmp_path / "merged")
    assert_same(model, Plain(tmp_path / "merged"), rows)
    write_adapter(before.source, [adapter], tmp_path / "export", str(before.source.path))
    exported = with_peft(before.source.path, tmp_path / "export")
    exported.processor = transformers.AutoProcessor.from_pretrained(tmp_path / "export")
    assert_same(model, exported, rows)
    assert first_case(spec_of("./export")).source.processor == tmp_path / "export"


def test_a_tokenizer_with_more_tokens_than_the_base_is_refused(spec_of, adapter, model_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder())
    tokenizer.add_tokens([f"<new{index}>" for index in range(200)])
    tokenizer.save_pretrained(adapter)
    with pytest.raises(InputError, match="embeddings resized"):
        first_case(spec_of("./adapter"))
