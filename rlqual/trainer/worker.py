"""Everything that one worker holds during a phase, and what passes between it and its sampler."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rlqual.capture.door import Capture
from rlqual.evidence.codec import from_json, to_json
from rlqual.evidence.records import SamplerReport
from rlqual.evidence.trajectories import Trajectory
from rlqual.recipe.schema import Arm, Objective
from rlqual.trainer.job import Job
from rlqual.trainer.logprobs import Scoring
from rlqual.trainer.policy import copy_weights, trainable
from rlqual.trainer.task import DataOrder, Task
from rlqual.trainer.team import Team, whole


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


@dataclass
class Worker:
    job: Job
    team: Team
    device: torch.device
    task: Task
    objective: Objective
    scoring: Scoring
    clip_norm: float | None
    model: nn.Module
    reference: nn.Module | None
    unsharded: nn.Module | None  # ranks decode for different numbers of steps, which a sharded model cannot do
    optimizer: Optimizer
    scheduler: LRScheduler
    sampler: Sampler
    sampler_has_own_weights: bool
    data: DataOrder
    generator: torch.Generator
    last_update: int
    capture: Capture = field(init=False)
    updates_done: int = 0
    tokens_trained: int = 0  # in this phase, by all workers
    orders: list[Order] = field(default_factory=list)
    batch: Batch | None = None

    @property
    def arm(self) -> Arm:
        return self.job.arm

    @property
    def sharded(self) -> bool:
        return self.unsharded is not None

    def whole_model(self) -> nn.Module:
        """The live weights in a model that one worker can run alone. Every worker must ask at the same time."""
        if self.unsharded is None:
            return self.model
        for name, weight in trainable(self.model).items():
            copy_weights(self.unsharded, {name: whole(weight)})
        return self.unsharded

    def collect(self, order: Order) -> Reply:
        if order.reply is None:
            order.reply, order.handle = self.sampler.result(order.handle), None
        return order.reply

    def state(self) -> dict[str, Any]:
        """For the capture. Replies are left out, as whether one has arrived yet is a matter of timing."""
        waiting = [[order.index, order.policy_version, order.draws] for order in self.orders]
        pending = hashlib.sha256(json.dumps(to_json([self.batch, waiting])).encode()).hexdigest()
        return {"cursor": self.data.cursor, "rng.sampling": self.generator.get_state(), "pending": pending}

    def pending(self) -> dict[str, Any]:
        """Waits for the rollouts on order: the weights that they are drawn from are not in the checkpoint."""
        for order in self.orders:
            self.collect(order)
        return {"batch": to_json(self.batch), "orders": to_json(self.orders)}

    def set_pending(self, pending: dict[str, Any]) -> None:
        self.batch = None if pending["batch"] is None else from_json(pending["batch"], Batch)
        self.orders = [from_json(order, Order) for order in pending["orders"]]
