"""What an actor of the Ray Data pool makes of its rows."""

import json
from dataclasses import replace

from sweeper import final_probes, pool
from sweeper.folder import RunFolder
from sweeper.job import Setup
from sweeper.placement import Node, place
from sweeper.spec import Resources
from trainables.models.source import Source
from trainables.trial import Bench


def test_an_actor_answers_the_probes_in_its_rows_and_not_the_filling(load_model, task, tmp_path, monkeypatch):
    bench = Bench(load_model(), task)
    monkeypatch.setattr(pool, "bench_for", lambda setup: bench)
    setup = Setup("case", Source("m", "v"), None, RunFolder(tmp_path), (), place(Resources(), [Node(1, 0)]))
    # The task does not know these, so they can only have come in the rows.
    probes = [replace(probe, prompt=f"Who is {n}?") for n, probe in enumerate(task.probes("test")[:3])]
    piece = pool.Piece(setup, [], pool.as_column(probes))
    block = pool._block(7, piece, size=5)
    (outcome,) = pool._Actor(final_probes._answer, {piece.case: setup})(block).to_pylist()
    assert (block.num_rows, outcome["piece"]) == (5, 7)
    assert json.loads(outcome["json"])["value"] == bench.answer(probes)
