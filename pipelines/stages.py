"""The stages of a qualification, as plain functions of a run folder. The command line and Dagster both call them."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlqual.errors import InputError
from rlqual.evidence import read_run
from rlqual.evidence.codec import read_record, to_json, write_record
from rlqual.evidence.layout import RunFolder
from rlqual.evidence.records import Outcome, Plan, RunHeader
from rlqual.files import write_atomically
from rlqual.gates.result import Judgement
from rlqual.packets.packet import MANIFEST, SPLITS
from rlqual.pipelines import folders
from rlqual.pipelines.attempts import attempt_phase, replay_after
from rlqual.pipelines.audit import audit
from rlqual.pipelines.plans import ModelFiles, model_files, model_folder, plan_recipe
from rlqual.pipelines.predicate import build_predicate
from rlqual.pipelines.recipe_pins import write_reward_pins
from rlqual.receipts import RECEIPT, SigningKey, seal
from rlqual.recipe.schema import Recipe, recipe_from_json
from rlqual.report.files import write_reports
from rlqual.trainer.job import Job
from rlqual.workers import Launcher

__all__ = ["audit", "prepare", "run_phase", "sign"]

Progress = Callable[[str], None]


def silent(*news: object) -> None:
    """Progress that nobody watches."""


@dataclass(frozen=True)
class _Models:
    """Each arm's model folder, so that a revision that moves on the hub does not move under a run."""

    folders: dict[str, str]


def prepare(recipe: Recipe, out: Path | None = None, progress: Progress = silent) -> RunFolder:
    """Checks every input, then makes the run folder with each arm's plan and packet. Bad input leaves no folder."""
    folders.check_free(out)
    planned = plan_recipe(recipe, progress)
    folder = folders.create(out, RunHeader(recipe.name, list(recipe.arms), folders.now(), to_json(recipe)))
    with folders.filling(folder):
        for name, arm in planned.items():
            folders.packet_copy(folder, name).mkdir(parents=True)
            for file in (MANIFEST, *SPLITS):
                shutil.copyfile(arm.packet.folder / file, folders.packet_copy(folder, name) / file)
            digests = ModelFiles(model_files(recipe.arms[name], arm.model_folder))
            write_record(folders.model_files_record(folder, name), digests)
            write_record(folder.plan(name), arm.plan)
        models = _Models({name: str(arm.model_folder) for name, arm in planned.items()})
        write_record(folders.driver_home(folder) / "models.json", models)
    return folder


def run_phase(
    folder: RunFolder,
    arm: str,
    phase: str,
    launcher: Launcher,
    *,
    parts: str | None = None,
    progress: Progress = silent,
) -> Outcome:
    """Runs one phase of the built-in trainer. It is safe to call again: see `attempt_phase`."""

    def launch(replays: bool) -> Outcome:
        job = job_for(folder, arm, phase, parts)
        if replays and job.arm.training.replay:
            job = replace(job, snapshots=folder.snapshots(arm, phase).absolute())
        outcome = launcher.run_phase(job, progress)
        write_reward_pins(folder, arm, job.arm)
        replay_after(folder, arm, phase, outcome, lambda: launcher.run_phase(job.for_replay(), progress))
        return outcome

    return attempt_phase(folder, arm, phase, launch)


def job_for(folder: RunFolder, arm: str, phase: str, parts: str | None = None) -> Job:
    folder = RunFolder(folder.path.absolute())
    settings = saved_recipe(folder).arms[arm]
    declared = read_record(folder.plan(arm), Plan).declared
    if declared is None:
        raise InputError(f"{folder.plan(arm)}: declares nothing for the built-in trainer. Start a new run.")
    models = folders.driver_home(folder) / "models.json"
    model = Path(read_record(models, _Models).folders[arm]) if models.exists() else model_folder(settings)
    packet = folders.packet_copy(folder, arm)
    return Job(settings, phase, folder.phase(arm, phase), folder.checkpoints(arm), packet, model, declared, parts)


def saved_recipe(folder: RunFolder) -> Recipe:
    return recipe_from_json(folders.read_header(folder).recipe or {})


def sign(folder: RunFolder, judgement: Judgement, key: SigningKey, earlier: dict[str, Any] | None = None) -> Path:
    """Writes gates.json and the reports, then the receipt over all of it. A receipt that is there already stays."""
    receipt = folder.path / RECEIPT
    if not receipt.exists():
        folders.release_reserve(folder)
        run = read_run(folder.path)
        gates = {"format": "rlqual.gates", "version": 1, **to_json(judgement.to_json())}
        write_atomically(folder.path / folders.GATES, json.dumps(gates, indent=2).encode() + b"\n")
        write_reports(folder.path, run, judgement)
        seal(folder.path, build_predicate(folder, run, judgement, earlier), key)
    folders.mark_finished(folder)
    return receipt
