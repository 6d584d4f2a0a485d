"""One update's rows over all workers, with what was observed of its gradient and what an objective predicts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlqual.evidence import Floats, Integers, Segment, Step, Timeline, Trajectory, joined
from rlqual.evidence.declaration import Declaration, DeclaredObjective
from rlqual.gates.accumulation import Accumulation
from rlqual.reference import tolerances
from rlqual.reference.aggregation import BatchShape, RolloutSizes, row_weights
from rlqual.reference.formulas import ratio_of
from rlqual.reference.slopes import RowSlopes, clipped_as_recorded, loss_epsilon, with_entropy_cutoffs, with_logprobs
from rlqual.reference.token_loss import fixed_loop_weights


def is_truncated(sample: Trajectory, declared: Declaration) -> bool:
    """By its tokens, where they tell: an episode of several turns may end for reasons of its own."""
    if declared.sampling.stops is None or not 0 < len(sample.sampled) == len(sample.completion):
        return sample.finish == "length"
    return not declared.sampling.stops_at(sample, sample.prompt_length, len(sample.tokens))


def trainable_tokens(sample: Trajectory, declared: Declaration) -> int:
    return 0 if declared.objective.mask_truncated and is_truncated(sample, declared) else len(sample.sampled)


@dataclass(frozen=True)
class ReplayedGradients:
    """The rows' own gradients stay in float32 where they lie, and are summed in float64.

    `weights` are [term, row], over the reward, KL and entropy terms and the rows of all workers, replayed or not.
    """

    terms: list[tuple[Floats, Floats, Floats]]  # by rank, each [row, column]
    observed: Floats  # [rank, column]; within a budget, the share of it that these rows' passes gave
    columns: Integers  # into the update's probes
    tensor_of_column: Integers
    noise: float
    tolerance: float
    rows: NDArray[np.bool_]  # [row], whether it was replayed
    is_routed: bool

    @cached_property
    def _products(self) -> Floats:  # [term, term, row]
        by_rank = [[[np.einsum("rc,rc->r", a, b, dtype=float) for b in terms] for a in terms] for terms in self.terms]
        return np.concatenate(by_rank, axis=2)

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self._products).all())

    def by_term(self, weights: Floats) -> Floats:  # [term, column]
        sums = np.zeros((3, len(self.columns)))
        for term, own, rows in chain.from_iterable(self._weighted_by_rank(weights)):
            sums[term] += np.einsum("r,rc->c", own, rows, dtype=float)
        return sums

    def prediction(self, weights: Floats) -> Floats:  # [column]
        return np.asarray(self.by_term(weights).sum(axis=0))

    def norm_apart(self, weights: Floats) -> float:
        """Of the rows side by side. In their sum they may cancel, and their rounding errors do not."""
        return float(np.sqrt(abs(np.einsum("sr,tr,str->", *[weights[:, self.rows]] * 2, self._products))))

    def squares_apart(self, weights: Floats) -> Floats:  # [column]
        """The square of `norm_apart`, column by column."""
        squares = np.zeros(len(self.columns))
        for weighted in self._weighted_by_rank(weights):
            for (_, own, rows), (_, other_own, other_rows) in product(weighted, repeat=2):
                squares += np.einsum("r,rc,rc->c", own * other_own, rows, other_rows, dtype=float)
        return abs(squares)

    def _weighted_by_rank(self, weights: Floats) -> Iterator[list[tuple[int, Floats, Floats]]]:
        """Each term that weighs anything, with its weights and its rows."""
        ends = np.cumsum([len(terms[0]) for terms in self.terms])
        for terms, own in zip(self.terms, np.split(weights[:, self.rows], ends[:-1], axis=1), strict=True):
            yield [(term, own[term], rows) for term, rows in enumerate(terms) if own[term].any()]


@dataclass(frozen=True)
class TrainedBatch:
    timeline: Timeline
    step: Step
    declared: Declaration

    @cached_property
    def ranks(self) -> Integers:  # [row]
        return np.repeat(np.arange(len(self.step.shares)), list(map(len, self.step.segments_by_rank)))

    @cached_property
    def scored_rows(self) -> list[Segment]:
        replayed = (worker.replayed_updates.get(self.step.index) for worker in self.step.workers)
        segments = list(chain(*with_entropy_cutoffs(self.step.segments_by_rank, self.declared.objective)))
        seen = [own for update in replayed if update for own in update.rows]
        if len(seen) != len(segments):
            return segments
        return [with_logprobs(one, own) if own else one for one, own in zip(segments, seen, strict=True)]

    def per_token(self, by_row: NDArray[Any]) -> NDArray[Any]:
        return np.repeat(by_row, [len(segment.trained) for segment in self.step.segments])

    @cached_property
    def rollout_tokens(self) -> int:
        """Trainable tokens of the whole rollout batches that this update draws on."""
        batches = self.timeline.batches_of(self.step)
        return sum(trainable_tokens(sample, self.declared) for batch in batches for sample in batch.samples)

    @cached_property
    def shape(self) -> BatchShape:
        rows, data = self.step.segments, self.declared.data
        samples = map(self.timeline.sample_of, rows)
        groups = [sample.group if sample else -1 for sample in samples]
        return BatchShape(
            lengths=np.array([len(segment.trained) for segment in rows], dtype=float),
            groups=_numbered([segment.rollout for segment in rows], groups),
            micro_batches=_numbered(self.ranks.tolist(), [segment.micro_batch for segment in rows]),
            constant_length=self.declared.objective.constant_length or self.declared.sampling.max_new_tokens,
            rollout_tokens=self.rollout_tokens * data.passes / data.updates_per_rollout,
            rollouts=self._rollout_sizes()
            if str(self.declared.objective.aggregation).startswith("generation")
            else None,
        )

    def _rollout_sizes(self) -> RolloutSizes | None:
        sizes = {
            batch.index: np.sum(
                [(1, trainable_tokens(one, self.declared), len(one.sampled)) for one in batch.samples], 0
            )
            for batch in self.timeline.batches_of(self.step)
        }
        if not sizes or sizes.keys() != self.step.rollouts:
            return None
        return RolloutSizes(*np.array([sizes[segment.rollout] for segment in self.step.segments], float).T)

    @cached_property
    def weights(self) -> Floats | None:  # [row], as declared
        return self.weights_of(self.declared.objective.aggregation, self.declared.data.dropped_rows_count)

    @cached_property
    def dropped(self) -> Integers:  # [row; trainable tokens, or group]
        """The samples of flat groups that this update skipped. Only where it alone trains on their rollout."""
        data, batches = self.declared.data, self.timeline.batches
        trained = {(row.rollout, row.sample) for row in self.step.segments}
        own = [b for b in batches if data.drops_flat_groups and b.after_update == self.step.index - 1]
        skipped = [
            (trainable_tokens(sample, self.declared), (batch.index << 32) + sample.group)
            for batch in (own if data.updates_per_rollout == 1 else [])
            for sample in batch.samples
            if (batch.index, sample.id) not in trained
        ]
        return np.array(skipped, dtype=np.int64).reshape(-1, 2)

    def weights_of(self, aggregation: str | None, counting_dropped: bool) -> Floats | None:  # [row]
        shape = self.shape
        if counting_dropped and len(self.dropped) and aggregation != "microbatch_token_mean":
            lengths = np.append(shape.lengths, self.dropped[:, 0]).astype(float)
            shape = replace(shape, lengths=lengths, groups=np.append(shape.groups, self.dropped[:, 1]))
        weights = row_weights(aggregation, shape)
        return None if weights is None else weights[: len(self.step.segments)]

    @cached_property
    def recorded_slopes(self) -> Floats | None:  # [loop, token]
        slopes = [segment.slopes for segment in self.step.trained_rows if segment.slopes is not None]
        if len(slopes) < len(self.step.trained_rows) or len(set(map(len, slopes))) != 1:
            return None
        return np.concatenate(slopes, axis=1, dtype=float)

    @property
    def has_reference_logprobs(self) -> bool:
        return all(segment.ref_logprobs is not None for segment in self.step.trained_rows)

    @cached_property
    def ratios(self) -> Floats:  # [token], of the current probability to the old
        scored = [(row.logprobs, row.old_logprobs) for row in self.scored_rows if row.logprobs is not None]
        gaps = (np.subtract(now, now if old is None else old, dtype=float) for now, old in scored)
        return joined(ratio_of(own, self.declared.objective.ratio_level) for own in gaps)

    @property
    def advantages(self) -> Floats:  # [token], 0 where none was recorded
        found = ((segment, segment.advantages(self.timeline.sample_of(segment))) for segment in self.step.segments)
        return joined(np.zeros(len(segment.trained)) if own is None else own for segment, own in found)

    @cached_property
    def credited(self) -> NDArray[np.bool_]:  # [token], whether it has an advantage
        return np.asarray(self.advantages != 0)

    @property
    def has_signal(self) -> bool:
        return bool(self.credited.any())

    @cached_property
    def loss_epsilon(self) -> float:
        return loss_epsilon(self.step.segments) or tolerances.epsilon(forward_dtype(self.step, self.declared))

    def term_weights(self, weights: Floats, objective: DeclaredObjective) -> Floats:  # [reward, KL or entropy; row]
        # A client can weight only the advantages that it sends; its server sums the other terms.
        others = (weights != 0).astype(float) if objective.client_weighting else weights
        entropy = row_weights(objective.entropy_aggregation, self.shape)
        entropy = others if entropy is None else entropy
        return np.stack([weights, (objective.kl_beta or 0.0) * others, -objective.entropy_coef * entropy])

    def slopes_by_term(self, weights: Floats, objective: DeclaredObjective) -> tuple[Floats, Floats]:
        """The reward term's and the KL term's, each [token]. May raise `Unmeasured`."""
        declared = self.declared.objective
        # The coefficients lie in the weights, so the declared slopes serve, if they hold the KL term that is needed.
        alike = replace(objective, kl_beta=declared.kl_beta, entropy_coef=declared.entropy_coef) == declared
        if alike and objective.kl_beta is not None and bool(objective.kl_beta) == bool(declared.kl_beta):
            slopes = self._declared_slopes
        else:
            slopes = self._unweighted_slopes(objective)
        reward, kl, _ = self.term_weights(weights, objective)
        return slopes.reward * self.per_token(reward), slopes.kl * self.per_token(kl)

    @cached_property
    def _declared_slopes(self) -> RowSlopes:
        return self._unweighted_slopes(self.declared.objective)

    def _unweighted_slopes(self, objective: DeclaredObjective) -> RowSlopes:
        sample_of, epsilon = self.timeline.sample_of, self.loss_epsilon
        rows = [clipped_as_recorded(segment, sample_of(segment), objective, epsilon) for segment in self.scored_rows]
        return RowSlopes(joined(segment.reward for segment in rows), joined(segment.kl for segment in rows))

    def expected_slopes(self, weights: Floats, objective: DeclaredObjective, loops: int = 1) -> Floats:  # [loop, token]
        """Summed into one loop where the model itself gives the loop weights. May raise `Unmeasured`."""
        reward, kl = self.slopes_by_term(weights, objective)
        by_loop = fixed_loop_weights(objective, loops)
        expected = np.outer(np.ones(1) if by_loop is None else by_loop, reward)
        expected[-1] += kl
        return expected

    def slope_rounding(self, weights: Floats) -> float:
        """The size of the error in the KL slopes, each of which is a small difference of numbers near 1."""
        kl = self.term_weights(weights, self.declared.objective)[1]
        return float(16 * self.loss_epsilon * np.sqrt(kl**2 @ self.shape.lengths))

    @cached_property
    def accumulation(self) -> Accumulation | None:
        return Accumulation.of(self.step)

    @cached_property
    def replayed(self) -> ReplayedGradients | None:
        index, workers = self.step.index, self.step.workers
        if not all(index in w.row_gradients and index in w.probes and index in w.replayed_updates for w in workers):
            return None
        if any(len(w.replayed_updates[index].rows) != len(w.segments[index]) for w in workers):
            return None
        shares = [worker.row_gradients[index] for worker in workers]
        columns = shares[0].columns
        if not all(np.array_equal(share.columns, columns) for share in shares) or not len(columns):
            return None
        updates, sums = [worker.replayed_updates[index] for worker in workers], self.accumulation
        noise = float(np.max([update.gradient_noise for update in updates]))
        rows = np.array([row is not None for update in updates for row in update.rows], dtype=bool)
        observed = np.array([worker.probes[index].gradient[columns] for worker in workers], dtype=float)
        if not rows.all():
            if sums is None or not sums.seen.all() or self.recorded_slopes is None:
                return None
            passes = np.isin(np.arange(len(sums.passes)), sums.of_row[rows])
            observed = np.tile(sums.factor * sums.passes[passes].sum(axis=0), (len(workers), 1))
        return ReplayedGradients(
            terms=[(share.reward, share.kl, share.entropy) for share in shares],
            observed=observed,
            columns=columns,
            tensor_of_column=workers[0].probes[index].tensor[columns],
            noise=noise,
            tolerance=tolerances.gradient_tolerance(forward_dtype(self.step, self.declared), noise),
            rows=rows,
            is_routed=any(update.mean_noise is not None for update in updates),
        )


def forward_dtype(step: Step | None, declared: Declaration) -> str:
    return declared.model.dtype or (step.shares[0].forward_dtype if step else None) or "float32"


def _numbered(outer: list[int], inner: list[int]) -> Integers:
    keys = list(zip(outer, inner, strict=True))
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return np.array([numbers[key] for key in keys], dtype=int)
