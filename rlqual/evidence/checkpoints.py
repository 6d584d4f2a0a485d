"""Summaries of the checkpoints that a trainer saved, small enough to keep and the same for any sharding."""

from dataclasses import dataclass

from rlqual.evidence.arrays import Floats


@dataclass(frozen=True)
class TensorSummary:
    role: str  # weight, master, first, second (Adam's moments), momentum or other
    dtype: str
    checksum: int
    nonzero: bool
    finite: bool
    probes: Floats  # at coordinates fixed by its name and size


@dataclass(frozen=True)
class CheckpointSummary:
    name: str
    after_update: int | None
    tensors: dict[str, TensorSummary]
    steps: dict[str, float]  # the optimizer's counters
    schedule: dict[str, str]  # rates and the scheduler's state

    def of_role(self, *roles: str) -> dict[str, TensorSummary]:
        return {name: tensor for name, tensor in self.tensors.items() if tensor.role in roles}
