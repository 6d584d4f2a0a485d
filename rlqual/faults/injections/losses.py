"""Faults in the loss, and in the forward pass that it is computed from."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rlqual.evidence.trajectories import Trajectory
from rlqual.models.forward import damped_loop
from rlqual.recipe.schema import Objective
from rlqual.trainer.batches import PaddedBatch
from rlqual.trainer.logprobs import Scores, Scoring, score_tokens
from rlqual.trainer.losses import Count, LossInputs, kl_estimate, micro_batch_loss, token_losses, token_weights
from rlqual.trainer.parts import Parts
from rlqual.trainer.sampler import generate
from rlqual.trainer.worker import Worker


def trainer_ignores_temperature() -> Parts:
    def score(model: nn.Module, batch: PaddedBatch, scoring: Scoring) -> Scores:
        return score_tokens(model, batch, replace(scoring, temperature=1.0))

    return Parts(score_tokens=score)


def attention_mask_dropped() -> Parts:
    def score(model: nn.Module, batch: PaddedBatch, scoring: Scoring) -> Scores:
        bare = replace(batch, attention_mask=torch.ones_like(batch.attention_mask), position_ids=None)
        return score_tokens(model, bare, scoring)

    return Parts(score_tokens=score)


def dropout_in_scoring() -> Parts:
    def then_back_to_training(model: nn.Module, *rest: Any) -> list[Trajectory]:
        generations = generate(model.eval(), *rest)
        model.train()
        return generations

    return Parts(generate=then_back_to_training, generate_heldout=then_back_to_training)


def support_not_renormalised() -> Parts:
    return Parts(score_tokens=lambda model, batch, how: score_tokens(model, batch, replace(how, renormalise=False)))


def loop_state_detached() -> Parts:
    def score(model: nn.Module, batch: PaddedBatch, scoring: Scoring) -> Scores:
        loop, calls = damped_loop(model), itertools.count()
        assert loop is not None

        def cut(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            return (inputs[0].detach(), *inputs[1:]) if next(calls) else inputs

        with loop.block[0].register_forward_pre_hook(cut):
            return score_tokens(model, batch, scoring)

    return Parts(score_tokens=score)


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
