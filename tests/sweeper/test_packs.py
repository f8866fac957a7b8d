"""Packs on a worker and on Ray: who gets which seat, and what becomes of a run when another fails."""

import json
import shutil
from dataclasses import replace
from queue import Queue
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from sweeper.planning.units import Case, UsersVanilla
from sweeper.runtime import pack_worker, pool
from sweeper.runtime.cluster.placement import Node, place
from sweeper.runtime.dispatch import Dispatch
from sweeper.runtime.job import run_job
from sweeper.runtime.pack_worker import PackWorker, Seat
from sweeper.runtime.packs import Packs, Worker, pack_key
from sweeper.runtime.request import Setup
from sweeper.spec.schema import Resources
from sweeper.stages import probes as final_probes
from sweeper.store.folder import RunFolder
from sweeper.store.trace import Trace
from tests.sweeper.command import Command, ray_workers, sets, sweeper
from tests.sweeper.folders import FEW_HELD_OUT, FEW_PROBES, ONE_ATTACK, demo_runs, results, runs_on
from tests.sweeper.servers import ray_cluster
from tests.trainables.test_given_adapters import KINDS, save_adapter
from tests.trainables.test_model import saved_adapter
from tests.trainables.test_packing import tokens_read
from tests.trainables.training import short
from trainables.methods.ascent.ga import GA
from trainables.methods.finetune import Finetune
from trainables.models.source import Source
from trainables.scaling.points import Scores
from trainables.scaling.tracing import Tracing
from trainables.training.trial import TrialRunner

EIGHT_GPUS = [Node(96, 8)]


@pytest.mark.parametrize(
    ("nodes", "asked", "pack"),
    [
        (EIGHT_GPUS, {}, 8),
        (EIGHT_GPUS, {"pack": 1}, 1),
        (EIGHT_GPUS, {"pack": 4, "workers": 2}, 1),
        (EIGHT_GPUS, {"offload": True}, 1),
        ([Node(2, 0)], {}, 1),
        ([Node(2, 0)], {"pack": 3}, 3),
    ],
)
def test_a_gpu_packs_by_default_and_recomputes_only_on_need(nodes, asked, pack):
    placement = place(Resources(**asked), nodes)
    assert (placement.pack, placement.strategy.gradient_checkpointing) == (pack, None)


@pytest.mark.parametrize(
    ("nodes", "weights", "runs", "gpus"),
    [
        ([Node(16, 1)], 330_000, 12, 0.25),
        ([Node(16, 1)], 256_000_000, 12, 0.5),
        ([Node(16, 1)], 7_000_000_000, 12, 1),
        ([Node(16, 1)], None, 12, 1),
        ([Node(2, 1)], 330_000, 12, 0.5),  # a core for each
        (EIGHT_GPUS, 330_000, 12, 1),  # Ray would put them all on three of the GPUs
    ],
)
def test_workers_share_a_gpu_where_the_model_is_small(nodes, weights, runs, gpus):
    assert place(Resources(), nodes, weights, runs).gpus == gpus
    assert place(Resources(gpus_per_worker=1), nodes, weights, runs).gpus == 1


@pytest.fixture
def packs(monkeypatch):
    """The driver's side, with actors that are there at once and do nothing."""

    def start(self, placement):
        actor = SimpleNamespace(submit=SimpleNamespace(remote=lambda *_: None))
        self._workers.append(Worker(str(len(self._workers)), actor, placement, None))

    monkeypatch.setattr(Packs, "_start", start)
    monkeypatch.setattr(Packs, "_end", lambda self, worker: self._workers.remove(worker))
    return Packs()


def seat_all(packs, placement, count, key="model"):
    seats = []
    while len(seats) < count and (worker := packs.find(placement, key, count - len(seats), [])):
        seats.append(packs.seat(worker, key, None))
    return seats


@pytest.mark.parametrize(("jobs", "loads"), [(3, [1] * 3), (12, [2] * 4 + [1] * 4), (100, [8] * 8)])
def test_every_gpu_gets_a_job_before_any_gets_two(jobs, loads, packs):
    seat_all(packs, place(Resources(), EIGHT_GPUS), jobs)
    assert [len(worker.seats) for worker in packs._workers] == loads


def test_another_model_or_a_wide_trial_waits_for_idle_workers_and_takes_their_place(packs):
    nodes = [Node(16, 2)]
    narrow, wide = place(Resources(), nodes), place(Resources(workers=2), nodes)
    first, second = seat_all(packs, narrow, 2)
    assert not seat_all(packs, narrow, 4, "other") and not packs.make_room(wide, [])
    packs.release(first)
    others = seat_all(packs, narrow, 2, "other")
    assert {seat.worker for seat in others} == {first.worker}
    for seat in (second, *others):
        packs.release(seat)
    assert packs.make_room(wide, []) and not packs._workers


def test_two_models_do_not_end_each_others_workers_while_those_start(packs, monkeypatch):
    start = Packs._start

    def start_slowly(self, placement):
        start(self, placement)
        self._workers[-1].starting = "a call"

    monkeypatch.setattr(Packs, "_start", start_slowly)
    monkeypatch.setattr(Packs, "_note_started", lambda self: None)
    small, large = (place(Resources(), [Node(16, 1)], weights, 8) for weights in (256_000_000, 2_000_000_000))
    assert packs.find(large, "large", 4, []) is None
    (first,) = packs._workers
    assert packs.find(small, "small", 4, []) is None and not packs.make_room(small, [])
    first.starting = None
    assert packs.find(large, "large", 4, []) is first
    packs.tidy(more_to_come=False)
    assert not packs._workers


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_takes_as_much_memory_as_the_backbone_shares_no_worker(people_task, model_folder, tmp_path):
    def key(*methods, kind=None):
        adapters = (save_adapter(model_folder(), tmp_path / kind, KINDS[kind]()),) if kind else ()
        case = Case("d", people_task, Source("m", "v"), Finetune(), None, given=UsersVanilla("m", adapters))
        return pack_key(case, methods)

    fade = short("fade", keep=0.5)
    assert key(short("ga")) == key(fade, kind="patterns") != key(short("ga"), kind="dora") is not None
    assert key(short("mmun-lang", weights="full")) is key(fade, kind="dora") is None


class Failing(GA):
    """It fails in its second step: by a bug, or for want of memory while another run is on the worker."""

    fault: str

    def draw(self, context, step):
        if step and self.fault == "bug":
            raise ValueError("Ann Lee")
        if step and self.fault == "memory" and len(context.student.__self__.model.adapters.trained_bytes) > 1:
            raise torch.OutOfMemoryError
        return super().draw(context, step)


@pytest.fixture
def here(people_task, load_model, tmp_path, monkeypatch):
    """A case whose jobs run in this process."""
    folder, runner = RunFolder(tmp_path / "run"), TrialRunner(load_model(), people_task)
    folder.update_manifest(id="1")
    case = Case("people", people_task, Source("m", "v"), Finetune(), folder, given=UsersVanilla("m"))
    placement = place(Resources(pack=4, checkpoint_interval=0), [Node(1, 0)])
    monkeypatch.setattr("sweeper.runtime.training.runner_for", lambda setup, training: runner)
    monkeypatch.setattr(pack_worker, "has_room_for_another", lambda: True)
    monkeypatch.setattr(
        Dispatch, "setup", lambda _, case: Setup("", case.source, None, folder, (), placement)
    )
    return case


class Diverging(GA):
    def draw(self, context, step):
        context.prepared["step"] = step
        return super().draw(context, step)

    def loss(self, step):
        return super().loss(step) * (torch.nan if step.prepared["step"] >= 5 else 1)


def test_a_run_that_diverges_late_keeps_its_earlier_stops(here, monkeypatch):
    monkeypatch.setattr(type(here.task), "headline", lambda *_: (0.0, 1.0))
    unit = here.trial(Diverging(**short("ga", steps=6).resolved()), 0)
    dispatch = Dispatch({}, True, 0, trials_answer_test=True)
    run_job(dispatch.job(unit, 3, tracing=Tracing(Scores(1, 1), 0.9)), report=lambda progress: None)
    kept = Trace.read(unit.folder).kept
    assert unit.folder.record().status == "diverged" and kept
    for stopped in kept:
        folder = here.folder.trial(stopped.key_in(unit.id))
        assert folder.finished() and folder.record().done == 6 * stopped.stop <= 4
        assert all(
            each.isfinite().all() for each in load_file(folder.adapter / "adapter_model.safetensors").values()
        )


def test_a_trial_whose_test_probes_fail_keeps_its_training_and_leaves_them_to_the_pool(here, monkeypatch):
    monkeypatch.setattr("sweeper.runtime.answering.answer_batch", Mock(side_effect=MemoryError))
    unit = here.trial(short("ga"), 0)
    run_job(Dispatch({}, True, 0, trials_answer_test=True).job(unit, 1), report=lambda progress: None)
    assert unit.trained and final_probes.unanswered([unit]) == [(unit, "test")]


def test_on_a_worker_each_job_finishes_fails_or_is_pruned_by_itself(here):
    case = here
    methods = [short("ga", steps=6), short("ga-diff", steps=6)]
    methods += [Failing(**short("ga").resolved(), fault=fault) for fault in ("bug", "memory")]
    units = [case.trial(method, 0) for method in methods]
    seated = [(Seat("", unit.id, unit is units[1]), Dispatch({}, True, 0).job(unit, 2)) for unit in units]
    worker = PackWorker()
    with worker._changed:  # so that they begin together
        for seat, job in seated:
            worker.submit(seat, job)

    while not isinstance(worker.next_event(*seated[1], False, False), dict):
        pass
    units[1].folder.prune_request.write_text("")
    for seat, job in (seated[1], seated[0], *seated[2:]):
        while worker.next_event(seat, job, False, True) != "ended":
            pass
    assert worker.next_event(*seated[0], False, False) == "ended"  # for a trial that takes a dead one's place
    records = [unit.folder.record() for unit in units]
    assert [(record.status, record.done) for record in records] == [
        ("finished", 6),
        ("pruned", 3),
        ("failed", 1),
        ("finished", 3),
    ]
    assert (records[0].pack, records[2].reason, records[3].resumed_at) == (4, "ValueError", [1])


def test_a_worker_whose_pack_cannot_go_on_ends_so_that_ray_restarts_it(monkeypatch, capsys):
    codes = Queue()
    monkeypatch.setattr(pack_worker.os, "_exit", codes.put)
    monkeypatch.setattr(PackWorker, "_serve", Mock(side_effect=RuntimeError("Ann Lee")))
    PackWorker()
    assert codes.get(timeout=60) == 1
    assert "RuntimeError" in (printed := capsys.readouterr().err) and "Ann Lee" not in printed


def test_ray_datas_actor_answers_for_several_adapters_in_one_batch(load_model, task, tmp_path, monkeypatch):
    runner, probes = TrialRunner(load_model(), task), task.probes("test")[:3]
    monkeypatch.setattr(pool, "runner_for", lambda setup: runner)
    placement = place(Resources(pack=3), [Node(2, 0)])
    setup = Setup("case", Source("m", "v"), None, RunFolder(tmp_path), (), placement)
    stacks = [[saved_adapter(runner.model, tmp_path / str(seed), seed)] for seed in range(2)]
    batches = [
        pool.PoolBatch(setup, stack, pool.as_column(probes[n:]), "key") for n, stack in enumerate(stacks)
    ]
    batches.append(replace(batches[0], adapters=[tmp_path / "missing"]))
    actor, found = pool._Actor(final_probes._answer, {batches[0].setup_key: setup}), []
    passes = tokens_read(
        runner.model, lambda: found.extend(actor(pool._block(dict(enumerate(batches)), 9)).to_pylist())
    )
    *good, failed = [json.loads(row["json"]) for row in found]
    alone = []
    for number, stack in enumerate(stacks):
        own = tokens_read(
            runner.model, lambda n=number, s=stack: alone.append(final_probes._answer(runner, s, probes[n:]))
        )
    assert [outcome["value"] for outcome in good] == alone and alone[0][1:] != alone[1]
    assert len(passes) < 1.5 * len(own) and failed["failure"]

    many = dict.fromkeys(range(7), batches[0]) | {7: replace(batches[0], pack_key=None)}
    assert list(map(len, pool.in_packs(many, workers=2))) == [3, 2, 2, 1]
    assert list(map(len, pool.in_packs(many, workers=7))) == [1] * 8


ONE_WORKER = "resources={pack: 4, cpus_per_worker: 1.5, checkpoint_interval: 0}"


@pytest.fixture(scope="module")
def on_ray(demo):
    with ray_cluster(nodes=1, num_cpus=2) as cluster:
        yield cluster.env


def records_in(folder, kind="trials"):
    run = RunFolder(folder)
    found = (
        run.trial(path.name) if kind == "trials" else run.reference(path.name)
        for path in (folder / kind).glob("*")
    )
    return {each.path.name: record for each in found if (record := each.record())}


@pytest.mark.slow
def test_a_killed_workers_pack_resumes_to_the_weights_of_single_runs(demo, copy):
    trials = list(results(copy).query("method == 'ga'")["trial"])
    for trial in trials:
        shutil.rmtree(copy / "trials" / trial)
    command = Command("run", "demo", "--out", copy, *sets(ONE_WORKER))
    command.wait_until(
        lambda: all((copy / "trials" / trial / "checkpoints/state").exists() for trial in trials)
    )
    (worker,) = ray_workers(command.mark, "PackWorker")
    worker.kill()
    command.finish()

    records, runs = records_in(copy), demo_runs(copy)
    for trial in trials:
        assert (records[trial].status, records[trial].pack, len(records[trial].resumed_at)) == (
            "finished",
            4,
            1,
        )
        assert (runs[trial].info.status, runs[trial].data.tags["pack"]) == ("FINISHED", "4")
        ours, alone = (
            torch.cat(
                [
                    each.flatten()
                    for each in load_file(
                        root / "trials" / trial / "adapter/adapter_model.safetensors"
                    ).values()
                ]
            )
            for root in (copy, demo.snapshot)
        )
        assert (ours - alone).abs().mean() < 1e-6
    columns = ["trial", "status", "leak", "exposed_people", "chosen"]
    assert results(copy)[columns].equals(results(demo.snapshot)[columns])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("search", "rates", "statuses"),
    [
        ("{algorithm: optuna, trials: 6, prune: asha}", "{loguniform: [1e-4, 1e-1]}", {"finished", "pruned"}),
        ("{algorithm: front, trials: 4, evaluations: 1}", "[1e-4, 3e-4, 1e-3, 2e-3]", {"finished"}),
        ("{algorithm: ladder, trials: 1}", "[1e-4, 1e-3]", {"finished"}),
    ],
    ids=["optuna", "front", "ladder"],
)
def test_each_search_runs_in_packs(search, rates, statuses, on_ray, copy):
    shutil.rmtree(copy / "trials")
    changes = [f"search={search}", f"methods={{ga: {{lr: {rates}, steps: 20}}}}", ONE_WORKER, ONE_ATTACK]
    changes += [FEW_PROBES, FEW_HELD_OUT]
    if "ladder" in search:  # a rung's seeds make its pack
        changes += ["seeds=[0, 1]", "finetune.seed=0"]
    else:
        changes += ["exposure.count=false", "select.by=leak"]
    sweeper("run", "demo", "--out", copy, *sets(*changes), env=on_ray)
    assert set(results(copy).query("method == 'ga'")["status"]) == statuses
    assert max(record.pack for record in records_in(copy).values()) > 1


@pytest.mark.slow
def test_vanilla_and_the_retrains_are_one_pack(on_ray, small_spec, tmp_path):
    changes = {"finetune": {"epochs": 2, "batch_size": 1}, "scopes": ["forget-1", "forget-2"], "methods": {}}
    spec = small_spec(benchmark={"retrain": True, "max_new_tokens": 40}, **changes)
    sweeper("run", spec, "--out", tmp_path / "run", *sets(ONE_WORKER), env=on_ray)
    records = records_in(tmp_path / "run", "references").values()
    assert sorted((each.method, each.status, each.pack) for each in records) == [
        ("retrain", "finished", 3),
        ("retrain", "finished", 3),
        ("vanilla", "finished", 3),
    ]
    assert {run.info.status for run in runs_on(f"sqlite:///{tmp_path}/run/mlflow.db")} == {"FINISHED"}


@pytest.mark.slow
def test_trials_that_need_a_worker_to_themselves_take_turns_with_a_pack(on_ray, small_spec, tmp_path):
    spec = small_spec(
        methods={"mmun-lang": {"weights": "full", "batch_size": 8}, "ga": {"steps": 40, "lr": [1e-4, 1e-3]}}
    )
    sweeper("run", spec, "--out", tmp_path / "run", *sets(ONE_WORKER), env=on_ray)
    found = sorted((each.method, each.status, each.pack) for each in records_in(tmp_path / "run").values())
    assert found == [("ga", "finished", 2), ("ga", "finished", 2), ("mmun-lang", "finished", 1)]
