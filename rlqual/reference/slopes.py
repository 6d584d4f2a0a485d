"""The declared objective's slopes for a recorded row.

They are taken at the trainer's own log-probabilities, so rounding cannot put a token on the other side of a clip.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from rlqual.errors import Unmeasured
from rlqual.evidence.arrays import Floats
from rlqual.evidence.declaration import DeclaredObjective
from rlqual.evidence.records import Sample, TrainedRow
from rlqual.evidence.replays import WitnessedRow
from rlqual.reference import token_loss
from rlqual.reference.formulas import LOSS, Formula, Tokens
from rlqual.reference.registry import IN_FORCE


@dataclass(frozen=True)
class RowSlopes:
    """[trained token], before any normaliser or coefficient."""

    reward: Floats
    kl: Floats


def row_slopes(row: TrainedRow, sample: Sample | None, objective: DeclaredObjective) -> RowSlopes:
    formula = loss_of(objective)
    if not len(row.trained):
        return RowSlopes(np.zeros(0), np.zeros(0))
    tokens = tokens_of(row, sample)
    reward = formula.values(len(tokens.logprobs), tokens, objective)
    if objective.importance != "none":
        reward = reward * token_loss.importance(tokens.old, tokens.sampler, objective)
    if not objective.kl_beta:
        return RowSlopes(reward, np.zeros_like(reward))
    return RowSlopes(reward, token_loss.kl(tokens.logprobs, tokens.old, tokens.ref, objective).slope)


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


def with_logprobs(row: TrainedRow, witnessed: WitnessedRow) -> TrainedRow:
    """Where the trainer's log-probabilities were not recorded, the witness's stand in."""
    return replace(row, logprobs=witnessed.logprobs) if row.logprobs is None else row


def advantage_of(row: TrainedRow, sample: Sample | None) -> float | None:
    return sample.advantage if row.advantage is None and sample else row.advantage


def token_advantages(row: TrainedRow, sample: Sample | None) -> Floats:  # [trained token]
    """0 where none was recorded."""
    advantage = advantage_of(row, sample)
    return np.broadcast_to(np.asarray(0.0 if advantage is None else advantage, float), len(row.trained))


def completion_offsets(row: TrainedRow, sample: Sample | None) -> list[int] | None:
    """Where each trained token lies in the sampled completion; None if the row is not that sample."""
    if sample is None:
        return None
    drawn = np.concatenate([sample.prompt_tokens, sample.tokens])
    if not np.array_equal(row.tokens[: len(drawn)], drawn[: len(row.tokens)]):  # the row may be trimmed, or padded
        return None
    offsets = np.asarray(row.trained, int) - len(sample.prompt_tokens)
    return offsets.tolist() if ((offsets >= 0) & (offsets < len(sample.tokens))).all() else None


def tokens_of(row: TrainedRow, sample: Sample | None) -> Tokens:
    if advantage_of(row, sample) is None:
        raise Unmeasured("the advantages were not recorded", "advantages=")
    if row.logprobs is None:
        raise Unmeasured("the trainer's log-probabilities were not recorded")
    logprobs = _read_only(row.logprobs)
    old = logprobs if row.old_logprobs is None else _read_only(row.old_logprobs)
    return Tokens(logprobs, old, token_advantages(row, sample), partial(_ref, row), partial(_sampler, row, sample))


def _read_only(values: ArrayLike) -> Floats:
    """A user's function must not change what the other terms read."""
    view = np.asarray(values, float).view()
    view.flags.writeable = False
    return view


def _ref(row: TrainedRow) -> Floats:
    if row.ref_logprobs is None:
        raise Unmeasured("the objective has a KL term, but no reference's log-probabilities", "ref_logprobs=")
    return _read_only(row.ref_logprobs)


def _sampler(row: TrainedRow, sample: Sample | None) -> Floats:
    offsets = completion_offsets(row, sample)
    if sample is None or offsets is None:
        raise Unmeasured("the objective needs the sampler's log-probabilities, and a trained token was never sampled")
    if sample.logprobs is None:
        raise Unmeasured("the objective needs the sampler's log-probabilities, which were not recorded", "logprobs=")
    return np.asarray(sample.logprobs, float)[offsets]
