"""A head and maybe a second node as real Ray processes, in a child that takes orders on its standard input.

`ray start` refuses a second node while Ray is held to loopback, so this uses the class that Ray's own tests use.
"""

import json
import sys
from pathlib import Path

import psutil
from ray.cluster_utils import Cluster

resources, dashboard_port, (head_port, *other_ports) = json.loads(sys.argv[1])
quick_to_notice = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
head = {"include_dashboard": bool(dashboard_port), "dashboard_port": dashboard_port}
cluster = Cluster()
cluster.add_node(**resources, **head, dashboard_agent_listen_port=head_port, _system_config=quick_to_notice)
for port in other_ports:
    # In the head's folder, the second node would replace a job's working folder under its driver.
    second = cluster.add_node(**resources, dashboard_agent_listen_port=port, temp_dir=str(Path.cwd() / "2"))
print(json.dumps(cluster.address), flush=True)
for order in map(str.strip, sys.stdin):
    if order == "kill the second node":
        raylet = psutil.Process(second.all_processes["raylet"][0].process.pid)
        for process in [raylet, *raylet.children(recursive=True)]:
            process.kill()
    if order == "add a node":
        cluster.add_node(
            **resources, wait=False, dashboard_agent_listen_port=0, temp_dir=str(Path.cwd() / "3")
        )
    free = cluster.global_state.available_resources_per_node().values()
    print(json.dumps({name: sum(node.get(name, 0) for node in free) for name in ("CPU", "GPU")}), flush=True)
