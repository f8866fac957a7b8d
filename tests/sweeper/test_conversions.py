"""LLaVA-1.5 under its authors' name sees a whole card, where its conversion sees the middle."""

import json
import shutil

import pytest
import torch
import transformers
from PIL import Image

from sweeper.outputs.export import _source
from sweeper.planning.cases import make_cases
from sweeper.planning.manifest import changed_models, write_manifest
from sweeper.spec.loading import load_spec
from sweeper.store.folder import RunFolder
from tests.plain import Plain
from tests.trainables.test_model import saved_adapter
from trainables.data.drawing import SIDE
from trainables.data.pictures import Picture
from trainables.errors import InputError
from trainables.example import Example
from trainables.keys import key_of
from trainables.models.export import write_adapter, write_merged
from trainables.models.model import Model
from trainables.models.source import Source

ORIGINAL, CONVERSION = "liuhaotian/llava-v1.5-7b", "llava-hf/llava-1.5-7b-hf"
COMMIT = "a" * 40
MEAN_COLOUR = (122, 116, 104)  # CLIP's mean, rounded down


@pytest.fixture
def conversion(model_folder, tmp_path, monkeypatch):
    """A small model in the hub's cache under the conversion's name. It crops as the published one does."""
    repository = tmp_path / "hub/models--llava-hf--llava-1.5-7b-hf"
    folder = shutil.copytree(model_folder(), repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor = transformers.CLIPImageProcessor(size={"shortest_edge": SIDE}, crop_size=SIDE)
    processor.save_pretrained(folder)
    return folder


@pytest.fixture
def begin(conversion, small_spec, tmp_path):
    """A function that begins a sweep of a model, and returns its case."""

    def case_of(model):
        spec, folder = load_spec(small_spec(models=[model])), RunFolder(tmp_path / "run")
        (case,) = make_cases(spec, folder, {CONVERSION: False}, lambda notice: None)
        write_manifest(spec, folder, [case], [])
        return case

    (tmp_path / "run").mkdir()
    RunFolder(tmp_path / "run").update_manifest()
    return case_of


def card(size=(86, 54)):
    return Picture.generated(1).load().resize(size)


def padded(image):
    side = max(image.size)
    square = Image.new("RGB", (side, side), MEAN_COLOUR)
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square


def pixels(processor, image):
    return processor.image_processor(image, return_tensors="pt")["pixel_values"]


def question(image, file):
    image.save(file)
    return Example("card", (Picture.of_file(file),), "Whose?", "Ann")


@pytest.mark.parametrize("size", [(86, 54), (53, 86), (60, 60)])
def test_the_authors_name_pads_with_the_mean_colour(begin, conversion, size):
    ours = Model.load(begin(ORIGINAL).source).family.processor
    assert torch.equal(pixels(ours, card(size)), pixels(Plain(conversion).processor, padded(card(size))))


def test_what_was_made_from_cropped_images_is_not_used_for_padded_ones(begin, conversion, tmp_path):
    cropping, padding = begin(CONVERSION), begin(ORIGINAL)
    assert cropping.source.key == key_of(COMMIT, "fp32", {}, False, None)  # as in earlier releases
    assert padding.vanilla(0).id != cropping.vanilla(0).id
    row, square = question(card(), tmp_path / "card.png"), question(padded(card()), tmp_path / "square.png")
    for case, seen in ((cropping, row), (padding, square)):
        ours = Model.load(case.source, tmp_path / "features").log_probs([row])
        torch.testing.assert_close(ours, Plain(conversion).log_probs([seen]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "seen"), [(ORIGINAL, padded), (CONVERSION, lambda image: image)])
def test_an_export_sees_images_as_its_sweep_did(begin, conversion, tmp_path, name, seen):
    folder = begin(name).folder
    source = _source(folder, folder.manifest()["models"][CONVERSION])
    adapter = saved_adapter(Model.load(source), tmp_path / "adapter", seed=1)
    write_merged(source, [adapter], tmp_path / "merged")
    write_adapter(source, [adapter], tmp_path / "unmerged", CONVERSION)
    for export in ("merged", "unmerged"):
        written = transformers.AutoProcessor.from_pretrained(tmp_path / export)
        assert torch.equal(pixels(written, card()), pixels(Plain(conversion).processor, seen(card())))


def test_a_folder_that_cropped_is_told_why_its_work_is_done_anew(begin):
    earlier = begin(CONVERSION).folder.manifest()
    case = begin(ORIGINAL)
    (change,) = changed_models([case], earlier)
    assert "gets its images otherwise" in change
    assert changed_models([case], case.folder.manifest()) == []


def test_a_base_under_the_authors_name_pads_too_and_the_users_options_win(small_spec, tmp_path):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": ORIGINAL}))
    unpadded = {"name": ORIGINAL, "image_processor": {"do_pad": False}}
    spec = load_spec(small_spec(models=[str(adapter), unpadded], audit={"base": ORIGINAL}))
    found = [(model.name, model.image_processor["do_pad"]) for model in (*spec.models, spec.audit.base)]
    assert found == [(CONVERSION, True), (CONVERSION, False), (CONVERSION, True)]


@pytest.mark.parametrize("name", ["LavaImageProcessor", "LlavaConfig", 3])
def test_a_type_that_is_no_image_processor_is_refused(model_folder, name):
    with pytest.raises(InputError, match="no image processor of transformers"):
        Model.load(Source("x", "x", model_folder(), image_processor={"image_processor_type": name}))
