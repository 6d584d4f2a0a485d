"""Faults in the loss."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rlqual.recipe.schema import Objective
from rlqual.trainer.aggregation import Count, token_weights
from rlqual.trainer.losses import LossInputs, kl_estimate, micro_batch_loss, token_losses
from rlqual.trainer.parts import Parts
from rlqual.trainer.worker import Worker


def empty_mask_nan() -> Parts:
    def with_no_floor(worker: Worker, counts: Sequence[Count]) -> list[float]:
        return [torch.tensor(sum(count.tokens for count in counts)).reciprocal().item()] * len(counts)

    def masked_mean(inputs: LossInputs, weights: Tensor, objective: Objective) -> Tensor:
        losses = token_losses(replace(inputs, mask=torch.ones_like(inputs.mask)), objective)
        return (losses * inputs.mask * weights[:, None]).sum()

    return Parts(token_weights=with_no_floor, loss=masked_mean)


def wrong_window_normaliser() -> Parts:
    def over_the_rollout(worker: Worker, counts: Sequence[Count]) -> list[float]:
        assert worker.batch is not None
        return [1 / sum(worker.team.gather([len(sample.completion) for sample in worker.batch.samples]))] * len(counts)

    return Parts(token_weights=over_the_rollout)


def mean_of_microbatch_means() -> Parts:
    return Parts(token_weights=lambda _, counts: token_weights(counts, Objective(aggregation="microbatch_token_mean")))


def token_mean_as_sample_mean() -> Parts:
    return Parts(token_weights=lambda _, counts: token_weights(counts, Objective(aggregation="sample_mean")))


def per_worker_token_mean() -> Parts:
    def over_local_tokens(worker: Worker, counts: Sequence[Count]) -> list[float]:
        local: Counter[int] = Counter()
        for count in counts:
            local[count.worker] += count.tokens
        return [1 / (local[count.worker] * worker.team.size) for count in counts]

    return Parts(token_weights=over_local_tokens)


def kl_detached() -> Parts:
    def loss(inputs: LossInputs, weights: Tensor, objective: Objective) -> Tensor:
        assert inputs.ref_logprobs is not None
        with torch.no_grad():
            kl = kl_estimate(inputs.scores.last - inputs.ref_logprobs, objective.kl_estimator)
        penalty = objective.kl_beta * (kl * inputs.mask * weights[:, None]).sum()
        return micro_batch_loss(inputs, weights, replace(objective, kl_beta=0.0)) + penalty

    return Parts(loss=loss)


def loss_sign_flipped() -> Parts:
    return Parts(loss=lambda *arguments: -micro_batch_loss(*arguments))


def clip_bounds_swapped() -> Parts:
    def loss(inputs: LossInputs, weights: Tensor, objective: Objective) -> Tensor:
        swapped = replace(objective, clip_low=objective.clip_high, clip_high=objective.clip_low)
        return micro_batch_loss(inputs, weights, swapped)

    return Parts(loss=loss)
