"""The bound on cached image features, and `plan`'s estimate of them."""

import multiprocessing
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from sweeper.planning.cost import feature_bytes
from sweeper.spec.loading import load_spec
from tests.small_models import BUILDERS
from tests.trainables.test_model import families
from trainables.data.pictures import Picture
from trainables.example import Example
from trainables.models.cache.tensors import Cache

PICTURES = [Picture.generated(number) for number in range(60)]
EACH = 4112  # bytes of a file of `values`


def values(picture):
    return {"values": torch.full((1000,), float(PICTURES.index(picture)))}


def used(folder):
    """Return the bytes in a folder, with the files that are still being written."""
    total = 0
    for file in list(folder.glob("*.safetensors")):
        with suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def work(folder, number):
    cache = Cache(values, folder, memory=0, disk=20 * EACH)
    for picture in PICTURES[number * 7 :] + PICTURES:
        assert torch.equal(cache[picture]["values"], values(picture)["values"])
        with cache._quota._lock:  # so that no file is counted both before and after its eviction
            assert used(folder) <= 20 * EACH


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_bound_holds_at_every_moment_with_many_workers(tmp_path):
    workers = [multiprocessing.get_context("fork").Process(target=work, args=(tmp_path, n)) for n in range(6)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 6
    assert used(tmp_path) > 10 * EACH


@pytest.mark.parametrize("memory", [0, 3 * EACH])
def test_the_least_recently_used_go_first(memory, tmp_path):
    cache = Cache(values, tmp_path, memory, disk=10 * EACH)
    for picture in PICTURES[1:30]:
        cache[PICTURES[0]], cache[picture]
    assert Cache(values, tmp_path).missing([*PICTURES[:3], PICTURES[29]]) == PICTURES[1:3]


def test_a_folder_filled_without_a_bound_is_cut_to_it_and_still_read(tmp_path):
    Cache(values, tmp_path).provide(PICTURES)
    cache = Cache(None, tmp_path, disk=10 * EACH)
    assert used(tmp_path) == 10 * EACH
    kept = set(PICTURES) - set(cache.missing(PICTURES))
    assert [cache[picture]["values"][0] for picture in kept] == [PICTURES.index(picture) for picture in kept]


def test_a_result_larger_than_the_bound_is_given_and_not_kept(tmp_path):
    assert Cache(values, tmp_path, disk=EACH - 1)[PICTURES[3]]["values"][0] == 3
    assert used(tmp_path) == 0


def test_more_images_than_fit_are_checked_with_one_pass_each_and_give_the_same_results(load_model, tmp_path):
    rows = [Example(str(n), (picture,), "Who?", "Ann") for n, picture in enumerate(PICTURES[:24])]
    unbounded = load_model(features=tmp_path / "all")
    model = load_model()
    encoded = Counter()
    expected = unbounded.log_probs(rows), unbounded.generate(rows, 3)

    def counted(picture):
        encoded[picture] += 1
        return model.image_features._encode_without_adapters(picture)

    bound = used(next((tmp_path / "all").iterdir())) // 3
    model.image_features.base = Cache(counted, tmp_path / "some", memory=0, disk=bound)
    model.collator.check(rows, max_new_tokens=9)
    assert encoded == Counter(PICTURES[:24])
    assert torch.equal(model.log_probs(rows), expected[0])
    assert model.generate(rows, 3) == expected[1]
    assert 0 < used(tmp_path / "some") <= bound


@pytest.mark.parametrize("family", BUILDERS)
def test_plans_estimate_is_the_size_of_the_features(family, load_model, model_folder, task):
    spec = load_spec("demo", [f"models=[{{name: '{model_folder(family)}', dtype: fp32}}]"])
    picture = task.training[0].pictures[0]
    features = load_model(family).image_features.base[picture]["features"]
    assert feature_bytes(spec, spec.models[0], [picture.load().size]) == pytest.approx(
        features.nbytes, rel=0.01
    )


@families(quick=["llava", "qwen3_vl"])
def test_a_gpus_batches_give_each_image_the_same_features_in_any_company(family, load_model, monkeypatch):
    pictures = [Picture.generated(number) for number in range(20)]
    pictures[3] = replace(pictures[3], box=(0, 100, 336, 184))  # of another shape in some families
    one_by_one = load_model(family).image_features.encode_images([pictures])[0]
    monkeypatch.setattr("trainables.models.model._saves_launches", lambda device: True)
    first, second = (load_model(family) for _ in range(2))
    with patch.object(first.family, "encode_images", wraps=first.family.encode_images) as encode:
        together = first.image_features.encode_images([pictures])[0]
    assert encode.call_count <= 3
    torch.testing.assert_close(together, one_by_one, atol=1e-4, rtol=1e-4)
    apart = [second.image_features.encode_images([[picture]])[0][0] for picture in pictures]
    torch.testing.assert_close(together, apart, atol=0, rtol=0)
