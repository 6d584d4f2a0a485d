"""Reads a run folder. Damage is noted and reading goes on, so that what is left can still be judged."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from rlqual.errors import InputError
from rlqual.evidence import records
from rlqual.evidence.arrays import Probes, RowGradients
from rlqual.evidence.codec import DamagedEvidence, read_arrays, read_record
from rlqual.evidence.layout import RunFolder, WorkerFolder
from rlqual.evidence.replays import WitnessedRewards, WitnessedRollout, WitnessedUpdate
from rlqual.evidence.version_1 import lift
from rlqual.evidence.views import ArmEvidence, PhaseEvidence, RunEvidence, WorkerEvidence
from rlqual.files import sha256_file

Record = TypeVar("Record")

ARM_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


def read_run(path: Path) -> RunEvidence:
    folder = RunFolder(path)
    if not folder.header.is_file():
        raise InputError(f"{path}: not a run folder, as it has no run.json.")
    header = read_record(folder.header, records.RunHeader)
    if not header.arms or not all(map(ARM_NAME.fullmatch, header.arms)):
        raise DamagedEvidence(f"{folder.header}: `arms` must list at least one plain name.")
    arms = [read_arm(folder, name) for name in header.arms]
    for arm in arms:
        lift(arm, header.recipe)
    return RunEvidence(header, arms)


def read_arm(folder: RunFolder, name: str) -> ArmEvidence:
    reader = _Reader(folder.path)
    plan = reader.optional(folder.plan(name), records.Plan)
    continuous, split, resume = (reader.phase(folder, name, phase) for phase in records.PHASES)
    if plan is None and continuous.workers:
        reader.note(f"{folder.plan(name)}: missing")
    return ArmEvidence(name, plan or records.Plan(), continuous, split, resume, reader.damage)


class _Reader:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.damage: list[str] = []

    def note(self, problem: str) -> None:
        self.damage.append(problem.removeprefix(f"{self.root}/"))

    def optional(
        self, path: Path, kind: type[Record], read: Callable[[Path, type[Record]], Record] = read_record
    ) -> Record | None:
        try:
            return read(path, kind) if path.exists() else None
        except DamagedEvidence as error:
            self.note(str(error))
            return None

    def numbered(self, folder: WorkerFolder, name: str, kind: type[Record]) -> dict[int, Record]:
        found = {index: self.optional(folder.record(name, index), kind) for index in folder.indices(name)}
        return {index: record for index, record in found.items() if record is not None}

    def arrays(self, folder: WorkerFolder, name: str, indices: list[int], kind: type[Record]) -> dict[int, Record]:
        found = {index: self.optional(folder.arrays(name, index), kind, read_arrays) for index in indices}
        return {index: record for index, record in found.items() if record is not None}

    def phase(self, run: RunFolder, arm: str, name: str) -> PhaseEvidence:
        path = run.phase(arm, name)
        phase = PhaseEvidence(name, outcome=self.optional(run.outcome(arm, name), records.Outcome))
        if any(path.glob("rank-*")) or phase.finished:
            first = self.worker(path, 0)
            world_size = min(first.start.world_size, 4096) if first.start else 1
            phase.workers = [first, *(self.worker(path, rank) for rank in range(1, world_size))]
        for worker in phase.workers:
            if phase.finished and worker.done is None:
                self.note(f"{WorkerFolder.of(path, worker.rank).record('done')}: missing")
        return phase

    def worker(self, phase_folder: Path, rank: int) -> WorkerEvidence:
        folder = WorkerFolder.of(phase_folder, rank)
        updates = self.numbered(folder, "update", records.Update)
        worker = WorkerEvidence(
            rank,
            start=self.optional(folder.record("start"), records.Start),
            rollouts=self.numbered(folder, "rollout", records.Rollout),
            updates=updates,
            probes=self.arrays(folder, "probes", list(updates), Probes),
            witnessed_rollouts=self.numbered(folder, "witness-rollout", WitnessedRollout),
            witnessed_updates=self.numbered(folder, "witness-update", WitnessedUpdate),
            row_gradients=self.arrays(folder, "witness-update", list(updates), RowGradients),
            witnessed_rewards=self.optional(folder.record("witness-rewards"), WitnessedRewards),
            checkpoint=self.optional(folder.record("checkpoint"), records.Checkpoint),
            heldout=self.optional(folder.record("heldout"), records.Heldout),
            export=self.optional(folder.record("export"), records.Export),
            before=self.optional(folder.record("evaluation-before"), records.Evaluation),
            after=self.optional(folder.record("evaluation-after"), records.Evaluation),
            done=self.optional(folder.record("done"), records.Done),
        )
        for name, sha256 in (worker.done.files if worker.done else {}).items():
            path = folder.path / Path(name).name
            if not path.is_file():
                self.note(f"{path}: missing")
            elif sha256_file(path) != sha256:
                self.note(f"{path}: changed since its worker wrote it")
        return worker
