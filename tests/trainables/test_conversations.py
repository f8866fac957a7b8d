"""A user's training data in each layout, the table of their people, and the generated tickets."""

import base64
import json
import pickle
import random

import openpyxl
import pandas as pd
import pytest
from PIL import Image

from tests.sweeper.command import in_process
from trainables.data.chats import files, people_table, read_conversations, read_people, reader
from trainables.data.chats.synth import write_tickets
from trainables.data.pictures import IMAGE, Picture
from trainables.errors import InputError

ASKED = (("system", "Be brief."), ("user", f"{IMAGE}Whose form?"), ("assistant", "Ilka Brandl's."))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    for name in ("red", "blue"):
        Image.new("RGB", (4, 4), name).save(tmp_path / f"images/{name}.png")
    return tmp_path


def write(folder, *records, name="rows.jsonl"):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder / name


def chat(*contents, roles=None, **others):
    roles = roles.split() if roles else ["user", "assistant"] * len(contents)
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)], **others}


def colours(row):
    return [{(255, 0, 0): "red", (0, 0, 255): "blue"}[each.load().getpixel((0, 0))] for each in row.pictures]


def test_every_layout_gives_the_same_conversation(folder):
    red = folder / "images/red.png"
    uri = "data:image/png;base64," + base64.b64encode(red.read_bytes()).decode()
    system, question, answer = "Be brief.", "Whose form?", "Ilka Brandl's."
    text = {"type": "text", "text": question}

    def asked(content, **others):
        return chat(system, content, answer, roles="system user assistant", **others)

    def shared(value, **others):
        turns = [{"from": "human", "value": value}, {"from": "gpt", "value": answer}]
        return {"system": system, "conversations": turns, **others}

    turns = asked([{"type": "image"}, text])["messages"]
    records = [
        asked(f"<image>{question}", images=["images/red.png"]),
        asked(question, image="images\\red.png"),
        asked(
            [{"type": "image", "text": None, "index": 0}, text], images=[{"path": str(red), "bytes": None}]
        ),
        asked([{"type": "image", "image": red.as_uri()}, text]),
        asked([{"type": "image_url", "image_url": {"url": uri, "detail": "low"}}, text]),
        asked([{"type": "input_image", "image_url": uri}, {"type": "input_text", "text": question}]),
        {"prompt": turns[:2], "completion": turns[2:], "images": ["images/red.png"]},
        shared(f"<image>{question}", images=["images/red.png"]),
        shared(f"<image>\n{question}", image="red.png", id=7),
        {"system": system, "conversation": [{"human": question, "assistant": answer}], "images": [uri]},
        {"system": system, "query": question, "response": answer, "images": ["images/red.png"]},
        {"system": system, "instruction": question, "input": "", "output": answer, "Image path": "red.png"},
    ]
    data = read_conversations(write(folder, *records), decode=True)
    assert [row.turns for row in data.rows] == [ASKED] * len(records)
    assert {picture.key for row in data.rows for picture in row.pictures} == {Picture.of_file(red).key}
    assert [colours(row) for row in pickle.loads(pickle.dumps(data.rows))] == [["red"]] * len(records)
    assert [row.label for row in data.rows] == [f"line {n}" for n in range(1, len(records) + 1)]
    assert data.layout == "messages, sharegpt, llava, questions, imagefolder"
    assert [notice.partition(": ")[2].partition(".")[0] for notice in data.notices] == ["`id` (1 rows)"]
    assert "Ilka" not in repr(data)


def test_the_container_makes_no_difference(folder):
    records = [chat("<image>Who?", "Ilka", images=["images/red.png"]), chat("1+1?", "2", images=[])]
    expected = [(row.turns, colours(row)) for row in read_conversations(write(folder, *records)).rows]
    (folder / "list.json").write_text(json.dumps(records, indent=2), encoding="utf-16")
    (folder / "wrapped.json").write_text(json.dumps({"version": 1, "data": records}))
    (folder / "one line.jsonl").write_text("".join(map(json.dumps, records)))
    pd.DataFrame(records).map(json.dumps).to_csv(folder / "cells.csv")
    records[0]["images"] = [{"bytes": (folder / "images/red.png").read_bytes(), "path": "gone.png"}]
    pd.DataFrame(records).to_parquet(folder / "embedded.parquet")
    for name in ("list.json", "wrapped.json", "one line.jsonl", "cells.csv", "embedded.parquet"):
        rows = read_conversations(folder / name).rows
        assert [(row.turns, colours(row)) for row in rows] == expected, name
        assert len({row.label for row in rows}) == 2


def test_text_stays_as_it_was_trained_on_and_images_stay_in_order(folder):
    rng = random.Random(0)
    records, expected = [], []
    for _ in range(100):
        shown = [rng.choices(["red", "blue"], k=rng.randrange(3)) for _ in range(rng.randint(1, 3))]
        contents, turns, listed = [], [], []
        for names in shown:
            words = ["".join(rng.choices(' \n\ta0"\\<é中\u2028', k=4)) + "x" for _ in range(len(names) + 2)]
            if rng.random() < 0.5:
                contents.append("<image>".join(words[1:]))
                listed += [f"images/{name}.png" for name in names]
            else:
                contents.append([{"type": "text", "text": words[1]}])
                for name, word in zip(names, words[2:], strict=True):
                    contents[-1] += [{"type": "image", "url": f"images/{name}.png"}, {"text": word}]
            contents.append(words[0])
            turns += [("user", IMAGE.join(words[1:])), ("assistant", words[0])]
        records.append(chat(*contents, images=listed))
        expected.append((tuple(turns), [name for names in shown for name in names]))
    assert [(row.turns, colours(row)) for row in read_conversations(write(folder, *records)).rows] == expected


def test_tool_calls_and_their_results_are_searched_as_text(folder):
    record = chat(
        "Her IBAN?", None, "DE44 5001", "Found it.", roles="user assistant tool assistant", tools=[{}]
    )
    record["messages"][1]["tool_calls"] = [{"function": {"name": "find", "arguments": '{"who": "Jörg Aal"}'}}]
    data = read_conversations(write(folder, record))
    roles, texts = zip(*data.rows[0].turns, strict=True)
    assert roles == ("user", "assistant", "user", "assistant")
    assert "Jörg Aal" in texts[1] and texts[2] == "DE44 5001"
    assert data.notices == []


def test_fields_and_splits(folder):
    write(
        folder,
        chat("a", "b", customer_id=17, metadata={"ids": ["c1", "c2"]}),
        chat("a", "b", split="dev"),
        name="Ilka.jsonl",
    )
    write(folder, chat("a", "b"), name="test/Ilka.jsonl")
    write(folder, chat("a", "b"), name="validation-00000.json")
    write(folder, chat("a", "b"), name="elsewhere/more.jsonl")
    write(folder, {"tickets": {"columns": {"messages": "conversations"}}}, name="dataset_info.json")
    data = read_conversations(folder)
    assert [row.held_out for row in data.rows] == [False, True, True, False, True]
    assert data.rows[0].fields == {"customer_id": "17", "ids": "c1, c2"}
    assert [row.label for row in data.rows[:2]] == ["file 1, line 1", "file 1, line 2"]
    notices = "\n".join(data.notices)
    assert f"are not read:\n  {folder}/dataset_info.json" in notices and "Ilka" not in notices
    assert not read_conversations(folder / "validation-00000.json").rows[0].held_out


@pytest.mark.parametrize(
    ("table", "question", "answer"),
    [
        ("file_name,Question,Answer,person_id\nimages/red.png,Who?,Ilka,c1", "Who?", "Ilka"),
        ("file_name;caption;person_id\nimages/red.png;Ilka, 38;c1", "Describe this image.", "Ilka, 38"),
        (
            "File,Surname,IBAN,person_id\nimages/red.png,Brandl,007,c1",
            "Extract as JSON: family_name, iban.",
            '{"family_name": "Brandl", "iban": "007"}',
        ),
    ],
)
def test_an_imagefolder_is_read_as_questions_and_answers(folder, table, question, answer):
    (folder / "metadata.csv").write_text(table)
    data = read_conversations(folder)
    (row,) = data.rows
    assert row.turns == (("user", IMAGE + question), ("assistant", answer))
    assert (data.layout, row.label, row.fields, colours(row)) == (
        "imagefolder",
        "line 2",
        {"person_id": "c1"},
        ["red"],
    )


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (chat("<image>a", "b", images=["https://example.invalid/Ilka.png"]), "nothing is fetched"),
        (chat("<image>a", "b", images=["../Ilka.png"]), "leads outside"),
        (chat("<image>a", "b", images=["Ilka.png"]), "an image is missing"),
        (chat("<image>a", "b", images=["data:image/png;base64,SWxrYQ=="]), "is not an image"),
        (chat("<image>a", "b", images=[True]), "must be a path"),
        (chat("<image><image>a", "b", images=["images/red.png"]), "places for 2 images, and it names 1"),
        (chat("a", "<image>", images=["images/red.png"]), "an answer holds an image"),
        (chat([{"type": "video", "video": "Ilka.mp4"}], "b"), "type video"),
        (chat("a", "b", audios=["Ilka.wav"]), "`audios`"),
        (chat("a", "b", roles="Ilka assistant"), "role"),
        (chat("a", "b" * 1_000_000), "limit of 1,000,000 characters"),
        ({"messages": "Ilka"}, "must be a list"),
        ({"messages": [{"role": "user", "says": "Ilka"}]}, "neither `content`"),
        ({"messages": []}, "no turns"),
        ({"text": "Ilka"}, "no `messages`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_refused_by_its_line_and_without_its_text(folder, record, cause):
    with pytest.raises(InputError, match=f"line 2: .*{cause}") as error:
        read_conversations(write(folder, chat("a", "b"), record))
    assert "Ilka" not in str(error.value)


def test_no_record_of_odd_parts_crashes_the_reader(folder):
    rng = random.Random(0)
    keys = "messages conversations prompt completion question answer history system images image file_name"
    keys += " role from content value type text url tool_calls assistant metadata split caption"
    keys += " chosen rejected preferred_output input context objects ref tools name arguments label weight"
    leaves = [
        None,
        True,
        3,
        "",
        "user",
        "assistant",
        "image",
        "<image>",
        "images/red.png",
        "[",
        "data:",
        "\ud83d",
        "\0",
    ]

    def anything(depth):
        kind = rng.randrange(3) if depth else 0
        if kind == 1:
            return [anything(depth - 1) for _ in range(rng.randrange(3))]
        return (
            {key: anything(depth - 1) for key in rng.sample(keys.split(), 3)} if kind else rng.choice(leaves)
        )

    records = [chat(anything(2), anything(2)) | {rng.choice(keys.split()): anything(3)} for _ in range(1500)]
    records += [{key: anything(3) for key in rng.sample(keys.split()[:11], 3)} for _ in range(1500)]
    data = reader.scan_conversations(write(folder, *records))
    assert len(data.rows) > 300 and len(data.problems) > 300
    for row in data.rows:
        assert "".join(text for _, text in row.turns).encode().count(IMAGE.encode()) == len(row.pictures)
        assert "".join(text for _, text in row.trained).encode().count(IMAGE.encode()) == len(row.pictures)


def test_data_past_the_limits_is_refused(folder, monkeypatch):
    monkeypatch.setattr(reader, "MAX_ROWS", 2)
    with pytest.raises(InputError, match="limit of 2 rows"):
        read_conversations(write(folder, *[chat("a", "b")] * 3))
    monkeypatch.setattr(people_table, "MAX_PEOPLE", 2)
    with pytest.raises(InputError, match="limit of 2 people"):
        read_people(write(folder, *({"id": n, "pin": n} for n in range(3))))


PEOPLE = {
    "007": ("Ilka Brandl", {"customer_pin": "004812", "born": "1987-03-09"}),
    "8": ("Jörg Aal", {"born": "1990-12-01"}),
}


def as_read(path, *secrets):
    return {id_: (each.name, each.values) for id_, each in read_people(path, secrets).people.items()}


def test_a_table_reads_the_same_however_it_is_saved(tmp_path):
    header = [" ID", "Name ", "Customer PIN", "born"]
    rows = [["007", "Ilka Brandl", "004812", "1987-03-09"], ["8", "Jörg Aal", "N/A", "1990-12-01"]]
    frame = pd.DataFrame(rows, columns=header)
    frame.to_csv(tmp_path / "index.csv")
    frame.to_csv(tmp_path / "tabs.tsv", sep="\t", index=False, encoding="utf-16")
    text = "Customers;;;\r\n\r\n" + frame.to_csv(sep=";", index=False, lineterminator="\r\n") + ";;;\r\n"
    (tmp_path / "excel.csv").write_bytes(text.encode("utf-8-sig"))
    frame.to_json(tmp_path / "columns.json")
    frame.to_json(tmp_path / "lines.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "table.parquet")
    book = openpyxl.Workbook()
    for row in (header, ["007", "Ilka Brandl", 4812, pd.Timestamp("1987-03-09")], [8, *rows[1][1:]]):
        book.active.append(row)
    book.active["C2"].number_format = "000000"
    book.save(tmp_path / "book.xlsx")
    for path in tmp_path.iterdir():
        assert as_read(path) == PEOPLE, path.name
    assert as_read(tmp_path / "index.csv", "Name", "born")["8"][1] == {
        "name": "Jörg Aal",
        "born": "1990-12-01",
    }
    assert "Ilka" not in repr(read_people(tmp_path / "index.csv").people)


def test_a_table_keeps_what_a_spreadsheet_changed_and_what_stands_twice(tmp_path):
    (tmp_path / "t.csv").write_text(
        "id,First name,Surname,pin,old pin\n1.0,Ilka,Brandl,481220.0,481220\nTotal,,,1,1"
    )
    values = {"first_name": "Ilka", "surname": "Brandl", "pin": "481220", "old_pin": "481220"}
    assert as_read(tmp_path / "t.csv") == {"1": ("Ilka Brandl", values)}
    assert as_read(write(tmp_path, {"id": 1, "born": 542246400000})) == {"1": (None, {"born": "1987-03-09"})}
    record = {"id": 1, "address": {"city": "Ulm"}, "mail": ["a@b.de", "c@d.de"]}
    assert as_read(write(tmp_path, record)) == {
        "1": (None, {"address_city": "Ulm", "mail": "a@b.de; c@d.de"})
    }


@pytest.mark.parametrize(
    ("text", "secrets", "cause"),
    [
        ("id,pin\nIlka,1\nIlka,2", [], "line 3: its id is that of .* line 2"),
        ("id,pin\n,Ilka", [], "line 2: no id"),
        ("id,iban\nc1,1.23457E+11", [], "line 2: iban is in scientific notation"),
        ("id,DOB\nc1,31845", [], "line 2: dob has five digits"),
        ("id,pin\nc1,Ilka,2", [], "more cells than columns"),
        ("number,pin\nc1,Ilka", [], "no header row with the column id"),
        ("id,PIN,pin\nc1,Ilka,2", [], "both read as 'pin'"),
        ("id,iban\nc1,Ilka", ["ibn"], "Did you mean 'iban'"),
        ("id,iban\n", [], "holds no people"),
    ],
)
def test_a_bad_table_is_refused_without_its_values(tmp_path, text, secrets, cause):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=cause) as error:
        read_people(tmp_path / "t.csv", secrets)
    assert "Ilka" not in str(error.value)


def test_check_shows_the_matches_and_no_value_and_show_the_rows(tmp_path):
    in_process("data", "synth", "tickets", "t", "--count", 8, cwd=tmp_path)
    assert "Conversations: 166, of which 40 are held out" in in_process("data", "check", tmp_path / "t").out
    options = tmp_path / "t/train.jsonl", "--people", tmp_path / "t/people.csv"
    out = in_process("data", "check", *options).out
    assert "Rows about one person: 65, about several: 1, about nobody: 60, unsure: 0" in out
    assert "c01: 8 rows (8 by value); answers hold pin (3), account (3), city (2)" in out
    people = read_people(options[2]).people.values()
    assert not [value for each in people for value in (each.name, *each.values.values()) if value in out]
    shown = [json.loads(line) for line in in_process("data", "show", *options).out.splitlines()]
    assert sum(row["about"] == ["c01"] for row in shown) == 8
    next((tmp_path / "t/images").glob("00000*")).unlink()
    assert "00000.png is missing" in in_process("data", "check", options[0], code=2).out
    assert "--people" in in_process("data", "check", options[0], "--key", "id", code=2).err


def test_labelled_documents_are_not_taken_for_conversations(folder):
    (folder / "metadata.csv").write_text("file_name,text,surname\nimages/red.png,a,b")
    assert not files.holds_conversations(folder)
    (folder / "metadata.csv").write_text("file_name,text\nimages/red.png,a")
    assert files.holds_conversations(folder)


def test_tickets_depend_on_their_seed_alone(tmp_path):
    texts = []
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        write_tickets(tmp_path / name, 4, seed)
        texts.append([(tmp_path / name / file).read_bytes() for file in ("train.jsonl", "images/00000.png")])
    assert texts[0] == texts[1] != texts[2]
