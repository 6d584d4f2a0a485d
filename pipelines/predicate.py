"""What a receipt says about a run, beside the digests of its files."""

import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from rlqual.evidence.codec import to_json
from rlqual.evidence.layout import RunFolder
from rlqual.evidence.views import ArmEvidence, PhaseEvidence, RunEvidence, WorkerEvidence
from rlqual.files import package_versions, sha256_file
from rlqual.gates.result import Judgement
from rlqual.pipelines import folders
from rlqual.pipelines.plans import ModelFiles


def build_predicate(
    folder: RunFolder, run: RunEvidence, judgement: Judgement, earlier: dict[str, Any] | None = None
) -> dict[str, Any]:
    """`earlier` is the receipt's that this one replaces, from the machine that trained."""
    return {
        **judgement.to_json(),
        "name": run.header.name,
        "started": run.header.started,
        "finished": folders.now(),
        "recipe": run.header.recipe,
        "command": run.header.command,
        "reference": next((to_json(arm.plan.reference) for arm in run.arms if arm.plan.reference), None),
        "digests": {arm.name: _digests(arm) for arm in run.arms},
        "model_files": {arm: _model_files(folder, arm) for arm in run.header.arms},
        "checkpoints": earlier["checkpoints"] if earlier else _checkpoint_digests(folder, run.header.arms),
        "phases": {arm.name: {phase.name: _phase(phase) for phase in arm.phases} for arm in run.arms},
        "packages": _packages(run),
        "hardware": earlier["hardware"] if earlier else _hardware(),
        **({"replay_hardware": _hardware()} if earlier else {}),
    }


def _packages(run: RunEvidence) -> dict[str, str]:
    """Of the Python that trained, which for a script need not be ours."""
    starts = (worker.start for arm in run.arms for worker in arm.workers if worker.start)
    return next((start.packages for start in starts if start.packages), None) or package_versions()


def _digests(arm: ArmEvidence) -> dict[str, str]:
    """The driver's own; for a script, which the driver does not load, those of its first worker too."""
    start = next((worker.start for phase in arm.phases for worker in phase.workers if worker.start), None)
    return {**(start.inputs.hashes if start else {}), **arm.plan.inputs.hashes}


def _model_files(folder: RunFolder, arm: str) -> dict[str, str]:
    files = folders.read_or_none(folders.model_files_record(folder, arm), ModelFiles)
    return files.sha256 if files else {}  # a script's run has none


def _checkpoint_digests(folder: RunFolder, arms: list[str]) -> dict[str, str]:
    files = sorted(path for arm in arms for path in folder.checkpoints(arm).rglob("*") if path.is_file())
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        names = (file.relative_to(folder.path).as_posix() for file in files)
        return dict(zip(names, pool.map(sha256_file, files), strict=True))


def _phase(phase: PhaseEvidence) -> dict[str, Any]:
    outcome = to_json(phase.outcome) if phase.outcome else {"status": "missing"}
    outcome.pop("kind", None)
    if phase.order:
        snapshots = {name: digest for own in phase.workers if own.order for name, digest in own.order.files.items()}
        packages = phase.replay.packages if phase.replay else None
        outcome["replay"] = {"own_model": bool(phase.order.own_model), "packages": packages, "snapshots": snapshots}
    return {**outcome, "workers": [_worker(worker) for worker in phase.workers]}


def _worker(worker: WorkerEvidence) -> dict[str, Any]:
    place = (
        {**to_json(worker.start.process), "device": worker.start.device, "python": worker.start.python}
        if worker.start
        else {}
    )
    return {"rank": worker.rank, **place, "usage": worker.done.usage if worker.done else {}}


def _hardware() -> dict[str, Any]:
    """Of the driver's machine. Each worker's device stands with its phase."""
    return {
        "host": platform.node(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "processor": _processor(),
        "cores": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": _gpus(),
    }


def _gpus() -> list[str]:
    if torch := sys.modules.get("torch"):
        with suppress(RuntimeError):  # a broken GPU must not cost the receipt that reports it
            return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return []


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()
