"""Starts a Ray cluster of two nodes, runs each command line of the JSON argument on it, and prints how they ended.

Such a cluster asks the DNS resolver, so this runs only where loopback is the only network.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    assert len(Path("/proc/net/route").read_text().splitlines()) <= 1, "this network has a way out"
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        Path(scratch, "ray").mkdir()
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(RAY_TMPDIR=scratch, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
        drivers = dict(os.environ)
        os.environ["HOME"] = scratch

        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            for name in ("first", "second"):
                os.environ["NODE_NAME"] = name
                cluster.add_node(num_cpus=1, object_store_memory=2**27, include_dashboard=False)
            ended = []
            for command in json.loads(sys.argv[1]):
                joining = [*command, "--set", f"workers.address={cluster.address}"]
                done = subprocess.run(joining, env=drivers, capture_output=True, text=True)
                ended.append({"status": done.returncode, "stdout": done.stdout, "stderr": done.stderr})
        finally:
            cluster.shutdown()
    print(json.dumps(ended))
