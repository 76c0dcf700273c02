"""Ray asks cloud metadata addresses and a public DNS address by default. Here it can reach none."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from harness.hosts import hosts

# By default Ray takes half a minute to call a node dead. A slow one still has 10 s for each check.
_SOON_MISSED = {"health_check_period_ms": 300, "health_check_initial_delay_ms": 0}


def require_isolation(namespace):
    """`namespace` is the file of one that the test made."""
    inside = namespace.exists() and namespace.samefile("/proc/thread-self/ns/net")
    if not inside or [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("refusing to start Ray outside a namespace that has only loopback")


@contextlib.contextmanager
def ray_cluster(nodes):
    """A head, and a node for each name. This thread never leaves the namespace."""
    assert "ray" not in sys.modules, "Ray reads its settings when it is imported"
    with hosts(1) as (host,), tempfile.TemporaryDirectory(prefix="ray") as home:
        host.enter()
        require_isolation(Path("/run/netns", host.name))
        os.environ.update(
            HOME=home,
            RAY_TMPDIR=home,
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_USAGE_STATS_ENABLED="0",
            RAY_enable_worker_prestart="0",
            RAY_prestart_worker_first_driver="0",
            PYTHONPATH=os.pathsep.join([str(Path(__file__).parent), os.getenv("PYTHONPATH", "")]),
        )
        import ray
        from ray.cluster_utils import Cluster

        ray._private.node.Node.start_api_server = lambda *_, **__: None
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=_SOON_MISSED)
            made = {name: cluster.add_node(**arguments) for name, arguments in nodes.items()}
            cluster.connect()
            yield SimpleNamespace(
                kill=lambda name: cluster.remove_node(made[name], allow_graceful=False),
                add=lambda name, **arguments: made.update({name: cluster.add_node(**arguments)}),
                restart=lambda name: made.update({name: cluster.add_node(**nodes[name])}),
            )
        finally:
            ray.shutdown()
            _end_processes_on(host)


def _end_processes_on(host):
    listed = subprocess.check_output(["ip", "netns", "pids", host.name], timeout=30)
    for pid in set(map(int, listed.split())) - {os.getpid()}:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
