"""What this machine offers a run's workers."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from rlqual.errors import InputError
from rlqual.recipe.schema import Arm, Workers


def local_device(workers: Workers) -> str:
    """`cpu` or `cuda`. Refuses GPUs that are not there, which Ray would wait for without end."""
    if workers.device == "cpu":
        return "cpu"
    import torch

    found = torch.cuda.device_count()
    if workers.device == "auto" and not found:
        return "cpu"
    if not found:
        raise InputError(
            f"workers.device is `cuda`, but torch {torch.__version__} finds no GPU here. "
            "Use `--set workers.device=cpu`, or join a cluster with `workers.address`."
        )
    if found < workers.count:
        raise InputError(
            f"workers.count is {workers.count} and each worker needs a GPU of its own, but this machine has {found}. "
            "Lower the count, or use `--set workers.device=cpu`."
        )
    return "cuda"


def given_gpu(ids: Sequence[int | str]) -> str:
    """The device behind Ray's id. Ray shows a worker that GPU alone, unless it is set to leave all visible."""
    visible = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    return f"cuda:{visible.index(str(ids[0])) if visible else int(ids[0])}"


def threads_per_worker(workers: Workers) -> int:
    """The same in every phase, as the number of threads changes how sums round."""
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    available = int(wanted) if wanted.isdecimal() else _usable_cores()
    return max(1, available // workers.count)


def process_count(arm: Arm) -> int:
    """Trainers, and with lag a sampler for each."""
    return arm.workers.count * (2 if arm.sampling.lag else 1)


def _usable_cores() -> int:
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # a container's quota
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(int(quota) // int(period))
    return max(1, min(limits))
