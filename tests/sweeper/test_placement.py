import pytest

from sweeper.runtime.cluster.placement import Node, place
from sweeper.spec.schema import Resources
from trainables.errors import InputError

LAPTOP = [Node(cpus=2, gpus=0)]
CLUSTER = [Node(cpus=8, gpus=0), Node(cpus=96, gpus=8, count=2)]


@pytest.mark.parametrize(
    ("nodes", "asked", "cpus", "gpus", "jobs"),
    [
        (LAPTOP, {}, 1, 0, 2),
        (LAPTOP, {"workers": 2}, 1, 0, 1),  # the trial's driver takes no CPU
        (LAPTOP, {"workers": 4}, 0.5, 0, 1),
        (LAPTOP, {"cpus_per_worker": 2}, 2, 0, 1),
        (CLUSTER, {}, 4, 1, 16),
        (CLUSTER, {"workers": 4}, 4, 1, 4),
        (CLUSTER, {"gpus_per_worker": 0.25}, 3, 0.25, 64),
    ],
)
def test_what_is_left_out_fits_the_cluster(nodes, asked, cpus, gpus, jobs):
    placement = place(Resources(**asked), nodes)
    assert (placement.cpus, placement.gpus, int(1 / placement.cluster_share)) == (cpus, gpus, jobs)


@pytest.mark.parametrize(
    ("workers", "one_node", "trials"),
    [(1, True, 24), (3, True, 6), (5, True, 3), (8, True, 3), (9, False, 2)],
)
def test_workers_that_can_share_a_node_do_and_capacity_counts_complete_trials(workers, one_node, trials):
    placement = place(Resources(workers=workers), [Node(96, 8, count=3)])
    assert (placement.fits_one_node, placement.max_workers) == (one_node, trials * workers)
    assert placement.single_worker.max_workers == 24


def test_live_nodes_fit_a_trial_only_in_the_way_that_it_will_be_placed():
    small, large = Node(8, 2), Node(32, 8)
    assert place(Resources(workers=4), [small, small]).fits([small, small])
    together = place(Resources(workers=4), [small, small, large])
    assert (together.fits([small, small]), together.fits([large])) == (False, True)


@pytest.mark.parametrize(
    ("nodes", "asked"),
    [
        (LAPTOP, {"workers": 64}),
        (LAPTOP, {"gpus_per_worker": 1}),
        (CLUSTER, {"workers": 17}),
        (CLUSTER, {"cpus_per_worker": 97}),
    ],
)
def test_a_trial_that_could_never_start_is_refused(nodes, asked):
    with pytest.raises(InputError, match="can hold at most"):
        place(Resources(**asked), nodes)
