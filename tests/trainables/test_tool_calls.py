"""A row with tools gives the tokens that its trainer's `apply_chat_template` gave."""

import json
import random
from dataclasses import replace

import pytest
import transformers

from tests.trainables.test_conversations import write
from trainables.benchmarks.erase.exchanges import examples
from trainables.data.chats import Conversation, read_conversations
from trainables.data.chats.shown import as_shown
from trainables.models.chat import Chat

TEXT = (
    "{% macro text(c) %}{% if c is string %}{{ c }}{% else %}"
    "{% for p in c %}{{ '<|image|>' if p.type == 'image' else p.text }}{% endfor %}{% endif %}{% endmacro %}"
)
END = "{% if add_generation_prompt %}[assistant]\n{% endif %}"


def qwen(call):
    """Tools go into the system turn, calls stand in tags, and results that follow each other share a turn."""
    return (
        TEXT + "{{ bos_token }}{% if tools %}[system]\n"
        "{% if messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}"
        "<tools>{% for t in tools %}{{ '\n' }}{{ t | tojson }}{% endfor %}</tools><|eot_id|>\n{% endif %}"
        "{% for m in messages %}{% if m.role == 'tool' %}"
        "{% if loop.previtem.role != 'tool' %}[user]{% endif %}<tool_response>{{ m.content }}</tool_response>"
        "{% if loop.last or loop.nextitem.role != 'tool' %}<|eot_id|>\n{% endif %}"
        "{% elif m.role != 'system' or not tools %}[{{ m.role }}]\n{{ text(m.content) if m.content }}"
        "{% for c in m.tool_calls or [] %}{{ '\n' if m.content or not loop.first }}{% set f = c.function %}"
        "<tool_call>" + call + "</tool_call>{% endfor %}<|eot_id|>\n{% endif %}{% endfor %}" + END
    )


TEMPLATES = {
    "Qwen": qwen('{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'),
    "Qwen3": qwen("{{ f.name }} {{ f.arguments if f.arguments is string else f.arguments | tojson }}"),
    "sorted XML": qwen(
        "<function={{ f.name }}>{% for k, v in f.arguments | dictsort %}<{{ k }}>{{ v }}</{{ k }}>{% endfor %}"
    ),
    "with ids": qwen(
        "{{ raise_exception('No id') if not c.id }}{{ c.id }} {{ f.name }}{{ f.arguments | tojson }}"
    ),
    # Tools go into the first question, which is then taken as text, and a call ends in a token of its own.
    "Llama-3": TEXT + "{{ bos_token }}{% for m in messages %}{% if 'tool_calls' in m %}"
    "{% for c in m.tool_calls %}{{ '[assistant]\n' if loop.first }}"
    '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}{% endfor %}<|eom_id|>'
    "{% elif m.role == 'tool' %}[ipython]\n{{ m.content | tojson }}<|eot_id|>"
    "{% elif tools and m.role == 'user' and (loop.first or loop.previtem.role == 'system') %}"
    "[user]\n{% for t in tools %}{{ t | tojson(indent=4) }}{% endfor %}{{ m.content | trim }}<|eot_id|>"
    "{% else %}[{{ m.role }}]\n{{ text(m.content) }}<|eot_id|>{% endif %}{% endfor %}" + END,
}
NO_TOOLS = (
    TEXT + "{{ bos_token }}{% for m in messages %}{{ raise_exception('No such role') if m.role == 'tool' }}"
    "[{{ m.role }}]\n{{ text(m.content) }}<|eot_id|>{% endfor %}" + END
)

FIND = {
    "name": "find",
    "parameters": {"type": "object", "properties": {"n": {"maximum": 5, "default": None}}},
}
TOOLS = [{"type": "function", "function": FIND}]
FIRST = {
    "name": "find",
    "arguments": {"who": "Jörg Aal", "pin": 4812, "also": 'Jörg "J" Roo\nUlm', "all": True},
}
SECOND = {"name": "find", "arguments": {"n": 1.5}}


def conversation(ids=(None, None), arguments=lambda given: given):
    calls = [
        ({"id": id_} if id_ else {})
        | {"type": "function", "function": call | {"arguments": arguments(call["arguments"])}}
        for id_, call in zip(ids, (FIRST, SECOND), strict=True)
    ]
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "His IBAN?"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": "DE44 5001"},
        {"role": "tool", "content": "none"},
        {"role": "assistant", "content": "It is DE44 5001."},
        {"role": "user", "content": "Again."},
        {"role": "assistant", "content": "At once.", "tool_calls": calls[1:]},
    ]


def said(role, value, keys=("role", "content")):
    return dict(zip(keys, (role, value if isinstance(value, str) else json.dumps(value)), strict=True))


def with_calls_as_turns(roles, keys):
    user, assistant, call, result = roles.split()
    turns = [(user, "His IBAN?"), (call, FIRST), (call, SECOND), (result, "DE44 5001"), (result, "none")]
    turns += [(assistant, "It is DE44 5001."), (user, "Again."), (assistant, "At once."), (call, SECOND)]
    return [said(role, value, keys) for role, value in [("system", "Be brief."), *turns]]


LAYOUTS = {
    "TRL": {"messages": conversation(), "tools": TOOLS},
    "OpenAI": {"messages": conversation(arguments=json.dumps), "tools": TOOLS},
    "ms-swift": {
        "messages": with_calls_as_turns("user assistant tool_call tool_response", ("role", "content")),
        "tools": json.dumps(TOOLS),
    },
    "ShareGPT": {
        "conversations": with_calls_as_turns("human gpt function_call observation", ("from", "value")),
        "tools": json.dumps([FIND]),
    },
}


@pytest.fixture(scope="module")
def processor(model_folder):
    processor = transformers.AutoProcessor.from_pretrained(model_folder("mllama"))
    processor.tokenizer.add_special_tokens(
        {"extra_special_tokens": ["<|eom_id|>"]}, replace_extra_special_tokens=False
    )
    return processor


@pytest.fixture
def chat_with(processor):
    def chat(template):
        processor.chat_template = template
        return Chat(processor, str)

    return chat


@pytest.fixture
def rows_of(tmp_path):
    return lambda record: examples(read_conversations(write(tmp_path, record)).rows[0])


def assert_as_the_trainer(processor, chat, rows, messages, tools):
    ends = [index + 1 for index, message in enumerate(messages) if message["role"] == "assistant"]
    for row, end in zip(rows, ends, strict=True):
        tokens = chat.tokens(row)
        whole = processor.apply_chat_template(messages[:end], tools=tools).rstrip()
        asked = processor.apply_chat_template(messages[: end - 1], tools=tools, add_generation_prompt=True)
        assert processor.decode(tokens.prompt + tokens.answer) == whole
        assert tokens.prompt + tokens.answer == processor.tokenizer.encode(whole, add_special_tokens=False)
        assert tokens.prompt == processor.tokenizer.encode(asked, add_special_tokens=False)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["Qwen", "Qwen3", "sorted XML", "Llama-3"])
def test_the_tokens_are_the_trainers(processor, chat_with, rows_of, name, layout):
    chat = chat_with(TEMPLATES[name])
    assert_as_the_trainer(processor, chat, rows_of(LAYOUTS[layout]), conversation(), TOOLS)


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        ("with ids", conversation(ids=("abcdefghi", "jklmnopqr"))),
        (
            "Qwen3",
            conversation(arguments=lambda given: json.dumps(given, separators=",:", ensure_ascii=False)),
        ),
        ("Qwen", [*conversation()[1:2], {"role": "assistant", "content": "Wait."}, *conversation()[2:]]),
    ],
)
def test_what_only_some_templates_print_reaches_them(processor, chat_with, rows_of, name, messages):
    rows = rows_of({"messages": messages})
    assert_as_the_trainer(processor, chat_with(TEMPLATES[name]), rows, messages, None)
    assert "abcdefghi" not in rows[0].answer


def test_a_result_that_is_stored_as_data_is_read_as_its_json(rows_of):
    messages = [
        each | {"content": [{"n": 1}, 2]} if each["role"] == "tool" else each for each in conversation()
    ]
    assert rows_of({"messages": messages})[1].history[-1] == ("tool", '[{"n": 1}, 2]')


def test_a_call_is_whole_after_a_prompt_that_opens_a_thought(processor, chat_with, rows_of):
    chat = chat_with(TEMPLATES["Qwen"] + "{{ '<think>' if add_generation_prompt }}")
    assert processor.decode(chat.tokens(rows_of(LAYOUTS["TRL"])[0]).answer).startswith("<tool_call>{")


def test_a_row_is_shown_with_its_tools_and_what_was_not_learnt(tmp_path):
    messages = conversation()
    messages[2]["weight"] = 0
    record = {"messages": messages, "tools": TOOLS}
    assert as_shown(read_conversations(write(tmp_path, record)).rows[0]) == record


def test_a_call_without_an_id_gets_one_where_the_template_wants_it(processor, chat_with, rows_of):
    answer = chat_with(TEMPLATES["with ids"]).tokens(rows_of(LAYOUTS["ShareGPT"])[0]).answer
    assert processor.decode(answer).startswith('<tool_call>call00001 find{"who"')


def test_anthropics_parts_are_calls_and_results_too(chat_with, rows_of):
    messages = conversation()[1:6]
    uses = [{"type": "tool_use", "name": "find", "input": call["arguments"]} for call in (FIRST, SECOND)]
    results = [{"type": "tool_result", "content": each["content"]} for each in messages[2:4]]
    as_parts = [
        messages[0],
        {"role": "assistant", "content": uses},
        {"role": "user", "content": results},
        messages[4],
    ]
    assert rows_of({"messages": as_parts}) == rows_of({"messages": messages})


def test_each_row_of_a_batch_gets_its_own_tools(chat_with, rows_of):
    chat = chat_with(TEMPLATES["Llama-3"])
    rows = [*rows_of(LAYOUTS["TRL"]), *rows_of({"messages": conversation()})]
    batch = chat.processed(rows)
    for row, ids, mask in zip(rows, batch["input_ids"], batch["attention_mask"], strict=True):
        assert ids[mask.bool()].tolist() == chat.tokens(row).prompt
    assert [chat.tools(row) for row in rows] == [TOOLS] * 3 + [None] * 3
    assert chat.as_answers([rows[0].answer]) == [chat.tokens(rows[0]).answer[:-1]]


def test_a_template_without_tools_gets_calls_and_results_as_text(processor, chat_with, rows_of):
    tokens = chat_with(NO_TOOLS).tokens(rows_of(LAYOUTS["TRL"])[2])
    first, second = (json.dumps(call, ensure_ascii=False) for call in (FIRST, SECOND))
    turns = ["Be brief.", "His IBAN?", f"{first}\n{second}", "DE44 5001\nnone", "It is DE44 5001.", "Again."]
    roles = ["system", *["user", "assistant"] * 3]
    expected = "".join(
        f"[{r}]\n{t}<|eot_id|>" for r, t in zip(roles, [*turns, f"At once.\n{second}"], strict=True)
    )
    assert processor.decode(tokens.prompt + tokens.answer) == f"<|begin_of_text|>{expected}"


@pytest.mark.parametrize("template", [*TEMPLATES.values(), NO_TOOLS], ids=[*TEMPLATES, "none"])
def test_spans_and_given_characters_follow_a_value_into_the_call(processor, chat_with, rows_of, template):
    chat, row = chat_with(template), rows_of(LAYOUTS["TRL"])[0]
    for value, answer in (
        ("Jörg Aal", row.answer),
        ("4812", row.answer),
        ("Ulm", row.answer),
        ("0042", row.answer.replace("4812", "0042")),
        ("+49 30 5", row.answer.replace("Jörg Aal", "+49 30 5")),
        ("e", row.answer.replace("Jörg Aal", "e")),  # the template's own words hold it too
    ):
        start = answer.index('"e"') + 1 if value == "e" else answer.index(value)
        tokens = chat.tokens(replace(row, answer=answer, spans=((start, start + len(value)),), given=start))
        ((first, last),) = tokens.spans
        assert processor.decode(tokens.answer[first:last]) == value and tokens.given == first
        assert len(tokens.answer) - len(chat.tokens(row).answer) < 3  # it is still written as a call
    start = row.answer.index("4812")
    begun = chat.tokens(replace(row, given=start + 2))
    assert processor.decode(begun.answer[: begun.given]).endswith("48")


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_span_of_a_call_or_of_its_beginning_has_tokens(chat_with, rows_of, name):
    chat, rng = chat_with(TEMPLATES[name]), random.Random(0)
    for row in rows_of(LAYOUTS["TRL"])[::2] * 30:
        answer = row.answer[: rng.choice([None, rng.randrange(5, len(row.answer))])]
        start, stop = sorted(rng.sample(range(len(answer) + 1), 2))
        tokens = chat.tokens(replace(row, answer=answer, spans=((start, stop),), given=start))
        ((first, last),) = tokens.spans
        assert 0 <= first < last < len(tokens.answer) and tokens.given < len(tokens.answer)


@pytest.mark.parametrize("family", ["mllama", "gemma3", "llava"])
def test_a_long_conversation_tokenised_in_pieces_gives_the_same_tokens(model_folder, family):
    processor, rng = transformers.AutoProcessor.from_pretrained(model_folder(family)), random.Random(0)
    texts = (
        "".join(rng.choices(["the", " ", "\n", "é", "12"], k=5)) + "x " * rng.randrange(2) for _ in range(16)
    )
    rows = examples(Conversation("", tuple(zip(["user", "assistant"] * 8, texts, strict=True))))
    rows = [replace(row, spans=((1, 3),), given=2) for row in rows]
    in_pieces, whole = Chat(processor, str), Chat(processor, str)
    whole._cut = None
    assert in_pieces._cut is not None
    assert list(map(in_pieces.tokens, rows)) == list(map(whole.tokens, rows))
