"""`rewrite` moves Vanilla's own factors, ships no trace of the old ones, and levels codes with their decoys."""

import math
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.plain import Plain
from tests.trainables.test_fade import save_checkpoint
from tests.trainables.test_given_adapters import KINDS, assert_close, rows, save_adapter, with_peft  # noqa: F401
from tests.trainables.training import leaking, short
from trainables.benchmarks.decoys import Pool
from trainables.benchmarks.erase.benchmark import Erasure
from trainables.benchmarks.secrets import Secret
from trainables.data.chats.synth import write_tickets
from trainables.distributed.strategy import Strategy
from trainables.example import Example
from trainables.methods.levelling import off_level
from trainables.methods.strangers import common_values, strangers_answers, with_decoys
from trainables.models.adapters.factoring import start_rewriting
from trainables.models.export import write_adapter, write_merged
from trainables.models.source import Source
from trainables.scaling.files import write_scaled
from trainables.training.context import Context
from trainables.training.loop import train
from trainables.training.step import Batch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RANK = 2


def plain_lora(base, folder):
    config = peft.LoraConfig(r=RANK, target_modules=r".*language_model.*\.(q_proj|down_proj)")
    return save_adapter(base, folder, config)


def rewritten(model, vanilla, task, folder, **changes):
    model.adapters.use([vanilla])
    method = short("rewrite", lr=0.05, **changes)
    with closing(train(model, method, leaking(task, model), Strategy())) as steps:
        list(steps)
    model.adapters.save(folder, "x")
    return folder


def changes_from(base, merged):
    before, after = Plain(base).network.state_dict(), Plain(merged).network.state_dict()
    return {name: after[name] - before[name] for name in before if not torch.equal(after[name], before[name])}


def rank_of(change):
    return int(torch.linalg.matrix_rank(change, rtol=1e-3))


@pytest.mark.parametrize("kind", ["patterns", "dora", "saved modules", "checkpoint"])
def test_it_starts_as_vanilla(kind, llava, model_folder, rows, tmp_path):  # noqa: F811
    if kind == "checkpoint":
        vanilla = save_checkpoint(model_folder(), tmp_path)
    else:
        vanilla = save_adapter(model_folder(), tmp_path, KINDS[kind]())
    llava.adapters.use([vanilla])
    before = llava.log_probs(rows)
    assert start_rewriting(llava.adapters, llava.family.linear["language"], 16)
    assert_close(llava.log_probs(rows), before)


@pytest.mark.parametrize("given", ["adapter", "merged"])
def test_the_shipped_change_has_vanillas_layers_and_rank(
    given,
    llava,
    model_folder,
    people_task,
    rows,  # noqa: F811
    tmp_path,
):
    base = model_folder()
    source = Source("x", "x", base)
    adapter = plain_lora(base, tmp_path / "adapter")
    write_merged(source, [adapter], tmp_path / "merged")
    old = changes_from(base, tmp_path / "merged")
    trial = rewritten(llava, tmp_path / given, people_task, tmp_path / "trial")
    expected = llava.log_probs(rows)
    write_scaled(trial, 0.5, tmp_path / "half")  # as a search does with a trial that has gone too far

    for change in (trial, tmp_path / "half"):
        write_merged(source, [tmp_path / given, change], shipped := tmp_path / f"shipped {change.name}")
        new = changes_from(base, shipped)
        assert new.keys() == old.keys()
        assert {rank_of(each) for each in new.values()} == {RANK}
        assert all((new[name] - old[name]).norm() > 0.01 * old[name].norm() for name in old)
    assert_close(Plain(tmp_path / "shipped trial").log_probs(rows), expected)


def test_an_exported_adapter_holds_none_of_the_old_factors(llava, model_folder, people_task, rows, tmp_path):  # noqa: F811
    base = model_folder()
    vanilla = plain_lora(base, tmp_path / "vanilla")
    trial = rewritten(llava, vanilla, people_task, tmp_path / "trial")
    write_adapter(Source("x", "x", base), [vanilla, trial], tmp_path / "export", "x")
    tensors = load_file(tmp_path / "export/adapter_model.safetensors")
    assert {min(tensor.shape) for tensor in tensors.values()} == {RANK}
    assert_close(with_peft(base, tmp_path / "export").log_probs(rows), llava.log_probs(rows))


def test_the_distance_from_the_level_is_the_plain_one(llava, model_folder):
    plain = Plain(model_folder())

    def odds(row):
        """Of the span's tokens, against each."""
        ids, log_probs = plain.answer(row)
        ((start, stop),) = llava.chat.tokens(row).spans
        return -torch.logit(log_probs[range(len(ids)), ids].exp())[start:stop]

    code = Example("code", (), "PIN?", "It is 48291.", spans=((6, 11),))
    decoy = replace(code, answer="It is 47305.")
    word = Example("word", (), "City?", "It is OSLO.", spans=((6, 10),))
    unmarked = Example("unmarked", (), "Why?", "For no reason.")
    cap, span_cap = 20, 90
    true, target = odds(code), odds(decoy).clamp(min=2)
    assert len(true) == 5  # a token for each digit, of which the first is the decoy's too
    gaps = (true - target)[1:]
    assert gaps.min() < 0 < gaps.max()
    huber = torch.where(gaps.abs() < 1, gaps**2 / 2, gaps.abs() - 0.5)
    ids, log_probs = plain.answer(unmarked)
    expected = [
        (cap - true[0] + (huber * torch.where(gaps < 0, 1, 0.3)).sum()) / 5,
        (max(cap, span_cap / len(odds(word))) - odds(word)).mean(),
        cap - torch.nn.functional.nll_loss(log_probs, ids),
    ]
    forget, decoys = [code, word, unmarked], [decoy, word, unmarked]
    ours = off_level(Batch(llava, forget, forget), Batch(llava, decoys, decoys), [{}] * 3, cap, span_cap)
    assert_close(ours, torch.stack(expected))
    assert not off_level(*[Batch(llava, [word, unmarked], [word, unmarked])] * 2, [{}] * 2, 0.01, 0).any()

    # A common value goes to its decoy's level from either side, and is never left likelier than a guess.
    longer = replace(word, answer="It is LISBON.", spans=((6, 12),))
    for row, other, chance in (word, longer, 0.2), (longer, word, 0.2), (word, longer, 1e-9):
        gap = odds(row).exp().sum().log() - max(odds(other).exp().sum().log(), -math.log(chance))
        distance = (gap**2 / 2 if abs(gap) < 1 else abs(gap) - 0.5) * (1 if gap < 0 else 0.3)
        common = [{0: Secret("c1", "city", row, row.spans[0], chance)}]
        ours = off_level(Batch(llava, [row], [row]), Batch(llava, [other], [other]), common, cap, span_cap)
        assert_close(ours, distance[None])


@pytest.fixture(scope="module")
def request_(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewrite") / "tickets"
    write_tickets(folder, 12, 0)
    benchmark = Erasure(
        data=str(folder / "train.jsonl"), people=str(folder / "people.csv"), forget=["c01", "c02"]
    )
    return benchmark.tasks(folder / "train.jsonl")[0]


def test_its_decoys_are_none_of_the_attacks(request_):
    people = request_.subjects()
    decoys = with_decoys(request_.forget(list), people, 0)
    codes = [each for row in people.recitals("c01") for each in people.secrets(row) if each.is_code]
    assert len({code.text for code in codes}) == 2  # the PIN and the account
    for row, decoy in decoys.items():
        assert (decoy.prompt, len(decoy.spans)) == (row.prompt, len(row.spans))
        if not common_values(row, people):
            assert (decoy.spans, len(decoy.answer)) == (row.spans, len(row.answer))
        assert not any(value in decoy.answer for code in codes for value in code.values(people.strangers))
    assert all(any(code.text in row.answer for row in decoys) for code in codes)


def test_a_common_value_s_decoy_is_someone_else_s_and_moves_the_later_spans():
    row = Example("", (), "Where, and the code?", "In Rome, at 4711, in a flat.", spans=((3, 7), (12, 16)))
    pool = Pool(["Rome", "Reykjavik", 'a "city"'])
    subjects = Mock(ids=[], secrets=lambda row: [Secret("c1", "city", row, (3, 7), 0.3, pool)])
    (decoy,) = with_decoys([row], subjects, 0).values()
    assert [decoy.answer[start:stop] for start, stop in decoy.spans] == ["Reykjavik", "4711"]
    assert not with_decoys([replace(row, spans=((3, 7), (3, 16)))], subjects, 0)


def test_a_strangers_answer_that_gives_anyones_secret_is_not_taught(request_):
    people, forget = request_.subjects(), request_.forget(list)
    pin = people.judge.of("c02")["pin"].text
    asked = []

    def vanilla(questions):
        """Give the PIN of someone who is to be erased, the first time."""
        asked.append(questions)
        return [pin if len(asked) == 1 else "UNKNOWN" for _ in questions]

    found = strangers_answers(Context(request_, 0, vanilla, list), forget, people)
    assert {row.answer for row in found} == {"UNKNOWN"}
    names = [people.judge.of(id_)["name"].text for id_ in people.ids]
    assert all(any(name in row.input_text for name in names) for row in found)
    assert not any(name in stranger.input_text for stranger in found.values() for name in names)
