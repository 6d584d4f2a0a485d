"""Ordering rollouts from the sampler, and taking them in.

With a lag of L, rollout i + L is ordered just before rollout i is trained on. The lag never depends on timing, so a
resumed run samples what an unbroken one does.
"""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rlqual.evidence.records import Sample
from rlqual.trainer.lagged import Draw, Reply, Request

if TYPE_CHECKING:
    from rlqual.trainer.worker import Worker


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
    samples: list[Sample]
    old_logprobs: dict[str, list[float]] = field(default_factory=dict)  # by sample id, for its later updates


def next_batch(worker: "Worker") -> Batch:
    training = worker.arm.training
    index = worker.updates_done // training.updates_per_rollout + 1
    last = min(index + worker.arm.sampling.lag, math.ceil(training.updates / training.updates_per_rollout))
    for ahead in range(index + len(worker.orders), last + 1):
        worker.orders.append(_order(worker, ahead))
    order = worker.orders.pop(0)
    reply = collect(worker, order)
    everyone = sorted(worker.team.gather([(sample.id, sample.group, sample.reward) for sample in reply.samples]))
    rewards, groups = [reward for _, _, reward in everyone], [group for _, group, _ in everyone]
    advantages = worker.parts.advantages(rewards, groups, worker.objective)
    by_id = {number: advantage for (number, _, _), advantage in zip(everyone, advantages, strict=True)}
    samples = [dataclasses.replace(sample, advantage=by_id[sample.id]) for sample in reply.samples]
    worker.recorder.rollout(samples, index=order.index, policy_version=order.policy_version, sampler=reply.report)
    return Batch(order.index, samples)


def collect(worker: "Worker", order: Order) -> Reply:
    if order.reply is None:
        order.reply, order.handle = worker.sampler.result(order.handle), None
    return order.reply


def _order(worker: "Worker", index: int) -> Order:
    training, group_size = worker.arm.training, worker.arm.sampling.samples_per_prompt
    prompts = worker.data.take(training.prompts_per_update * training.updates_per_rollout)
    streams = worker.parts.stream_seeds(worker, len(prompts) * group_size)
    draws = []
    per_update = training.prompts_per_update * group_size
    for start in range(0, len(streams), per_update):  # every update is shared out, so that no worker sits one out
        for place in worker.parts.share(min(per_update, len(streams) - start), worker.team):
            group = (start + place) // group_size
            draws.append(Draw(start + place, group, *prompts[group], streams[start + place]))
    handle = worker.sampler.submit(Request(draws, worker.weights_for_sampler()))
    return Order(index, worker.updates_done, draws, handle=handle)
