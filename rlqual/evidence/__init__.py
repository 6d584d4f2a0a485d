"""The evidence format: what trainers record, and all that gates may read."""

from rlqual.evidence.arrays import Floats, Integers, Probes, joined
from rlqual.evidence.declaration import Declaration, DeclaredObjective
from rlqual.evidence.reader import read_run
from rlqual.evidence.records import Rollout, Start, State, TensorStep, Update
from rlqual.evidence.replays import ReplayedRollout, ReplayedRow, ReplayedSample
from rlqual.evidence.trajectories import Segment, Trajectory
from rlqual.evidence.views import ArmEvidence, Batch, PhaseEvidence, Step, Timeline, WorkerEvidence

__all__ = ["ArmEvidence", "Batch", "PhaseEvidence", "Step", "Timeline", "WorkerEvidence", "read_run"]
__all__ += ["Declaration", "DeclaredObjective", "Rollout", "Start", "State", "TensorStep", "Update"]
__all__ += ["Floats", "Integers", "Probes", "Segment", "Trajectory", "joined"]
__all__ += ["ReplayedRollout", "ReplayedRow", "ReplayedSample"]
