"""Replays what the workers of one phase left for it, in one process, and writes the results beside their evidence."""

import math
import shutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from rlqual.errors import RlqualError
from rlqual.evidence import Declaration, Segment, Timeline, Trajectory, WorkerEvidence
from rlqual.evidence.arrays import Floats, RowGradients
from rlqual.evidence.codec import read_record, write_arrays, write_record
from rlqual.evidence.declaration import with_inferred
from rlqual.evidence.layout import REPLAY, WorkerFolder
from rlqual.evidence.reader import read_phase
from rlqual.evidence.replays import Replay, ReplayedRollout
from rlqual.evidence.snapshots import DropoutDraw, ModelRecord, SnapshotFolder
from rlqual.files import package_versions, sha256_file
from rlqual.models.forward import as_index, has_plain_attention
from rlqual.reference.slopes import carries_signal, with_entropy_cutoffs
from rlqual.replay import SMALL_MODEL, weights
from rlqual.replay.gradients import TrainedRows, replay_rows, trainer_temperature
from rlqual.replay.plain import PlainModel
from rlqual.replay.samples import replay_samples, score

SAMPLES_OF_A_SMALL_MODEL, SAMPLES_OF_A_LARGE_MODEL = 16, 6  # of one rollout on one worker


def replay_phase(
    phase_folder: Path,
    snapshots: Path,
    *,
    own_model: nn.Module | None = None,
    model_folder: Path | None = None,  # where the recorded one has moved
    device: str | None = None,
    progress: Callable[[str], None] = lambda text: None,
) -> None:
    """Raises RlqualError if the model cannot be brought back. The snapshots go once the results are written."""
    replay = _PhaseReplay(phase_folder, SnapshotFolder(snapshots))
    record = replay.record
    progress("loading the model for replay")
    folder = model_folder or (Path(record.folder) if record.folder else None)
    model = own_model or weights.stock_model(record, folder, device)
    weights.prepare(model, record)
    replay.run(PlainModel(model, record.forward_dtype, record.used_as, record.tf32), own_model is not None, progress)
    shutil.rmtree(snapshots, ignore_errors=True)


class _PhaseReplay:
    def __init__(self, phase_folder: Path, snapshots: SnapshotFolder) -> None:
        self.snapshots, self.out = snapshots, phase_folder / REPLAY
        self.phase = read_phase(phase_folder)
        is_resume = phase_folder.name == "resume"
        self.timeline = Timeline(
            [read_phase(phase_folder.with_name("split")), self.phase] if is_resume else [self.phase]
        )
        orders = [worker.order for worker in self.phase.workers if worker.order]
        start = self.phase.workers[0].start if self.phase.workers else None
        if start is None or len(orders) < len(self.phase.workers):
            raise RlqualError("a worker left nothing to replay.")
        for name, sha256 in (file for order in orders for file in order.files.items()):
            if not (snapshots.path / name).is_file() or sha256_file(snapshots.path / name) != sha256:
                raise RlqualError(f"{snapshots.path / name} is missing, or is not the snapshot that was taken.")
        self.order = min(orders, key=lambda order: len(order.versions))  # the phase may have broken off
        self.record = read_record(snapshots.model, ModelRecord)
        self.declared: Declaration = start.declared
        earlier = phase_folder.with_name("continuous") / REPLAY / "done.json"
        self.inferred = read_record(earlier, Replay).inferred if is_resume and earlier.exists() else {}
        self._initial: dict[tuple[int, int], list[Floats]] = {}  # by rollout and rank, as the next
        self._claimed: dict[tuple[int, int], ReplayedRollout] = {}

    def run(self, plain: PlainModel, is_own: bool, progress: Callable[[str], None]) -> None:
        for stale in self.out.glob("rank-*"):
            shutil.rmtree(stale)
        self.plain, steps = plain, {step.index: step for step in self.phase.steps}
        plain.stacks_rows = not is_own and has_plain_attention(plain.model)
        for version in self.order.versions:
            weights.advance(plain.model, self.record, self.snapshots, version, len(self.phase.workers))
            if version == self.order.versions[0]:
                plain.widens = not is_own or _runs_in_float32(plain)
                self._infer_temperature(version + 1 if version + 1 in steps else None)
            for batch in self.phase.batches:
                for worker in self.phase.workers if batch.index in self.order.rollouts else []:
                    self._rollout(worker, batch.index, version)
            if version + 1 in self.order.updates and version + 1 in steps:
                progress(f"replaying update {version + 1}")
                by_rank = with_entropy_cutoffs(steps[version + 1].segments_by_rank, self.declared.objective)
                for worker, own, chosen in zip(
                    self.phase.workers, by_rank, self._within_budget(version + 1), strict=True
                ):
                    self._update(worker, version + 1, own, chosen)
        files = {path.relative_to(self.out).as_posix(): sha256_file(path) for path in sorted(self.out.glob("rank-*/*"))}
        write_record(self.out / "done.json", Replay(files, package_versions(), self.inferred))

    def _infer_temperature(self, first_update: int | None) -> None:
        key, declared = "sampling.temperature", self.declared
        if declared.omits(key) and key not in (*declared.inferred, *self.inferred) and first_update:
            shares = (self._rows(own, first_update, own.segments[first_update]) for own in self.phase.workers)
            fitted = (trainer_temperature(self.plain, share, declared) for share in shares)
            self.inferred[key] = next(filter(None, fitted), declared.sampling.temperature)
        self.declared = with_inferred(declared, self.inferred)

    def _rollout(self, worker: WorkerEvidence, index: int, version: int) -> None:
        """Up to three versions bear on it: the initial one, that which the sampler claims, and the learner's."""
        rollout, key = worker.rollouts[index], (index, worker.rank)
        if version not in (0, rollout.policy_version, rollout.after_update) or version > rollout.after_update:
            return
        samples = self._some(worker.trajectories[index])
        if version == 0 < rollout.after_update:
            temperature, renormalised = self.declared.sampling.temperature, self.declared.objective.renormalised
            self._initial[key] = score(self.plain, samples, temperature, renormalised)
        if version not in (rollout.policy_version, rollout.after_update):
            return
        sampled_in = rollout.sampler.settings.get("sampling.dtype") if rollout.sampler else None
        found = replay_samples(self.plain, samples, self.declared, sampled_in)
        initial = self._initial.get(key) or [seen.as_trained for seen in found.samples]
        found = replace(
            found, samples=[replace(one, initial=own) for one, own in zip(found.samples, initial, strict=True)]
        )
        if version < rollout.after_update:
            self._claimed[key] = found
            return
        if claimed := self._claimed.get(key):
            found = replace(found, lagged=claimed.samples, temperature=claimed.temperature, filter=claimed.filter)
        write_record(WorkerFolder.of(self.out, worker.rank).record("replayed-rollout", index), found)

    def _some(self, samples: list[Trajectory]) -> list[Trajectory]:
        is_small = sum(weight.numel() for weight in self.plain.weights.values()) < SMALL_MODEL
        most = SAMPLES_OF_A_SMALL_MODEL if is_small else SAMPLES_OF_A_LARGE_MODEL
        some = samples[:: math.ceil(len(samples) / most) or 1]
        return sorted((sample for sample in some if len(sample.sampled)), key=lambda sample: -len(sample.sampled))

    def _within_budget(self, index: int) -> list[list[int]]:
        """By worker, the places of its segments in whole passes: first those with a signal, from each in turn."""
        by_rank = []
        for worker in self.phase.workers:
            segments, pass_of, places = worker.segments[index], worker.passes[index].of_micro_batch, defaultdict(list)
            for at, segment in enumerate(segments):
                places[pass_of[segment.micro_batch]].append(at)
            passes = []
            for ats in places.values():
                has_signal = any(carries_signal(segments[at], self.timeline.sample_of(segments[at])) for at in ats)
                passes.append((not has_signal, sum(len(segments[at].tokens) for at in ats), worker.rank, ats))
            by_rank.append(sorted(passes, key=lambda one: one[0]))
        in_turn = [one for row in zip_longest(*by_rank) for one in row if one]
        chosen: list[list[int]] = [[] for _ in by_rank]
        spent = 0
        for _, tokens, rank, ats in sorted(in_turn, key=lambda one: one[0]):
            if not spent or spent + tokens <= self.order.tokens:
                chosen[rank] += ats
                spent += tokens
        return [sorted(own) for own in chosen]

    def _update(self, worker: WorkerEvidence, index: int, segments: list[Segment], chosen: list[int]) -> None:
        folder = WorkerFolder.of(self.out, worker.rank)
        probes, columns, tensors = worker.probes[index], worker.passes[index].columns, worker.updates[index].tensors
        coordinates: dict[str, Tensor] = {
            tensors[number].name: as_index(probes.index[columns[probes.tensor[columns] == number]])
            for number in np.unique(probes.tensor[columns])
        }
        trained = self._rows(worker, index, [segments[at] for at in chosen])
        found, gradients = replay_rows(self.plain, trained, self.declared, coordinates)
        if gradients is not None:
            write_arrays(folder.arrays("row-gradients", index), vars(RowGradients(columns, *gradients)))
        if len(found.rows) == len(chosen):
            rows = dict(zip(chosen, found.rows, strict=True))
            found = replace(found, rows=[rows.get(at) for at in range(len(segments))])
        write_record(folder.record("replayed-update", index), found)

    def _rows(self, worker: WorkerEvidence, index: int, segments: list[Segment]) -> TrainedRows:
        file = self.snapshots.draws(worker.rank, index)
        draws = read_record(file, list[DropoutDraw | None]) if file.exists() else []
        return TrainedRows(segments, self.timeline.sample_of, {at: draw for at, draw in enumerate(draws) if draw})


def _runs_in_float32(plain: PlainModel) -> bool:
    try:
        with plain.running(), torch.no_grad():
            plain.logits(np.zeros(2, int), np.ones(1, int))
    except Exception:  # the trainer's own kernels, which may raise anything
        return False
    return True
