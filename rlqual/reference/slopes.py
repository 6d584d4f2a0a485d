"""The declared objective's slopes for a recorded row.

They are taken at the trainer's own log-probabilities, so that the model's rounding moves no token across a clip.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from rlqual.errors import Unmeasured
from rlqual.evidence import DeclaredObjective, Floats, ReplayedRow, Segment, Trajectory, joined
from rlqual.reference import token_loss, tolerances
from rlqual.reference.formulas import LOSS, Formula, Tokens
from rlqual.reference.registry import IN_FORCE


@dataclass(frozen=True)
class RowSlopes:
    """[trained token], before any normaliser or coefficient."""

    reward: Floats
    kl: Floats


def row_slopes(segment: Segment, sample: Trajectory | None, objective: DeclaredObjective) -> RowSlopes:
    formula = loss_of(objective)
    if not len(segment.trained):
        return RowSlopes(np.zeros(0), np.zeros(0))
    tokens = replace(tokens_of(segment, sample), level=objective.ratio_level, kept=_kept(segment, objective))
    reward = token_loss.reward_slopes(formula, tokens, objective)
    if not objective.kl_beta:
        return RowSlopes(reward, np.zeros_like(reward))
    return RowSlopes(reward, token_loss.kl(tokens.logprobs, tokens.old, tokens.ref, objective).slope)


def clipped_as_recorded(
    segment: Segment, sample: Trajectory | None, objective: DeclaredObjective, epsilon: float
) -> RowSlopes:
    """A ratio within the loss's own rounding of a clip counts on the side that the recorded slopes show."""
    slopes = row_slopes(segment, sample, objective)
    if segment.slopes is None or not len(segment.trained) or (tokens_of(segment, sample).ratio == 1).all():
        return slopes
    recorded, reward, kl = _unit(segment.slopes.sum(axis=0)), slopes.reward, (objective.kl_beta or 0.0) * slopes.kl
    for rounding in (epsilon, -epsilon):
        other = row_slopes(segment, sample, with_wider_clips(objective, rounding)).reward
        crossing = np.flatnonzero((other == 0) != (slopes.reward == 0))
        for together in crossing if objective.ratio_level == "token" else [crossing]:
            flipped = reward.copy()
            flipped[together] = other[together]
            reward = min(reward, flipped, key=lambda own: float(np.linalg.norm(_unit(own + kl) - recorded)))
    return replace(slopes, reward=reward)


def with_wider_clips(objective: DeclaredObjective, epsilon: float) -> DeclaredObjective:
    """By as much as a loss whose dtype has this epsilon can move a ratio."""
    share = 2 * epsilon
    low, high = max(0.0, objective.clip_low + share), max(0.0, (1 + objective.clip_high) * (1 + share) - 1)
    dual = objective.dual_clip and objective.dual_clip * (1 + share)
    return replace(objective, clip_low=low, clip_high=high, dual_clip=dual)


def _unit(values: Floats) -> Floats:
    return values / (float(np.linalg.norm(values)) or 1.0)


def loss_epsilon(segments: Sequence[Segment]) -> float | None:
    """Of the dtype that the loss was computed in, as the bits of its log-probabilities show it."""
    values = joined(segment.logprobs for segment in segments).astype(np.float32)
    return tolerances.epsilon("bfloat16" if tolerances.fits_16_bits(values) else "float32") if values.any() else None


def with_entropy_cutoffs(by_rank: Sequence[Sequence[Segment]], objective: DeclaredObjective) -> list[list[Segment]]:
    """The quantile is over the micro-batch of that number on all workers."""
    pools = defaultdict(list)
    for segment in chain(*by_rank) if objective.top_entropy_quantile < 1 else ():
        if segment.entropies is not None and len(segment.entropies):
            pools[segment.micro_batch].append(segment.entropies)
    cutoffs = {at: _quantile(np.concatenate(pool), 1 - objective.top_entropy_quantile) for at, pool in pools.items()}
    return [
        [replace(one, entropy_cutoff=cutoffs.get(one.micro_batch)) if cutoffs else one for one in own]
        for own in by_rank
    ]


def _quantile(values: Floats, share: float) -> float:
    """In float32 as torch takes it, which decides about a token that lies right at it."""
    rank = np.float32(share) * np.float32(len(values) - 1)
    below, above = np.sort(values)[[int(np.floor(rank)), int(np.ceil(rank))]]
    return float(below + (rank - np.floor(rank)) * (above - below))


def _kept(segment: Segment, objective: DeclaredObjective) -> Floats | float:
    if objective.top_entropy_quantile >= 1:
        return 1.0
    if segment.entropies is None or segment.entropy_cutoff is None:
        raise Unmeasured("the objective has an entropy mask, and the entropies were not recorded")
    return (segment.entropies >= segment.entropy_cutoff).astype(float)


def loss_of(objective: DeclaredObjective) -> Formula:
    """Raises `Unmeasured` if any of its terms has no formula."""
    registry = IN_FORCE.get()
    named = registry.find(LOSS, objective.name)
    if objective.kl_estimator not in token_loss.KL_ESTIMATORS:
        raise Unmeasured(f"there is no reference formula for the KL estimator `{objective.kl_estimator}`")
    if objective.importance not in token_loss.IMPORTANCE_MODES:
        raise Unmeasured(f"there is no reference formula for the importance mode `{objective.importance}`")
    if objective.kl_beta is None:
        raise Unmeasured("the KL coefficient is not declared")
    return named if objective.score_centering is None else token_loss.score_centering


def with_logprobs(segment: Segment, replayed: ReplayedRow) -> Segment:
    """Where the trainer's log-probabilities were not recorded, the replay's stand in."""
    return replace(segment, logprobs=replayed.logprobs) if segment.logprobs is None else segment


def carries_signal(segment: Segment, sample: Trajectory | None) -> bool:
    return bool(len(segment.trained) and advantage_of(segment, sample))


def advantage_of(segment: Segment, sample: Trajectory | None) -> float | None:
    return sample.advantage if segment.advantage is None and sample else segment.advantage


def tokens_of(segment: Segment, sample: Trajectory | None) -> Tokens:
    if (advantages := segment.advantages(sample)) is None:
        raise Unmeasured("the advantages were not recorded", "advantages=")
    if segment.logprobs is None:
        raise Unmeasured("the trainer's log-probabilities were not recorded")
    logprobs = _read_only(segment.logprobs)
    old = logprobs if segment.old_logprobs is None else _read_only(segment.old_logprobs)
    return Tokens(logprobs, old, advantages, partial(_ref, segment), partial(_sampler, segment, sample))


def _read_only(values: Floats) -> Floats:
    """A user's function must not change what the other terms read."""
    view = np.asarray(values, float).view()
    view.flags.writeable = False
    return view


def _ref(segment: Segment) -> Floats:
    if segment.ref_logprobs is None:
        raise Unmeasured("the objective has a KL term, but no reference's log-probabilities", "ref_logprobs=")
    return _read_only(segment.ref_logprobs)


def _sampler(segment: Segment, sample: Trajectory | None) -> Floats:
    offsets = segment.offsets_in(sample)
    if sample is None or offsets is None:
        raise Unmeasured("the objective needs the sampler's log-probabilities, and a trained token was never sampled")
    if sample.logprobs is None:
        raise Unmeasured("the objective needs the sampler's log-probabilities, which were not recorded", "logprobs=")
    return sample.logprobs[offsets].astype(float)
