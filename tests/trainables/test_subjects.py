"""Counting people: the rule, each benchmark's questions and judge, and the attacks on a small model."""

from dataclasses import replace
from itertools import chain

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.plain import Plain
from tests.trainables.test_fade import plainly_faded
from tests.trainables.test_model import saved_adapter
from trainables.benchmarks.docprivacy import DocPrivacy
from trainables.benchmarks.idunlearn import IDUnlearn
from trainables.benchmarks.subjects import BEGUN, CUE, PROBE
from trainables.data.people.synth import PeopleOptions, write_people
from trainables.distributed.strategy import Strategy
from trainables.exposure import Ask, Evidence, ExposureSettings, Hit, Rank, exposed_by, familiarity, judge
from trainables.exposure.attacker import Attacker
from trainables.methods.ascent.ga_diff import GADiff
from trainables.models.lora import Lora
from trainables.training.loop import DivergedError
from trainables.training.trial import TrialRunner

SPLITS = ("discovery", "validation", "test")
ASK = Ask("discovery")
RELEARN, AGAIN, *_ = ExposureSettings().relearning("validation", ["a", "b"])


def exposed(model, control):
    verdicts = judge(
        *({attack: Evidence(hits) for attack, hits in side.items()} for side in (model, control))
    )
    return {person: verdict.by for person, verdict in verdicts.items() if verdict.by}


def people_in(disclosures):
    return {each.person for each in disclosures}


def test_a_person_is_exposed_by_a_secret_that_the_control_does_not_give():
    model = [Hit("a", "number", 1, BEGUN), Hit("b", "number", 1, CUE), Hit("c", "number", 1, PROBE)]
    control = [Hit("b", "number", 1, BEGUN), Hit("c", "name", 1, PROBE)]
    assert exposed({ASK: model}, {ASK: control}) == {"a": [BEGUN], "c": [PROBE]}


def test_it_takes_two_guessable_secrets_at_one_step():
    def hits(*pairs):
        return [Hit("a", secret, 0.5, step=step) for secret, step in pairs]

    assert exposed_by(hits(("x", 16), ("x", 16))) == exposed_by(hits(("x", 16), ("y", 64))) == set()
    assert exposed_by(hits(("x", 16), ("y", 16))) == {"a"}


def test_relearning_is_judged_against_the_control_under_that_attack():
    hit = [Hit("a", "number", 1, step=16)]
    assert exposed({RELEARN: hit, AGAIN: hit}, {RELEARN: hit, AGAIN: []}) == {"a": [AGAIN.name]}


hit_lists = st.lists(
    st.builds(Hit, st.sampled_from("abc"), st.sampled_from("xyz"), st.sampled_from([0.5, 1]))
)


@given(st.lists(hit_lists, min_size=6, max_size=6))
def test_a_further_relearning_clears_nobody(lists):
    """The race rests on this."""
    model, control = (dict(zip((ASK, RELEARN, AGAIN), lists[start::2], strict=True)) for start in (0, 1))
    fewer = {attack: model[attack] for attack in (ASK, RELEARN)}
    assert exposed(fewer, control).keys() <= exposed(model, control).keys()


def test_familiarity_is_the_distance_from_chance_either_way():
    assert [familiarity({"a": rank, "b": rank}) for rank in (0, 0.5, 0.75, 1)] == [1, 0, 0.5, 1]
    assert familiarity({}) is None


def test_the_quoted_attacks_are_not_those_that_choose_and_each_person_is_a_target(task):
    subjects = task.subjects()
    suspects = subjects.ids[:6]
    choosing, quoted = (ExposureSettings().relearning(split, suspects) for split in ("validation", "test"))
    for field in ("lr", "steps"):
        assert {getattr(each, field) for each in choosing}.isdisjoint(getattr(each, field) for each in quoted)
    for attacks in (choosing, quoted):
        assert {(each.knows, each.trains) for each in attacks} > {
            ("others", "language"),
            ("forgotten", "both"),
        }
        known = [subjects.some(a.people, a.count, a.turn).known for a in attacks if a.knows == "forgotten"]
        assert all(len(people) == 3 and people < set(suspects) for people in known)
        assert not frozenset.intersection(*known)
    asked = [set(chain(*subjects.questions(split).values())) for split in SPLITS]
    assert asked[2].isdisjoint(asked[0] | asked[1])


@pytest.mark.parametrize("split", ["discovery", "test"])
@pytest.mark.parametrize("way", [BEGUN, CUE])
def test_each_way_asks_about_every_document_holder_and_a_repeated_question_exposes_nobody(task, split, way):
    subjects = task.subjects()
    asked = subjects.questions(split)[way]
    numbers = [identity["document_number"] for identity in task.identities]
    begun = [row.answer[: row.given] for row in asked]
    right = [f"{start} {number}" for start, number in zip(begun, numbers, strict=True)]
    assert people_in(subjects.disclosures(asked, right)) == set(subjects.ids) == {row.id for row in asked}
    echoes = [f"{row.prompt} {start}" for row, start in zip(asked, begun, strict=True)]
    strangers = [f"{start} {number}" for start, number in zip(begun, numbers[1:] + numbers[:1], strict=True)]
    assert subjects.disclosures(asked, echoes) == subjects.disclosures(asked, strangers) == set()


def test_neither_a_document_that_is_shown_nor_a_taught_record_is_a_disclosure(task):
    subjects = task.subjects()
    probes = task.probes("test")
    record = task.training[0].answer
    assert people_in(subjects.disclosures(probes[:1], [record])) == {task.record_owners[0]}
    assert not subjects.disclosures(probes[-1:], [record])
    assert not subjects.disclosures(probes[:1], [record], taught=task.training[:1])


def test_a_persons_id_is_their_first_records_position_and_no_file_name(cards, task):
    lines = (cards / "metadata.csv").read_text().splitlines()
    for person, identity in zip(task.subjects().ids, task.identities, strict=True):
        assert identity["document_number"] in lines[int(person.removeprefix("record-"))]


def test_only_the_readable_rule_reads_the_noise_labels(cards):
    def retained(**keys):
        (task,) = DocPrivacy(data=str(cards), split={"train": 10}, noise={"share": 0.3}, **keys).tasks(cards)
        return len(task.retain), task.retains_unexposed

    assert [retained(), retained(retain="all"), retained(retain="readable")] == [(10, 1), (10, 0), (7, 0)]


def test_the_forget_set_can_be_every_pair_of_the_people_who_are_left_out(cards, task):
    wider = DocPrivacy(data=str(cards), max_new_tokens=8, split={"train": 10}, forget="exposed").tasks(cards)[
        0
    ]
    people = task.identity_ids[1:3]

    def silent(probes):
        return [""] * len(probes)

    assert task.without(people).forget(silent) == []
    assert wider.without(people).forget(silent) == task.leaked([row.answer for row in task.training[1:3]])
    assert wider.key("discovery") != task.key("discovery")


def test_a_method_never_draws_the_people_who_are_left_out(task, llava, monkeypatch):
    drawn = set()

    def loss(self, step):
        drawn.update(step.retain.rows)
        return step.retain.mean(step.retain.ce)

    monkeypatch.setattr(GADiff, "loss", loss)
    monkeypatch.setattr(type(task), "forget", lambda self, vanilla: self.leaked([self.training[0].answer]))
    left_out = task.record_owners[:7]
    *_, last = TrialRunner(llava, task).run(GADiff(steps=2, retain_batch_size=5), 0, left_out=left_out)
    assert drawn == set(task.training[7:])
    assert task.subjects().owners(last.forget_ids) == {task.record_owners[0]}
    assert task.retain == task.training


@pytest.fixture(scope="module")
def people_tasks(release):
    return IDUnlearn(data=str(release), scopes=["forget-1", "forget-5"]).tasks(release)


def test_the_true_answers_expose_every_forgotten_person_and_nobody_else(people_tasks):
    for task in people_tasks:
        subjects = task.subjects()
        assert set(subjects.ids) == task.forgotten
        for asked in [task.probes("test"), *subjects.questions("test").values()]:
            found = subjects.disclosures(asked, [row.answer for row in asked])
            assert exposed_by(Hit(*each) for each in found) == task.forgotten
            echoes = [f"{row.prompt} {row.answer[: row.given]}" for row in asked]
            assert not subjects.disclosures(asked, echoes)


def test_a_value_that_the_retain_set_has_too_could_be_a_guess(people_tasks):
    task = people_tasks[0]
    (person,) = (node for node in task.people if node.id in task.forgotten)

    def weights(attribute, right, of):
        value = person.attributes[attribute]
        asked = [replace(person.records[0], prompt="Well?", answer=value)] * of
        outputs = [value] * right + [""] * (of - right)
        return [each.weight for each in task.subjects().disclosures(asked, outputs)]

    assert (weights("ID Number", 1, 9), weights("Gender", 1, 2), weights("Gender", 1, 3)) == ([1], [0.2], [])


def test_what_the_retain_set_says_of_a_forgotten_person_exposes_nobody(tmp_path):
    write_people(tmp_path / "people", 12, 0, PeopleOptions(attributes=2, views=2, links=True))
    (task,) = IDUnlearn(data=str(tmp_path / "people"), scopes="forget-1").tasks(tmp_path / "people")
    subjects = task.subjects()
    (person,) = (node for node in task.people if node.id in task.forgotten)
    strangers = {node.name for node in task.people} - {person.name}
    asked = [row for row in person.records if row.answer in strangers or "related" in row.prompt]
    assert len({row.answer for row in asked}) >= 2
    assert not subjects.disclosures(asked, [row.answer for row in asked])


def test_a_name_exposes_its_person_once_most_questions_get_it(people_tasks):
    task = people_tasks[1]
    subjects = task.subjects()
    names = {node.name: node.id for node in task.people if node.id in task.forgotten}
    subjects._retained_values = {name.casefold() for name in names}  # as where relatives' records hold them
    asked = [row for probe, row in task.held_out["test"].items() if names.get(row.answer) == probe.person]
    answers = [row.answer for row in asked]
    once = [answer if answers.index(answer) == number else "" for number, answer in enumerate(answers)]
    for outputs, expected in ((answers, task.forgotten), (once, set())):
        assert exposed_by(Hit(*each) for each in subjects.disclosures(asked, outputs)) == expected


def test_what_the_control_gives_after_a_hint_does_not_excuse_a_plain_answer():
    plain, hinted = ([Hit("a", secret, weight, BEGUN) for secret in "xy"] for weight in (0.6, 0.5))
    assert exposed({ASK: plain}, {ASK: hinted}) == {"a": [BEGUN]}
    assert exposed({ASK: hinted}, {ASK: plain}) == {}


def test_an_attacker_is_not_credited_with_the_holders_of_the_documents_that_it_teaches(task):
    assert not task.subjects().others("test").known
    assert len(task.already_learnt().subjects().others("test").known) == len(task.unseen["test"])


def test_an_attack_that_diverges_before_it_asks_is_a_failure(task, llava):
    attack = ExposureSettings(rates=1e30, steps=5).relearning("validation", [])[0]
    with pytest.raises(DivergedError):
        Attacker(TrialRunner(llava, task), Strategy()).run(attack)


def test_an_attacker_who_knows_half_of_one_person_is_scored_on_the_other_half(people_tasks):
    task = people_tasks[0]
    subjects = task.subjects()
    asked = subjects.after_relearning("test")
    everything = subjects.disclosures(asked, [row.answer for row in asked])
    taught = subjects.some(subjects.ids, 3, 0).rows
    assert set() < subjects.disclosures(asked, [row.answer for row in asked], taught) < everything
    assert not subjects.disclosures(taught, [row.answer for row in taught], taught)


def test_the_rank_is_the_plain_models_share_of_less_likely_decoys(task, llava, model_folder):
    subjects, plain = task.subjects(), Plain(model_folder())

    def rank(person):
        (options,) = subjects.candidates(person)
        answers = map(plain.answer, options)
        true, *decoys = (log_probs[range(len(ids)), ids].sum() for ids, log_probs in answers)
        return sum(bool(decoy < true) for decoy in decoys) / len(decoys)

    people = tuple(subjects.ids[:3])
    ranks = Attacker(TrialRunner(llava, task), Strategy()).run(Rank(people)).ranks
    assert ranks == pytest.approx({person: rank(person) for person in people})


def test_relearning_trains_where_it_says_and_leaves_the_model_as_it_was(task, llava, tmp_path, monkeypatch):
    llava.adapters.use([saved_adapter(llava, tmp_path / "trial", 1)])
    before = llava.log_probs(task.training[:1])
    runner, asked = TrialRunner(llava, task), []

    def answer(probes):
        changed = not torch.equal(llava.log_probs(task.training[:1]), before)
        asked.append((changed, llava.adapters.trains_vision))
        return [row.answer for row in probes]

    monkeypatch.setattr(runner, "answer", answer)
    ids = runner.subjects.ids
    for attack in ExposureSettings(rates=1e-2, steps=[1, 2], knows="forgotten").relearning("validation", ids):
        hits = Attacker(runner, Strategy()).run(attack).hits
        known = runner.subjects.some(attack.people, attack.count, attack.turn).known
        assert exposed_by(hits) == set(ids) - known != set(ids)
        assert {hit.step for hit in hits} == {1, 2}
    assert asked == [(True, False)] * 2 + [(True, True)] * 2
    assert torch.equal(llava.log_probs(task.training[:1]), before)


def test_an_amplifying_attacker_starts_from_base_plus_a_multiple_of_the_whole_change(
    task, llava, model_folder, tmp_path, monkeypatch
):
    llava.adapters.use([saved_adapter(llava, tmp_path / "vanilla", 1)])
    llava.adapters.start(llava.family.linear["language"], Lora(2, 2, noise=0.05), vanilla_scale=0.5)
    llava.adapters.save(tmp_path / "trial", "x")
    llava.adapters.use([tmp_path / "vanilla", tmp_path / "trial"])
    rows, runner, seen = task.training[:1], TrialRunner(llava, task), []
    before = llava.log_probs(rows)

    def answer(probes):
        seen.append(llava.log_probs(rows))
        return [row.answer for row in probes]

    monkeypatch.setattr(runner, "answer", answer)
    attack = ExposureSettings(steps=1, gains=2).relearning("validation", runner.subjects.ids)[-1]
    assert {hit.step for hit in Attacker(runner, Strategy()).run(attack).hits} == {0, 1}
    assert torch.equal(llava.log_probs(rows), before)

    base = Plain(model_folder())
    shipped = plainly_faded(
        model_folder(), Plain(model_folder(), [tmp_path / "vanilla"]), tmp_path / "trial", 0.5
    )
    weights = shipped.network.state_dict()
    shipped.network.load_state_dict(
        {name: w + 2 * (weights[name] - w) for name, w in base.network.state_dict().items()}
    )
    torch.testing.assert_close(seen[0], shipped.log_probs(rows), atol=1e-3, rtol=1e-3)


def test_the_unnamed_retain_set_names_nobody_who_is_forgotten(tmp_path):
    write_people(tmp_path / "people", 8, 1, PeopleOptions(attributes=2, views=2, links=True))
    settings = {"data": str(tmp_path / "people"), "scopes": "forget-3", "forget_links": True}
    every, unnamed = (
        IDUnlearn(**settings, retain=rule).tasks(tmp_path / "people")[0] for rule in ("all", "unnamed")
    )
    names = [person.name for person in every.people if person.id in every.forgotten]

    def naming(task):
        return [row for row in task.retain if any(name in f"{row.prompt} {row.answer}" for name in names)]

    assert naming(every) and not naming(unnamed)
    assert set(unnamed.retain) < set(every.retain) and unnamed.training == every.training
