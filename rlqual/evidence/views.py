"""A run's evidence, joined over workers. Adapters for other trainers' files build these directly."""

from collections import defaultdict
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from rlqual.evidence.arrays import PassGradients, Probes, ReferenceProbes, RowGradients
from rlqual.evidence.checkpoints import CheckpointSummary
from rlqual.evidence.declaration import Declaration, with_inferred
from rlqual.evidence.records import (
    Checkpoint,
    Done,
    Evaluation,
    Export,
    Heldout,
    Outcome,
    Plan,
    ReplayOrder,
    Rollout,
    RunHeader,
    Scores,
    Start,
    Update,
)
from rlqual.evidence.replays import Replay, ReplayedRewards, ReplayedRollout, ReplayedUpdate, RewardProbes
from rlqual.evidence.trajectories import Segment, Trajectory


@dataclass
class WorkerEvidence:
    """The mappings go by the number of the rollout or update. Looking a large record up may load it."""

    rank: int
    start: Start | None = None
    rollouts: dict[int, Rollout] = field(default_factory=dict)
    trajectories: MutableMapping[int, list[Trajectory]] = field(default_factory=dict)
    pieces: MutableMapping[int, dict[str, str]] = field(default_factory=dict)  # the text of each token id, for reports
    updates: dict[int, Update] = field(default_factory=dict)
    segments: MutableMapping[int, list[Segment]] = field(default_factory=dict)
    probes: MutableMapping[int, Probes] = field(default_factory=dict)
    passes: MutableMapping[int, PassGradients] = field(default_factory=dict)
    references: MutableMapping[int, ReferenceProbes] = field(default_factory=dict)
    reward_probes: RewardProbes | None = None
    order: ReplayOrder | None = None
    replayed_rollouts: dict[int, ReplayedRollout] = field(default_factory=dict)
    replayed_updates: MutableMapping[int, ReplayedUpdate] = field(default_factory=dict)
    row_gradients: MutableMapping[int, RowGradients] = field(default_factory=dict)
    replayed_rewards: ReplayedRewards | None = None
    checkpoint: Checkpoint | None = None
    heldout: Heldout | None = None
    export: Export | None = None
    scores: Scores | None = None
    before: Evaluation | None = None
    after: Evaluation | None = None
    done: Done | None = None


@dataclass(frozen=True)
class Batch:
    """One rollout, over all workers. It holds no trajectory itself, so a list of batches costs little."""

    phase: str
    index: int
    workers: list[WorkerEvidence]

    @property
    def shares(self) -> list[Rollout]:
        return [worker.rollouts[self.index] for worker in self.workers]

    @property
    def after_update(self) -> int:
        return self.shares[0].after_update

    @property
    def samples_by_rank(self) -> list[list[Trajectory]]:
        return [worker.trajectories[self.index] for worker in self.workers]

    @property
    def samples(self) -> list[Trajectory]:
        return sorted(chain(*self.samples_by_rank), key=lambda sample: sample.id)

    @property
    def groups(self) -> dict[int, list[Trajectory]]:
        groups = defaultdict(list)
        for sample in self.samples:
            groups[sample.group].append(sample)
        return dict(sorted(groups.items()))

    @property
    def prompt_ids(self) -> list[str]:
        return [group[0].prompt_id for group in self.groups.values()]

    def sample(self, number: int) -> Trajectory | None:
        if number not in self._places:
            return None
        rank, place = self._places[number]
        return self.workers[rank].trajectories[self.index][place]

    @cached_property
    def _places(self) -> dict[int, tuple[int, int]]:
        by_rank = enumerate(self.samples_by_rank)
        return {sample.id: (rank, place) for rank, own in by_rank for place, sample in enumerate(own)}


@dataclass(frozen=True)
class Step:
    """One update, over all workers. Like a batch, it holds nothing large."""

    phase: str
    index: int
    workers: list[WorkerEvidence]

    @property
    def shares(self) -> list[Update]:
        return [worker.updates[self.index] for worker in self.workers]

    @property
    def segments_by_rank(self) -> list[list[Segment]]:
        return [worker.segments[self.index] for worker in self.workers]

    @property
    def segments(self) -> list[Segment]:
        return list(chain(*self.segments_by_rank))

    @property
    def trained_rows(self) -> list[Segment]:
        return [segment for segment in self.segments if len(segment.trained)]

    @property
    def rollouts(self) -> set[int]:
        return {segment.rollout for segment in self.segments}

    @property
    def gradient_norm(self) -> float | None:
        """On the first worker."""
        return self.shares[0].gradient_norm

    @property
    def overflowed(self) -> bool:
        return any(share.overflowed for share in self.shares)


@dataclass
class PhaseEvidence:
    name: str
    workers: list[WorkerEvidence] = field(default_factory=list)
    outcome: Outcome | None = None  # None: it has not run, or its driver died
    replay: Replay | None = None  # version 1 has none, and its results were taken on the live model
    replay_outcome: Outcome | None = None  # of its process
    checkpoints: list[CheckpointSummary] = field(default_factory=list)  # oldest first
    misaligned: dict[int, str] = field(default_factory=dict)  # by update: a per-token list that was too long or short
    drifting: set[int] = field(default_factory=set)  # updates whose log-probabilities may follow an optimizer step

    @property
    def finished(self) -> bool:
        return self.outcome is not None and self.outcome.status == "finished"

    @property
    def order(self) -> ReplayOrder | None:
        return self.workers[0].order if self.workers else None

    @property
    def batches(self) -> list[Batch]:
        """The rollouts that every worker recorded."""
        indices = _common([set(worker.rollouts) for worker in self.workers])
        return [Batch(self.name, index, self.workers) for index in indices]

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
    def _batches(self) -> dict[int, Batch]:
        return {batch.index: batch for batch in self.batches}

    def batch(self, index: int) -> Batch | None:
        return self._batches.get(index)

    def batches_of(self, step: Step) -> list[Batch]:
        return [self._batches[index] for index in sorted(step.rollouts) if index in self._batches]

    def sample_of(self, segment: Segment) -> Trajectory | None:
        batch = self._batches.get(segment.rollout)
        return batch.sample(segment.sample) if batch else None


@dataclass
class ArmEvidence:
    name: str
    plan: Plan = field(default_factory=Plan)
    continuous: PhaseEvidence = field(default_factory=lambda: PhaseEvidence("continuous"))
    split: PhaseEvidence = field(default_factory=lambda: PhaseEvidence("split"))
    resume: PhaseEvidence = field(default_factory=lambda: PhaseEvidence("resume"))
    damage: list[str] = field(default_factory=list)  # files that are missing, changed or unreadable
    first_resume: PhaseEvidence | None = None  # it parted from the continuous run, so `resume` is a second launch

    @property
    def phases(self) -> list[PhaseEvidence]:
        return [self.continuous, self.split, self.resume]

    @property
    def workers(self) -> list[WorkerEvidence]:
        return [worker for phase in self.phases for worker in phase.workers]

    @property
    def declared(self) -> Declaration | None:
        starts = (worker.start for worker in self.workers)
        declared = self.plan.declared or next((start.declared for start in starts if start), None)
        replay = self.continuous.replay
        return with_inferred(declared, replay.inferred) if declared and replay else declared

    @property
    def timelines(self) -> list[Timeline]:
        return [Timeline([self.continuous]), Timeline([self.split, self.resume])]


@dataclass
class RunEvidence:
    header: RunHeader
    arms: list[ArmEvidence]


def _common(indices: list[set[int]]) -> list[int]:
    return sorted(set.intersection(*indices)) if indices else []
