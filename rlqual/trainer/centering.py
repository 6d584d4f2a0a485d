"""Score centering: the score less its expectation under the sampler, so that a constant reward moves nothing."""

import torch
from torch import Tensor

from rlqual.recipe.schema import Objective

_TAIL_FLOOR = 1e-6


def centered_score(
    logprobs: Tensor,  # [...], the trainer's, of the sampled token
    sampler_logprobs: Tensor,  # [...]
    head_logprobs: Tensor,  # [..., candidate], the trainer's
    sampler_head_logprobs: Tensor,  # [..., candidate]; -inf in unused slots
    objective: Objective,
    *,
    filtered: bool,
) -> Tensor:  # [...]
    """The loss is minus the advantage times this."""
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
