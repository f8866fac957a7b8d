import pytest

from sweeper.placement import Node, place
from sweeper.spec import Resources
from trainables.errors import InputError

LAPTOP = [Node(cpus=2, gpus=0)]
CLUSTER = [Node(cpus=8, gpus=0), Node(cpus=96, gpus=8, count=2)]


@pytest.mark.parametrize(
    ("nodes", "asked", "cpus", "gpus", "jobs"),
    [
        (LAPTOP, {}, 1, 0, 2),
        (LAPTOP, {"workers": 2}, 0.98, 0, 1),  # leaves room for the trial's driver
        (LAPTOP, {"workers": 4}, 0.49, 0, 1),
        (LAPTOP, {"cpus_per_worker": 2}, 2, 0, 1),
        (CLUSTER, {}, 4, 1, 16),
        (CLUSTER, {"workers": 4}, 4, 1, 4),
        (CLUSTER, {"gpus_per_worker": 0.25}, 3, 0.25, 64),
    ],
)
def test_what_is_left_out_fits_the_cluster(nodes, asked, cpus, gpus, jobs):
    placement = place(Resources(**asked), nodes)
    assert (placement.cpus, placement.gpus, int(1 / placement.share)) == (cpus, gpus, jobs)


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
