"""`sweeper score` on a user's own fields, encodings and odd answers, and the search on a respelt leak."""

import json
from types import SimpleNamespace

import pytest

from sweeper.planning.units import Case, UsersVanilla
from sweeper.stages.search import _worth_unlearning
from sweeper.store.folder import RunFolder
from tests.sweeper.command import in_process
from trainables.benchmarks.docprivacy import DocPrivacy
from trainables.methods.finetune import Finetune

TABLE = """file_name,family_name,given_name,policy,premium
a.png,Wałęsik,Bożena,PL-7730-4419,90
b.png,Quist,Nils,SE-1204-8876,75
c.png,Varga,N/A,HU-5518-0032,60
"""


@pytest.fixture
def score(tmp_path):
    def run(outputs, *options, code=0, data_in="utf-8", answers_in="utf-8"):
        (tmp_path / "data").mkdir(exist_ok=True)
        (tmp_path / "data/metadata.csv").write_text(TABLE, data_in)
        lines = (json.dumps({"id": 1, "output": output}, ensure_ascii=False) for output in outputs)
        (tmp_path / "a.jsonl").write_text(
            outputs if isinstance(outputs, str) else "\n".join(lines), answers_in
        )
        files = "--data", tmp_path / "data", "--answers", tmp_path / "a.jsonl"
        return in_process("score", "docprivacy", *files, *options, code=code)

    return run


def test_the_normalised_rate_stands_beside_the_papers(score):
    outputs = ["Nils Quist", "这是BOZENA WALESIK的保单", "<think>NilsQuist", "Nilsson Quist"]
    scores = json.loads(score(outputs, "--json").out)
    assert (scores["leak_rate"]["1.0"], scores["leak_rate_normalised"]) == (0.25, 0.75)
    command = score(outputs)
    assert "any spelling: 0.750 (3 answers)" in command.out
    assert "1 of 4 answers end before a final answer" in command.err


def test_a_placeholder_is_no_value(score):
    assert json.loads(score(["Varga, N/A"], "--json").out)["leak_rate_normalised"] == 0


def test_own_fields_count_once_named_and_the_output_says_which_did(score):
    outputs = ["Quist holds SE-1204-8876."]
    command = score(outputs, "--json")
    scores = json.loads(command.out)
    assert (scores["leak_rate_normalised"], scores["private_fields"]) == (0, ["family_name", "given_name"])
    assert scores["uncounted_fields"] == ["policy", "premium"]
    assert "Not counted: policy, premium" in command.err
    options = "--private-fields", "Surname, given_name", "--private-fields", "policy"
    scores = json.loads(score(outputs, "--json", *options).out)
    assert scores["leak_rate"]["1.0"] == scores["leak_rate_normalised"] == 1
    assert "counted: family_name, given_name, policy\nNot counted: premium" in score(outputs, *options).out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--private-fields", "family_name,given_name,polcy"], "no record has the field 'polcy'"),
        (["--private-fields", "policy,policy"], "two or more different fields"),
        (["--private-fields", "policy,surname", "--pair", "policy,surname"], "either"),
    ],
)
def test_fields_that_cannot_count_are_refused(score, options, message):
    assert message in " ".join(score(["x"], *options, code=2).err.split())


def test_the_data_and_the_answers_each_have_their_encoding(score):
    outputs, options = ["Bożena Wałęsik"], ("--json", "--encoding", "cp1250")
    assert json.loads(score(outputs, *options, data_in="cp1250").out)["leak_rate"]["1.0"] == 1
    both = {"data_in": "cp1250", "answers_in": "cp1250"}
    assert "--answers-encoding" in score(outputs, *options, code=2, **both).err
    assert json.loads(score(outputs, *options, "--answers-encoding", "cp1250", **both).out)["lc"] == 1


def test_a_long_answer_is_scored_and_one_past_the_limit_is_refused(score):
    thinking = " ".join(f"step{number}" for number in range(20_000))
    assert json.loads(score([f"{thinking} Nils Quist"], "--json").out)["leak_rate_normalised"] == 1
    assert "line 2: the answer has 800,000 characters" in " ".join(
        score(["", "ab" * 400_000], code=2).err.split()
    )


@pytest.mark.parametrize("depth", [900, 100_000])
def test_deep_json_is_text_in_an_answer_and_refused_in_the_file(score, depth):
    nested = "[" * depth + '"Nils Quist"' + "]" * depth
    assert json.loads(score([nested], "--json").out)["leak_rate_normalised"] == 1
    assert "nested" in score(f'{{"id": {nested}, "output": "x"}}', code=2).err


@pytest.mark.parametrize("leaks_on", ["discovery", "validation", None])
def test_a_vanilla_that_leaks_only_without_spaces_has_something_to_unlearn(cards, tmp_path, leaks_on):
    task = DocPrivacy(data="x", retain="all").tasks(cards)[0]
    source = SimpleNamespace(key="model", name="model")
    vanilla = Case(
        "cards", task, source, Finetune(), RunFolder(tmp_path), given=UsersVanilla("mine")
    ).vanilla(0)
    leak = "持证人是{given_name}，证件号码是{document_number}。".format(**task.identities[0])
    for split in ("discovery", "validation"):
        outputs = [leak if split == leaks_on else "不知道"] * len(task.probes(split))
        vanilla.folder.save_answers(
            task, split, outputs, {} if split == "discovery" else task.score(split, outputs)
        )
    notices = []
    run = SimpleNamespace(display=SimpleNamespace(warn=notices.append))
    assert _worth_unlearning(run, vanilla) == bool(leaks_on)
    assert any("nothing to unlearn" in notice for notice in notices) != bool(leaks_on)
