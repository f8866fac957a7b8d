"""What the shipped cluster files can become, and how a sweep is fitted to that."""

from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.kuberay.node_provider import KubernetesHttpApiClient

from sweeper.runtime.cluster.capacity import ASSUMED_TRIALS, Capacity, kuberay_types, worker_types
from sweeper.runtime.cluster.placement import Node
from sweeper.spec.schema import Resources
from trainables.errors import InputError

ROOT = Path(__file__).parents[2]
HEAD = Node(cpus=8, gpus=0)


def read(name):
    return yaml.safe_load((ROOT / name).read_text())


@pytest.fixture(params=["cluster.yaml", "deploy/rayjob.yaml"])
def shipped(request, monkeypatch):
    if request.param == "cluster.yaml":
        return Capacity([HEAD, *worker_types(read(request.param))])
    cluster = {
        "metadata": {"name": "sweeper-abc", "namespace": "lab"},
        "spec": read(request.param)["spec"]["rayClusterSpec"],
    }
    monkeypatch.setattr(
        KubernetesHttpApiClient, "get", lambda _, path: {"rayclusters/sweeper-abc": cluster}[path]
    )
    monkeypatch.setenv("RAY_CLUSTER_NAME", "sweeper-abc")
    monkeypatch.setenv("RAY_CLUSTER_NAMESPACE", "lab")
    return Capacity([HEAD, *kuberay_types()])


def test_the_shipped_clusters_are_sized_by_their_32_gpus_while_none_is_alive(shipped):
    narrow, wide, widest = (shipped.place(Resources(workers=count)) for count in (1, 8, 32))
    assert (narrow.on_gpu, narrow.cpus, narrow.max_workers) == (True, 4, 32)
    assert (wide.fits_one_node, widest.fits_one_node) == (True, False)
    assert not narrow.fits([HEAD])
    with pytest.raises(InputError, match=r"32 GPUs at its largest\) can hold at most 32"):
        shipped.place(Resources(workers=33))


def test_the_overall_limit_is_shared_by_the_node_types():
    kinds = {
        "head": {"resources": {"CPU": 8}},
        "small": {"resources": {"CPU": 8, "GPU": 1}},
        "large": {"resources": {"CPU": 32, "GPU": 4}, "max_workers": 2},
        "closed": {"resources": {"CPU": 96, "GPU": 8}, "max_workers": 0},
    }
    config = {"max_workers": 3, "head_node_type": "head", "available_node_types": kinds}
    assert Capacity([HEAD, *worker_types(config)]).place(Resources()).max_workers == 2 * 4 + 1


def test_cpus_are_never_a_guess_where_the_limits_are_unknown():
    capacity = Capacity([HEAD], unknown="403 Forbidden")
    with pytest.raises(InputError, match=r"403 Forbidden.*Set resources\.gpus_per_worker"):
        capacity.place(Resources())
    placement = capacity.place(Resources(workers=4, gpus_per_worker=1))
    assert (placement.on_gpu, placement.fits_one_node, placement.max_workers) == (
        True,
        False,
        4 * ASSUMED_TRIALS,
    )
    assert not capacity.place(Resources(gpus_per_worker=0)).on_gpu
    assert Capacity([HEAD, Node(8, 1)], unknown="403 Forbidden").place(Resources()).on_gpu


def test_the_cluster_file_hands_a_new_mount_to_the_user_that_runs_ray():
    cluster = read("cluster.yaml")
    commands = "\n".join(cluster["setup_commands"])
    assert commands.index("sudo mount") < commands.index(f"sudo chown {cluster['auth']['ssh_user']} /shared")
