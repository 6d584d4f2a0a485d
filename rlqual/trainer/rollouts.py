"""Ordering rollouts from the sampler, and taking them in.

With a lag of L, rollout i + L is ordered just before rollout i is trained on. The lag never depends on timing, so a
resumed run samples what an unbroken one does.
"""

import dataclasses
import math

from torch import Tensor

from rlqual.capture.tensors import whole
from rlqual.trainer.orders import Batch, Draw, Order, Request
from rlqual.trainer.parts import Parts
from rlqual.trainer.policy import trainable
from rlqual.trainer.sampler_service import LocalSampler
from rlqual.trainer.worker import Worker


def next_batch(worker: Worker, parts: Parts) -> Batch:
    training = worker.arm.training
    index = worker.updates_done // training.updates_per_rollout + 1
    last = min(index + worker.arm.sampling.lag, math.ceil(training.updates / training.updates_per_rollout))
    for ahead in range(index + len(worker.orders), last + 1):
        worker.orders.append(_order(worker, parts, ahead))
    order = worker.orders.pop(0)
    reply = worker.collect(order)
    everyone = sorted(worker.team.gather([(sample.id, sample.group, sample.reward) for sample in reply.samples]))
    rewards, groups = [reward for _, _, reward in everyone], [group for _, group, _ in everyone]
    advantages = parts.advantages(rewards, groups, worker.objective)
    by_id = {number: advantage for (number, _, _), advantage in zip(everyone, advantages, strict=True)}
    samples = [dataclasses.replace(sample, advantage=by_id[sample.id]) for sample in reply.samples]
    worker.capture.rollout(samples, reply.report, index=order.index, policy_version=order.policy_version)
    return Batch(order.index, samples)


def _order(worker: Worker, parts: Parts, index: int) -> Order:
    training, group_size = worker.arm.training, worker.arm.sampling.samples_per_prompt
    prompts = worker.data.take(training.prompts_per_update * training.updates_per_rollout)
    streams = parts.stream_seeds(worker, len(prompts) * group_size)
    draws = []
    per_update = training.prompts_per_update * group_size
    for start in range(0, len(streams), per_update):  # every update is shared out, so that no worker sits one out
        for place in parts.share(min(per_update, len(streams) - start), worker.team):
            group = (start + place) // group_size
            draws.append(Draw(start + place, group, *prompts[group], streams[start + place]))
    handle = worker.sampler.submit(Request(draws, _weights_for_sampler(worker)))
    return Order(index, worker.updates_done, draws, handle=handle)


def _weights_for_sampler(worker: Worker) -> dict[str, Tensor] | None:
    if not worker.sampler_has_own_weights:
        return None
    weights = {name: weight.detach() for name, weight in trainable(worker.model).items()}
    if isinstance(worker.sampler, LocalSampler) and not worker.sharded:
        return weights
    return {name: whole(weight).to("cpu", copy=True) for name, weight in weights.items()}
