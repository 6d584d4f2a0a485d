"""Reads a run folder. Damage is noted and reading goes on, so that what is left can still be judged.

Large records stay on disk once they are checked, and only the last ones used are in memory.
"""

import functools
import re
from collections import UserDict, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from rlqual.errors import InputError
from rlqual.evidence import records, version_1
from rlqual.evidence.arrays import PassGradients, Probes, ReferenceProbes, RowGradients
from rlqual.evidence.codec import DamagedEvidence, read_arrays, read_record
from rlqual.evidence.layout import FIRST_RESUME, REPLAY, RunFolder, WorkerFolder
from rlqual.evidence.replays import Replay, ReplayedRewards, ReplayedRollout, ReplayedUpdate, RewardProbes
from rlqual.evidence.trajectories import Segment, Trajectory
from rlqual.evidence.views import ArmEvidence, PhaseEvidence, RunEvidence, WorkerEvidence
from rlqual.files import sha256_file

Record = TypeVar("Record")

ARM_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
LARGEST_KEPT = 2**18  # bytes of a record that stays in memory


def read_run(path: Path) -> RunEvidence:
    folder = RunFolder(path)
    if not folder.header.is_file():
        raise InputError(f"{path}: not a run folder, as it has no run.json.")
    header = read_record(folder.header, records.RunHeader)
    if not header.arms or not all(map(ARM_NAME.fullmatch, header.arms)):
        raise DamagedEvidence(f"{folder.header}: `arms` must list at least one plain name.")
    reader = _Reader(folder)
    arms = [reader.arm(name) for name in header.arms]
    for arm in arms:
        version_1.add_left_out(arm, header.recipe)
    return RunEvidence(header, arms)


def read_arm(folder: RunFolder, name: str) -> ArmEvidence:
    return _Reader(folder).arm(name)


def read_phase(path: Path) -> PhaseEvidence:
    """For a reader inside a run, which takes damage as an error."""
    reader = _Reader(RunFolder(path.parents[2]))
    phase = reader.phase(path.parent.name, path.name)
    if reader.damage:
        raise DamagedEvidence(reader.damage[0])
    return phase


class _Shelf(UserDict[int, Any]):
    """Records by number. A large one is there as the function that loads it."""

    def __getitem__(self, index: int) -> Any:
        entry = self.data[index]
        return entry() if callable(entry) else entry


class _Reader:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.damage: list[str] = []
        self._loaded: dict[tuple[str, str], dict[Path, Any]] = defaultdict(dict)  # by name and rank, the newest last

    def arm(self, name: str) -> ArmEvidence:
        self.damage = []
        plan = self.optional(self.folder.plan(name), records.Plan)
        continuous, split, resume = (self.phase(name, phase) for phase in records.PHASES)
        if plan is None and continuous.workers:
            self.note(f"{self.folder.plan(name)}: missing")
        first = self.phase(name, FIRST_RESUME) if self.folder.phase(name, FIRST_RESUME).exists() else None
        damage = list(dict.fromkeys(self.damage))
        return ArmEvidence(name, plan or records.Plan(), continuous, split, resume, damage, first)

    def phase(self, arm: str, name: str) -> PhaseEvidence:
        path = self.folder.phase(arm, name)
        phase = PhaseEvidence(name, outcome=self.optional(self.folder.outcome(arm, name), records.Outcome))
        if any(path.glob("rank-*")) or phase.finished:
            first = self.worker(path, 0)
            world_size = min(first.start.world_size, 4096) if first.start else 1
            phase.workers = [first, *(self.worker(path, rank) for rank in range(1, world_size))]
        for worker in phase.workers:
            if phase.finished and worker.done is None:
                self.note(f"{WorkerFolder.of(path, worker.rank).record('done')}: missing")
        self.replay(phase, path)
        return phase

    def worker(self, phase_folder: Path, rank: int) -> WorkerEvidence:
        folder = WorkerFolder.of(phase_folder, rank)
        rollouts = self.numbered(folder, "rollout", records.Rollout)
        updates = self.numbered(folder, "update", records.Update)
        trajectories = self.shelf(folder, "trajectories", rollouts, list[Trajectory], required=True)
        segments = self.shelf(folder, "segments", updates, list[Segment], required=True)
        rescored = folder.record(version_1.source_of(folder, "rescored")[0])
        worker = WorkerEvidence(
            rank,
            start=self.optional(folder.record("start"), records.Start),
            rollouts={index: rollouts[index] for index in trajectories},
            trajectories=trajectories,
            pieces=self.shelf(folder, "pieces", trajectories, dict[str, str]),
            updates={index: updates[index] for index in segments},
            segments=segments,
            probes=self.shelf(folder, "probes", segments, Probes),
            passes=self.shelf(folder, "passes", segments, PassGradients),
            references=self.shelf(folder, "reference", segments, ReferenceProbes),
            reward_probes=self.optional(folder.record("reward-probes"), RewardProbes),
            order=self.optional(folder.record("replay-order"), records.ReplayOrder),
            replayed_rewards=self.optional(rescored, ReplayedRewards),
            checkpoint=self.optional(folder.record("checkpoint"), records.Checkpoint),
            heldout=self.optional(folder.record("heldout"), records.Heldout),
            scores=self.optional(folder.record("scores"), records.Scores),
            export=self.optional(folder.record("export"), records.Export),
            before=self.optional(folder.record("evaluation-before"), records.Evaluation),
            after=self.optional(folder.record("evaluation-after"), records.Evaluation),
            done=self.optional(folder.record("done"), records.Done),
        )
        self.check_files(folder.path, worker.done.files if worker.done else {})
        return worker

    def replay(self, phase: PhaseEvidence, path: Path) -> None:
        """One that did not finish counts for nothing."""
        phase.replay = self.optional(path / REPLAY / "done.json", Replay)
        phase.replay_outcome = self.optional(path / REPLAY / "outcome.json", records.Outcome)
        if phase.replay:
            self.check_files(path / REPLAY, phase.replay.files)
        elif phase.replay_outcome and phase.replay_outcome.status == "finished":
            self.note(f"{path / REPLAY / 'done.json'}: missing")
        for worker in phase.workers:
            folder = WorkerFolder.of(path / REPLAY if phase.replay else path, worker.rank)
            updates = folder.indices(version_1.source_of(folder, "replayed-update")[0])
            worker.replayed_rollouts = self.numbered(folder, "replayed-rollout", ReplayedRollout)
            worker.replayed_updates = self.shelf(folder, "replayed-update", updates, ReplayedUpdate)
            worker.row_gradients = self.shelf(folder, "row-gradients", worker.segments, RowGradients)

    def check_files(self, folder: Path, digests: dict[str, str]) -> None:
        for name, sha256 in digests.items():
            path = folder / name
            if ".." in path.parts[len(folder.parts) :] or not (path.is_relative_to(folder) and path.is_file()):
                self.note(f"{path}: missing")
            elif sha256_file(path) != sha256:
                self.note(f"{path}: changed since its worker wrote it")

    def note(self, problem: str) -> None:
        self.damage.append(problem.removeprefix(f"{self.folder.path}/"))

    def attempt(self, load: Callable[[], Record]) -> Record | None:
        try:
            return load()
        except DamagedEvidence as error:
            self.note(str(error))
            return None

    def optional(self, path: Path, kind: type[Record]) -> Record | None:
        return self.attempt(lambda: read_record(path, kind)) if path.exists() else None

    def numbered(self, folder: WorkerFolder, name: str, kind: type[Record]) -> dict[int, Record]:
        name = version_1.source_of(folder, name)[0]
        found = {index: self.optional(folder.record(name, index), kind) for index in folder.indices(name)}
        return {index: record for index, record in found.items() if record is not None}

    def shelf(self, folder: WorkerFolder, name: str, indices: Iterable[int], kind: Any, required: bool = False) -> Any:
        shelf, (saved_as, lift) = _Shelf(), version_1.source_of(folder, name)
        for index in indices:
            files = [folder.record(saved_as, index), folder.arrays(saved_as, index)]
            if kind in (Probes, PassGradients, ReferenceProbes, RowGradients):
                path, read = files[1], functools.partial(read_arrays, files[1], kind)
            else:
                path, read = files[0], functools.partial(read_record, files[0], kind, lift)
            load = functools.partial(self._load, (name, folder.path.name), path, read)
            if (required or path.exists()) and (record := self.attempt(load)) is not None:
                is_small = sum(file.stat().st_size for file in files if file.exists()) <= LARGEST_KEPT
                shelf[index] = record if is_small else load
                del record  # else it would be held while the next one loads
        return shelf

    def _load(self, slot: tuple[str, str], path: Path, read: Callable[[], Any]) -> Any:
        """One update may train on the end of a rollout and the start of the next, so two of those are kept."""
        loaded = self._loaded[slot]
        if path not in loaded:
            while len(loaded) >= (2 if slot[0] == "trajectories" else 1):
                del loaded[next(iter(loaded))]
            loaded[path] = read()
        return loaded[path]
