import pytest

from sweeper.planning.plan import make_plan
from sweeper.spec.loading import load_spec
from trainables.errors import InputError


def test_zero_3_is_refused_for_what_needs_whole_weights():
    with pytest.raises(InputError, match="rf-entangle needs each weight's whole gradient"):
        load_spec("idunlearn-paper", ["methods={rf-entangle: {weights: full}}"])
    with pytest.raises(InputError, match="rewrite needs the whole of Vanilla's change"):
        load_spec("idunlearn-paper", ["methods={rewrite: {}}", "finetune.weights=full"])


@pytest.mark.parametrize(
    ("profile", "changes", "too_large"),
    [
        (None, [], 0),
        ("a100", [], 0),
        ("a100", ["resources.offload=false"], 4),
        (None, ["models.4.resources={}"], 1),
    ],
)
def test_with_offload_the_papers_full_weights_fit_two_gpus_of_80_gb(profile, changes, too_large):
    spec = load_spec("idunlearn-paper", changes, profile)
    assert spec.full_weight_towers == {"language", "vision"}
    assert sum("won't fit" in notice for notice in make_plan(spec).notices) == too_large


def test_a_default_that_ids_leave_out_can_be_swept_and_shown():
    (space,) = load_spec("demo-people", ["methods={ga: {weights: [adapter, full]}}"]).spaces
    adapter, full = space.extremes()
    assert adapter.identity() == space.method().identity() != full.identity()
    assert adapter.parameters()["weights"] == "adapter"
    assert space.point_of(adapter.resolved()) == {"weights": "adapter"}


def test_a_search_knows_a_record_that_lacks_a_later_parameter():
    (space,) = load_spec(
        "demo-people", ["methods={manu: {alpha: {uniform: [1, 9]}}}", "search={algorithm: optuna, trials: 3}"]
    ).spaces
    params = space.setting({"alpha": 3}).resolved()
    del params["prunes"], params["iterations"]
    assert space.point_of(params) == {"alpha": 3}
