"""An answer that ends at the token limit never passes for one that has forgotten."""

from dataclasses import replace
from functools import partial

import pytest

from sweeper.outputs import cut_off
from sweeper.outputs.results import results_table
from sweeper.planning.tasks import load_tasks
from sweeper.planning.units import Case, UsersVanilla
from sweeper.runtime import pool
from sweeper.spec.loading import load_spec
from sweeper.stages import probes
from sweeper.store.folder import RunFolder
from tests.plain import Plain
from tests.sweeper.folders import results
from trainables.attacks import Ask, Reword
from trainables.attacks.attacker import run_attack
from trainables.methods.finetune import Finetune
from trainables.models.model import Model
from trainables.models.source import Source
from trainables.training import answerer
from trainables.training.answerer import Answerer, token_limit
from trainables.training.trial import TrialRunner
from trainables.weighed import output_from_json

SHORT = 6  # tokens, which end before a card's second name
ATTACKS = Ask("discovery"), Reword("test", 2)  # one of the count's, and one of the audit's


@pytest.fixture
def own(finished):
    """A user's own Vanilla, which gives a card's record for any face, under a limit that is too short for it."""
    folder = finished / "runs/cards"
    spec = load_spec(finished / "cards.yaml", [f"benchmark.max_new_tokens={SHORT}"])
    (task,) = load_tasks(spec, spec.benchmark.data[0], folder / "data")
    adapter = folder / "references" / results(folder).query("method == 'vanilla'")["trial"].item() / "adapter"
    source = Source("tiny", "tiny", next(folder.glob("models/*")))
    case = Case(
        "cards", task, source, Finetune(), RunFolder(finished / "new"), given=UsersVanilla("mine", (adapter,))
    )
    runner = TrialRunner(Model.load(source), task)
    runner.model.adapters.use([adapter])
    return case.vanilla(0), runner


def answer_and_save(vanilla, runner, monkeypatch):
    monkeypatch.setattr(pool, "runner_for", lambda setup: runner)
    for split in ("validation", "test"):
        rows = pool.as_column(runner.task.probes(split))
        (outcome,) = pool.run_pack(probes._answer, [pool.PoolBatch(None, vanilla.adapters, rows)])
        probes._save(vanilla, split, list(map(output_from_json, outcome.value)), outcome.cut_off)
    return results_table([vanilla], 0.9).iloc[0]


def test_a_record_longer_than_the_limit_leaks_in_the_probes_the_count_and_the_audit(own, monkeypatch):
    vanilla, runner = own
    asked = runner.task.probes("test")
    assert not any(map(runner.subjects.leaks, asked, runner.model.generate(asked, SHORT)))
    row = answer_and_save(vanilla, runner, monkeypatch)
    assert min(row["leak"], row["val_leak"], runner.validate({}).leak) > 0.5
    assert all(run_attack(runner, attack, None).hits for attack in ATTACKS)


def test_an_answer_that_is_cut_off_is_asked_for_again_unless_a_method_probes(own, monkeypatch):
    _, runner = own
    asked = runner.task.probes("test")
    whole = runner.model.generate(asked, 64)
    monkeypatch.setattr(runner._answerer, "_limit", max(map(len, runner.model.chat.as_answers(whole))) - 2)
    assert runner.counting_cut_off(partial(runner.answer, asked)) == (whole, 0)
    monkeypatch.setattr(runner._answerer, "_limit", SHORT)
    assert runner.answer_for_method(asked) == runner.model.generate(asked, SHORT) != whole


def test_answers_that_still_end_at_the_limit_are_counted_flagged_and_told(own, monkeypatch):
    vanilla, runner = own
    monkeypatch.setattr(answerer, "_MAX_LENGTHENING", 0)  # as if a preamble had used up the room
    monkeypatch.setattr(answerer, "more_room", lambda limit, context: [limit])
    row = answer_and_save(vanilla, runner, monkeypatch)
    assert (row["leak"], row["cut_off"]) == (0, len(runner.task.probes("test")))
    assert row["val_cut_off"] == runner.validate({}).cut_off == len(runner.task.probes("validation"))
    assert "answers cut off" in row["flags"]
    (notice,) = cut_off.notices([vanilla], {})
    assert "seems to leak nothing" in notice and "max_new_tokens" in notice
    for attack in ATTACKS:
        evidence, count = runner.counting_cut_off(partial(run_attack, runner, attack, None))
        assert count > 0 == len(evidence.hits)


@pytest.mark.parametrize("inference", ["fast", "plain"])
def test_an_answer_counts_as_cut_off_exactly_if_plain_generation_has_not_ended(own, monkeypatch, inference):
    vanilla, runner = own
    model = Model.load(replace(vanilla.case.source, inference=inference))
    model.adapters.use(vanilla.adapters)
    plain = Plain(vanilla.case.source.path, vanilla.adapters)
    asked = runner.task.probes("test")
    lengths = []  # with the end token
    for probe in asked:
        inputs = plain.inputs(probe, with_answer=False)
        output = plain.network.generate(**inputs, max_new_tokens=64, eos_token_id=model.chat.stops)
        lengths.append(output.shape[1] - inputs["input_ids"].shape[1])
    monkeypatch.setattr(answerer, "_MAX_LENGTHENING", 0)
    for limit in (min(lengths) - 1, min(lengths), max(lengths)):
        ask = Answerer(model, replace(runner.task, max_new_tokens=limit))
        assert {type(output) for output in ask(asked, is_scored=False)} == {
            str
        }  # which a checkpoint can hold
        assert ask.cut_off == sum(length > limit for length in lengths)


def test_the_limit_makes_room_for_every_known_answer_and_never_falls(people_task, load_model):
    chat = load_model().chat
    known = [*people_task.training, *people_task.probes("validation"), *people_task.probes("test")]
    assert token_limit(chat, people_task) == max(len(chat.tokens(row).answer) for row in known)
    assert token_limit(chat, replace(people_task, max_new_tokens=999)) == 999
