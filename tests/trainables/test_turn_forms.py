"""Each turn reaches the model as its text, in templates that treat turns as the published ones do."""

import shutil
from dataclasses import replace

import pytest
import torch
import transformers

from trainables.data.pictures import IMAGE, Picture
from trainables.errors import InputError
from trainables.example import Example
from trainables.models.chat import Chat
from trainables.models.model import Model
from trainables.models.source import Source
from trainables.models.turn_forms import TurnForms

# Ways to print the content of the turn `m`.
PARTS = "{% for p in m.content %}{{ '<|image|>' if p.type == 'image' else p.text }}{% endfor %}"
EITHER = "{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}"
FIRST_PART = "{{ m.content[0].text }}"
TRIMMED = "{{ m.content | trim }}"
ADDED = "{{ m.content + eos_token[:0] }}"
AS_JSON = "{{ m.content if m.content is string else m.content | tojson }}"
REFUSAL = "{{ raise_exception('No system turn') }}"
NO_IMAGES = (
    "{% for n in messages %}{% for p in n.content if p.type == 'image' %}"
    + REFUSAL
    + "{% endfor %}{% endfor %}"
)


def template(system, assistant, user=PARTS):
    turns = {
        "system": f"S:{system}|" if system else "",
        "user": f"U:{user}|",
        "assistant": f"A:{assistant}<|eot_id|>",
    }
    cases = "".join(
        "{% if m.role == '" + role + "' %}" + text + "{% endif %}" for role, text in turns.items()
    )
    return (
        "{{ bos_token }}{% for m in messages %}" + cases + "{% endfor %}{{ 'A:' if add_generation_prompt }}"
    )


TEMPLATES = {
    "Llama-3.2-Vision": template(TRIMMED, EITHER, EITHER),
    "its first release": template(NO_IMAGES + TRIMMED, EITHER, EITHER),
    "LLaVA-1.5, SmolVLM and Idefics2": template(PARTS, PARTS),
    "Qwen3-VL": template(EITHER, EITHER, EITHER),
    "only the first part": template(FIRST_PART, FIRST_PART),
    "adds to strings": template(ADDED, ADDED),
    "prints the answer's list": template(PARTS, TRIMMED),
    "prints JSON": template(AS_JSON, PARTS),
    "refuses": template(REFUSAL, PARTS),
    "drops": template("", PARTS),
}
SYSTEM = 'Don\'t say "no".\nBe brief.'
HISTORY = ("system", SYSTEM), ("user", "Who?"), ("assistant", "Ann")
ROW = Example("row", (), "And?", "Bob", history=HISTORY)
PICTURED = replace(ROW, pictures=(Picture.generated(1),))


@pytest.fixture
def processor_with(model_folder):
    return lambda text: transformers.AutoProcessor.from_pretrained(model_folder("mllama"), chat_template=text)


@pytest.fixture
def source_with(model_folder, tmp_path):
    def source(name, **options):
        folder = shutil.copytree(model_folder("mllama"), tmp_path / "model", dirs_exist_ok=True)
        (folder / "chat_template.jinja").write_text(TEMPLATES[name])
        return Source("x", "x", folder, **options)

    return source


@pytest.mark.parametrize("row", [ROW, PICTURED], ids=["text", "image"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_every_turn_is_printed_as_its_text(processor_with, name, row):
    processor = processor_with(TEMPLATES[name])
    chat, decode = Chat(processor, str), processor.tokenizer.decode
    is_folded = name in ("refuses", "drops") or (name == "its first release" and row.pictures)
    opening = f"U:{SYSTEM}\n\n" if is_folded else f"S:{SYSTEM}|U:"
    expected = f"<|begin_of_text|>{opening}Who?|A:Ann<|eot_id|>U:{'<|image|>' * len(row.pictures)}And?|A:"
    assert decode(chat.tokens(row).prompt) == expected
    assert decode(chat.processed([row])["input_ids"][0]) == expected
    assert decode(chat.tokens(row).answer) == "Bob<|eot_id|>"
    assert (
        TurnForms.of_template(TEMPLATES[name]) == chat._forms
    )  # the keys go by the one, the prompts by the other


@pytest.mark.parametrize("inference", ["fast", "plain"])
def test_llama_predicts_as_in_transformers_with_its_system_turn_as_a_string(source_with, inference):
    source = source_with("Llama-3.2-Vision", inference=inference)
    row = replace(PICTURED, history=HISTORY[:1])
    network, processor = source.load(torch.float32)
    question = [{"type": "image"}, {"type": "text", "text": "And?"}]
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(row.pictures[0].load(), text, add_special_tokens=False, return_tensors="pt")
    expected = network(**inputs).logits[0, -1].log_softmax(-1)
    torch.testing.assert_close(Model.load(source).log_probs([row])[0], expected, atol=1e-4, rtol=1e-4)


def test_an_image_is_not_lost_in_a_turn_that_is_taken_as_text(processor_with):
    processor = processor_with(TEMPLATES["adds to strings"])
    chat = Chat(processor, str)
    in_system = replace(PICTURED, history=(("system", f"See {IMAGE}"),))
    assert processor.decode(chat.tokens(in_system).prompt).endswith("|>U:See <|image|>\n\nAnd?|A:")
    with pytest.raises(InputError, match=r"row: .* no place for an image"):
        chat.tokens(replace(PICTURED, history=(("user", "Who?"), ("assistant", IMAGE))))


def test_a_template_for_text_alone_is_refused(processor_with):
    with pytest.raises(InputError, match="cannot place images"):
        Chat(processor_with(template(TRIMMED, TRIMMED, TRIMMED)), str)


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_the_keys_of_prompts_that_were_wrong_have_changed(source_with, people_task, name):
    source = source_with(name)
    with_system = replace(people_task, training=[*people_task.training, ROW])
    always = ["adds to strings", "prints the answer's list"]
    by_system = ["Llama-3.2-Vision", "its first release", "prints JSON", "drops"]
    assert (source.for_task(people_task).key != source.key) == (name in always)
    assert (source.for_task(with_system).key != source.key) == (name in always + by_system)


def test_the_key_goes_by_the_template_beside_an_adapter(source_with, people_task, tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/chat_template.jinja").write_text(TEMPLATES["Llama-3.2-Vision"])
    source = source_with("Qwen3-VL").with_processor_of(tmp_path / "adapter")
    assert source.for_task(replace(people_task, retain=[ROW])).key != source.key
