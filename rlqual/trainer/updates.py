"""One optimizer step."""

import dataclasses
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rlqual.errors import RlqualError
from rlqual.models.forward import loop_mix
from rlqual.trainer.aggregation import Count
from rlqual.trainer.batches import MicroBatch
from rlqual.trainer.logprobs import Scoring
from rlqual.trainer.losses import LossInputs
from rlqual.trainer.policy import trainable
from rlqual.trainer.rollouts import Batch, next_batch

if TYPE_CHECKING:
    from rlqual.trainer.worker import Worker


def run_update(worker: "Worker") -> str:
    """Returns a line about it, for progress."""
    parts, per_rollout = worker.parts, worker.arm.training.updates_per_rollout
    part = worker.updates_done % per_rollout
    if worker.batch is None:
        worker.batch = next_batch(worker)
        _keep_old_logprobs(worker, worker.batch, range(1, per_rollout))
    rollout = worker.batch
    batches = _micro_batches(worker, rollout, part)
    counts = worker.team.gather(_counts(batches, worker.team.rank))
    weights = dict(zip((count.sample for count in counts), parts.token_weights(worker, counts), strict=True))
    for batch in batches:
        _train_on(worker, rollout, batch, [weights[sample.id] for sample in batch.samples])
    parts.reduce(worker)
    worker.recorder.gradient()
    parts.clip(worker)
    parts.step(worker)
    worker.updates_done += 1
    worker.tokens_trained += sum(count.tokens for count in counts)
    if part == per_rollout - 1:
        worker.batch = None
    worker.recorder.end_update()
    worker.model.zero_grad()
    _require_finite_weights(worker)
    return _summary(worker, batches)


def _micro_batches(worker: "Worker", rollout: Batch, part: int) -> list[MicroBatch]:
    training = worker.arm.training
    samples = [sample for sample in rollout.samples if sample.group // training.prompts_per_update == part]
    size = training.micro_batch
    return [worker.parts.collate(worker, samples[start : start + size]) for start in range(0, len(samples), size)]


def _counts(batches: list[MicroBatch], rank: int) -> list[Count]:
    return [
        Count(sample.id, sample.group, rank, number, tokens)
        for number, batch in enumerate(batches)
        for sample, tokens in zip(batch.samples, batch.loss_mask.sum(-1).tolist(), strict=True)
    ]


def _last_loop(scoring: Scoring) -> Scoring:
    return dataclasses.replace(scoring, every_loop=False, entropy=False)


@torch.no_grad()
def _keep_old_logprobs(worker: "Worker", rollout: Batch, later_parts: range) -> None:
    for part in later_parts:
        for batch in _micro_batches(worker, rollout, part):
            rows = worker.parts.score_tokens(worker.model, batch, _last_loop(worker.scoring)).last.tolist()
            rollout.old_logprobs |= {str(sample.id): row for sample, row in zip(batch.samples, rows, strict=True)}


@torch.no_grad()
def _reference_logprobs(worker: "Worker", batch: MicroBatch) -> Tensor | None:
    if worker.reference is None:
        return None
    return worker.parts.score_tokens(worker.reference, batch, _last_loop(worker.scoring)).last


def _train_on(worker: "Worker", rollout: Batch, batch: MicroBatch, weights: list[float]) -> None:
    old = [rollout.old_logprobs.get(str(sample.id)) for sample in batch.samples]
    inputs = LossInputs(
        ref_logprobs=_reference_logprobs(worker, batch),
        scores=worker.parts.score_tokens(worker.model, batch, worker.scoring),
        mask=batch.loss_mask,
        advantages=batch.advantages,
        sampler_logprobs=batch.sampler_logprobs,
        old_logprobs=None if None in old else torch.tensor(old, device=worker.device),
        sampler_head_logprobs=batch.head_logprobs,
        filtered=worker.scoring.renormalise,
        mix=loop_mix(worker.model),
    )
    worker.recorder.micro_batch(
        samples=[(rollout.index, sample.id) for sample in batch.samples],
        input_ids=batch.input_ids,
        attention_mask=batch.attention_mask,
        loss_mask=batch.loss_mask,
        logprobs=inputs.scores.logprobs,
        advantages=batch.advantages,
        old_logprobs=inputs.old_logprobs,
        ref_logprobs=inputs.ref_logprobs,
    )
    loss = worker.parts.loss(inputs, torch.tensor(weights, device=worker.device), worker.objective)
    worker.parts.accumulate(worker, loss)


@torch.no_grad()
def _require_finite_weights(worker: "Worker") -> None:
    weights = trainable(worker.model)
    finite = torch.stack([weight.sum() for weight in weights.values()]).isfinite().tolist() if weights else []
    if spoiled := worker.team.gather([name for name, fine in zip(weights, finite, strict=True) if not fine]):
        raise RlqualError(
            f"update {worker.updates_done} left {spoiled[0]} with weights that are not finite, so training stopped. "
            "Look for a NaN or infinite reward or gradient, or lower optimizer.lr."
        )


def _summary(worker: "Worker", batches: list[MicroBatch]) -> str:
    rewards = worker.team.gather([s.reward for batch in batches for s in batch.samples if s.reward is not None])
    line = f"update {worker.updates_done}/{worker.arm.training.updates}"
    return f"{line}, mean reward {sum(rewards) / len(rewards):.3g}" if rewards else line
