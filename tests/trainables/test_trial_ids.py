"""A finished trial is reused by its id, so the id has to change with everything that the method reads."""

import json
from dataclasses import replace
from operator import attrgetter
from types import SimpleNamespace

import pytest

from sweeper.planning.units import Case, UsersVanilla
from sweeper.spec.space import Space
from sweeper.store.folder import RunFolder
from sweeper.store.migrate import with_adopted_trials
from sweeper.store.trial_folder import Record
from tests.trainables.training import ON_DOCUMENTS_ALONE, ON_PEOPLE_ALONE, SHORT, leaking, short
from trainables.benchmarks.idunlearn import IDUnlearn
from trainables.data.people.synth import PeopleOptions, write_people
from trainables.distributed.strategy import Strategy
from trainables.example import examples_key
from trainables.keys import key_of
from trainables.methods import Method, methods
from trainables.methods.finetune import Finetune
from trainables.methods.strangers import with_decoys, with_secrets_marked
from trainables.methods.unlink import Unlink
from trainables.models.source import Source
from trainables.training import engine
from trainables.training.context import Context
from trainables.training.loop import train

NAMES = [name for name in SHORT if name != "finetune"]
# Settings under which a method reads something else than by default.
VARIANTS = [
    ("npo", {"reference": "retrain"}),
    ("ftf", {"labels": "wrong"}),
    ("druf", {"forget_set": "static"}),
]
RELEASED_IDENTITIES = {
    "manu": "d297f8ed1483b63b",
    "mmun-lang": "ec05a6628c753518",
    "ga-diff": "550f17af734401c4",
    "kl-min": "6a75fe7c89775491",
}


def case_of(task, folder):
    return Case("data", task, Source("m", "v"), Finetune(), RunFolder(folder), has_retrain=True)


def reads_of(method, model, task):
    """Train, and return by name a function for each thing that was read, which reads it from any case."""
    reads, fixed = {}, leaking(task, model)

    class RecordingTask:
        def __getattr__(self, name):
            def call(*arguments):
                reads[name] = lambda case: getattr(case.task, name)(*arguments)
                return getattr(task, name)(*arguments)

            if callable(getattr(task, name)):
                return call
            reads[name] = attrgetter(f"task.{name}")
            return getattr(task, name)

    class RecordingReferences:
        def __getitem__(self, name):
            reads[f"reference {name}"] = lambda case: case.references(0)[name].id
            return fixed.references["vanilla"]

    def student(probes):
        reads["the student's limit"] = attrgetter("task.max_new_tokens")
        return fixed.student(probes)

    recording = RecordingTask()
    context = Context(recording, 0, student, lambda: recording.forget(fixed.student), RecordingReferences())
    list(train(model, method, context, Strategy()))
    reads["backbone"] = attrgetter("source.key")
    if method.starts_from == "vanilla":
        reads["starting point"] = lambda case: case.vanilla(0).id
    return reads


def from_subjects(task, student):
    """What a method can make of the subjects for its forget set: secrets, decoys and strangers."""
    subjects = task.subjects()
    rows = [with_secrets_marked(row, subjects) for row in task.forget(student)]
    strangers = [subjects.as_stranger(row, -2) or row for row in rows]
    return [examples_key(each) for each in (rows, strangers, with_decoys(rows, subjects, 1).values())]


def edited_tasks(task):
    """Each part of the task changed alone, so that no part's hash can stand in for another's."""
    edits = [{"training": task.training[1:]}, {"retain": task.retain[1:]}, {"max_new_tokens": 99}]
    if task.scope:
        edits.append({"forget_records": task.forget_records[1:]})
        for index, person in enumerate(task.people):
            for changes in ({"name": "Ann Lee"}, {"attributes": {}}, {"relation": "twin"}, {"related": []}):
                people = [*task.people[:index], replace(person, **changes), *task.people[index + 1 :]]
                edits.append({"people": people})
    else:
        discovery = {kind: probes[1:] for kind, probes in task.leak_probes["discovery"].items()}
        edits.append({"leak_probes": task.leak_probes | {"discovery": discovery}})
        edits += [{"identities": task.identities[1:]}, {"private": task.private[1:]}, {"threshold": 0.5}]
    return [replace(task, **edit) for edit in edits]


def edited_cases(case, tasks):
    edits = [{"task": task} for task in tasks] + [{"source": Source("m", "v2")}]
    edits += [{"finetune": Finetune(epochs=2)}, {"finetune": Finetune(seed=7)}]
    edits.append({"given": UsersVanilla("m", key="other weights")})
    return [replace(case, **edit) for edit in edits]


@pytest.mark.parametrize(("name", "changes"), [(name, {}) for name in NAMES] + VARIANTS)
def test_a_change_to_anything_that_a_method_reads_changes_its_trials_id(
    name, changes, llava, task, people_task, tmp_path, monkeypatch
):
    monkeypatch.setattr(engine, "engine_name", lambda: "pytorch")
    method = short(name, **changes)
    tasks = [task] * (name not in ON_PEOPLE_ALONE) + [people_task] * (name not in ON_DOCUMENTS_ALONE)
    # A method sees both benchmarks through one interface, so one run shows what it reads of either.
    reads = reads_of(method, llava, tasks[-1])
    for data in tasks:
        if "forget" in reads:
            student = leaking(data).student
            reads["forget"] = lambda case, student=student: case.task.forget(student)
        if "subjects" in reads:
            reads["subjects"] = lambda case, student=student: from_subjects(case.task, student)
        case, edited = case_of(data, tmp_path), edited_tasks(data)
        for original in (case, replace(case, given=UsersVanilla("m"))):
            trial_id, others = original.trial(method, 0).id, edited_cases(original, edited)
            same_id = [other for other in others if other.trial(method, 0).id == trial_id]
            for part, read in reads.items():
                value = read(original)
                assert all(read(other) == value for other in same_id), f"{part} is not in the id"
                assert any(read(other) != value for other in others), f"add an edit that changes {part}"


@pytest.mark.parametrize("name", NAMES)
def test_each_parameter_file_and_seed_is_in_the_id(name, people_task, tmp_path):
    kind, case = methods()[name], case_of(people_task, tmp_path)
    assert {field for field in kind.model_fields if field.endswith(("file", "path"))} <= set(kind.files)
    for file in kind.files:
        (tmp_path / file).write_text("Before.")
    method = short(name, **{file: str(tmp_path / file) for file in kind.files})
    ids = [case.trial(method, seed).id for seed in (0, 1)]
    for field, value in method:
        if field not in kind.files:
            other = not value if isinstance(value, bool) else 2 * (value or 1)
            ids.append(case.trial(method.model_copy(update={field: other}), 0).id)
    for file in kind.files:
        (tmp_path / file).write_text("After.")
        ids.append(case.trial(method, 0).id)
    assert len(set(ids)) == len(ids)


@pytest.mark.parametrize(("name", "key"), RELEASED_IDENTITIES.items())
def test_a_parameter_that_came_later_leaves_the_ids_of_its_default_as_they_were(name, key):
    assert key_of(methods()[name]().identity()) == key


def test_ftf_seeds_its_labels_by_the_rows_ids_so_they_are_in_its_id(people_task, tmp_path):
    renamed = replace(
        people_task, training=[replace(row, id=f"new-{row.id}") for row in people_task.training]
    )
    before, after = case_of(people_task, tmp_path), case_of(renamed, tmp_path)
    assert before.trial(short("ftf"), 0).id != after.trial(short("ftf"), 0).id
    assert before.trial(short("ga"), 0).id == after.trial(short("ga"), 0).id


def test_a_parameter_may_hold_a_list():
    class Listed(Method):
        blocks: list[int]

    assert len({Listed(blocks=[1, 2]), Listed(blocks=[1, 2]), Listed(blocks=[2])}) == 2


def test_editing_a_profile_retrains_unlink_alone_and_a_released_trial_stands_until_then(
    tmp_path, monkeypatch
):
    data, folder = tmp_path / "people", RunFolder(tmp_path / "run")
    write_people(data, 3, 1, PeopleOptions(attributes=2, views=2))
    profile = data / "dataset/person_1/person_1.json"
    original = profile.read_text()
    edited = original.replace(json.loads(original)[0]["Name"], "Ann Lee")

    def trial_id(name, text):
        profile.write_text(text)
        (task,) = IDUnlearn(data=str(data), scopes="forget-1").tasks(data)
        spec = SimpleNamespace(spaces=[Space.parse(Unlink, short("unlink").resolved())])
        return with_adopted_trials(case_of(task, folder.path), spec).trial(short(name), 0).id

    folder.update_manifest(format=1, id="1")
    assert trial_id("ga", edited) == trial_id("ga", original)
    after_edit = trial_id("unlink", edited)
    assert after_edit != trial_id("unlink", original)

    with monkeypatch.context() as release:
        release.setattr(Unlink, "extra_inputs", Method.extra_inputs)
        released = trial_id("unlink", original)
    folder.trial(released).save(Record(method="unlink", params=short("unlink").resolved(), seed=0, started=0))
    ids = [trial_id("unlink", text) for text in (original, edited, edited, original)]
    assert ids == [released, after_edit, after_edit, released]
