"""Ties Dagster's runs to run folders, and deletes the checkpoints of old ones."""

import os
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

import dagster as dg

from rlqual.evidence.layout import RunFolder
from rlqual.pipelines import folders

ORIGIN = "dagster.json"
JOB = "rlqual_qualify"
FOLDER_TAG = "rlqual/run_dir"
FINGERPRINT_TAG = "rlqual/fingerprint"
OVERRIDES_TAG = "rlqual/overrides"
PARTITION_TAG = "dagster/partition"
_PROCESS_TAG = ".dagster/rlqual_process"  # the UI hides tags that begin so
REPORT_PATH = "/reports/{run_id}"
RUNNING = [dg.DagsterRunStatus.STARTING, dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.CANCELING]


@dataclass(frozen=True)
class Origin:
    """dagster.json in a run folder, under its receipt."""

    partition: str
    dagster_run: str
    fingerprint: dict[str, str]
    overrides: list[str]


def new_folder(runs: Path, partition: str, run_id: str) -> Path:
    """Names sort by age."""
    name = quote(partition, safe="", errors="replace")[:200]
    return runs / name / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{run_id[:8]}"


def origin_of(folder: RunFolder) -> Origin | None:
    return folders.read_or_none(folder.path / ORIGIN, Origin)


def claim(instance: dg.DagsterInstance, run_id: str, folder: RunFolder | None) -> None:
    """Records which process works on the run, and in which folder."""
    process = f"{os.getpid()} {folders.start_time(os.getpid())}"
    instance.add_run_tags(run_id, {_PROCESS_TAG: process, FOLDER_TAG: str(folder.path) if folder else ""})


def folder_of(instance: dg.DagsterInstance, run_id: str | None) -> RunFolder | None:
    """The folder of this run, or of the nearest run that it retries."""
    while run_id and (run := instance.get_run_by_id(run_id)):
        if FOLDER_TAG in run.tags:
            return RunFolder(Path(run.tags[FOLDER_TAG])) if run.tags[FOLDER_TAG] else None
        run_id = run.parent_run_id
    return None


def latest_folders(instance: dg.DagsterInstance, asset: dg.AssetKey, partition: str, limit: int = 1) -> list[RunFolder]:
    """Those of an asset's newest materializations."""
    wanted = dg.AssetRecordsFilter(asset_key=asset, asset_partitions=[partition])
    made = (record.asset_materialization for record in instance.fetch_materializations(wanted, limit).records)
    return [RunFolder(Path(str(path.value))) for one in made if one and (path := one.metadata.get("run_dir"))]


def is_qualification(run: dg.DagsterRun) -> bool:
    return run.job_name == JOB or FOLDER_TAG in run.tags


def was_cut_short(run: dg.DagsterRun) -> bool:
    """Terminated or killed. A run that was rejected, broke off or had bad input has failed in a step."""
    killed = run.is_failure and run.tags.get("dagster/failure_reason") != "STEP_FAILURE"
    return killed or run.status is dg.DagsterRunStatus.CANCELED


def folders_in_use(instance: dg.DagsterInstance, but_for: str) -> set[Path]:
    runs = instance.get_runs(dg.RunsFilter(statuses=RUNNING))
    return {Path(run.tags[FOLDER_TAG]) for run in runs if run.run_id != but_for and run.tags.get(FOLDER_TAG)}


def fail_abandoned_runs(instance: dg.DagsterInstance) -> None:
    """While no server is up, nothing notices a run's death, and the run would hold its pool for ever."""
    for run in instance.get_runs(dg.RunsFilter(statuses=RUNNING)):
        if not _is_alive(run.tags.get(_PROCESS_TAG, "")):
            instance.report_run_failed(run, "Its process died while the server was down. Re-execute it to go on.")


def _is_alive(process: str) -> bool:
    try:
        pid, started = process.split()
        return folders.is_running(int(pid), float(started))
    except ValueError:
        return False


def prune_checkpoints(partition_folder: Path, keep: int, in_use: Collection[Path]) -> list[Path]:
    """Of all but the newest `keep` runs that Dagster made there, and those in use. Returns the runs that lost any.

    A receipt signs checkpoints by digest only, so it stays valid.
    """
    runs = [RunFolder(path) for path in sorted(partition_folder.iterdir(), reverse=True) if not path.is_symlink()]
    pruned = []
    for folder in [run for run in runs if origin_of(run)][keep:]:
        if folder.path not in in_use and (checkpoints := _checkpoints(folder)):
            _pruned_marker(folder).parent.mkdir(exist_ok=True)
            _pruned_marker(folder).touch()
            for path in checkpoints:
                shutil.rmtree(path, ignore_errors=True)
            pruned.append(folder.path)
    return pruned


def was_pruned(folder: RunFolder) -> bool:
    return _pruned_marker(folder).exists()


def _checkpoints(folder: RunFolder) -> list[Path]:
    """The driver's notes lie among them, and stay. No link is followed."""
    root = folders.driver_home(folder).parent
    entries = root.iterdir() if root.is_dir() and not root.is_symlink() else ()
    return [path for path in entries if path != folders.driver_home(folder) and path.is_dir() and not path.is_symlink()]


def _pruned_marker(folder: RunFolder) -> Path:
    return folders.driver_home(folder) / "pruned"
