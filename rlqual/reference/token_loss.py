"""The built-in losses, and the terms that go with any loss. Arrays are [token], over one trajectory."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rlqual.errors import Unmeasured
from rlqual.evidence import DeclaredObjective, Floats
from rlqual.reference.formulas import Changes, Tokens, loss

IMPORTANCE_MODES = ("none", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
TAIL_FLOOR = 1e-6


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
