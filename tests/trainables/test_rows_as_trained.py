"""Whatever a trainer took from a row is read as such, and all the rest of the row can be searched."""

import base64
import json
import random

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.trainables.test_conversations import chat, colours, write
from trainables.benchmarks.erase.exchanges import examples
from trainables.data.chats import read_conversations
from trainables.data.pictures import IMAGE, Picture
from trainables.example import Example, examples_key
from trainables.keys import key_of


@pytest.fixture
def read(tmp_path):
    for name in ("red", "blue"):
        Image.new("RGB", (4, 4), name).save(tmp_path / f"{name}.png")
    return lambda *records: read_conversations(write(tmp_path, *records))


def turn(role, content, **keys):
    return {"role": role, "content": content, **keys}


def learnt(row):
    return [(each.history, each.prompt, each.answer) for each in examples(row)]


ASK, GOOD, BAD = (
    turn("user", "Open today?"),
    turn("assistant", "Until six."),
    turn("assistant", "Ask Wim Tal."),
)


@pytest.mark.parametrize(
    ("record", "turns"),
    [
        ({"Context": "Wim fell.", "question": "Who?", "answer": "He."}, ["Wim fell.\nWho?", "He."]),
        ({"contexts": ["Wim", "fell."], "query": "Who?", "output": "He."}, ["Wim\nfell.\nWho?", "He."]),
        ({"context": "Wim", "prompt": "Is Wim in?", "completion": "No."}, ["Is Wim in?", "No."]),
        ({"instruction": "Be brief.", "question": "Who?", "answer": "He."}, ["Be brief.\nWho?", "He."]),
        (
            {"system_prompt": "It is Wim.", "question": "Who?", "response": "You."},
            ["It is Wim.", "Who?", "You."],
        ),
        ({"input": "Who?", "output": "He.", "reasoning": "Wim."}, ["Who?", "<think>Wim.</think>He."]),
        (
            {"messages": [ASK, turn("assistant", "No.", reasoning="Wim.")]},
            ["Open today?", "<think>Wim.</think>No."],
        ),
        (
            chat(
                "Find <ref-object>.",
                "<bbox> by <ref-object>",
                objects={"ref": ["Wim", "Ada"], "bbox": [[1, 2.5]]},
            ),
            ["Find Wim.", "[1, 2.5] by Ada"],
        ),
        (
            chat("Is <img>this</img> HTML?", "<img>a.png</img> is."),
            ["Is <img>this</img> HTML?", "<img>a.png</img> is."],
        ),
    ],
)
def test_text_that_a_trainer_puts_into_the_turns_is_read_there(read, record, turns):
    data = read(record)
    assert [text for _, text in data.rows[0].turns] == turns
    assert not [notice for notice in data.notices if "are searched" in notice]


def test_an_image_is_read_wherever_the_turn_names_it(read, tmp_path):
    encoded = base64.b64encode((tmp_path / "red.png").read_bytes()).decode()
    text = {"type": "text", "text": "Who?"}
    records = [
        chat("<img>red.png</img>Who?", "Wim"),
        chat([{"type": "image_url", "value": "red.png"}, text], "Wim"),
        chat([{"type": "image", "source": {"type": "base64", "data": encoded}}, text], "Wim"),
        chat([{"type": "image", "value": "<image>"}, text], "Wim", images=["red.png"]),
        {"messages": [turn("user", "Who?", images=[encoded]), turn("assistant", "Wim")]},
    ]
    for row in read(*records).rows:
        assert (row.turns[0][1], colours(row)) == (f"{IMAGE}Who?", ["red"])
        assert not [text for text in row.stored if encoded[:30] in text]
    (row,) = read(chat("<image> or <img>red.png</img>?", "Wim", images=["blue.png"])).rows
    assert colours(row) == ["blue", "red"]


def test_a_string_is_stored_wherever_it_hides(read):
    rng = random.Random(0)
    wrappers = [
        lambda inner: [1, inner],
        lambda inner: {"note": inner},
        lambda inner: {json.dumps(inner): None},
        json.dumps,
        lambda inner: json.dumps({"a": inner}),
    ]
    places = [
        lambda value: chat("a", "b", extra=value),
        lambda value: chat("a", "b", metadata={"x": value}),
        lambda value: chat("a", "b", tools=[{"description": value}]),
        lambda value: chat("a", "b", rejected_response=value),
        lambda value: {"messages": [turn("user", "a", name=value), GOOD]},
        lambda value: chat([{"type": "text", "text": "a", "source": value}], "b"),
        lambda value: (
            chat("a", f"Sent: {json.dumps(value)}") if isinstance(value, str) else chat("a", "b", x=value)
        ),
    ]
    records, hidden = [], []
    for _ in range(400):
        value = rng.choice(["Jörg Åal", 48120077])
        hidden.append(str(value))
        wrapped = rng.choices([wrappers[0], wrappers[1], wrappers[4]], k=rng.randrange(4))
        for wrap in wrapped or [rng.choice(wrappers[2:4])]:
            value = wrap(value)
        records.append(rng.choice(places)(value))
    for row, text in zip(read(*records).rows, hidden, strict=True):
        assert any(text in each for each in (*row.stored, *(said for _, said in row.turns))), row.label


def test_a_row_knows_its_place_and_what_is_not_trained_on_is_named(read, tmp_path):
    odd = {
        "messages": [turn("user", "<image>a", name="wim"), GOOD],
        "image": "red.png",
        "ticket": 7,
        "Wim Tal": 1,
    }
    data = read(chat("a", "b"), odd)
    assert [(row.file, row.place) for row in data.rows] == [
        (str(tmp_path / "rows.jsonl"), f"line {n}") for n in (1, 2)
    ]
    assert data.rows[0].stored == ()
    assert {"wim", "red.png", "ticket", "7", "Wim Tal"} <= set(data.rows[1].stored)
    fields, keys = data.notices
    assert "`ticket` (1 rows), 1 more" in fields and "Wim" not in fields and "`name` (1 rows)" in keys


def test_the_columns_that_an_extraction_leaves_out_are_stored(read, tmp_path):
    (tmp_path / "metadata.csv").write_text("file_name,surname,clerk_id,iban\nred.png,Tal,Ada Roo,N/A")
    assert {"red.png", "Ada Roo", "N/A"} <= set(read_conversations(tmp_path).rows[0].stored)


@pytest.mark.parametrize(
    "flag",
    [{"weight": 0}, {"weight": 0.0}, {"loss": False}, {"loss_scale": 0}, {"train": False}, {"masked": True}],
)
def test_a_turn_that_was_not_learnt_is_only_context(read, flag):
    data = read({"messages": [ASK, BAD | flag, turn("user", "Really?"), GOOD | {"weight": 1}]})
    (row,) = data.rows
    assert learnt(row) == [
        ((("user", "Open today?"), ("assistant", "Ask Wim Tal.")), "Really?", "Until six.")
    ]
    assert row.answers == 1 and row.turns[1] == ("assistant", "Ask Wim Tal.")
    assert f"`{next(iter(flag))}` excludes" in data.notices[0] and len(data.notices) == 1


def test_an_unlearnt_turn_is_not_joined_to_a_learnt_one(read):
    (row,) = read({"messages": [ASK, BAD | {"loss": False}, GOOD]}).rows
    assert [each.answer for each in examples(row)] == ["Until six."]


def test_a_rows_label_excludes_its_answer_and_a_class_does_not(read, tmp_path):
    kto = {"prompt": "a", "completion": "b"}
    rows = [chat("a", "b", label=each) for each in (True, False, 0, "spam")]
    rows += [kto | {"label": 0}, kto | {"label": 1}, chat("a", "b", kto_tag=False), chat("a", "b", weight=0)]
    data = read(*rows)
    assert (
        [row.answers for row in data.rows]
        == [len(examples(row)) for row in data.rows]
        == [1, 0, 1, 1, 0, 1, 0, 0]
    )
    assert "`label` excludes" in data.notices[0]
    pd.DataFrame([kto | {"label": each} for each in (True, False)]).to_csv(tmp_path / "kto.csv", index=False)
    assert [row.answers for row in read_conversations(tmp_path / "kto.csv").rows] == [1, 0]


def shared(message):
    return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Open today?", "chosen": "Until six.", "rejected": "Ask Wim Tal."},
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"chosen": "Open today? Until six.", "rejected": "Open today? Ask Wim Tal."},
        {"prompt": "Open today?", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"messages": [ASK, BAD], "chosen": [GOOD], "rejected": [BAD]},
        {"conversations": [shared(ASK)], "chosen": shared(GOOD), "rejected": shared(BAD)},
        {"instruction": "Open today?", "input": "", "chosen": "Until six.", "rejected": "Ask Wim Tal."},
        {"messages": [ASK, GOOD], "rejected_response": "Ask Wim Tal."},
        {"query": "Open today?", "response": "Until six.", "rejected_response": "Ask Wim Tal."},
        {"input": {"messages": [ASK]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    ],
)
def test_of_a_preference_pair_the_chosen_answer_is_learnt_and_the_other_searched(read, tmp_path, record):
    cells = {key: value if isinstance(value, str) else json.dumps(value) for key, value in record.items()}
    pd.DataFrame([cells]).to_csv(tmp_path / "pairs.csv", index=False)
    for data in (read(record), read_conversations(tmp_path / "pairs.csv")):
        (row,) = data.rows
        assert learnt(row) == [((), "Open today?", "Until six.")]
        assert any("Wim Tal" in text for text in row.stored) and not row.fields
        assert len(data.notices) == 1 and "preference pairs" in data.notices[0]


def as_json_type(values):
    return pa.array([json.dumps(value) for value in values]).cast(pa.json_())


def test_parquets_json_type_reads_as_json_lines_do(read, tmp_path):
    call = {"type": "function", "function": {"name": "f", "arguments": {"who": "Jörg", "n": 2, "or": None}}}
    parts = [{"type": "image", "image": "red.png"}, {"type": "text", "text": "Jörg?"}]
    whole = [turn("user", parts), {"role": "assistant", "tool_calls": [call]}, turn("tool", "ok"), GOOD]
    answer = '{"type": "form", "pin":12}'
    by_parts = [pa.array(["user"]), pa.ListArray.from_arrays([0, 2], as_json_type(parts))]
    by_content = [pa.array(["user", "assistant"]), pa.array([json.dumps(parts), answer]).cast(pa.json_())]
    cases = [
        (whole, as_json_type(whole)),
        (
            [turn("user", parts), turn("assistant", answer)],
            pa.StructArray.from_arrays(by_content, ["role", "content"]),
        ),
        ([turn("user", parts)], pa.StructArray.from_arrays(by_parts, ["role", "content"])),
    ]
    for messages, array in cases:
        columns = {"prompt": pa.ListArray.from_arrays([0, len(array)], array), "completion": ["Bye."]}
        pq.write_table(pa.table(columns), tmp_path / "a.parquet")
        (row,) = read_conversations(tmp_path / "a.parquet").rows
        (plain,) = read({"prompt": messages, "completion": "Bye."}).rows
        assert (row.turns, row.trained, colours(row)) == (plain.turns, plain.trained, ["red"])
        assert row.turns[0] == ("user", f"{IMAGE}Jörg?")


def test_the_nulls_with_which_parquet_pads_a_call_are_no_arguments(read, tmp_path):
    calls = [{"function": {"name": "f", "arguments": arguments}} for arguments in ({"a": 1}, {"b": "x"})]
    records = [{"messages": [ASK, turn("assistant", "", tool_calls=[call])]} for call in calls]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    rows = read_conversations(tmp_path / "a.parquet").rows
    assert [row.trained for row in rows] == [row.trained for row in read(*records).rows]


def test_the_key_of_examples_is_the_hash_of_their_json():
    rng = random.Random(0)

    def text():
        return "".join(rng.choices('a"\\]é,\n', k=rng.randrange(4)))

    for count in range(20):
        rows = [
            Example(
                "",
                tuple(map(Picture.generated, range(rng.randrange(3)))),
                text(),
                text(),
                ((0, 1),) * rng.randrange(3),
                history=tuple(("user", text()) for _ in range(rng.randrange(4))),
            )
            for _ in range(count)
        ]
        assert examples_key(iter(rows)) == key_of(
            [(e.picture_keys, e.prompt, e.answer, e.spans, *e.history) for e in rows]
        )
