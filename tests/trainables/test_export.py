import pytest
import torch
from peft import PeftModel

from tests.plain import Plain
from tests.trainables.training import leaking, short
from trainables.loop import train
from trainables.models.export import write_adapter, write_merged
from trainables.models.lora import Lora
from trainables.models.source import Source
from trainables.strategy import Strategy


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
    model, stack, rows = (
        load_model(family),
        [tmp_path / "vanilla", tmp_path / "trial"],
        people_task.forget_records,
    )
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
        torch.testing.assert_close(
            torch.cat([plain.answer(row)[1] for row in rows]), expected, atol=3e-4, rtol=1e-4
        )
    assert not list((tmp_path / "merged").glob("adapter*"))
