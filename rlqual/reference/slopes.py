"""The declared objective's slopes for a recorded row.

They are taken at the trainer's own log-probabilities, so rounding cannot put a token on the other side of a clip.
"""

from dataclasses import dataclass, replace

import numpy as np

from rlqual.errors import Unmeasured
from rlqual.evidence.arrays import Floats
from rlqual.evidence.declaration import DeclaredObjective
from rlqual.evidence.records import Sample, TrainedRow
from rlqual.evidence.replays import WitnessedRow
from rlqual.reference import token_loss


@dataclass(frozen=True)
class RowSlopes:
    """[trained token], before any normaliser or coefficient."""

    reward: Floats
    kl: Floats


def row_slopes(row: TrainedRow, sample: Sample | None, objective: DeclaredObjective) -> RowSlopes:
    _require_known(objective)
    if not row.trained:
        return RowSlopes(np.zeros(0), np.zeros(0))
    advantage = advantage_of(row, sample)
    if advantage is None:
        raise Unmeasured("the advantages were not recorded", "advantages=")
    if row.logprobs is None:
        raise Unmeasured("the trainer's log-probabilities were not recorded")
    logprobs = np.array(row.logprobs)
    old = logprobs if row.old_logprobs is None else np.array(row.old_logprobs)

    if objective.score_centering is not None:
        reward = -advantage * token_loss.centering_weight(np.exp(logprobs - _sampler(row, sample)), objective)
    elif objective.name == "rltt":
        reward = np.full_like(logprobs, -advantage)
    else:
        reward = token_loss.surrogate(logprobs, old, advantage, objective).slope
    if objective.importance != "none":
        reward = reward * token_loss.importance(old, _sampler(row, sample), objective)

    if not objective.kl_beta:
        return RowSlopes(reward, np.zeros_like(logprobs))
    if row.ref_logprobs is None:
        raise Unmeasured("the objective has a KL term, but no reference's log-probabilities", "ref_logprobs=")
    return RowSlopes(reward, token_loss.kl(logprobs, old, np.array(row.ref_logprobs), objective).slope)


def with_logprobs(row: TrainedRow, witnessed: WitnessedRow) -> TrainedRow:
    """Where the trainer's log-probabilities were not recorded, the witness's stand in."""
    return replace(row, logprobs=witnessed.logprobs) if row.logprobs is None else row


def advantage_of(row: TrainedRow, sample: Sample | None) -> float | None:
    return sample.advantage if row.advantage is None and sample else row.advantage


def completion_offsets(row: TrainedRow, sample: Sample | None) -> list[int] | None:
    """Where each trained token lies in the sampled completion; None if the row is not that sample."""
    if sample is None:
        return None
    drawn = sample.prompt_tokens + sample.tokens
    if row.tokens[: len(drawn)] != drawn[: len(row.tokens)]:  # the row may be trimmed, or padded on the right
        return None
    offsets = [position - len(sample.prompt_tokens) for position in row.trained]
    return offsets if all(0 <= offset < len(sample.tokens) for offset in offsets) else None


def _sampler(row: TrainedRow, sample: Sample | None) -> Floats:
    offsets = completion_offsets(row, sample)
    if sample is None or offsets is None:
        raise Unmeasured("the objective needs the sampler's log-probabilities, and a trained token was never sampled")
    if sample.logprobs is None:
        raise Unmeasured("the objective needs the sampler's log-probabilities, which were not recorded", "logprobs=")
    return np.array(sample.logprobs)[offsets]


def _require_known(objective: DeclaredObjective) -> None:
    for what, name, known in (
        ("objective", objective.name, token_loss.OBJECTIVES),
        ("KL estimator", objective.kl_estimator, token_loss.KL_ESTIMATORS),
        ("importance mode", objective.importance, token_loss.IMPORTANCE_MODES),
    ):
        if name not in known:
            raise Unmeasured(f"there is no reference formula for the {what} `{name}`")
    if objective.kl_beta is None:
        raise Unmeasured("the KL coefficient is not declared")
