"""The objectives: advantages by group, a loss for each token, and the weights that aggregate them."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlqual.recipe.schema import Arm, Objective
from rlqual.trainer.logprobs import Scores

_TAIL_FLOOR = 1e-6


def group_advantages(rewards: Sequence[float | None], groups: Sequence[int], objective: Objective) -> list[float]:
    """An unscored sample gets 0 and enters no statistic. A non-finite reward spoils its group, for all to see."""
    members: dict[int, dict[int, float]] = defaultdict(dict)
    for index, (reward, group) in enumerate(zip(rewards, groups, strict=True)):
        if reward is not None:
            members[group][index] = reward
    batch_std = _std([reward for reward in rewards if reward is not None], correction=1)
    advantages = [0.0] * len(rewards)
    for scored in members.values():
        for index, advantage in zip(scored, _of_group(list(scored.values()), batch_std, objective), strict=True):
            advantages[index] = advantage
    return advantages


def _of_group(rewards: list[float], batch_std: float, objective: Objective) -> list[float]:
    count = len(rewards)
    if not all(map(math.isfinite, rewards)):
        return [math.nan] * count
    if min(rewards) == max(rewards):
        return [0.0] * count
    mean = sum(rewards) / count
    stretch = count / (count - 1) if objective.baseline == "leave_one_out" else 1.0
    match objective.std:
        case "group_sample":
            stds = [_std(rewards, correction=1)] * count
        case "group_population":
            stds = [_std(rewards, correction=0)] * count
        case "batch_sample":
            stds = [batch_std] * count
        case "leave_one_out_sample":
            stds = [_std(rewards[:index] + rewards[index + 1 :], correction=1) for index in range(count)]
        case "none":
            stds = [0.0] * count
    divisors = [std + objective.std_eps if std else 1.0 for std in stds]
    return [stretch * (reward - mean) / divisor for reward, divisor in zip(rewards, divisors, strict=True)]


def _std(values: list[float], correction: int) -> float:
    """Exactly 0 for equal values, whose mean may round."""
    if len(set(values)) < 2:
        return 0.0
    mean = sum(values) / len(values)
    return math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - correction)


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


@dataclass(frozen=True)
class Count:
    """One sample of an update: where it is trained, and on how many tokens."""

    sample: int
    group: int
    worker: int
    micro_batch: int
    tokens: int


def token_weights(counts: Sequence[Count], objective: Objective) -> list[float]:
    """A weight for each token of a sample. `counts` covers every worker, so micro-batches add up."""
    if objective.aggregation == "constant":
        assert objective.constant_length is not None
        return [1 / (len(counts) * objective.constant_length) if count.tokens else 0.0 for count in counts]
    pool_of = _POOLS[objective.aggregation]
    tokens: Counter[Hashable] = Counter()
    for count in counts:
        tokens[pool_of(count)] += count.tokens
    return [1 / (len(tokens) * tokens[pool_of(count)]) if count.tokens else 0.0 for count in counts]


# Each of these is a mean over the tokens of a pool, and then over the pools.
_POOLS: dict[str, Callable[[Count], Hashable]] = {
    "token_mean": lambda _: None,
    "sample_mean": lambda count: count.sample,
    "prompt_mean": lambda count: count.group,
    "microbatch_token_mean": lambda count: (count.worker, count.micro_batch),
}
