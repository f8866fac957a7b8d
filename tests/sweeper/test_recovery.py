"""The parts of recovery that need no Ray: whose fault counts, what it may say, and the store's retries."""

import multiprocessing
import pickle
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from pyarrow.fs import FileSystem

from sweeper.runtime.cluster.placement import Node, place
from sweeper.runtime.failures import Kind, root_cause, to_job_error, worker_death
from sweeper.spec.schema import Resources
from sweeper.store import storage
from sweeper.store.folder import RunFolder
from tests.sweeper.servers import flaky_bucket


def test_the_root_cause_survives_the_pickling_by_which_ray_sends_it():
    cause = root_cause({0: to_job_error(ValueError("Ann Lee")), 1: worker_death(RuntimeError("killed"))})
    assert vars(pickle.loads(pickle.dumps(cause))) == vars(cause)


def _gloo_group(path, rank):
    return dist.ProcessGroupGloo(dist.FileStore(str(path), 2), rank, 2, timedelta(seconds=120))


@pytest.mark.slow
def test_the_rank_with_the_cause_wins_over_one_that_lost_its_peer(tmp_path):
    peer = multiprocessing.get_context("spawn").Process(target=_gloo_group, args=(tmp_path / "store", 1))
    peer.start()
    with pytest.raises(RuntimeError) as raised:
        _gloo_group(tmp_path / "store", 0).allreduce([torch.ones(1)]).wait()
    peer.join()
    lost = to_job_error(raised.value)
    assert (lost.kind, "by peer" in lost.reason) == (Kind.LOST_PEER, True)
    assert root_cause({0: lost, 1: worker_death(RuntimeError("killed"))}).reason == "a worker died"
    nccl = dist.DistBackendError(
        "NCCL error in: NCCLUtils.cpp:77\nError while creating shared memory segment"
    )
    cause = root_cause({0: lost, 1: to_job_error(nccl)})
    assert "shared memory segment" in cause.reason
    assert cause.details.index("shared memory segment") < cause.details.index("by peer")


def test_a_message_that_only_mentions_a_backend_is_not_shown():
    fault = pickle.loads(pickle.dumps(to_job_error(RuntimeError("Ann Lee, 3 Igloo Road, NCCL error"))))
    assert (fault.kind, str(fault)) == (Kind.JOB, "RuntimeError")
    assert ("Ann Lee" in fault.details, "Ann Lee" in repr(fault)) == (True, False)


@pytest.mark.slow
def test_the_file_system_that_ray_train_gets_still_retries(monkeypatch):
    with flaky_bucket(monkeypatch) as bucket:
        storage.write(file := RunFolder.at(bucket.address("run")).path / "a", "text")
        files, path = pickle.loads(pickle.dumps(storage.file_system_and_path(file)))
        assert files == file.store[0]
        assert [files.open_input_stream(path).read() for _ in range(20)] == [b"text"] * 20
        # Enough to use up the AWS SDK's standard quota of retries.
        assert {files.get_file_info(path).size for _ in range(1500)} == {4}
        assert bucket.faults() >= 150
        bucket.fail_next(3)
        assert files.get_file_info(path).size == 4
        bucket.fail_next(3)
        plain = pickle.loads(pickle.dumps(FileSystem.from_uri(bucket.address("run"))[0]))
        with pytest.raises(OSError, match="AWS Error"):  # pyarrow's own gives up sooner
            plain.get_file_info(path)


@pytest.mark.parametrize(("gpus_a_node", "strategy"), [(8, "STRICT_PACK"), (2, "PACK")])
def test_ray_train_is_told_to_keep_workers_on_one_node_where_one_can_hold_them(
    gpus_a_node, strategy, tmp_path, monkeypatch
):
    from sweeper.runtime import train_launch

    monkeypatch.setattr(train_launch.ray, "put", lambda job: job)  # it would start Ray
    placement = place(Resources(workers=4), [Node(32, gpus_a_node, count=2)])
    job = SimpleNamespace(
        name="ga", folder=RunFolder(tmp_path).trial("a"), setup=SimpleNamespace(placement=placement)
    )
    trainer = train_launch._trainer(job, tmp_path, one_machine=False, retries=0, callbacks=[])
    assert trainer.scaling_config.placement_strategy == strategy
