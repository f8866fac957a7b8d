"""The ledger tells nothing without its key, and with it recognises earlier people."""

import json
import pickle
import re
import stat
from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeper.erasing.options import Options
from sweeper.erasing.request import read_request
from tests.erase.folders import contents, flags
from tests.sweeper.command import in_process
from trainables.benchmarks.erase.earlier import restore_earlier
from trainables.benchmarks.erase.hashed_values import WORD, Search, hash_of, opening_of
from trainables.benchmarks.erase.ledger import Ledger, Request
from trainables.benchmarks.erase.ledger_key import KEY_VARIABLE, first_key, key_path
from trainables.data.chats import Conversation, PeopleTable, Person
from trainables.errors import InputError


def ledger_of(cells, rows=(), aliases=()):
    ledger = Ledger()
    hashes = {"c1": ledger.hashes_of(cells, cells, cells, rows, aliases)}
    ledger.requests.append(
        Request(number=1, date="2026-01-01", people=["c1"], status="erased", hashes=hashes)
    )
    return ledger


def said(text, **entries):
    return Conversation("line 1", (("user", text),), **entries)


def key_of_folder(folder):
    return key_path(json.loads((folder / "ledger.json").read_text())["key_file"])


def test_the_files_of_two_people_differ_only_in_encrypted_text_of_one_length(tmp_path):
    key = first_key(None, tmp_path)
    short = ledger_of({"name": "Al Wu", "pin": "4812"})
    long = ledger_of(
        {"name": "Maria del Carmen Etxeberria", "phone": "+43 664 1234567"}, [said("Hi")], ["Mari"]
    )
    stored = [json.loads(each.model_copy(update={"key_file": key}).sealed()) for each in (short, long)]
    assert len({len(each.pop("sealed")) for each in stored}) == 1
    assert stored[0] == stored[1] and "salt" not in stored[0]


def test_a_ledger_comes_back_whole_and_its_secrets_stay_out_of_the_folder_and_the_task(desk, erased):
    ledger, key = Ledger.read(erased / "ledger.json"), key_of_folder(erased)
    assert ledger.requests[0].hashes == desk.task("c1").hashes
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    seen = b"".join([*contents(erased).values(), pickle.dumps(desk.task("c2")), repr(ledger).encode()])
    assert key.read_bytes().strip() not in seen and ledger.salt.encode() not in seen


def test_a_dry_run_makes_no_key(desk, first, tmp_path_factory, monkeypatch):
    config = tmp_path_factory.mktemp("config")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(config))
    for named in ([], [f"--ledger-key={config / 'named.key'}"]):
        in_process("erase", *flags(first), "--forget=c1", "--dry-run", *named)
    assert list(config.iterdir()) == []


@pytest.mark.parametrize(
    ("content", "message"), [(None, "is missing"), ("7" * 64, "not this ledger's key"), ("", "too short")]
)
def test_without_its_key_neither_a_request_nor_the_benchmark_goes_on(erased, content, message):
    benchmark = read_request(Options(["c2"]), erased).spec_before_saving().benchmark
    key, before = key_of_folder(erased), contents(erased)
    key.unlink() if content is None else key.write_text(content)
    assert message in in_process("erase", "--forget=c2", code=2).err
    with pytest.raises(InputError, match=message):
        benchmark.tasks(erased.parent / "train.jsonl")
    assert contents(erased) == before and key.exists() == (content is not None)


def test_a_moved_key_is_named_once(desk, erased, monkeypatch):
    moved = key_of_folder(erased).rename(desk.folder / "moved.key")
    moved.write_text(moved.read_text().strip())
    assert (
        "check 1 of earlier" in in_process("erase", "--forget=c2", "--ledger-key=moved.key", "--dry-run").out
    )
    with monkeypatch.context() as patched:
        patched.setenv(KEY_VARIABLE, str(moved))
        assert Ledger.read(erased / "ledger.json").people == ["c1"]
    read_request(Options(["c2"], ledger_key="moved.key"), erased).save()
    assert Ledger.read(erased / "ledger.json").people == ["c1", "c2"]


def test_a_key_that_lies_in_the_folder_is_refused_also_through_a_link(desk, erased):
    (desk.folder / "link.key").symlink_to(key_of_folder(erased).rename(erased / "inside.key"))
    with pytest.raises(InputError, match="is inside"):
        read_request(Options(["c2"], ledger_key="link.key"), erased)


def test_a_key_that_the_user_brings_is_used_as_it_is(desk, first):
    (desk.folder / "own.key").write_bytes(bytes(range(200, 232)))
    read_request(Options(["c1"], **first, ledger_key="own.key"), desk.folder / "out").save()
    assert key_of_folder(desk.folder / "out").read_bytes() == bytes(range(200, 232))


def test_a_ledger_that_has_lost_its_sealed_part_is_damaged(erased):
    stored = json.loads((erased / "ledger.json").read_text())
    del stored["sealed"]
    (erased / "ledger.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="missing or damaged"):
        Ledger.read(erased / "ledger.json")


def test_a_row_is_recognised_by_its_turns_whatever_its_other_fields_hold():
    row = said("Is it late?", stored=("source", "web"))
    ledger = ledger_of({}, [row])
    assert ledger.rows_of_earlier([replace(row, stored=())]) == {"line 1": {"c1"}}
    assert ledger.rows_of_earlier([said("Is it here?", stored=row.stored)]) == {}


@pytest.mark.parametrize(
    ("row", "listed", "name", "aliases"),
    [
        (said("Kline, Bob rang."), None, None, ("Kline", "Kline, Bob")),
        (said("Mr Kline rang."), None, None, ("Kline",)),
        (said("Hello", stored=("by robert_kline",)), None, "robert_kline", ()),
        (said("Bob Kline, or Robert Kline"), ("Bobby",), "Robert Kline", ("Bobby", "Bob Kline")),
        (said("Nobody rang."), None, None, ()),
    ],
)
def test_names_come_back_from_any_part_of_a_row(row, listed, name, aliases):
    ledger = ledger_of({"name": "Robert Kline"}, aliases=["Bob Kline"])
    table = PeopleTable({"c1": Person("c1", "Robert Kline", {}, listed)} if listed else {}, [])
    restore_earlier(table, ledger, [row], ["c2"])
    assert table.people["c1"].name == name
    assert set(aliases) <= set(table.people["c1"].aliases) and bool(aliases) == bool(
        table.people["c1"].aliases
    )


def test_a_new_alias_is_one_that_no_request_has_looked_for():
    ledger = ledger_of({"name": "Robert Kline"}, aliases=["Bob Kline"])
    assert not ledger.has_new_alias("c1", ["KLINE, Bob"]) and ledger.has_new_alias("c1", ["Bob Kline", "Rob"])


PIECES = st.sampled_from(
    ["a", "Al", "ber", "Berg", "12", "007", "Jürgen", "李", "明", "ß", " ", " ", "-", "_", ". "]
)
TEXTS = st.lists(PIECES, max_size=12).map("".join)


@given(st.lists(st.lists(PIECES, max_size=3).map("".join), max_size=6), TEXTS, st.booleans())
def test_the_quick_search_finds_what_hashing_every_run_of_words_finds(values, text, has_openings):
    digest = Ledger().digest
    values = [*values, *re.split(" ", text)[:2]]
    wanted = {hash_of(value, digest) for value in values if WORD.search(value)}
    search = Search(digest)
    search.want(wanted, [opening_of(value, digest) for value in values if has_openings])
    words = list(WORD.finditer(text))
    runs = [text[words[i].start() : words[j - 1].end()] for i, j in combinations(range(len(words) + 1), 2)]
    found = search.find([text])
    assert found.keys() == wanted & {hash_of(run, digest) for run in runs}
    assert all(written in runs and hash_of(written, digest) == hash_ for hash_, written in found.items())
