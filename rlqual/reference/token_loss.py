"""The built-in losses, and the terms that go with any loss. Arrays are [token], over one trajectory."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rlqual.errors import Unmeasured
from rlqual.evidence import DeclaredObjective, Floats
from rlqual.reference.formulas import Changes, Formula, Tokens, loss

IMPORTANCE_MODES = ("none", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
RATIO_LEVELS = ("token", "sequence", "sequence_sum")
TAIL_FLOOR = 1e-6
_VESPO_LOG_BOUNDS = float(np.log(1e-8)), 20.0


class Term(NamedTuple):
    value: Floats
    slope: Floats


def _wrong_clips(objective: DeclaredObjective) -> list[Changes]:
    return [
        {"clip_low": np.inf, "clip_high": np.inf},
        {"clip_low": objective.clip_high, "clip_high": objective.clip_low},
        {"clip_high": objective.clip_low},
        {"dual_clip": None},
    ]


@loss("grpo", mistakes=_wrong_clips)
def grpo(tokens: Tokens, objective: DeclaredObjective) -> Floats:
    ratio, advantages = tokens.ratio, tokens.advantages
    floor = np.where(advantages >= 0, 0.0, 1 - objective.clip_low)
    ceiling = np.where(advantages >= 0, 1 + objective.clip_high, objective.dual_clip or np.inf)
    return np.where((floor <= ratio) & (ratio <= ceiling), -advantages * ratio, 0.0)


@loss("cispo", mistakes=lambda _: [{"clip_high": np.inf}])
def cispo(tokens: Tokens, objective: DeclaredObjective) -> Floats:
    """`clip_high` is the cap itself, as in TRL."""
    return -tokens.advantages * np.minimum(tokens.ratio, objective.clip_high)


@loss("sapo", mistakes=lambda objective: [{"sapo_temperatures": objective.sapo_temperatures[::-1]}])
def sapo(tokens: Tokens, objective: DeclaredObjective) -> Floats:
    temperature = np.where(tokens.advantages > 0, *objective.sapo_temperatures)
    return np.asarray(-tokens.advantages * tokens.ratio / np.cosh(temperature * (tokens.ratio - 1) / 2) ** 2)


@loss("vespo")
def vespo(tokens: Tokens, objective: DeclaredObjective) -> Floats:
    """One weight for the row, which takes in the importance weights, and carries no gradient."""
    correction = _correction(tokens, objective)
    used = correction > 0
    log_ratios = np.clip(tokens.logprobs - tokens.old, -20, 20)[used]
    log_weight = log_ratios.sum() + np.clip(np.log(correction[used]), *_VESPO_LOG_BOUNDS).sum()
    log_weight = np.clip(log_weight, *_VESPO_LOG_BOUNDS)
    power, rate = np.where(tokens.advantages[:, None] >= 0, objective.vespo_shapes[:2], objective.vespo_shapes[2:]).T
    weight = np.exp(power * log_weight + np.maximum(rate, 1e-4) * (1 - np.exp(log_weight)))
    return np.asarray(-tokens.advantages * weight * used)


@loss("gmpo", mistakes=lambda _: [{"clip_low": np.inf, "clip_high": np.inf}])
def gmpo(tokens: Tokens, objective: DeclaredObjective) -> Floats:
    """The geometric mean of the tokens' ratios, each clipped as a logarithm. It goes with `sample_mean`."""
    gaps = tokens.logprobs - tokens.old
    bounded = np.where(
        tokens.advantages > 0, np.minimum(gaps, objective.clip_high), np.maximum(gaps, -objective.clip_low)
    )
    kept = np.broadcast_to(tokens.kept, gaps.shape)
    count = max(1.0, kept.sum())
    return np.asarray(-tokens.advantages * np.exp(bounded @ kept / count) * (bounded == gaps) * len(gaps) / count)


@loss("rltt", mistakes=lambda _: [{"loop_weights": name} for name in ("uniform", "progressive", "last")])
def rltt(tokens: Tokens, objective: DeclaredObjective) -> Floats:
    return -tokens.advantages


@loss("score_centering")
def score_centering(tokens: Tokens, objective: DeclaredObjective) -> Floats:
    """The sampled token's part; `centering_coefficients` gives the candidates'."""
    if objective.score_centering is None:
        raise Unmeasured("`objective.score_centering` does not say how tokens are weighted")
    return -tokens.advantages * centering_weight(np.exp(tokens.logprobs - tokens.sampler), objective)


# Of the gap between the policy's log-probability and the reference's.
KL_ESTIMATORS: dict[str, Callable[[Floats], Term]] = {
    "k1": lambda gap: Term(gap, np.ones_like(gap)),
    "k2": lambda gap: Term(gap**2 / 2, gap),
    "k3": lambda gap: Term(np.expm1(-gap) + gap, -np.expm1(-gap)),
}


def kl(logprobs: Floats, old: Floats, reference: Floats, objective: DeclaredObjective) -> Term:
    value, slope = KL_ESTIMATORS[objective.kl_estimator](logprobs - reference)
    if not objective.kl_times_ratio:
        return Term(value, slope)
    ratio = np.exp(logprobs - old)
    return Term(ratio * value, ratio * (value + slope))


def reward_slopes(formula: Formula, tokens: Tokens, objective: DeclaredObjective) -> Floats:
    """A loss's own, under the masks and importance weights that go with any."""
    slopes = formula.values(len(tokens.logprobs), tokens, objective) * tokens.kept
    if formula is not vespo:
        slopes = slopes * _correction(tokens, objective)
    if objective.off_policy_threshold is not None:
        drift = np.mean((tokens.sampler if objective.off_policy_from == "sampler" else tokens.old) - tokens.logprobs)
        slopes = slopes * ((tokens.advantages >= 0) | (drift <= objective.off_policy_threshold))
    # A ratio of the whole row spreads each token's term over all its tokens, unless it is only a weight.
    is_pooled = tokens.level != "token" and formula not in (cispo, vespo, gmpo)
    return np.full(len(slopes), slopes.mean()) if is_pooled else slopes


def _correction(tokens: Tokens, objective: DeclaredObjective) -> Floats:
    is_off = objective.importance == "none"
    return np.ones(len(tokens.old)) if is_off else importance(tokens.old, tokens.sampler, objective)


def importance(old: Floats, sampler: Floats, objective: DeclaredObjective) -> Floats:
    level, rule = objective.importance.split("_")
    gap = old - sampler
    ratio = np.exp(np.full_like(gap, gap.sum()) if level == "sequence" else gap)
    bounded = np.clip(ratio, objective.importance_low, objective.importance_high)
    return bounded if rule == "truncate" else np.where(bounded == ratio, ratio, 0.0)


def centering_weight(ratio: Floats, objective: DeclaredObjective) -> Floats:
    if objective.score_centering == "tis":
        return np.minimum(ratio, objective.tis_cap)
    if objective.score_centering == "mis":
        low, high = objective.mis_bounds
        return np.where((low <= ratio) & (ratio <= high), ratio, 0.0)
    return np.ones_like(ratio)


def centering_coefficients(trainer: Floats, sampler: Floats, objective: DeclaredObjective, filtered: bool) -> Floats:
    """Score centering's correction, [token, candidate]; times the advantage, it is each candidate's slope.

    The arguments are log-probabilities of the candidates, with -inf in `sampler` where a slot is unused.
    """
    used = np.isfinite(sampler)
    p, q = np.where(used, np.exp(trainer), 0.0), np.exp(sampler)
    tail_p, tail_q = (np.maximum(1 - head.sum(axis=1, keepdims=True), TAIL_FLOOR) for head in (p, q))
    tail_ratio = np.ones_like(tail_p) if filtered else tail_q / tail_p
    ratio = np.exp(np.where(used, trainer, 0.0) - np.where(used, sampler, 0.0))
    tail_scale = tail_ratio * centering_weight(1 / tail_ratio, objective)
    return np.asarray(q * centering_weight(ratio, objective) - tail_scale * p)


def fixed_loop_weights(objective: DeclaredObjective, loops: int) -> Floats | None:
    """None where the model itself gives the weights."""
    if objective.name != "rltt" or objective.loop_weights == "last":
        return np.array([0.0] * (loops - 1) + [1.0])
    if objective.loop_weights not in ("uniform", "progressive"):
        return None
    rising = np.arange(1.0, loops + 1) ** (objective.loop_alpha if objective.loop_weights == "progressive" else 0)
    return np.asarray(rising / rising.sum())
