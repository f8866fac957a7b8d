"""What the check of an export computes equals the plain computation, in every family."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.plain import Plain
from tests.small_models import BUILDERS, GENERAL
from tests.trainables.test_inputs import image_tokens, uncapped  # noqa: F401
from tests.trainables.test_model import families, saved_adapter
from trainables.models.export import write_adapter, write_merged
from trainables.models.source import Source
from trainables.replay import CannotAskError, Written


@families(quick=["qwen3_vl", "mllama"], among=BUILDERS | GENERAL)
@pytest.mark.parametrize("merged", [True, False])
def test_the_files_and_the_trial_give_plain_likelihoods_and_the_same_samples(
    family, merged, load_model, model_folder, people_task, tmp_path
):
    model, source = load_model(family), Source(family, family, model_folder(family))
    stack = (saved_adapter(model, tmp_path / "adapter", seed=1),)
    if merged:
        write_merged(source, stack, tmp_path / "out")
    else:
        write_adapter(source, stack, tmp_path / "out", "base")
    written = Written(source, tmp_path / "out", merged, "fp32", stack)
    row = replace(people_task.forget_records[0], answer="It is 4821.", spans=((6, 10),))
    ids, log_probs = Plain(model_folder(family), stack).answer(row)
    ((start, stop),) = model.chat.tokens(row).spans
    expected = pytest.approx(log_probs.gather(1, ids[:, None])[start:stop].sum().item(), abs=1e-3)

    replay = written.replay(people_task, may_use_gpu=False)
    replay._limit = 1
    samples, begun = replay.samples(row, seed=0), replace(row, given=5)
    assert replay.log_probability(row) == expected
    assert [replay.answer(begun)] == model.generate([begun], 1)
    assert len(set(samples)) > 8
    assert samples != replay.samples(row, seed=1)
    replay.become_trial(written)
    assert replay.log_probability(row) == expected
    assert replay.samples(row, seed=0) == samples


def test_files_without_the_cap_on_images_are_asked_without_it(uncapped, people_task, tmp_path):  # noqa: F811
    source = Source("x", "x", uncapped[0])
    write_merged(source, [], tmp_path, capped=False)
    replay = Written(source, tmp_path, True, "fp32", ()).replay(people_task)
    assert image_tokens(replay._chat._processor) == 2000


def test_a_model_that_overflows_does_not_pass_for_one_that_has_forgotten(model_folder, people_task, tmp_path):
    source, row = Source("x", "x", model_folder()), replace(people_task.forget_records[0], spans=((0, 2),))
    write_merged(source, [], tmp_path, torch.float16)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["language_model.lm_head.weight"] = tensors["language_model.lm_head.weight"].sign() * 6e4
    save_file(tensors, tmp_path / "model.safetensors")
    replay = Written(source, tmp_path, True, "fp16", ()).replay(people_task)
    for ask in (replay.answer, replay.log_probability):
        with pytest.raises(CannotAskError, match="not finite"):
            ask(row)
