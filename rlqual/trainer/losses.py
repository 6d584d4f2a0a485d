"""The objectives, token by token."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from rlqual.recipe.schema import Arm, Objective
from rlqual.trainer.centering import centered_score
from rlqual.trainer.logprobs import Scores


@dataclass(frozen=True)
class LossInputs:
    """Tensors are [row, token] unless noted; only `scores` and `mix` carry gradient."""

    scores: Scores
    mask: Tensor
    advantages: Tensor  # [row]
    sampler_logprobs: Tensor
    old_logprobs: Tensor | None = None  # None: the weights have not moved since the rollout's first update
    ref_logprobs: Tensor | None = None
    sampler_head_logprobs: Tensor | None = None  # [row, token, candidate]
    filtered: bool = False
    mix: Tensor | None = None  # [loop], for `learned` loop weights


def loss_settings(arm: Arm) -> Objective:
    length = arm.objective.constant_length or arm.sampling.max_new_tokens
    return dataclasses.replace(arm.objective, constant_length=length)


def micro_batch_loss(inputs: LossInputs, weights: Tensor, objective: Objective) -> Tensor:  # []
    """This micro-batch's share of the update's loss. `weights` is [row]."""
    if objective.client_weighting:  # as for a server that only sums: the weights travel in the advantages
        inputs = dataclasses.replace(inputs, advantages=inputs.advantages * weights)
        weights = torch.ones_like(weights)
    return (torch.where(inputs.mask, token_losses(inputs, objective), 0.0) * weights[:, None]).sum()


def token_losses(inputs: LossInputs, objective: Objective) -> Tensor:  # [row, token]
    logprobs = inputs.scores.last
    old = logprobs.detach() if inputs.old_logprobs is None else inputs.old_logprobs
    ratio = torch.where(inputs.mask, logprobs - old, 0.0).exp()  # select, as NaN * 0 is NaN
    losses = _policy_losses(inputs, ratio, objective)
    if objective.importance != "none":
        losses = losses * importance_weights(old - inputs.sampler_logprobs, inputs.mask, objective)
    if objective.kl_beta:
        assert inputs.ref_logprobs is not None
        kl = kl_estimate(torch.where(inputs.mask, logprobs - inputs.ref_logprobs, 0.0), objective.kl_estimator)
        losses = losses + objective.kl_beta * (ratio * kl if objective.kl_times_ratio else kl)
    if objective.entropy_coef:
        assert inputs.scores.entropy is not None
        losses = losses - objective.entropy_coef * inputs.scores.entropy
    return losses


def kl_estimate(gap: Tensor, estimator: str) -> Tensor:
    """`gap` is the policy's log-probability less the reference's."""
    if estimator == "k1":
        return gap
    return gap.square() / 2 if estimator == "k2" else torch.expm1(-gap) + gap


def importance_weights(log_ratio: Tensor, mask: Tensor, objective: Objective) -> Tensor:
    log_ratio = torch.where(mask, log_ratio, 0.0)
    ratio = (log_ratio.sum(-1, keepdim=True) if objective.importance.startswith("sequence") else log_ratio).exp()
    bounded = ratio.clamp(objective.importance_low, objective.importance_high)
    return bounded if objective.importance.endswith("truncate") else torch.where(bounded == ratio, ratio, 0.0)


def loop_weights(inputs: LossInputs, objective: Objective) -> Tensor:  # broadcasts to [loop, row, token]
    logprobs = inputs.scores.logprobs
    loops = torch.arange(1, len(logprobs) + 1, dtype=logprobs.dtype, device=logprobs.device)[:, None, None]
    match objective.loop_weights:
        case "uniform":
            return torch.full_like(loops, 1 / len(loops))
        case "progressive":
            return (objective.loop_alpha * loops.log()).softmax(0)
        case "last":
            return (loops == len(loops)).to(loops.dtype)
        case "learned":
            assert inputs.mix is not None
            return (inputs.mix / objective.loop_tau).softmax(0)[:, None, None]
        case "exit_pdf":
            gates = inputs.scores.exit_gates
            assert gates is not None
            return _exit_distribution(gates.detach() if objective.detach_exit_pdf else gates)


def _exit_distribution(gates: Tensor) -> Tensor:
    staying, exits = torch.ones_like(gates[0]), []
    for gate in gates[:-1]:
        exits.append(staying * gate)
        staying = staying * (1 - gate)
    return torch.stack([*exits, staying])


def _policy_losses(inputs: LossInputs, ratio: Tensor, objective: Objective) -> Tensor:
    advantages, scores = inputs.advantages[:, None], inputs.scores
    if objective.name == "rltt":
        return -advantages * (loop_weights(inputs, objective) * scores.logprobs).sum(0)
    if objective.score_centering is not None:
        assert scores.head_logprobs is not None
        assert inputs.sampler_head_logprobs is not None
        heads = scores.head_logprobs, inputs.sampler_head_logprobs
        return -advantages * centered_score(
            scores.last, inputs.sampler_logprobs, *heads, objective, filtered=inputs.filtered
        )
    ceiling = ratio.clamp(max=1 + objective.clip_high)
    floor = ratio.clamp(min=1 - objective.clip_low, max=objective.dual_clip)
    return -advantages * torch.where(advantages > 0, ceiling, floor)
