"""What ten times the updates, samples or response length costs the built-in trainer and its recorder on SmolLM2.

python benchmarks/scaling.py
"""

import dataclasses
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

BASE = {"training.updates": 2, "sampling.samples_per_prompt": 8, "sampling.max_new_tokens": 16}


def never_stopping() -> Any:
    """Trainer parts under which every response has the full length."""
    from rlqual.trainer.parts import Parts

    usual = Parts().sampler_settings
    return Parts(sampler_settings=lambda task: dataclasses.replace(usual(task), stop_tokens=()))


def measure(keys: dict[str, int]) -> dict[str, float]:
    from builtin_trainer import peak_bytes, ready_worker

    from rlqual.trainer.updates import run_update

    overrides = [f"{key}={value}" for key, value in keys.items()] + [
        "training.prompts_per_update=1",
        "training.split_after=1",
    ]
    with (
        tempfile.TemporaryDirectory() as folder,
        ready_worker(Path(folder), overrides, "cpu", "scaling:never_stopping") as worker,
    ):
        started = time.perf_counter()
        for _ in range(worker.arm.training.updates):
            run_update(worker, never_stopping())
        return {
            "tokens": worker.tokens_trained,
            "seconds": time.perf_counter() - started,
            "peak GB": peak_bytes("cpu") / 1e9,
            "evidence MB": sum(path.stat().st_size for path in Path(folder).rglob("*")) / 1e6,
        }


def main() -> None:
    cases = {"base": BASE} | {f"{key} x 10": BASE | {key: 10 * value} for key, value in BASE.items()}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        results = dict(zip(cases, pool.map(measure, cases.values()), strict=True))
    base = results["base"]
    print(f"| | {' | '.join(base)} |\n|{'---|' * (len(base) + 1)}")
    for name, result in results.items():
        print(f"| {name} | {' | '.join(f'{value:.4g} ({value / base[key]:.1f}x)' for key, value in result.items())} |")


if __name__ == "__main__":
    main()
