"""Everything that one worker holds during a phase."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rlqual.capture.door import Capture
from rlqual.capture.tensors import whole
from rlqual.evidence.codec import from_json, to_json
from rlqual.recipe.schema import Arm, Objective
from rlqual.trainer.data import DataOrder
from rlqual.trainer.job import Job
from rlqual.trainer.logprobs import Scoring
from rlqual.trainer.orders import Batch, Order, Reply, Sampler
from rlqual.trainer.policy import copy_weights, trainable
from rlqual.trainer.task import Task
from rlqual.trainer.team import Team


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
