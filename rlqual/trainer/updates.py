"""One optimizer step, and the rollout that it trains on."""

import dataclasses
import math

import torch
from torch import Tensor, nn

from rlqual.capture.micro_batch import MicroBatch
from rlqual.errors import RlqualError
from rlqual.models.forward import loop_mix
from rlqual.tensors.shards import reshard
from rlqual.trainer.batches import PaddedBatch, filler_batch
from rlqual.trainer.losses import Count, LossInputs
from rlqual.trainer.parts import Parts
from rlqual.trainer.policy import trainable
from rlqual.trainer.sampler_service import SamplerService
from rlqual.trainer.team import own_part, whole
from rlqual.trainer.worker import Batch, Draw, Order, Request, Worker


def run_update(worker: Worker, parts: Parts) -> str:
    """Returns a line about it, for progress."""
    per_rollout = worker.arm.training.updates_per_rollout
    place = worker.updates_done % per_rollout
    if worker.batch is None:
        worker.batch = _next_batch(worker, parts)
        _keep_old_logprobs(worker, parts, worker.batch, range(1, per_rollout))
    rollout = worker.batch
    batches = _micro_batches(worker, parts, rollout, place)
    fillers = _fillers(worker, batches)
    counts = worker.team.gather(_counts(batches, worker.team.rank))
    weights = dict(zip((count.sample for count in counts), parts.token_weights(worker, counts), strict=True))
    for batch in batches:
        inputs = _loss_inputs(worker, parts, rollout, batch)
        _record(worker, rollout, batch, inputs)
        _backward(worker, parts, inputs, [weights[sample.id] for sample in batch.samples])
    for filler in fillers:
        _backward(worker, parts, _loss_inputs(worker, parts, rollout, filler), [0.0])
    parts.reduce(worker)
    worker.capture.gradient()
    parts.clip(worker)
    parts.step(worker)
    worker.updates_done += 1
    worker.tokens_trained += sum(count.tokens for count in counts)
    if place == per_rollout - 1:
        worker.batch = None
    worker.capture.end_update()
    worker.model.zero_grad()
    _require_finite_weights(worker)
    return _summary(worker, batches)


def _micro_batches(worker: Worker, parts: Parts, rollout: Batch, place: int) -> list[PaddedBatch]:
    training = worker.arm.training
    samples = [sample for sample in rollout.samples if sample.group // training.prompts_per_update == place]
    size = training.micro_batch
    return [parts.collate(worker, samples[start : start + size]) for start in range(0, len(samples), size)]


def _counts(batches: list[PaddedBatch], rank: int) -> list[Count]:
    return [
        Count(sample.id, sample.group, rank, number, tokens)
        for number, batch in enumerate(batches)
        for sample, tokens in zip(batch.samples, batch.loss_mask.sum(-1).tolist(), strict=True)
    ]


def _fillers(worker: Worker, batches: list[PaddedBatch]) -> list[PaddedBatch]:
    """A sharded model needs as many passes on every worker, so one with fewer adds passes that train nothing."""
    if not worker.sharded:
        return []
    return [filler_batch(worker.device)] * (max(worker.team.gather([len(batches)])) - len(batches))


@torch.no_grad()
def _constant_logprobs(worker: Worker, parts: Parts, model: nn.Module, batch: PaddedBatch) -> Tensor:
    scoring = dataclasses.replace(worker.scoring, every_loop=False, entropy=False)
    scores = parts.score_tokens(model, batch, scoring)
    reshard(model)
    return scores.last


def _keep_old_logprobs(worker: Worker, parts: Parts, rollout: Batch, later_updates: range) -> None:
    for place in later_updates:
        batches = _micro_batches(worker, parts, rollout, place)
        for filler in _fillers(worker, batches):
            _constant_logprobs(worker, parts, worker.model, filler)
        for batch in batches:
            rows = _constant_logprobs(worker, parts, worker.model, batch).tolist()
            rollout.old_logprobs |= {str(sample.id): row for sample, row in zip(batch.samples, rows, strict=True)}


def _loss_inputs(worker: Worker, parts: Parts, rollout: Batch, batch: PaddedBatch) -> LossInputs:
    old = [rollout.old_logprobs.get(str(sample.id)) for sample in batch.samples]
    return LossInputs(
        ref_logprobs=None if worker.reference is None else _constant_logprobs(worker, parts, worker.reference, batch),
        scores=parts.score_tokens(worker.model, batch, worker.scoring),
        mask=batch.loss_mask,
        advantages=batch.advantages,
        sampler_logprobs=batch.sampler_logprobs,
        old_logprobs=None if None in old else torch.tensor(old, device=worker.device),
        sampler_head_logprobs=batch.head_logprobs,
        filtered=worker.scoring.renormalise,
        mix=loop_mix(worker.model),
    )


def _record(worker: Worker, rollout: Batch, batch: PaddedBatch, inputs: LossInputs) -> None:
    seen = MicroBatch(
        batch.input_ids,
        batch.loss_mask,
        inputs.scores.logprobs,
        attention_mask=batch.attention_mask,
        advantages=batch.advantages,
        old_logprobs=inputs.old_logprobs,
        ref_logprobs=inputs.ref_logprobs,
        samples=[(rollout.index, sample.id) for sample in batch.samples],
    )
    worker.capture.micro_batch(seen)


def _backward(worker: Worker, parts: Parts, inputs: LossInputs, weights: list[float]) -> None:
    loss = parts.loss(inputs, torch.tensor(weights, device=worker.device), worker.objective)
    parts.accumulate(worker, loss)


@torch.no_grad()
def _require_finite_weights(worker: Worker) -> None:
    weights = trainable(worker.model)
    finite = torch.stack([own_part(weight).sum() for weight in weights.values()]).isfinite().tolist() if weights else []
    if spoiled := worker.team.gather([name for name, fine in zip(weights, finite, strict=True) if not fine]):
        raise RlqualError(
            f"update {worker.updates_done} left {spoiled[0]} with weights that are not finite, so training stopped. "
            "Look for a NaN or infinite reward or gradient, or lower optimizer.lr."
        )


def _summary(worker: Worker, batches: list[PaddedBatch]) -> str:
    rewards = worker.team.gather([s.reward for batch in batches for s in batch.samples if s.reward is not None])
    line = f"update {worker.updates_done}/{worker.arm.training.updates}"
    return f"{line}, mean reward {sum(rewards) / len(rewards):.3g}" if rewards else line


def _next_batch(worker: Worker, parts: Parts) -> Batch:
    """With a lag of L, rollout i + L is ordered just before rollout i is trained on.

    The lag never depends on timing, so a resumed run samples what an unbroken one does.
    """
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
    if isinstance(worker.sampler, SamplerService) and not worker.sharded:
        return weights
    return {name: whole(weight).to("cpu", copy=True) for name, weight in weights.items()}
