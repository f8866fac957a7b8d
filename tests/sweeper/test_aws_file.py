"""What Ray's AWS provider makes of cluster.yaml, without a call to AWS."""

from copy import deepcopy
from pathlib import Path

import pytest
import yaml
from botocore.loaders import Loader
from botocore.model import ServiceModel
from botocore.validate import validate_parameters
from ray.autoscaler._private.aws import config as aws

CLUSTER = yaml.safe_load((Path(__file__).parents[2] / "cluster.yaml").read_text())


def test_all_nodes_share_the_users_security_group_and_ray_makes_none(monkeypatch):
    def make_group(config, node_types):
        pytest.fail(f"Ray would open SSH to everyone on {node_types}")

    monkeypatch.setattr(aws, "_upsert_security_groups", make_group)
    kinds = aws._configure_security_group(deepcopy(CLUSTER))["available_node_types"]
    assert [kind["node_config"]["SecurityGroupIds"] for kind in kinds.values()] == [["sg-CHANGE-ME"]] * 2


@pytest.mark.parametrize("kind", CLUSTER["available_node_types"])
def test_a_nodes_settings_fit_ec2s_request(kind):
    """Ray's schema does not look inside `node_config`."""
    ec2 = ServiceModel(Loader().load_service_model("ec2", "service-2"))
    request = CLUSTER["available_node_types"][kind]["node_config"] | {"MinCount": 1, "MaxCount": 1}
    validate_parameters(request, ec2.operation_model("RunInstances").input_shape)
