"""The objectives, token by token."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from rlqual.recipe.schema import Arm, Objective
from rlqual.trainer.logprobs import Scores

_TAIL_FLOOR = 1e-6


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


def centered_score(
    logprobs: Tensor,  # [...], the trainer's, of the sampled token
    sampler_logprobs: Tensor,  # [...]
    head_logprobs: Tensor,  # [..., candidate], the trainer's
    sampler_head_logprobs: Tensor,  # [..., candidate]; -inf in unused slots
    objective: Objective,
    *,
    filtered: bool,
) -> Tensor:  # [...]
    """The score less its expectation under the sampler. The loss is minus the advantage times this."""
    used = sampler_head_logprobs != -torch.inf
    with torch.no_grad():  # in float64, as the tail's mass is a small difference of large ones
        q = sampler_head_logprobs.double().exp()
        p = torch.where(used, head_logprobs.double().exp(), 0.0)
        tail_ratio = torch.ones_like(q[..., :1]) if filtered else _tail(q) / _tail(p)
        tail_scale = tail_ratio * _weight(1 / tail_ratio, objective)
        coefficients = torch.where(q == 0, 0.0, q * _weight(p / q, objective)) - tail_scale * p
        own_weight = _weight((logprobs - sampler_logprobs).exp(), objective)
    expected = coefficients.to(logprobs.dtype) * torch.where(coefficients == 0, 0.0, head_logprobs)
    return own_weight * torch.where(own_weight == 0, 0.0, logprobs) - expected.sum(-1)


def _tail(probabilities: Tensor) -> Tensor:
    return (1 - probabilities.sum(-1, keepdim=True)).clamp(min=_TAIL_FLOOR)


def _weight(ratio: Tensor, objective: Objective) -> Tensor:
    if objective.score_centering == "tis":
        return ratio.clamp(max=objective.tis_cap)
    if objective.score_centering == "mis":
        low, high = objective.mis_bounds
        return torch.where((ratio < low) | (ratio > high), 0.0, ratio)
    return torch.ones_like(ratio)
