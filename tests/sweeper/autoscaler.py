"""Ray's own autoscaler on one machine. Its worker nodes are local processes, started within a quota."""

import json
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import yaml
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider
from ray.autoscaler.node_launch_exception import NodeLaunchException

from tests.sweeper.command import marked, until
from tests.sweeper.forking import forking_env
from tests.sweeper.servers import BIN, ROOT, child, free_port, ray_home


class Cloud(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        folder = Path(self.provider_config["folder"])
        quota = json.loads((folder / "quota").read_text())
        for _ in range(count):
            if len(self.non_terminated_nodes({})) > quota:  # the head is among them
                raise NodeLaunchException("QuotaExceeded", "the quota is used up", None)
            super().create_node_with_resources_and_labels(node_config, tags, 1, resources, labels)
            (folder / "joined").touch()


class Autoscaler:
    def __init__(self, process, env, folder):
        self._process, self.env, self.folder = process, env, folder

    def set_quota(self, nodes):
        (self.folder / "quota").write_text(str(nodes))

    def worker_nodes(self):
        """Their raylets."""
        found = []
        for process in marked(self._process.mark):
            with suppress(psutil.Error):
                if process.name() == "raylet" and f"--node_id={FAKE_HEAD_NODE_ID}" not in process.cmdline():
                    found.append(process)
        return found

    def has_worker(self):
        return (self.folder / "joined").exists()

    def lose_worker_nodes(self):
        """As when a cloud takes its spot machines back, and has no others."""
        self.set_quota(0)
        (self.folder / "joined").unlink()
        for raylet in self.worker_nodes():
            for process in [raylet, *raylet.children(recursive=True)]:
                with suppress(psutil.Error):
                    process.kill()

    def until(self, condition):
        until(lambda: self._process.poll() is not None or condition())
        assert self._process.poll() is None


def _config(folder, address, worker, min_workers):
    provider = {
        "type": "external",
        "module": f"{__name__}.Cloud",
        "gcs_address": address,
        "folder": str(folder),
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    }
    # The rest is the project's own file, without its commands for a cloud's machines.
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    commands = "initialization setup head_setup worker_setup head_start_ray worker_start_ray".split()
    kinds = {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}},
        "worker": {"resources": worker, "node_config": {}, "min_workers": min_workers},
    }
    return (config | {f"{name}_commands": [] for name in commands}) | {
        "provider": provider,
        "max_workers": 2,
        "idle_timeout_minutes": 0.5,
        "head_node_type": "ray.head.default",
        "available_node_types": kinds,
        "file_mounts": {},
        "cluster_synced_files": [],
    }


@contextmanager
def autoscaler(worker, head_cpus=0, min_workers=0, quota=2):
    """A head, and up to two nodes with the resources `worker`."""
    with ray_home() as (folder, env):
        port = free_port()
        address = f"127.0.0.1:{port}"
        (folder / "cluster.yaml").write_text(yaml.safe_dump(_config(folder, address, worker, min_workers)))
        (folder / "quota").write_text(str(quota))
        head = {
            "PYTHONPATH": str(ROOT),
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
            "RAY_health_check_period_ms": "1000",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "AUTOSCALER_METRIC_PORT": str(free_port()),
        }
        options = {
            "port": port,
            "num-cpus": head_cpus,
            "autoscaling-config": folder / "cluster.yaml",
            "include-dashboard": False,
            "dashboard-agent-listen-port": 0,
            "min-worker-port": 0,
            "max-worker-port": 0,
        }
        command = [BIN / "ray", "start", "--head", "--block", *(f"--{k}={v}" for k, v in options.items())]
        with child(command, forking_env(env | head), stdout=subprocess.DEVNULL) as process:
            cluster = Autoscaler(process, env | {"RAY_ADDRESS": address}, folder)
            cluster.until((folder / "ray/ray_current_cluster").exists)
            yield cluster
