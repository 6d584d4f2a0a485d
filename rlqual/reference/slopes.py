"""The declared objective's slopes for a recorded row.

They are taken at the trainer's own log-probabilities, so rounding cannot put a token on the other side of a clip.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from rlqual.errors import Unmeasured
from rlqual.evidence import DeclaredObjective, Floats, ReplayedRow, Segment, Trajectory
from rlqual.reference import token_loss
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
