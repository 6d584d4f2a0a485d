"""One update's rows over all workers, with what was observed of its gradient and what an objective predicts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rlqual.evidence.arrays import Floats, Integers
from rlqual.evidence.declaration import Declaration, DeclaredObjective
from rlqual.evidence.records import Sample, TrainedRow
from rlqual.evidence.views import Step, Timeline
from rlqual.reference import tolerances
from rlqual.reference.aggregation import BatchShape, row_weights
from rlqual.reference.slopes import advantage_of, row_slopes, with_logprobs
from rlqual.reference.token_loss import fixed_loop_weights


def is_truncated(sample: Sample, declared: Declaration) -> bool:
    stops = declared.sampling.stop_tokens
    return sample.finish == "length" if stops is None or not sample.tokens else sample.tokens[-1] not in stops


def trainable_tokens(sample: Sample, declared: Declaration) -> int:
    return 0 if declared.objective.mask_truncated and is_truncated(sample, declared) else len(sample.tokens)


@dataclass(frozen=True)
class WitnessedGradients:
    terms: Floats  # [reward, KL or entropy; row; column]
    observed: Floats  # [rank, column]
    columns: Integers  # into the update's probes
    tensor_of_column: Integers
    noise: float
    tolerance: float


@dataclass(frozen=True)
class TrainedBatch:
    timeline: Timeline
    step: Step
    declared: Declaration

    @cached_property
    def ranks(self) -> Integers:  # [row]
        return np.repeat(np.arange(len(self.step.shares)), [len(share.rows) for share in self.step.shares])

    @cached_property
    def scored_rows(self) -> list[TrainedRow]:
        witnessed = (worker.witnessed_updates.get(self.step.index) for worker in self.step.workers)
        seen = [row for update in witnessed if update for row in update.rows]
        return list(map(with_logprobs, self.step.rows, seen)) if len(seen) == len(self.step.rows) else self.step.rows

    @cached_property
    def row_of_token(self) -> Integers:
        return np.repeat(np.arange(len(self.step.rows)), [len(row.trained) for row in self.step.rows])

    @cached_property
    def rollout_tokens(self) -> int:
        """Trainable tokens of the whole rollout batches that this update draws on."""
        batches = filter(None, map(self.timeline.batch, {row.rollout for row in self.step.rows}))
        return sum(trainable_tokens(sample, self.declared) for batch in batches for sample in batch.samples)

    @cached_property
    def shape(self) -> BatchShape:
        rows, data = self.step.rows, self.declared.data
        samples = map(self.timeline.sample_of, rows)
        groups = [(row.rollout, sample.group if sample else -1) for row, sample in zip(rows, samples, strict=True)]
        return BatchShape(
            lengths=np.array([len(row.trained) for row in rows], dtype=float),
            groups=_numbered(groups),
            micro_batches=_numbered([(int(rank), row.micro_batch) for rank, row in zip(self.ranks, rows, strict=True)]),
            constant_length=self.declared.objective.constant_length or self.declared.sampling.max_new_tokens,
            rollout_tokens=self.rollout_tokens * data.passes / data.updates_per_rollout,
        )

    @cached_property
    def weights(self) -> Floats | None:  # [row], as declared
        return row_weights(self.declared.objective.aggregation, self.shape)

    @cached_property
    def recorded_slopes(self) -> Floats | None:  # [loop, token]
        rows = [row for row in self.step.rows if row.trained]
        if not rows or len({len(row.slopes or []) for row in rows}) > 1 or rows[0].slopes is None:
            return None
        return np.concatenate([np.array(row.slopes) for row in rows], axis=1)

    @cached_property
    def ratios(self) -> Floats:  # [token], of the current probability to the old
        rows = [row for row in self.scored_rows if row.logprobs]
        return np.exp([gap for r in rows for gap in np.subtract(r.logprobs or [], r.old_logprobs or r.logprobs or [])])

    @cached_property
    def credited(self) -> NDArray[np.bool_]:  # [token], whether it has an advantage
        by_row = np.array([bool(advantage_of(row, self.timeline.sample_of(row))) for row in self.step.rows], bool)
        return np.asarray(by_row[self.row_of_token])

    @property
    def has_signal(self) -> bool:
        return bool(self.credited.any())

    @cached_property
    def loss_epsilon(self) -> float:
        """Of the dtype that the loss was computed in, as the bits of its log-probabilities show it."""
        values = np.array([value for row in self.step.rows for value in row.logprobs or []], np.float32)
        if not values.any():
            return tolerances.epsilon(forward_dtype(self.step, self.declared))
        return tolerances.epsilon("bfloat16" if tolerances.fits_16_bits(values) else "float32")

    def regulariser_weights(self, weights: Floats, objective: DeclaredObjective) -> Floats:
        """A client can weight only the advantages that it sends; its server sums the other terms."""
        return (weights != 0).astype(float) if objective.client_weighting else weights

    def expected_slopes(self, weights: Floats, objective: DeclaredObjective, loops: int) -> Floats:  # [loop, token]
        """Summed into one loop where the model itself gives the loop weights. May raise `Unmeasured`."""
        slopes = [row_slopes(row, self.timeline.sample_of(row), objective) for row in self.scored_rows]
        reward = np.concatenate([row.reward for row in slopes]) * weights[self.row_of_token]
        kl = (
            np.concatenate([row.kl for row in slopes]) * self.regulariser_weights(weights, objective)[self.row_of_token]
        )
        by_loop = fixed_loop_weights(objective, loops)
        expected = np.outer(np.ones(1) if by_loop is None else by_loop, reward)
        expected[-1] += (objective.kl_beta or 0.0) * kl
        return expected

    def slope_rounding(self, weights: Floats) -> float:
        """The size of the error in the KL slopes, each of which is a small difference of numbers near 1."""
        objective = self.declared.objective
        per_token = self.regulariser_weights(weights, objective)[self.row_of_token]
        return float(16 * self.loss_epsilon * (objective.kl_beta or 0.0) * np.linalg.norm(per_token))

    def row_gradients(self, weights: Floats, objective: DeclaredObjective) -> Floats:  # [row, column]
        if self.witnessed is None:
            raise ValueError("the update was not witnessed")
        reward, kl, entropy = self.witnessed.terms
        regulariser = (objective.kl_beta or 0.0) * kl - objective.entropy_coef * entropy
        return np.asarray(
            weights[:, None] * reward + self.regulariser_weights(weights, objective)[:, None] * regulariser
        )

    @cached_property
    def witnessed(self) -> WitnessedGradients | None:
        index, workers = self.step.index, self.step.workers
        if not all(index in w.row_gradients and index in w.probes and index in w.witnessed_updates for w in workers):
            return None
        if any(len(w.witnessed_updates[index].rows) != len(w.updates[index].rows) for w in workers):
            return None
        shares = [worker.row_gradients[index] for worker in workers]
        columns = shares[0].columns
        if not all(np.array_equal(share.columns, columns) for share in shares) or not len(columns):
            return None
        noise = float(np.max([worker.witnessed_updates[index].gradient_noise for worker in workers]))
        return WitnessedGradients(
            terms=np.concatenate([np.stack([s.reward, s.kl, s.entropy]) for s in shares], axis=1).astype(float),
            observed=np.array([worker.probes[index].gradient[columns] for worker in workers], dtype=float),
            columns=columns,
            tensor_of_column=workers[0].probes[index].tensor[columns],
            noise=noise,
            tolerance=tolerances.gradient_tolerance(forward_dtype(self.step, self.declared), noise),
        )


def forward_dtype(step: Step | None, declared: Declaration) -> str:
    return declared.model.dtype or (step.shares[0].forward_dtype if step else None) or "float32"


def _numbered(keys: list[tuple[int, int]]) -> Integers:
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return np.array([numbers[key] for key in keys], dtype=int)
