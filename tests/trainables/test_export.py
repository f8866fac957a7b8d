import shutil
import weakref

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from tests.plain import Plain
from tests.small_models import BUILDERS
from tests.trainables.test_model import families, saved_adapter
from tests.trainables.training import leaking, short
from trainables.distributed.strategy import Strategy
from trainables.errors import InputError
from trainables.models.export import merged as merging
from trainables.models.export import write_adapter, write_merged
from trainables.models.export.checkpoint import LazyCheckpoint
from trainables.models.families.llava import Llava
from trainables.models.lora import Lora
from trainables.models.model import Model
from trainables.models.source import Source
from trainables.training.loop import train


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llava", "rmu"),
        ("smolvlm", "manu"),
        ("idefics2", "mmun-vis"),
        ("qwen3_vl", "mmun-both"),
        ("mllama", "manu"),
    ],
)
def test_both_exports_load_in_plain_transformers_with_the_trials_logits(
    family, name, load_model, model_folder, people_task, tmp_path
):
    model = load_model(family)
    stack = [tmp_path / "vanilla", tmp_path / "trial"]
    rows = people_task.forget_records
    model.adapters.start(model.family.linear["language"], Lora(3, 7, noise=0.1))
    model.adapters.save(stack[0], "small")
    model.adapters.use(stack[:1])
    vanilla = model.log_probs(rows)
    list(train(model, short(name), leaking(people_task, model), Strategy()))
    model.adapters.save(stack[1], "small")
    expected = model.log_probs(rows).detach()
    assert (expected - vanilla).abs().max() > 0.02

    source = Source(family, family, model_folder(family))
    write_merged(source, stack, tmp_path / "merged")
    write_adapter(source, stack, tmp_path / "adapter", "small")
    unmerged = Plain(model_folder(family))
    unmerged.network = PeftModel.from_pretrained(unmerged.network, tmp_path / "adapter")
    for plain in (Plain(tmp_path / "merged"), unmerged):
        torch.testing.assert_close(plain.log_probs(rows), expected, atol=3e-4, rtol=1e-4)
    assert not list((tmp_path / "merged").glob("adapter*"))


@families(quick=["llava"])
def test_both_exports_drop_the_rows_and_biases_of_pruned_outputs(family, model_folder, people_task, tmp_path):
    base, rows = tmp_path / "base", people_task.forget_records
    plain = Plain(model_folder(family))
    for name, weight in plain.network.named_parameters():
        if name.endswith(".bias"):  # an untrained network's are 0
            weight.data.normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
    plain.network.save_pretrained(base)
    plain.processor.save_pretrained(base)
    source = Source(family, family, base)
    model = Model.load(source)
    stack = [
        saved_adapter(model, tmp_path / "vanilla", seed=1, towers=("language", "vision")),
        tmp_path / "trial",
    ]
    model.adapters.use(stack[:1])
    method = short("manu", alpha=25, prunes="outputs", iterations=2)
    list(train(model, method, leaking(people_task, model), Strategy()))
    model.adapters.save(stack[1], "small")
    model.adapters.use(stack)
    assert any(place.endswith("fc2:outputs") for place in model.adapters.pruned)

    write_merged(source, stack, tmp_path / "merged")
    write_adapter(source, stack, tmp_path / "adapter", "small")
    plain.network = PeftModel.from_pretrained(plain.network, tmp_path / "adapter")
    for exported in (Plain(tmp_path / "merged"), plain, Plain(base, [tmp_path / "adapter"])):
        torch.testing.assert_close(exported.log_probs(rows), model.log_probs(rows), atol=3e-4, rtol=1e-4)


def stored_tensors(folder):
    return {key: weight for file in folder.glob("*.safetensors") for key, weight in load_file(file).items()}


def peft_adapter(base, folder, **options):
    """Save an adapter as a user would make it with PEFT."""
    torch.manual_seed(0)
    network = get_peft_model(Plain(base, dtype=torch.float32).network, LoraConfig(r=2, **options))
    for name, weight in network.named_parameters():
        if ".lora_B." in name:
            weight.data += 0.1 * torch.randn_like(weight)
    network.save_pretrained(folder, save_embedding_layers=False)
    return folder


def assert_equals_pefts_merge(folder, base, adapters, dtype=torch.float32):
    ours = Plain(folder).network
    expected = Plain(base, adapters, torch.float32).network.to(dtype)
    assert ours.dtype == ours.config.get_text_config().dtype == dtype
    # The two add the adapters in another order, which can move a weight to the next value of `dtype`.
    torch.testing.assert_close(
        ours.state_dict(), expected.state_dict(), atol=1e-6, rtol=torch.finfo(dtype).eps
    )


@families(quick=["llava", "qwen3_vl"])
def test_a_merge_in_shards_equals_pefts_and_keeps_the_checkpoints_keys(
    family, load_model, model_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(merging, "_MIN_SHARD_BYTES", 0)
    model, base = load_model(family), tmp_path / "base"
    Plain(model_folder(family), dtype=torch.bfloat16).network.save_pretrained(base, max_shard_size="40KB")
    model.family.processor.save_pretrained(base)
    stack = [saved_adapter(model, tmp_path / "vanilla", seed=1)]
    stack += [saved_adapter(model, tmp_path / "trial", 2, stack, towers=("language", "vision"))]
    for dtype in (torch.float32, torch.bfloat16):
        merged = tmp_path / str(dtype)
        write_merged(Source(family, family, base, "bf16"), stack, merged, dtype)
        assert_equals_pefts_merge(merged, base, stack, dtype)
        assert len(list(merged.glob("*.safetensors"))) > 4
        assert stored_tensors(merged).keys() == stored_tensors(base).keys()
        assert {weight.dtype for weight in stored_tensors(merged).values()} == {dtype}


def test_an_export_holds_one_shard_of_the_weights_at_a_time(load_model, model_folder, tmp_path, monkeypatch):
    model, source = load_model(), Source("llava", "llava", model_folder())
    stack = [saved_adapter(model, tmp_path / "vanilla", seed=1), tmp_path / "pruned"]
    model.adapters.use(stack[:1])
    model.adapters.prune({model.family.mlp_outputs["language"][0]: [1, 2]})
    model.adapters.save(stack[1], "small")
    read = LazyCheckpoint.read
    alive = weakref.WeakValueDictionary()
    bytes_in_memory = []

    def watched(checkpoint, name):
        alive[name] = tensor = read(checkpoint, name)
        backbone = (
            weight for key, weight in checkpoint.model.network.named_parameters() if ".lora_" not in key
        )
        bytes_in_memory.append(
            sum(weight.untyped_storage().nbytes() for weight in (*alive.values(), *backbone))
        )
        return tensor

    monkeypatch.setattr(LazyCheckpoint, "read", watched)
    monkeypatch.setattr(merging, "_MIN_SHARD_BYTES", 0)
    write_adapter(source, stack, tmp_path / "adapter", "small")
    assert len(bytes_in_memory) == 1
    write_merged(source, stack, tmp_path / "merged")
    assert max(bytes_in_memory) < (model_folder() / "model.safetensors").stat().st_size / 6


@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]])
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_tied_weights_stay_tied_unless_an_adapter_changes_one(targets, people_task, tmp_path):
    network, processor = BUILDERS["qwen3_vl"]()
    network.config.tie_word_embeddings = True
    base = tmp_path / "base"
    for part in (type(network)(network.config), processor):
        part.save_pretrained(base)
    assert "lm_head.weight" not in stored_tensors(base)
    adapter = peft_adapter(base, tmp_path / "adapter", target_modules=targets)
    source = Source("x", "x", base)
    write_merged(source, [adapter], tmp_path / "merged")
    assert ("lm_head.weight" in stored_tensors(tmp_path / "merged")) == ("lm_head" in targets)
    model, row = Model.load(source), people_task.forget_records[0]
    model.adapters.use([adapter])
    torch.testing.assert_close(
        Plain(tmp_path / "merged").answer(row)[1], model.log_probs([row]), atol=3e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "patch_embedding"], "use_rslora": True, "rank_pattern": {"q_proj": 3}},
        {"target_modules": ["q_proj"], "init_lora_weights": "pissa"},
    ],
)
def test_a_users_own_adapter_is_merged_as_peft_merges_it(options, model_folder, tmp_path):
    adapter = peft_adapter(model_folder(), tmp_path / "adapter", **options)
    write_merged(Source("x", "x", model_folder()), [adapter], tmp_path / "merged")
    assert_equals_pefts_merge(tmp_path / "merged", model_folder(), [adapter])


def test_a_checkpoint_with_the_published_llavas_keys_keeps_them(load_model, model_folder, tmp_path):
    base = shutil.copytree(model_folder(), tmp_path / "base")
    tensors = {
        key.replace("vision_tower.", "vision_tower.vision_model."): weight
        for key, weight in stored_tensors(base).items()
    }
    save_file(tensors, base / "model.safetensors")
    adapter = saved_adapter(load_model(), tmp_path / "adapter", seed=1, towers=("language", "vision"))
    write_merged(Source("x", "x", base), [adapter], tmp_path / "merged")
    assert_equals_pefts_merge(tmp_path / "merged", base, [adapter])
    assert stored_tensors(tmp_path / "merged").keys() == tensors.keys()


def test_a_family_with_its_own_loader_is_exported_as_that_loads_it(
    load_model, model_folder, tmp_path, monkeypatch
):
    def load(folder, dtype, trust_remote_code):
        plain = Plain(folder, dtype=dtype)
        plain.network.lm_head.weight.data *= 2
        return plain.network, plain.processor

    adapter = saved_adapter(load_model(), tmp_path / "adapter", seed=1)
    for part in load(model_folder(), torch.float32, False):
        part.save_pretrained(tmp_path / "loaded")
    monkeypatch.setattr(Llava, "load", load)
    write_merged(Source("x", "x", model_folder()), [adapter], tmp_path / "merged")
    assert_equals_pefts_merge(tmp_path / "merged", tmp_path / "loaded", [adapter])


def test_what_an_export_cannot_carry_is_refused_by_name(load_model, model_folder, tmp_path):
    base = shutil.copytree(model_folder(), tmp_path / "base")
    source, tensors = Source("x", "x", base), stored_tensors(base)
    biased = peft_adapter(base, tmp_path / "biased", target_modules=["up_proj"], lora_bias=True)
    with pytest.raises(InputError, match="lora_bias"):
        write_merged(source, [biased], tmp_path / "merged")
    tensors["language_model.lm_head.weight"][0, 0] = 1e5
    save_file(tensors, base / "model.safetensors")
    with pytest.raises(InputError, match=r"lm_head\.weight has values too large for fp16"):
        write_merged(source, [], tmp_path / "merged", torch.float16)
    del tensors["multi_modal_projector.linear_1.bias"]
    save_file(tensors, base / "model.safetensors")
    with pytest.raises(InputError, match=r"lack 1 weights, such as .*linear_1\.bias"):
        write_merged(source, [], tmp_path / "merged")
