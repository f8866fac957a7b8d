from dataclasses import replace

import pytest
import torch

from sweeper.spec.loading import load_spec
from tests.plain import Plain, kl
from tests.trainables.training import short
from trainables.benchmarks.idunlearn import IDUnlearn
from trainables.benchmarks.idunlearn.graph import build_graph
from trainables.benchmarks.matching import contains_words
from trainables.errors import InputError
from trainables.methods.unlink import excess_over_base, kl_from_base
from trainables.training.context import Context
from trainables.training.step import Batch


@pytest.fixture(scope="module")
def people(release):
    return IDUnlearn(data=str(release), scopes="forget-1").tasks(release)[0]


def test_the_graph_has_every_kind_of_link_and_no_probe_nor_the_name_in_what_is_kept(people):
    graph, (gone,) = people.graph, [person for person in people.people if person.id in people.forgotten]
    assert {row.id.split()[1] for row in graph.links} == {
        "record",
        "forward",
        "reverse",
        "binding",
        "relational",
    }
    assert {row.answer for row in graph.links if " forward " in row.id} >= {gone.attributes["ID Number"]}
    # Nothing had to be dropped for being a probe's wording.
    assert build_graph(people.people, people.forgotten, ()) == graph
    assert any(gone.name in row.answer for row in people.retain)
    for row in graph.records + graph.kept_links:
        assert not contains_words(f"{row.prompt} {row.answer}", gone.name)
    assert any("of someone whose id number" in row.prompt for row in graph.kept_links)
    assert any(row.answer == gone.name and not row.id.startswith(f"{gone.id} ") for row in graph.links)
    owners = {row.id.split()[0] for row in graph.neighbours if row.answer not in gone.attributes.values()}
    assert owners == set(gone.related)


def test_a_shared_value_gets_no_reverse_link_and_a_link_that_is_a_probe_is_dropped(people):
    (gone,) = [person for person in people.people if person.id in people.forgotten]
    reverse = [row for row in people.graph.links if " reverse " in row.id and not row.pictures]
    assert any(gone.attributes["ID Number"] in row.prompt for row in reverse)
    assert not any("gender" in row.prompt for row in reverse)
    asked = replace(reverse[0], prompt=reverse[0].prompt.upper())
    assert set(people.graph.links) - set(build_graph(people.people, people.forgotten, [asked]).links) == {
        reverse[0]
    }


def test_half_of_a_batch_goes_to_the_links_that_are_still_open(people):
    still_open = [row for row in people.graph.links if " reverse " in row.id][:3]
    knows = {*still_open, *people.graph.records}

    def student(asked):
        return [row.answer if row in knows else "Unknown" for row in asked]

    method, context = short("unlink", batch_size=4, probe_size=5000), Context(people, 0, student, list)
    method.prepare(context)
    draw = method.draw(context, 0)
    assert context.logged == {"open_links": 3, "broken_records": 0}
    assert set(draw.forget[:2]) < set(still_open)
    assert (len(draw.forget), len(draw.retain), {row.answer for row in draw.others["denials"]}) == (
        4,
        5,
        {"No"},
    )


def test_the_links_target_is_base_and_not_vanilla(pair, model_folder, people_task):
    (model, _, student), rows = pair, people_task.forget_records
    model.teacher.states(rows)
    base = Plain(model_folder())
    expected = [kl(base.answer(row)[1], student.answer(row)[1]).mean() for row in rows]
    torch.testing.assert_close(
        kl_from_base(Batch(model, rows, rows)), torch.stack(expected), atol=1e-4, rtol=1e-3
    )


def test_it_is_refused_without_a_graph_or_a_base():
    with pytest.raises(InputError, match="needs people's evidence graphs"):
        load_spec("demo", ["methods={unlink: {}}"])
    with pytest.raises(InputError, match="no Base for unlink to follow"):
        load_spec("demo-people", ["methods={unlink: {}}", "finetune=false", "benchmark.retrain=false"])


def test_the_excess_is_that_of_each_true_token_over_base(pair, model_folder, people_task):
    (model, _, student), row = pair, people_task.forget_records[-1]
    tokens, base = Plain(model_folder()).answer(row)
    ratios = (student.answer(row)[1] - base).exp()[range(len(tokens)), tokens]
    torch.testing.assert_close(
        excess_over_base(Batch(model, [row], [row]))[0], ratios.log1p().mean(), atol=1e-4, rtol=1e-3
    )
