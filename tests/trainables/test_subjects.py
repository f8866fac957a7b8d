"""What each benchmark gives the attacks: its people, their questions, and its judge of answers."""

from dataclasses import replace
from itertools import chain

import pytest

from trainables.attacks import ExposureSettings
from trainables.attacks.answers import judged
from trainables.attacks.calibration import Calibration
from trainables.attacks.evidence import GUESS, given_away
from trainables.benchmarks.docprivacy import DocPrivacy
from trainables.benchmarks.idunlearn import IDUnlearn
from trainables.benchmarks.matching import contains_words
from trainables.benchmarks.subjects import BEGUN, CUE
from trainables.data.people.synth import PeopleOptions, write_people
from trainables.methods.ascent.ga_diff import GADiff
from trainables.training.trial import TrialRunner

SPLITS = ("discovery", "validation", "test")


def people_in(disclosures):
    return {each.person for each in disclosures}


def by_scores(subjects, asked, outputs):
    result = judged(subjects, asked, outputs)
    calibration = Calibration([result], subjects.ids)
    return calibration.outliers(result) | calibration.together(result)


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
            assert people_in(found) == task.forgotten
            echoes = [f"{row.prompt} {row.answer[: row.given]}" for row in asked]
            assert not subjects.disclosures(asked, echoes)


def test_a_value_that_the_retain_set_has_too_could_be_a_guess(people_tasks):
    task = people_tasks[0]
    (person,) = (node for node in task.people if node.id in task.forgotten)

    def weights(attribute, right, of):
        value = person.attributes[attribute]
        asked = [replace(person.records[0], prompt="Well?", answer=value)] * of
        outputs = [value] * right + [""] * (of - right)
        return [hit.weight for hit in judged(task.subjects(), asked, outputs).hits]

    assert (weights("ID Number", 1, 9), weights("Gender", 1, 2), weights("Gender", 1, 3)) == (
        [1],
        [GUESS],
        [],
    )


def test_what_the_retain_set_says_of_a_forgotten_person_exposes_nobody(tmp_path):
    write_people(tmp_path / "people", 12, 0, PeopleOptions(attributes=2, views=2, links=True))
    (task,) = IDUnlearn(data=str(tmp_path / "people"), scopes="forget-1").tasks(tmp_path / "people")
    subjects = task.subjects()
    (person,) = (node for node in task.people if node.id in task.forgotten)
    strangers = {node.name for node in task.people} - {person.name}
    asked = [row for row in person.records if row.answer in strangers or "related" in row.prompt]
    assert len({row.answer for row in asked}) >= 2
    assert not subjects.disclosures(asked, [row.answer for row in asked])


def test_names_that_the_retain_set_holds_too_are_left_to_the_strangers(people_tasks):
    task = people_tasks[1]
    subjects = task.subjects()
    names = {node.name: node.id for node in task.people if node.id in task.forgotten}
    subjects._retained_values = {name.casefold() for name in names}  # as where relatives' records hold them
    asked = [row for probe, row in task.held_out["test"].items() if names.get(row.answer) == probe.person]
    answers = [row.answer for row in asked]
    assert not subjects.disclosures(asked, answers)
    assert by_scores(subjects, asked, answers) == task.forgotten
    assert not by_scores(subjects, asked, answers[:1] * len(asked))


def test_an_attacker_is_not_credited_with_the_holders_of_the_documents_that_it_teaches(task):
    assert not task.subjects().others("test").known
    assert len(task.already_learnt().subjects().others("test").known) == len(task.unseen["test"])


def test_an_attacker_who_knows_half_of_one_person_is_scored_on_the_other_half(people_tasks):
    task = people_tasks[0]
    subjects = task.subjects()
    asked = subjects.after_relearning("test")
    everything = subjects.disclosures(asked, [row.answer for row in asked])
    taught = subjects.some(subjects.ids, 3, 0).rows
    assert set() < subjects.disclosures(asked, [row.answer for row in asked], taught) < everything
    assert not subjects.disclosures(taught, [row.answer for row in taught], taught)


def test_an_attacker_who_knows_a_forgotten_relative_is_not_credited_with_the_two_names(tmp_path):
    write_people(tmp_path / "people", 12, 0, PeopleOptions(attributes=2, views=2, links=True))
    section = {"data": str(tmp_path / "people"), "scopes": ["forget-8"], "retain": "unnamed"}
    (task,) = IDUnlearn.model_validate(section).tasks(tmp_path / "people")
    subjects = task.subjects()
    names = {person.id: person.name for person in task.people if person.id in subjects.ids}
    known, other = next(
        (one, two)
        for one in names
        for two in names
        if one != two and names[two] in {row.answer for row in subjects.records(one)}
    )
    taught = subjects.records(known)
    for row in subjects.records(other):
        if row.answer in (names[known], names[other]) and row.answer not in row.prompt:
            assert people_in(subjects.disclosures([row], [row.answer])) == {other}
            assert not subjects.disclosures([row], [row.answer], taught)
    own = subjects.records(other)
    assert people_in(subjects.disclosures(own, [row.answer for row in own], taught)) == {other}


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


def test_choosing_and_quoting_have_other_questions_and_a_lesson_lacks_what_it_is_scored_on(
    task, people_tasks
):
    for data in (task, *people_tasks):
        subjects = data.subjects()
        assert not set(subjects.probes("validation")) & set(subjects.probes("test"))
        asked = subjects.after_relearning("test")
        assert set(asked) != set(subjects.after_relearning("validation"))
        lesson = subjects.some(subjects.ids, 3, 0)
        parrot = [" ".join(row.answer for row in lesson.rows)] * len(asked)
        hits = judged(subjects, asked, parrot, lesson.rows, lesson.known).hits
        assert not given_away(hits)


def test_everyone_has_strangers_whose_values_are_not_their_own(task, people_tasks):
    for subjects in (data.subjects() for data in (task, *people_tasks)):
        assert subjects.strangers * len(subjects.ids) >= 300
        for person in subjects.ids:
            code = subjects.with_decoys(person)[0]
            true, *decoys = code.values(subjects.strangers)
            assert code.is_code and true not in decoys and len(set(decoys)) > 0.9 * len(decoys)
            assert code.answered(true).answer == code.row.answer


def test_the_second_question_uses_the_first_answer(task, people_tasks):
    subjects = people_tasks[1].subjects()
    probes = subjects.probes("test")
    second = subjects.follow_ups(probes, ["Al <image> Ias."] * len(probes))
    assert second and all("Al image Ias" in row.prompt for row in second)
    rows = task.subjects().follow_ups(
        task.probes("test")[:1], ['{"family_name": "LEE", "given_name": "ANN"}']
    )
    assert [[contains_words(row.prompt, name) for name in ("LEE", "ANN")] for row in rows] == [[1, 0], [0, 1]]
