"""A user's adapter answers as `PeftModel.from_pretrained` does, and leaves the backbone as it was."""

import json
import re
import shutil

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file, save_file

from tests.plain import Plain
from tests.small_models import BUILDERS
from tests.trainables.training import named_gradients
from trainables.errors import InputError
from trainables.models.export import write_adapter, write_merged
from trainables.models.families import OUTPUTS
from trainables.models.locating import locate_adapter
from trainables.models.lora import Lora
from trainables.models.model import Model
from trainables.models.rounding import quantized
from trainables.models.source import Source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BOTH = ["q_proj", "down_proj", "linear_1"]  # in the language model, the vision tower and the projector


def lora(targets=BOTH, **options):
    return LoraConfig(r=2, lora_alpha=6, target_modules=targets, **options)


PLAIN = {
    "patterns": lambda: lora(use_rslora=True, rank_pattern={"q_proj": 3}, alpha_pattern={"down_proj": 1}),
    "convolution": lambda: lora(["patch_embedding"]),
    "lora_bias": lambda: lora(["fc1", "linear_1"], lora_bias=True),
}
EMBEDDINGS = {
    "head": lambda: lora(["q_proj", "lm_head"]),
    "embedding": lambda: lora(["embed_tokens"]),
    "saved head": lambda: lora(modules_to_save=["lm_head"]),
    "tokens": lambda: lora(trainable_token_indices=list(range(30, 120))),
}
OTHERS = {
    "pissa": lambda: lora(init_lora_weights="pissa"),
    "olora": lambda: lora(init_lora_weights="olora"),
    "dora": lambda: lora([*BOTH, "patch_embedding"], use_dora=True, lora_dropout=0.5, task_type="CAUSAL_LM"),
    "biases": lambda: lora(["down_proj"], bias="all"),
    "saved modules": lambda: lora(["q_proj"], modules_to_save=["multi_modal_projector", "input_layernorm"]),
    "adalora": lambda: peft.AdaLoraConfig(init_r=2, target_modules=BOTH, total_step=9),
    "ia3": lambda: peft.IA3Config(target_modules=BOTH, feedforward_modules=["down_proj"]),
    "loha": lambda: peft.LoHaConfig(r=2, target_modules=BOTH),
    "lokr": lambda: peft.LoKrConfig(r=2, target_modules=BOTH),
    "oft": lambda: peft.OFTConfig(oft_block_size=4, target_modules=BOTH),
    "vera": lambda: peft.VeraConfig(r=4, target_modules=BOTH),
    "fourier": lambda: peft.FourierFTConfig(n_frequency=20, target_modules=BOTH),
    "hra": lambda: peft.HRAConfig(r=2, target_modules=BOTH),
    "norms": lambda: peft.LNTuningConfig(target_modules=["input_layernorm", "layer_norm1"]),
}
KINDS = PLAIN | EMBEDDINGS | OTHERS


def save_adapter(base, folder, config, **options):
    """Save an adapter with plain PEFT, with all that would train moved away from its start."""
    torch.manual_seed(0)
    model = peft.get_peft_model(Plain(base).network, config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, **options)
    return folder


def with_peft(base, adapter, **options):
    plain = Plain(base, **options)
    plain.network = PeftModel.from_pretrained(plain.network, adapter)
    return plain


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=5e-4, rtol=1e-4)


def assert_same(model, plain, rows):
    assert_close(model.log_probs(rows), plain.log_probs(rows))
    assert model.generate(rows, 5) == [plain.generate(row, 5, model.chat.stops) for row in rows]


@pytest.fixture(scope="module")
def rows(people_task):
    return list({len(row.pictures): row for row in people_task.training if len(row.pictures) < 2}.values())


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    network, processor = BUILDERS["qwen3_vl"]()
    network.config.tie_word_embeddings = True
    for part in (type(network)(network.config), processor):
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def engines(model_folder, tmp_path_factory):
    """Models that go from adapter to adapter, as a worker's does, with one feature cache each."""
    sources = [Source("x", "x", model_folder(), inference=inference) for inference in ("fast", "plain")]
    return [Model.load(source, tmp_path_factory.mktemp("features")) for source in sources]


def check_adapter(models, base, config, rows, folder):
    adapter = save_adapter(base, folder / "adapter", config)
    expected, untouched = with_peft(base, adapter), Plain(base).log_probs(rows)
    vanilla = expected.log_probs(rows)
    assert (vanilla - untouched).abs().max() > 0.01
    for model in models:
        model.adapters.use([adapter])
        assert_same(model, expected, rows)

    layers = model.family.linear["language"] + model.family.linear["vision"]
    model.adapters.start(layers, Lora(2, 2, noise=0.05))
    model.gradient_checkpointing = True
    student = model.log_probs(rows)
    assert_close(model.predictions(model.teacher.states(rows)), vanilla)
    assert_close(model.predictions(model.teacher.states(rows, base=True), base=True), untouched)
    with model.adapters.disabled():
        assert_close(model.log_probs(rows), untouched)
    student[:, 0].sum().backward()
    assert all(
        each.any()
        for name, each in named_gradients(model).items()
        if re.search("language_model|linear_1", name)
    )
    model.adapters.save(folder / "trial", "x")
    with quantized(model, 20):
        torch.testing.assert_close(model.log_probs(rows), student, atol=5e-3, rtol=1e-3)

    stack = [adapter, folder / "trial"]
    write_merged(Source("x", "x", base), stack, folder / "merged")
    assert_close(Plain(folder / "merged").log_probs(rows), student)
    for model in models:
        model.adapters.use([])
        assert_close(model.log_probs(rows), untouched)
    return stack, student


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_is_pefts_alone_under_a_trial_and_exported(kind, engines, model_folder, rows, tmp_path):
    base = model_folder()
    stored = (base / "model.safetensors").read_bytes()
    stack, student = check_adapter(engines, base, KINDS[kind](), rows, tmp_path)
    assert (base / "model.safetensors").read_bytes() == stored
    assert_close(Plain(base, stack).log_probs(rows), student)  # by PEFT's own merge
    if kind in PLAIN:
        write_adapter(Source("x", "x", base), stack, tmp_path / "export", "x")
        assert_close(with_peft(base, tmp_path / "export").log_probs(rows), student)
    else:
        with pytest.raises(InputError, match=r"needs plain LoRA, and the adapter in .* has .*--merge"):
            write_adapter(Source("x", "x", base), stack, tmp_path / "export", "x")


@pytest.mark.parametrize("kind", [*EMBEDDINGS, "kept tied"])
def test_tied_embeddings_change_where_peft_changes_them(kind, tied, rows, tmp_path):
    kept_tied = lora(["q_proj"], modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    config = EMBEDDINGS[kind]() if kind in EMBEDDINGS else kept_tied
    check_adapter([Model.load(Source("x", "x", tied))], tied, config, rows, tmp_path)


@pytest.mark.parametrize("family", ["smolvlm", "idefics2", "qwen3_vl", "mllama"])
def test_every_family_takes_such_an_adapter(family, load_model, model_folder, rows, tmp_path):
    adapter = save_adapter(model_folder(family), tmp_path, lora("all-linear", use_dora=True, bias="all"))
    model = load_model(family)
    model.adapters.use([adapter])
    assert_same(model, with_peft(model_folder(family), adapter), rows)


def test_saved_embedding_layers_are_used(llava, model_folder, rows, tmp_path):
    adapter = save_adapter(model_folder(), tmp_path, lora(), save_embedding_layers=True)
    tensors = load_file(adapter / "adapter_model.safetensors")
    tensors["base_model.model.lm_head.weight"] *= 2
    save_file(tensors, adapter / "adapter_model.safetensors")
    llava.adapters.use([adapter])
    assert_same(llava, with_peft(model_folder(), adapter), rows)


@pytest.mark.parametrize("kind", ["dora", "pissa"])
def test_in_bf16_nothing_is_lost_to_merging(kind, load_model, model_folder, rows, tmp_path):
    adapter = save_adapter(model_folder(), tmp_path, KINDS[kind]())
    model = load_model(dtype="bf16", inference="plain")
    model.adapters.use([adapter])
    expected = with_peft(model_folder(), adapter, dtype=torch.bfloat16)
    layer, inputs = "model.language_model.layers.0.mlp.down_proj", model.text_config.intermediate_size
    states = torch.randn(4, inputs, dtype=torch.bfloat16)
    theirs = expected.network.get_base_model().get_submodule(layer)(states)
    assert torch.equal(model.network.get_submodule(layer)(states), theirs)


def old_name(name):
    name = name.replace("model.model.language_model", "model.language_model.model")
    name = name.replace("model.model.vision_tower", "model.vision_tower.vision_model")
    name = name.replace("model.model.vision_model", "model.vision_model")
    return name.replace("model.model.multi", "model.multi").replace(
        "model.lm_head", "model.language_model.lm_head"
    )


@pytest.mark.parametrize("family", ["llava", "mllama"])
@pytest.mark.parametrize("options", [{}, {"use_dora": True, "modules_to_save": ["lm_head"], "bias": "all"}])
def test_names_from_transformers_4_in_a_pickle(family, options, load_model, model_folder, rows, tmp_path):
    base = model_folder(family)
    config = lora(["q_proj"], alpha_pattern={"language_model.layers.0.self_attn.q_proj": 20}, **options)
    adapter = save_adapter(base, tmp_path / "new", config)
    old = shutil.copytree(adapter, tmp_path / "old", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(adapter / "adapter_model.safetensors")
    torch.save({old_name(name): tensor for name, tensor in tensors.items()}, old / "adapter_model.bin")
    settings = json.loads((old / "adapter_config.json").read_text()) | {
        "target_modules": r"(language_model\.model|vision_\w+)\..*q_proj",
        "alpha_pattern": {"language_model.model.layers.0.self_attn.q_proj": 20},
        "modules_to_save": ["language_model.lm_head"] if options else None,
    }
    (old / "adapter_config.json").write_text(json.dumps(settings))
    model = load_model(family)
    model.adapters.use([old])
    assert_same(model, with_peft(base, adapter), rows)


def test_names_from_late_transformers_4_differ_only_in_the_vision_tower(llava, model_folder, rows, tmp_path):
    file = save_adapter(model_folder(), tmp_path, lora()) / "adapter_model.safetensors"
    expected = with_peft(model_folder(), tmp_path)
    save_file({k.replace("tower.", "tower.vision_model."): v for k, v in load_file(file).items()}, file)
    llava.adapters.use([tmp_path])
    assert_same(llava, expected, rows)


@pytest.mark.parametrize("file", ["non_lora_trainables.bin", "mm_projector.bin"])
def test_weights_beside_an_adapter_are_used(file, llava, model_folder, rows, tmp_path):
    adapter = save_adapter(model_folder(), tmp_path / "adapter", lora())
    key = locate_adapter("adapter", tmp_path)[1]
    expected = with_peft(model_folder(), adapter)
    projector = expected.network.get_base_model().model.multi_modal_projector
    projector.linear_2.weight.data *= -3
    prefix = "base_model.model.multi_modal_projector." if "lora" in file else ""
    torch.save({f"{prefix}linear_2.weight": projector.linear_2.weight.data}, adapter / file)
    assert locate_adapter("adapter", tmp_path)[1] != key
    llava.adapters.use([adapter])
    assert_same(llava, expected, rows)
    write_merged(Source("x", "x", model_folder()), [adapter], tmp_path / "merged")
    assert_close(Plain(tmp_path / "merged").log_probs(rows), expected.log_probs(rows))

    llava.adapters.use([])
    torch.save({"model.resampler.weight": torch.ones(2)}, adapter / file)
    with pytest.raises(InputError, match=rf"{file} does not fit.*model\.resampler\.weight"):
        llava.adapters.use([adapter])


@pytest.mark.parametrize("kind", ["patterns", "olora"])
@pytest.mark.parametrize("fault", ["missing", "unknown", "shape"])
def test_a_misfit_is_refused_and_spoils_nothing(kind, fault, llava, model_folder, rows, tmp_path):
    file = save_adapter(model_folder(), tmp_path, KINDS[kind]()) / "adapter_model.safetensors"
    tensors = load_file(file)
    name, tensor = tensors.popitem()
    changes = {"unknown": {name: tensor, name.replace("model.", "other.", 3): tensor.clone()}}
    changes["shape"] = {name: tensor[:1].clone()}
    save_file(tensors | changes.get(fault, {}), file)
    before = llava.log_probs(rows)
    with pytest.raises(InputError, match="does not fit this model"):
        llava.adapters.use([tmp_path])
    assert torch.equal(llava.log_probs(rows), before)


def test_lora_bias_on_a_layer_without_a_bias_is_exported_as_an_adapter(llava, model_folder, rows, tmp_path):
    source = Source("x", "x", model_folder())
    stack = [save_adapter(source.path, tmp_path / "adapter", lora(["up_proj", "fc1"], lora_bias=True))]
    llava.adapters.use(stack)
    assert_same(llava, with_peft(source.path, stack[0]), rows)
    layers = [name for names in llava.family.linear.values() for name in names if re.search("up_|fc1", name)]
    llava.adapters.prune({layer + OUTPUTS: [0, 3] for layer in layers})
    stack.append(tmp_path / "pruned")
    llava.adapters.save(stack[1], "x")
    write_adapter(source, stack, tmp_path / "export", "x")
    assert_close(with_peft(source.path, tmp_path / "export").log_probs(rows), llava.log_probs(rows))
    with pytest.raises(InputError, match=r"lora_bias on .*up_proj, which has no bias"):
        write_merged(source, stack, tmp_path / "merged")
