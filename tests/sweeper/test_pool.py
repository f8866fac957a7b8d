"""What an actor of the Ray Data pool makes of its rows."""

import json
from dataclasses import replace

from sweeper.runtime import pool
from sweeper.runtime.answering import answer_test
from sweeper.runtime.cluster.placement import Node, place
from sweeper.runtime.request import Setup
from sweeper.spec.schema import Resources
from sweeper.stages import probes as final_probes
from sweeper.store.folder import RunFolder
from sweeper.store.trial_folder import Record
from tests.trainables.training import short
from trainables.models.source import Source
from trainables.training.trial import TrialRunner
from trainables.weighed import output_from_json


def test_an_actor_answers_the_probes_in_its_rows_and_not_the_filling(load_model, task, tmp_path, monkeypatch):
    runner = TrialRunner(load_model(), task)
    monkeypatch.setattr(pool, "runner_for", lambda setup: runner)
    setup = Setup("case", Source("m", "v"), None, RunFolder(tmp_path), (), place(Resources(), [Node(1, 0)]))
    # The task does not know these, so they can only have come in the rows.
    probes = [replace(probe, prompt=f"Who is {n}?") for n, probe in enumerate(task.probes("test")[:3])]
    batch = pool.PoolBatch(setup, [], pool.as_column(probes))
    block = pool._block({7: batch}, size=5)
    (outcome,) = pool._Actor(final_probes._answer, {batch.setup_key: setup})(block).to_pylist()
    assert (block.num_rows, outcome["batch"]) == (5, 7)
    assert list(map(output_from_json, json.loads(outcome["json"])["value"])) == runner.answer(probes)


def test_a_trial_gives_its_own_test_probes_the_pools_answers(load_model, task, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_BATCH_SIZE", 3)
    runner, folder = TrialRunner(load_model(), task), RunFolder(tmp_path).trial("id")
    list(runner.run(short("retrain-short", lr=0.05), 0))
    runner.model.adapters.save(folder.adapter, "m")
    record = Record(method="ga-diff", params={}, seed=0, started=0)
    answer_test(folder, runner, record)
    probes = task.probes("test")

    def from_pool(adapters, probes):
        return list(map(output_from_json, final_probes._answer(runner, adapters, probes)))

    from_files = [from_pool([folder.adapter], [probe])[0] for probe in probes]
    assert folder.outputs(task, "test") == from_files != from_pool([], probes)
    assert folder.metrics(task, "test") and record.test_seconds > 0
