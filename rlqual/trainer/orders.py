"""What passes between a worker and its sampler, and what the worker keeps of it until it is trained on."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from rlqual.evidence.records import SamplerReport
from rlqual.evidence.trajectories import Trajectory


@dataclass(frozen=True)
class Draw:
    """One sample to draw."""

    id: int
    group: int
    prompt_id: str
    epoch: int
    stream: int


@dataclass(frozen=True)
class Request:
    draws: list[Draw]
    weights: dict[str, Tensor] | None  # the trained tensors; None for a sampler that shares the learner's


@dataclass(frozen=True)
class Reply:
    samples: list[Trajectory]  # without advantages
    report: SamplerReport


class Sampler(Protocol):
    """Reaches a SamplerService that answers requests in the order they were submitted."""

    def submit(self, request: Request) -> Any: ...

    def result(self, handle: Any) -> Reply: ...


@dataclass
class Order:
    """This worker's share of a rollout that is not yet trained on."""

    index: int
    policy_version: int
    draws: list[Draw]
    reply: Reply | None = None
    handle: Any = None


@dataclass
class Batch:
    """This worker's share of the rollout in training."""

    index: int
    samples: list[Trajectory]
    old_logprobs: dict[str, list[float]] = field(default_factory=dict)  # by sample id, for its later updates
