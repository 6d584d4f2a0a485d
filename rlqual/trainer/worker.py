"""Everything that one worker holds during a phase."""

import dataclasses
import hashlib
import json
from typing import Any

import torch
from torch import Tensor, nn

from rlqual.capture.tensors import whole
from rlqual.evidence.codec import from_json, to_json
from rlqual.rewards.shaping import parse_shaping
from rlqual.trainer.devices import seed_everything
from rlqual.trainer.job import Job
from rlqual.trainer.lagged import LocalSampler, RemoteSampler, SamplerService, load_task, sampling_in_use
from rlqual.trainer.logprobs import Scoring
from rlqual.trainer.parts import load_parts
from rlqual.trainer.policy import copy_weights, trainable
from rlqual.trainer.rollouts import Batch, Order, collect
from rlqual.trainer.sharding import shard
from rlqual.trainer.team import Team
from rlqual.witness.rewards import Rescorer


class Worker:
    """Starts at the initial weights, in every phase."""

    def __init__(self, job: Job, team: Team, device: torch.device, remote_sampler: RemoteSampler | None = None) -> None:
        self.job, self.team, self.device = job, team, device
        self.arm = arm = job.arm
        self.parts = parts = load_parts(job.parts)
        self.task = task = load_task(job, parts)
        self.objective = objective = parts.loss_settings(arm)
        self.clip_norm = arm.optimizer.clip_norm
        self.scoring = Scoring(
            temperature=arm.sampling.temperature,
            dtype=arm.model.dtype,
            fast=arm.training.layout == "auto",
            every_loop=objective.name == "rltt",
            entropy=objective.entropy_coef != 0,
            renormalise=objective.score_centering is not None and job.declared.sampling.filtered,
        )
        self.sharded = arm.workers.sharding == "fsdp2"
        model = parts.load_policy(arm, task.model_folder)
        self.reference = self._place(parts.build_reference(model)) if objective.kl_beta else None
        self.model = self._place(model)
        # Ranks decode for different numbers of steps, which a sharded model cannot do.
        self._unsharded = parts.load_policy(arm, task.model_folder).to(device) if self.sharded else None
        self.optimizer = parts.build_optimizer(self.model, arm)
        self.scheduler = parts.build_scheduler(self.optimizer, arm)
        self._sampler_has_own_weights = arm.sampling.own_weights or arm.sampling.lag > 0 or self.sharded
        shared = self._unsharded if self._sampler_has_own_weights else self.model
        self.sampler = remote_sampler or LocalSampler(SamplerService(job, str(device), task=task, model=shared))

        self.updates_done = 0
        self.last_update = arm.training.split_after if job.phase == "split" else arm.training.updates
        self.tokens_trained = 0  # in this phase, by all workers
        self.data = parts.data_order([row.id for row in task.packet.train], arm.training.shuffle, arm.training.seed)
        self.generator = torch.Generator().manual_seed(arm.training.seed)
        self.orders: list[Order] = []
        self.batch: Batch | None = None
        seed_everything(arm.training.seed + team.rank)

        self.recorder = parts.recorder(
            job.phase_folder,
            job.phase,
            job.declared,
            self.model,
            self.optimizer,
            inputs=task.inputs(),
            heldout={row.id: task.prompt_tokens[row.id] for row in task.packet.heldout},
            scheduler=self.scheduler,
            replay=arm.training.replay,
            rescore=Rescorer(
                task.tokenizer, task.reward, parse_shaping(arm.shaping), task.rows, arm.scoring.timeout_seconds
            ),
            witness_model=self.whole_model if self.sharded else None,
        )

    def _place(self, model: nn.Module) -> nn.Module:
        return shard(model, self.team.size, self.device) if self.sharded else model.to(self.device)

    def whole_model(self) -> nn.Module:
        """The live weights in a model that one worker can run alone. Every worker must ask at the same time."""
        if self._unsharded is None:
            return self.model
        for name, weight in trainable(self.model).items():
            copy_weights(self._unsharded, {name: whole(weight)})
        return self._unsharded

    def weights_for_sampler(self) -> dict[str, Tensor] | None:
        if not self._sampler_has_own_weights:
            return None
        weights = {name: weight.detach() for name, weight in trainable(self.model).items()}
        if isinstance(self.sampler, LocalSampler) and not self.sharded:
            return weights
        return {name: whole(weight).to("cpu", copy=True) for name, weight in weights.items()}

    def settings(self) -> dict[str, Any]:
        """Read back from the live loss and sampler. A remote sampler reports its own with each rollout."""
        settings = {f"objective.{key}": value for key, value in dataclasses.asdict(self.objective).items()}
        if isinstance(self.sampler, LocalSampler):
            settings |= sampling_in_use(self.sampler.service.settings, self.sampler.service.shaping)
        return settings | {"optimizer.clip_norm": self.clip_norm}

    def state(self) -> dict[str, Any]:
        """For the recorder. Replies are left out, as whether one has arrived yet is a matter of timing."""
        waiting = [[order.index, order.policy_version, order.draws] for order in self.orders]
        pending = hashlib.sha256(json.dumps(to_json([self.batch, waiting])).encode()).hexdigest()
        return {"cursor": self.data.cursor, "rng.sampling": self.generator.get_state(), "pending": pending}

    def pending(self) -> dict[str, Any]:
        """Waits for the rollouts on order: the weights that they are drawn from are not in the checkpoint."""
        for order in self.orders:
            collect(self, order)
        return {"batch": to_json(self.batch), "orders": to_json(self.orders)}

    def set_pending(self, pending: dict[str, Any]) -> None:
        self.batch = None if pending["batch"] is None else from_json(pending["batch"], Batch)
        self.orders = [from_json(order, Order) for order in pending["orders"]]
