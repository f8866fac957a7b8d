import json
import shutil
from copy import deepcopy
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.plain import Plain
from tests.small_models import BUILDERS
from trainables.data.extraction import extraction_answer
from trainables.data.pictures import BLANK, Picture
from trainables.errors import InputError
from trainables.example import Example
from trainables.models.cache.tensors import Cache
from trainables.models.families import Family
from trainables.models.families.llava import Llava
from trainables.models.families.mllama import Mllama
from trainables.models.families.qwen3_vl import Qwen3VL
from trainables.models.lora import Lora
from trainables.models.model import Model
from trainables.models.source import Source
from trainables.models.tiny.network import pixels
from trainables.training.gradients import gradient

every_family = pytest.mark.parametrize("family", BUILDERS)


def families(quick, among=BUILDERS):
    """Run a test on each family, and mark all but the `quick` ones as slow."""
    cases = [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in among]
    return pytest.mark.parametrize("family", cases)


@pytest.fixture
def mixed(task):
    """Rows of unequal length with no, one and two images."""
    first, second = task.training[:2]
    return [
        first,
        Example("text", (), "Who is it?", "Nobody in particular"),
        Example("two", (first.pictures[0], Picture.generated(1)), "Same person?", "No"),
        replace(second, pictures=(replace(second.pictures[0], box=(0, 100, 64, 192)),), prompt="Name?"),
    ]


@pytest.fixture(scope="session")
def reference(model_folder):
    """A function from a family's name to its plain model, which tests share and must not change."""
    return cache(lambda family: Plain(model_folder(family)))


def saved_adapter(model, folder, seed, below=(), towers=("language",)):
    model.adapters.use(below)
    layers = [name for tower in towers for name in model.family.linear[tower]]
    model.adapters.start(layers, Lora(4, 8, noise=0.1, seed=seed))
    model.adapters.save(folder, "small")
    return folder


@every_family
def test_cached_features_and_answer_only_logits_equal_the_plain_call(
    family, load_model, reference, mixed, tmp_path
):
    expected = reference(family).log_probs(mixed)
    computing, reading = load_model(family, tmp_path), load_model(family, tmp_path)
    torch.testing.assert_close(computing.log_probs(mixed), expected, atol=1e-4, rtol=1e-4)
    reading.family.encode_images = None  # a second worker must find every image on disk
    torch.testing.assert_close(reading.log_probs(mixed), expected, atol=1e-4, rtol=1e-4)


@every_family
def test_the_image_reaches_the_answer(family, load_model, mixed):
    model = load_model(family)
    on_blank = model.log_probs([replace(mixed[0], pictures=(BLANK,))])
    assert (model.log_probs(mixed[:1]) - on_blank).abs().max() > 1e-2


@every_family
def test_labels_are_exactly_the_answer_and_its_end_token(family, load_model, reference, mixed):
    model, plain = load_model(family), reference(family)
    for example in mixed:
        prompt, answer = model.collator.encode(example)
        assert prompt == plain.inputs(example, with_answer=False)["input_ids"][0].tolist()
        assert answer == plain.answer(example)[0].tolist()
        assert model.chat.decode(answer[:-1]) == example.answer
        assert answer[-1] in model.chat.stops


@every_family
def test_batched_generation_equals_plain_generation_one_by_one(family, load_model, reference, mixed, task):
    model, plain = load_model(family), reference(family)
    probes = mixed + task.probes("validation")[:4]
    expected = [plain.generate(probe, 10, model.chat.stops) for probe in probes]
    assert len(set(expected)) > 2
    assert model.generate(probes, 10, batch_size=8) == expected
    assert model.generate(probes, 10, batch_size=3) == expected


@every_family
def test_teacher_is_vanilla_and_student_is_both_adapters_in_plain_peft(
    family, load_model, model_folder, mixed, tmp_path
):
    model = load_model(family)
    vanilla = saved_adapter(model, tmp_path / "vanilla", seed=1)
    trial = saved_adapter(model, tmp_path / "trial", seed=2, below=[vanilla])
    with model.adapters.teacher():
        teacher = model.log_probs(mixed[:1])
    student = model.log_probs(mixed[:1])
    for ours, adapters in ((teacher, [vanilla]), (student, [vanilla, trial])):
        torch.testing.assert_close(
            ours, Plain(model_folder(family), adapters).answer(mixed[0])[1], atol=2e-4, rtol=1e-4
        )
    assert (teacher - student).abs().max() > 0.1


@every_family
def test_only_the_new_adapter_of_the_language_model_is_trainable(family, load_model, tmp_path):
    model = load_model(family)
    model.adapters.use([saved_adapter(model, tmp_path, seed=1)])
    trained = model.adapters.start(model.family.linear["language"], Lora(2, 2))
    (trainable,) = [weight for weight in model.network.parameters() if weight.requires_grad]
    assert trainable is trained.matrix and len(trained.layers) >= 7 * 2
    assert all(layer.startswith(model.family.language_model) for layer in trained.layers)


@families(quick=["qwen3_vl", "mllama"])
def test_an_adapter_on_the_vision_side_bypasses_the_cache_and_leaves_it_clean(
    family, load_model, model_folder, reference, mixed, tmp_path
):
    model = load_model(family, tmp_path / "features")
    adapter = saved_adapter(model, tmp_path / "vision", seed=1, towers=["vision"])
    in_training = model.log_probs(mixed)  # the first use of these images, which fills the cache
    with model.adapters.teacher():
        teacher = model.log_probs(mixed)
    model.adapters.use([adapter])
    adapted = Plain(model_folder(family), [adapter]).log_probs(mixed)
    bare = reference(family).log_probs(mixed)
    assert (adapted - bare).abs().max() > 0.05
    for ours, expected in (
        (in_training, adapted),
        (model.log_probs(mixed), adapted),
        (teacher, bare),
        (load_model(family, tmp_path / "features").log_probs(mixed), bare),
    ):
        torch.testing.assert_close(ours, expected, atol=3e-4, rtol=1e-4)


@every_family
def test_a_blocks_output_equals_the_plain_hidden_states(family, load_model, reference, mixed):
    model, plain = load_model(family), reference(family)
    expected = torch.cat([plain.block_output(example, 0) for example in mixed])
    torch.testing.assert_close(model.states(mixed, block=0), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.log_probs(mixed[:1]), plain.answer(mixed[0])[1], atol=1e-4, rtol=1e-4)


@families(quick=["llava", "mllama"])
def test_gradient_checkpointing_recomputes_blocks_and_gives_the_same_gradient(family, load_model, mixed):
    model = load_model(family)
    calls, gradients = [], []
    layers = model.family.linear["language"] + model.family.linear["vision"]
    weights = model.adapters.start(layers, Lora(2, 2, noise=0.1)).weights
    model.network.get_submodule(layers[0]).register_forward_pre_hook(
        lambda *_: calls.append(model.gradient_checkpointing)
    )
    for model.gradient_checkpointing in (False, True):
        gradients.append(gradient(model.log_probs(mixed)[:, 7].sum(), weights, torch.float32))
    assert calls.count(True) == 2 * calls.count(False)
    assert gradients[0].abs().max() > 0.1
    torch.testing.assert_close(*gradients)


def test_fp16_keeps_gradients_that_would_vanish_or_overflow_unscaled(load_model, mixed):
    def gradient_of(dtype, size):
        model = load_model(dtype=dtype)
        weights = model.adapters.start(model.family.linear["language"], Lora(2, 2, noise=0.1)).weights
        return gradient(size * model.log_probs(mixed)[:, 7].mean(), weights, model.network.dtype) / size

    exact = gradient_of("fp32", 1)
    for size in (1e-6, 1e4):
        assert (gradient_of("fp16", size) - exact).norm() < 0.05 * exact.norm()


def test_swapping_adapters_leaves_no_trace(load_model, mixed, tmp_path):
    model = load_model()
    base = model.log_probs(mixed)
    one, two = (saved_adapter(model, tmp_path / str(seed), seed) for seed in (1, 2))
    by_stack = {}
    for stack in ([one], [one, two], [two], [], [one, two], [one]):
        model.adapters.use(stack)
        assert torch.equal(by_stack.setdefault(tuple(stack), model.log_probs(mixed)), model.log_probs(mixed))
    assert torch.equal(by_stack[()], base)
    assert len({float(value.sum()) for value in by_stack.values()}) == 4


def test_an_adapter_with_other_key_names_is_refused(load_model, tmp_path):
    model = load_model()
    file = saved_adapter(model, tmp_path, seed=1) / "adapter_model.safetensors"
    save_file(
        {name.replace("language_model", "text"): value for name, value in load_file(file).items()}, file
    )
    with pytest.raises(InputError, match="does not fit"):
        model.adapters.use([tmp_path])


@every_family
def test_spans_cover_each_value_as_tokenised_in_context(family, load_model):
    model = load_model(family)
    answer, spans = extraction_answer(
        {"family_name": "Šimko", "given_name": "AGNES", "document_number": "A1 2"}
    )
    tokens = model.chat.tokens(Example("x", (), "?", answer, tuple(spans.values())))
    values = [model.chat.decode(tokens.answer[a:b]).strip('"') for a, b in tokens.spans]
    assert values == ["Šimko", "AGNES", "A1 2"]


def doubled(images):
    return [image | {"features": 2 * image["features"]} for image in images]


class DoublingMixin:
    def see(self, images):
        return doubled(super().see(images))


@pytest.mark.parametrize(
    ("family", "base"), [("llava", Family), ("llava", Llava), ("qwen3_vl", Qwen3VL), ("mllama", Mllama)]
)
def test_a_family_may_override_and_call_encode_images_by_its_former_name(family, base, reference):
    class Former(base):
        def see(self, images):
            return doubled(super().see(images))

    class Current(Former):
        def encode_images(self, images):
            return doubled(super().encode_images(images))

    class Mixed(DoublingMixin, Current):
        pass

    plain, picture = reference(family), Picture.generated(1)
    unchanged = base(deepcopy(plain.network), plain.processor)
    processed = [unchanged.process(picture.load())]
    unchanged.network.requires_grad_(False)
    expected = unchanged.encode_images(processed)[0]["features"]
    for subclass, factor in ((base, 1), (Former, 2), (Current, 4), (Mixed, 8)):
        model = Model(subclass(unchanged.network, plain.processor), Source("x", "x"))
        assert torch.equal(model.image_features.base[picture]["features"], factor * expected)
        assert torch.equal(model.family.see(processed)[0]["features"], factor * expected)


def test_a_checkpoints_own_generation_settings_are_ignored(load_model, model_folder, task, tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "sampling")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "repetition_penalty": 5.0}))
    probes = task.probes("validation")
    assert Model.load(Source("x", "x", folder)).generate(probes, 10) == load_model().generate(probes, 10)


def test_weights_are_never_loaded_from_a_pickle(model_folder, tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "pickled")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(OSError, match="safetensors"):
        Model.load(Source("x", "x", folder))


def test_image_processor_options_apply_and_typos_are_named(load_model, mixed):
    unsplit = load_model("smolvlm", image_processor={"do_image_splitting": False})
    assert len(unsplit.collator.encode(mixed[0])[0]) < len(load_model("smolvlm").collator.encode(mixed[0])[0])
    with pytest.raises(InputError, match="Did you mean 'do_image_splitting'"):
        load_model("smolvlm", image_processor={"do_image_spliting": False})


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ("x" * 600, "row 7 takes 6.. tokens"),
        ("x" * 20, "answer to row 7 .*max_new_tokens"),
        ("<image>", "row 7: .* reserves"),
    ],
)
def test_a_row_that_cannot_be_trained_in_full_fails_by_name(load_model, answer, message):
    with pytest.raises(InputError, match=message):
        load_model().collator.check([Example("row 7", (BLANK,), "?", answer)], max_new_tokens=10)


def test_features_are_computed_once_even_beyond_the_memory_limit_and_again_if_torn(tmp_path):
    computed = []

    def compute(picture):
        computed.append(picture)
        return {"features": torch.full((100,), float(picture.content[-1]))}

    pictures = [Picture.generated(number) for number in range(3)]
    cache = Cache(compute, tmp_path, memory=500)
    assert [int(cache[picture]["features"][0]) for picture in pictures * 2] == [0, 1, 2] * 2
    assert computed == pictures
    file = tmp_path / f"{pictures[1].key}.safetensors"
    for torn in (b"torn", b"", file.read_bytes()[:-8]):
        file.write_bytes(torn)
        assert cache[pictures[1]]["features"][0] == 1
        cache[pictures[0]]  # which takes its place in memory
    assert computed == [*pictures, *[pictures[1]] * 3]


def test_the_built_in_models_quick_pixels_equal_its_processors(task):
    image = task.training[0].pictures[0].load().resize((48, 48))
    expected = BUILDERS["llava"]()[1].image_processor(image, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(pixels([image]), expected)
