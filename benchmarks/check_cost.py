"""What a default `rlqual check` of a TRL script costs, beside the same three launches without it.

python benchmarks/check_cost.py [--new-tokens N] [--model NAME] [--profile] [--json]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from builtin_trainer import narrow_model

from rlqual.evidence import read_run
from rlqual.evidence.declaration import SAVE

JOB = str(Path(__file__).with_name("metered_job.py"))


def timed(command: list[str], folder: Path) -> float:
    started = time.perf_counter()
    subprocess.run(command, cwd=folder, stdout=sys.stderr, check=True)
    return time.perf_counter() - started


def readings(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))]


def measure(folder: Path, model: str, new_tokens: int) -> tuple[dict[str, float], Counter[str]]:
    job, meters = folder / "job", {side: folder / side for side in ("checked", "plain")}
    for own in (job, *meters.values()):
        own.mkdir()
    script = [sys.executable, JOB, "--model", model, "--new-tokens", str(new_tokens)]
    check = [sys.executable, "-m", "rlqual", "check", "--out", "run", "--key", "../keys/rlqual.key", "--"]
    timed([sys.executable, "-m", "rlqual", "keygen", "--out", str(folder / "keys")], job)
    check_seconds = timed([*check, *script, "--meter", str(meters["checked"])], job)

    (arm,) = read_run(job / "run").arms
    assert arm.declared is not None
    last, split, saves = arm.declared.updates, arm.declared.split_after, arm.declared.events.get(SAVE, [])
    launches = [
        ["--stop", last, "--save", *saves],
        ["--stop", split, "--save", split],
        ["--stop", last, "--resume", f"out/checkpoint-{split}"],
    ]
    plain_seconds = sum(timed([*script, "--meter", str(meters["plain"]), *map(str, own)], job) for own in launches)

    checked, plain = readings(meters["checked"]), readings(meters["plain"])
    spent = sum((Counter(one["seconds"]) for one in checked), Counter[str]())
    snapshots, own = spent.pop("snapshots", 0.0), spent.pop("job")
    peak, plain_peak = (max(one["peak_bytes"] for one in side) for side in (checked, plain))
    return {
        "check_ratio": check_seconds / plain_seconds,
        "capture_overhead": spent.total() / own,
        "snapshot_seconds": snapshots,  # in all
        "memory_ratio": peak / plain_peak,
        "check_seconds": check_seconds,
        "plain_seconds": plain_seconds,
        "replay_seconds": json.loads(next(job.glob("run/**/continuous/replay/outcome.json")).read_text())["seconds"],
        "updates": 2 * last,
        "update_seconds": (own + spent.total()) / (2 * last),
        "plain_update_seconds": sum(one["seconds"]["job"] for one in plain) / (2 * last),
        "peak_gb": peak / 1e9,
        "plain_peak_gb": plain_peak / 1e9,
    }, spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--new-tokens", type=int, default=1024)
    parser.add_argument("--model", help="by default a narrow random one, with SmolLM2's vocabulary")
    parser.add_argument("--profile", action="store_true", help="also list where the capture spends its time")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        results, spent = measure(folder, options.model or narrow_model(folder / "model"), options.new_tokens)
    print(json.dumps(results) if options.json else "\n".join(f"{key:24}{value:.3g}" for key, value in results.items()))
    for function, seconds in spent.most_common(15 * options.profile):
        print(f"{seconds:8.2f} s  {function}", file=sys.stderr)


if __name__ == "__main__":
    main()
