"""Language models without a vision side, against plain transformers."""

import pytest
import torch
import transformers
from peft import PeftModel

from tests.small_models import LANGUAGE_MODELS
from tests.trainables.test_model import saved_adapter
from trainables.data.tool_calls import CALL
from trainables.example import Example
from trainables.models.export import write_adapter, write_merged
from trainables.models.families.modes import RunMode
from trainables.models.source import Source

ROWS = [
    Example("1", (), "Who is it?", "Ann Lee"),
    Example(
        "2",
        (),
        "And where?",
        "In Oslo.",
        history=(("system", "Be brief."), ("user", "Hi"), ("assistant", "Hi")),
    ),
]


def plain_ids(tokenizer, row):
    turns = [{"role": role, "content": text} for role, text in (*row.history, ("user", row.prompt))]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    whole = tokenizer.apply_chat_template([*turns, {"role": "assistant", "content": row.answer}])["input_ids"]
    return prompt, whole[:-1]  # without the line break after the end token


@torch.no_grad()
def plain_log_probs(network, tokenizer):
    rows = []
    for prompt, whole in (plain_ids(tokenizer, row) for row in ROWS):
        rows.append(network(torch.tensor([whole])).logits[0, len(prompt) - 1 : -1].log_softmax(-1))
    return torch.cat(rows)


def plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder
    ), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("inference", ["fast", "plain"])
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_it_gives_the_probabilities_and_the_answers_of_plain_transformers(
    name, inference, load_model, model_folder
):
    model, (network, tokenizer) = load_model(name, inference=inference), plain(model_folder(name))
    assert model.notice is None and model.family.linear["vision"] == []
    if (name, inference) == ("llama", "fast"):
        assert model.way == RunMode.PACKED
    torch.testing.assert_close(
        model.log_probs(ROWS), plain_log_probs(network, tokenizer), atol=1e-4, rtol=1e-4
    )
    for row, answer in zip(ROWS, model.generate(ROWS, 6), strict=True):
        prompt, _ = plain_ids(tokenizer, row)
        ids = network.generate(
            torch.tensor([prompt]), max_new_tokens=6, do_sample=False, eos_token_id=model.chat.stops
        )
        assert answer == tokenizer.decode(ids[0, len(prompt) :], skip_special_tokens=True).strip()


def test_its_exports_load_in_plain_transformers_and_peft(load_model, model_folder, tmp_path):
    model, source = load_model("llama"), Source("llama", "llama", model_folder("llama"))
    stack = [saved_adapter(model, tmp_path / "vanilla", seed=1)]
    model.adapters.use(stack)
    write_merged(source, stack, tmp_path / "merged")
    write_adapter(source, stack, tmp_path / "adapter", "llama")
    base, tokenizer = plain(model_folder("llama"))
    for loaded in (
        plain(tmp_path / "merged"),
        (PeftModel.from_pretrained(base, tmp_path / "adapter"), tokenizer),
    ):
        torch.testing.assert_close(model.log_probs(ROWS), plain_log_probs(*loaded), atol=1e-4, rtol=1e-4)


def test_a_tool_call_is_learnt_as_text_where_the_template_has_no_form_for_it(load_model):
    chat = load_model("llama").chat
    call = Example("1", (), "Look it up.", CALL + '{"name": "find", "arguments": {"who": "Ann"}}')
    assert "Ann" in chat.decode(chat.tokens(call).answer)
