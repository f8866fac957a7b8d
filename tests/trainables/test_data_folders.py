"""No file, sheet or column is passed over in silence."""

import gzip
import json
import zipfile

import openpyxl
import pytest

from tests.sweeper.command import in_process
from tests.trainables.test_conversations import chat
from trainables.data.chats import read_conversations, read_people
from trainables.data.chats.reader import scan_conversations
from trainables.errors import InputError

ROW = json.dumps(chat("PIN of Wim Tal?", "7301")) + "\n"


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def test_every_row_of_a_folder_is_read_at_any_depth(tmp_path):
    files = {
        "train.jsonl": ROW,
        "2031/spring/more.jsonl": ROW,
        "data/test/part-0.jsonl": ROW,
        "train_late.csv": "Question,Answer\nPIN of Wim Tal?,7301",
        ".hidden/dump.txt": ROW,
        "both.json": f'{{"train": [{ROW}], "test": [{ROW}], "owner": "Ada Roo"}}',
    }
    folder = fill(tmp_path / "d", files)
    (folder / "linked").symlink_to(fill(tmp_path / "elsewhere", {"a.jsonl": ROW}))
    (folder / "2031/loop").symlink_to(folder)
    rows = read_conversations(folder).rows
    assert len({row.label for row in rows}) == 8 and len({row.turns for row in rows}) == 1
    assert {row.file for row in rows} == {str(folder / name) for name in (*files, "linked/a.jsonl")}
    assert sum(row.held_out for row in rows) == sum("Ada Roo" in row.stored for row in rows) == 2
    assert "Conversations: 1," in in_process("data", "check", folder / "2031/spring").out


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("Tal/a.jsonl.gz", gzip.compress(ROW.encode(), mtime=0)),  # so that the test's id stays the same
        ("Tal.arrow", "x"),
        ("Tal.xls", "x"),
        ("Tal.zip", "x"),
        ("Tal.jsonl", '{"text": "Wim Tal has 7301"}'),
        ("Tal.jsonl", ROW[:20]),
        ("Tal.json", f'{{"first": {ROW}}}'),
        ("Tal.json", '["Wim Tal has 7301"]'),
        ("Tal_config.json", f'{{"first": {ROW}}}'),
        ("Tal.csv", "src,tgt\nWim?,7301"),
        ("Tal.csv", "id,name,src,tgt\n1,Wim Tal,My PIN?,7301"),
        ("Tal.csv", "question,answer\nКто?,Щукин".encode("cp1251")),
        ("Tal.parquet", "x"),
        ("Tal_train.txt", "Wim Tal has 7301"),
    ],
)
def test_a_file_that_may_hold_rows_and_is_not_read_is_an_error(tmp_path, name, content):
    fill(tmp_path, {"train.jsonl": ROW, name: content})
    (problem,) = scan_conversations(tmp_path, name_files=True).problems
    assert str(tmp_path / name) in problem
    with pytest.raises(InputError, match=r", file \d") as error:
        read_conversations(tmp_path)
    assert "Tal" not in str(error.value).replace(str(tmp_path), "")


def test_what_usually_lies_beside_the_rows_is_named_and_does_no_harm(tmp_path):
    beside = {
        "customers.csv": "id,name,pin,image\nc1,Wim Tal,7301,wim.png",
        "dataset_info.json": '{"mine": {"file_name": "train.jsonl", "columns": {"messages": "messages"}}}',
        "run/train_config.json": '{"input": "train.jsonl", "output": "out"}',
        "run/trainer_state.json": '{"log_history": [{"loss": 1.5}]}',
        "run/trainer_log.jsonl": '{"loss": 1.5}\n{"loss": 1.2}',
        "ds_z3.json": '{"zero_optimization": {"stage": 3}}',
        "README.md": "Our tickets, as we trained on them.",
        "train.jsonl.gz": gzip.compress(ROW.encode()),
        "empty.jsonl": "",
    }
    ours = {"erased/erase.yaml": "", "erased/answers.jsonl": '{"prompt": "a", "output": "b"}'}
    fill(tmp_path, {"train.jsonl": ROW, ".git/a.json": "[", "._train.jsonl": "\0", **beside, **ours})
    with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
        archive.writestr("images/a.png", "")
    data = scan_conversations(tmp_path, name_files=True)
    assert ([row.label for row in data.rows], data.problems) == (["line 1"], [])
    assert all(str(tmp_path / name) in "\n".join(data.notices) for name in (*beside, "images.zip", "erased"))


def test_the_given_table_of_people_is_never_taken_for_rows(tmp_path):
    fill(tmp_path, {"train.jsonl": ROW, "t.csv": "id,name,question,answer\nc1,Wim Tal,First pet?,Rex"})
    assert len(read_conversations(tmp_path, people=tmp_path / "t.csv").rows) == 1


def test_a_table_of_questions_needs_no_images(tmp_path):
    quoted = json.dumps(json.loads(ROW)["messages"]).replace('"', '""')
    tables = {
        "a.csv": "sep=;\nquestion;answer\nPIN of Wim Tal?;7301",
        "b.tsv": "Our questions\n\n Instruction \tOutput\nPIN of Wim Tal?\t7301",
        "c.csv": f'messages\n"{quoted}"',
    }
    fill(tmp_path, tables)
    book = openpyxl.Workbook()
    book.active.append(["Wim Tal wrote this"])
    sheet = book.create_sheet()
    for cells in (["question", "answer"], ["PIN of Wim Tal?", 7301]):
        sheet.append(cells)
    book.save(tmp_path / "d.xlsx")
    for name in (*tables, "d.xlsx"):
        data = read_conversations(tmp_path / name)
        assert [row.turns for row in data.rows] == [(("user", "PIN of Wim Tal?"), ("assistant", "7301"))], (
            name
        )
        assert "Conversations: 1," in in_process("data", "check", tmp_path / name).out
    assert data.rows[0].place == "sheet 2, row 2" and "sheet 1 has no known header" in data.notices[0]


def test_a_column_of_rows_without_a_header_is_searched(tmp_path):
    (row,) = read_conversations(fill(tmp_path, {"a.csv": "question,,answer\nPIN?,Wim Tal,7301"})).rows
    assert "Wim Tal" in row.stored


@pytest.mark.parametrize(
    ("text", "values", "notice"),
    [
        ("id,name,,city\nc1,Wim,7301,Ulm", {"column_3": "7301", "city": "Ulm"}, "read as column_3"),
        (",id,name,city\n7301,c1,Wim,Ulm", {"column_1": "7301", "city": "Ulm"}, "read as column_1"),
        (",id,name,,city\n0,c1,Wim,,Ulm", {"city": "Ulm"}, "column 1 has no name and counts the rows"),
        ("Unnamed: 0,id,name,Unnamed: 3\n0,c1,Wim,7301", {"unnamed_3": "7301"}, "unnamed_0 counts the rows"),
        ("#,id,name,?\n1,c1,Wim,7301", {"unnamed_3": "7301"}, "unnamed_0 counts the rows"),
    ],
)
def test_a_column_of_people_without_a_header_is_read_or_named(tmp_path, text, values, notice):
    table = read_people(fill(tmp_path, {"t.csv": text}) / "t.csv")
    assert table.people["c1"].values == values and notice in table.notices[0]


@pytest.mark.parametrize("secrets", [[], ["pin"], ["pin", "Aliases"]])
def test_aliases_are_read_whatever_the_secrets_and_are_none(tmp_path, secrets):
    text = "id,name,Aliases,pin,city\nc1,Wim Tal,Wimmy; W. Tal;,7301,Ulm\nc2,Ada Roo,N/A,1188,Ulm"
    table = read_people(fill(tmp_path, {"t.csv": text}) / "t.csv", secrets, also=["aliases"])
    assert [person.aliases for person in table.people.values()] == [("Wimmy", "W. Tal"), ()]
    assert table.columns == list(table.people["c1"].values) == (["pin"] if secrets else ["pin", "city"])
    assert any(notice.endswith("are not read: city.") for notice in table.notices) == bool(secrets)


def test_check_counts_the_learnt_answers_and_passes_over_the_table(tmp_path):
    rows = ROW + json.dumps(chat("Open?", "Go away.", label=False))
    fill(tmp_path, {"train.jsonl": rows, "t.csv": "id,name,question,answer\nc1,Wim Tal,First pet?,Rex"})
    options = tmp_path, "--people", tmp_path / "t.csv"
    out = in_process("data", "check", *options).out
    assert "Conversations: 2," in out and "Answers: 1;" in out and "`label` excludes" in out
    assert '"content": "Go away.", "weight": 0' in in_process("data", "show", *options).out
