"""A run's evidence in memory, joined over workers. Adapters for other trainers' files build these directly."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from rlqual.evidence.arrays import Probes, RowGradients
from rlqual.evidence.checkpoints import CheckpointSummary
from rlqual.evidence.declaration import Declaration
from rlqual.evidence.records import (
    Checkpoint,
    Done,
    Evaluation,
    Export,
    Heldout,
    Outcome,
    Plan,
    Rollout,
    RunHeader,
    Sample,
    Start,
    TrainedRow,
    Update,
)
from rlqual.evidence.replays import WitnessedRewards, WitnessedRollout, WitnessedUpdate


@dataclass
class WorkerEvidence:
    rank: int
    start: Start | None = None
    rollouts: dict[int, Rollout] = field(default_factory=dict)
    updates: dict[int, Update] = field(default_factory=dict)
    probes: dict[int, Probes] = field(default_factory=dict)
    witnessed_rollouts: dict[int, WitnessedRollout] = field(default_factory=dict)
    witnessed_updates: dict[int, WitnessedUpdate] = field(default_factory=dict)
    row_gradients: dict[int, RowGradients] = field(default_factory=dict)
    witnessed_rewards: WitnessedRewards | None = None
    checkpoint: Checkpoint | None = None
    heldout: Heldout | None = None
    export: Export | None = None
    before: Evaluation | None = None
    after: Evaluation | None = None
    done: Done | None = None


@dataclass(frozen=True)
class Batch:
    """One rollout, over all workers."""

    phase: str
    index: int
    shares: list[Rollout]  # by rank

    @property
    def after_update(self) -> int:
        return self.shares[0].after_update

    @cached_property
    def samples(self) -> list[Sample]:
        return sorted((sample for share in self.shares for sample in share.samples), key=lambda sample: sample.id)

    @cached_property
    def groups(self) -> dict[int, list[Sample]]:
        groups = defaultdict(list)
        for sample in self.samples:
            groups[sample.group].append(sample)
        return dict(sorted(groups.items()))


@dataclass(frozen=True)
class Step:
    """One update, over all workers."""

    phase: str
    index: int
    workers: list[WorkerEvidence]

    @property
    def shares(self) -> list[Update]:
        return [worker.updates[self.index] for worker in self.workers]

    @cached_property
    def rows(self) -> list[TrainedRow]:
        return [row for share in self.shares for row in share.rows]

    @property
    def gradient_norm(self) -> float | None:
        """On the first worker."""
        return self.shares[0].gradient_norm


@dataclass
class PhaseEvidence:
    name: str
    workers: list[WorkerEvidence] = field(default_factory=list)
    outcome: Outcome | None = None  # None: it has not run, or its driver died
    checkpoints: list[CheckpointSummary] = field(default_factory=list)  # oldest first
    misaligned: dict[int, str] = field(default_factory=dict)  # by update: a per-token list that was too long or short
    drifting: set[int] = field(default_factory=set)  # updates whose log-probabilities may follow an optimizer step

    @property
    def finished(self) -> bool:
        return self.outcome is not None and self.outcome.status == "finished"

    @property
    def batches(self) -> list[Batch]:
        """The rollouts that every worker recorded."""
        indices = _common([set(worker.rollouts) for worker in self.workers])
        return [Batch(self.name, index, [worker.rollouts[index] for worker in self.workers]) for index in indices]

    @property
    def steps(self) -> list[Step]:
        """The updates that every worker completed."""
        indices = _common([set(worker.updates) for worker in self.workers])
        return [Step(self.name, index, self.workers) for index in indices]


@dataclass(frozen=True)
class Timeline:
    """One way through the updates: the continuous phase, or split and then resume."""

    phases: list[PhaseEvidence]

    @cached_property
    def batches(self) -> list[Batch]:
        return [batch for phase in self.phases for batch in phase.batches]

    @cached_property
    def steps(self) -> list[Step]:
        return [step for phase in self.phases for step in phase.steps]

    @cached_property
    def _samples(self) -> dict[tuple[int, int], Sample]:
        return {(batch.index, sample.id): sample for batch in self.batches for sample in batch.samples}

    def sample_of(self, row: TrainedRow) -> Sample | None:
        return self._samples.get((row.rollout, row.sample))

    def batch(self, index: int) -> Batch | None:
        return next((batch for batch in reversed(self.batches) if batch.index == index), None)


@dataclass
class ArmEvidence:
    name: str
    plan: Plan = field(default_factory=Plan)
    continuous: PhaseEvidence = field(default_factory=lambda: PhaseEvidence("continuous"))
    split: PhaseEvidence = field(default_factory=lambda: PhaseEvidence("split"))
    resume: PhaseEvidence = field(default_factory=lambda: PhaseEvidence("resume"))
    damage: list[str] = field(default_factory=list)  # files that are missing, changed or unreadable

    @property
    def phases(self) -> list[PhaseEvidence]:
        return [self.continuous, self.split, self.resume]

    @property
    def declared(self) -> Declaration | None:
        starts = (worker.start for phase in self.phases for worker in phase.workers)
        return self.plan.declared or next((start.declared for start in starts if start), None)

    @property
    def timelines(self) -> list[Timeline]:
        return [Timeline([self.continuous]), Timeline([self.split, self.resume])]


@dataclass
class RunEvidence:
    header: RunHeader
    arms: list[ArmEvidence]


def _common(indices: list[set[int]]) -> list[int]:
    return sorted(set.intersection(*indices)) if indices else []
