"""The part of gradient-replay that needs no model: the gradient is the sum of every pass, over all workers."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from rlqual.errors import Unmeasured
from rlqual.evidence import Floats, Integers
from rlqual.gates.accumulation import Accumulation
from rlqual.gates.case import Case, Failed
from rlqual.gates.objective import TrainedBatch, forward_dtype
from rlqual.gates.phrases import some
from rlqual.gates.replay.hypotheses import OPPOSITE
from rlqual.reference.tolerances import epsilon, fits_16_bits, sum_tolerance

_CLEAR = "Clear the gradient once an update, before its first micro-batch."
_REDUCE = (
    "Reduce the gradients over all workers: run the forward pass through the data-parallel wrapper, and let the last "
    "micro-batch synchronise."
)
_ONE_TENSOR = 8  # times the whole's tolerance, as it has few probes


def tolerance_of(batch: TrainedBatch, sums: Accumulation) -> float:
    dtypes = {forward_dtype(batch.step, batch.declared), *(tensor.dtype for tensor in batch.step.shares[0].tensors)}
    return sum_tolerance(max(dtypes, key=epsilon), len(sums.passes))


def require_every_backward(batch: TrainedBatch, sums: Accumulation) -> None:
    """A micro-batch without an advantage may be skipped."""
    rows = batch.step.segments
    credited = np.bincount(batch.per_token(np.arange(len(rows))), batch.credited, len(rows)) > 0
    idle = [at for at in np.flatnonzero(credited & (sums.of_row < 0)) if rows[at].slopes is not None]
    if idle and len(sums.passes):
        names = _micro_batches(batch, np.isin(np.arange(len(rows)), idle))
        cause = f"a micro-batch is dropped: {names} had no backward pass"
        raise Failed(batch.step, cause, "Call backward on every micro-batch.")


def check_sum(case: Case, batch: TrainedBatch, sums: Accumulation) -> None:
    if not np.isfinite(sums.passes).all():
        raise Unmeasured(f"a backward pass of update {batch.step.index} gave a gradient that is not finite")
    tolerance = tolerance_of(batch, sums)
    apart = np.sqrt((sums.passes**2).sum(axis=0))  # in their sum the passes may cancel, and their rounding does not
    for rank, final in enumerate(sums.final * sums.seen):
        if sums.total.any() and not final.any():
            cause = "the gradient is zero, though the backward passes gave one: it was cleared, or never reduced"
            raise Failed(batch.step, cause, f"{_CLEAR} {_REDUCE}" if len(sums.final) > 1 else _CLEAR)
        error, size = final - sums.factor * sums.total, abs(sums.factor) * np.maximum(abs(sums.total), apart)
        residual = float(np.linalg.norm(error) / np.linalg.norm(size)) if error.any() else 0.0
        if not case.within("sum_residual", residual, "sum_tolerance", tolerance):
            cause, advice = _explain(batch, sums, rank, tolerance)
            raise Failed(batch.step, f"{cause} (residual {residual:.2g}, tolerance {tolerance:.2g})", advice)
        if (odd := _off(sums, error, size, tolerance)).any():
            raise Failed(batch.step, *_explain_tensors(batch, sums, rank, odd, tolerance))
    if sums.factor < 0:
        raise Failed(batch.step, *OPPOSITE)
    here, earlier = _previous_gradient(batch, sums, 0)
    if (left := earlier * ~sums.seen[here]).any() and np.array_equal(left, (sums.final[0] * ~sums.seen)[here]):
        cause = "tensors that no backward pass reached still hold the previous update's gradient"
        raise Failed(batch.step, cause, "Clear every gradient after every step.")
    case.cover("updates by the sum of their passes", compared=bool(sums.seen.all()))


def _off(sums: Accumulation, error: Floats, size: Floats, tolerance: float) -> NDArray[np.bool_]:  # [tensor]
    errors, sizes = np.sqrt(sums.by_tensor(error**2)), np.sqrt(sums.by_tensor(size**2))
    floor = 1e-3 * np.median(sizes[sizes > 0]) if sizes.any() else 0.0  # a scaled loss may underflow
    return np.asarray(errors > min(0.5, _ONE_TENSOR * tolerance) * sizes + floor)


def _explain(batch: TrainedBatch, sums: Accumulation, rank: int, tolerance: float) -> tuple[str, str]:
    final = sums.final[rank] * sums.seen
    for name, advice, kept in _parts(batch, sums, rank):
        part = sums.passes[kept].sum(axis=0)
        if part.any() and _left(final, part) <= tolerance * _norm_apart(final, part, sums.passes[kept]):
            return f"the gradient matches {name}", advice
    if _holds_previous_gradient(batch, sums, rank):
        return "the gradient still holds the previous update's", "Clear the gradient after every step."
    if tolerance < 2**-9 and fits_16_bits(final):
        cause = "the gradient was rounded to 16 bits (bfloat16 or float16), which is not the declared precision"
        return cause, "Accumulate and reduce gradients in float32."
    # The factor of most tensors, which the odd ones do not pull along.
    squares = sums.by_tensor(sums.total**2)
    usual = float(np.median((sums.by_tensor(final * sums.total) / squares)[squares > 0]))
    size = abs(usual) * np.maximum(abs(sums.total), np.sqrt((sums.passes**2).sum(axis=0)))
    odd = _off(sums, final - usual * sums.total, size, tolerance)
    if 0 < odd.sum() <= (squares > 0).sum() / 2:
        return _explain_tensors(batch, sums, rank, odd, tolerance)
    if np.ptp(sums.final, axis=0).any():
        return "the replicas end with different gradients: a reduction is missing for some micro-batches", _REDUCE
    return (
        "the gradient is not the sum of its backward passes",
        "Look for clipping, scaling or noise between the micro-batches, or after the last.",
    )


def _parts(batch: TrainedBatch, sums: Accumulation, rank: int) -> Iterator[tuple[str, str, NDArray[np.bool_]]]:
    """Sets of passes that may be all that reached the gradient."""
    workers, last = len(sums.final), np.diff(sums.ranks, append=-1) != 0
    differ = "; the replicas differ" if np.ptp(sums.final, axis=0).any() else ""
    for own in dict.fromkeys([rank, *range(workers)]) if workers > 1 else ():
        yield f"one worker's share (worker {own}'s{differ}): a reduction is missing", _REDUCE, sums.ranks == own
    yield "the last micro-batch only", _CLEAR, last
    yield "all but the last micro-batch", _REDUCE if workers > 1 else _CLEAR, ~last
    weights = np.linalg.lstsq(sums.passes.T, sums.final[rank] * sums.seen, rcond=None)[0]
    kept = (weights > 0.5 * weights.max()) | ~sums.passes.any(axis=1)
    lost = _micro_batches(batch, np.isin(sums.of_row, np.flatnonzero(~kept)))
    yield f"the sum without {lost}: a micro-batch is dropped, or not reduced", f"{_CLEAR} {_REDUCE}", kept


def _explain_tensors(
    batch: TrainedBatch, sums: Accumulation, rank: int, odd: NDArray[np.bool_], tolerance: float
) -> tuple[str, str]:
    names = [batch.step.shares[0].tensors[tensor].name for tensor in np.flatnonzero(odd)]
    columns = odd[sums.tensor_of_column]
    final, total, own = sums.final[rank][columns], sums.total[columns], sums.passes[sums.ranks == rank][:, columns]
    cause = f"the gradient is the sum of its passes, but not in {len(names)} tensors ({some(names, 3)})"
    advice = "Look for a hook, or code after the backward pass, that changes the gradient of these tensors."
    near = min(0.5, _ONE_TENSOR * tolerance) * np.linalg.norm(final)
    if not final.any():
        return f"{cause}, where it is zero", advice
    if len(sums.final) > 1 and _left(final, own.sum(axis=0)) <= near < _left(final, total):
        return f"{cause}, where it is one worker's share: a reduction is missing", "Wrap or shard these tensors too."
    return cause + (", where it is negated" if _left(final, -total) <= near else ""), advice


def _left(observed: Floats, expected: Floats) -> float:
    """What no positive multiple of `expected` explains."""
    scale = max(0.0, float(observed @ expected / (expected @ expected))) if expected.any() else 0.0
    return float(np.linalg.norm(observed - scale * expected))


def _norm_apart(final: Floats, part: Floats, passes: Floats) -> float:
    return float(np.linalg.norm(final) * max(1.0, float(np.linalg.norm(passes) / np.linalg.norm(part))))


def _previous_gradient(batch: TrainedBatch, sums: Accumulation, rank: int) -> tuple[Integers, Floats]:
    """The columns that the previous update probed too, and what it stepped by there."""
    worker = batch.step.workers[rank]
    earlier, now = worker.probes.get(batch.step.index - 1), worker.probes[batch.step.index]
    if earlier is None:
        return np.zeros(0, np.int64), np.zeros(0)
    keys, earlier_keys = ((probes.tensor.astype(np.int64) << 40) + probes.index for probes in (now, earlier))
    _, here, there = np.intersect1d(keys[sums.columns], earlier_keys, return_indices=True)
    return here, earlier.clipped[there]


def _holds_previous_gradient(batch: TrainedBatch, sums: Accumulation, rank: int) -> bool:
    here, earlier = _previous_gradient(batch, sums, rank)
    if not len(here):
        return False
    final, terms = sums.final[rank][here], np.stack([sums.total[here], earlier], axis=1)
    factors = np.linalg.lstsq(terms, final, rcond=None)[0]
    return bool(factors[1] > 0 and np.linalg.norm(final - terms @ factors) < 0.5 * _left(final, sums.total[here]))


def _micro_batches(batch: TrainedBatch, rows: NDArray[np.bool_]) -> str:
    places = dict.fromkeys((batch.ranks[at], batch.step.segments[at].micro_batch) for at in np.flatnonzero(rows))
    several = len(batch.step.workers) > 1
    return some([f"micro-batch {number + 1}{f' of worker {rank}' if several else ''}" for rank, number in places], 4)
