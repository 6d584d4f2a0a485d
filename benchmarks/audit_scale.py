"""The time and peak memory of `rlqual audit` on long responses, at ten times fewer, and over more updates.

python -m benchmarks.audit_scale [--trajectories 4096] [--tokens 2000]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.support.evidence import Size, write_run

GROUP = 8


def audit(trajectories: int, tokens: int, updates: int) -> dict[str, float]:
    """One launch, whose first two updates are replayed at 8,010 probes, as a real model's are."""
    size = Size(trajectories // GROUP, GROUP, tokens, 89, updates, 1, stops=False, restarts=False, replayed=2)
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1) as elsewhere:  # a child's peak memory starts at its parent's
            elsewhere.submit(write_run, Path(folder), size).result()
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "rlqual", "audit", folder], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            sys.exit(f"The run of {trajectories} trajectories did not qualify.")
        files = [file for file in Path(folder).rglob("*.*") if not file.name.startswith(("row-gradients", "passes"))]
        stored = sum(file.stat().st_size for file in files) / (trajectories * tokens * updates)
    return {"seconds": round(seconds, 1), "peak_gb": round(usage.ru_maxrss / 1e6, 2), "bytes_a_token": round(stored, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trajectories", type=int, default=4096)
    parser.add_argument("--tokens", type=int, default=2000)
    arguments = parser.parse_args()
    whole, tenth = arguments.trajectories, arguments.trajectories // 10 // GROUP * GROUP
    cases = {"one_update": (whole, 1), "a_tenth": (tenth, 1), "two_updates": (whole, 2), "six_updates": (whole, 6)}
    print(json.dumps({name: audit(count, arguments.tokens, updates) for name, (count, updates) in cases.items()}))


if __name__ == "__main__":
    main()
