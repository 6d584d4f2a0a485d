"""Walks two arms through their updates, to the first difference that rounding does not explain."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from rlqual.evidence.views import Batch, Step
from rlqual.gates.objective import TrainedBatch, forward_dtype
from rlqual.graddiff.gaps import STAGES, Gap
from rlqual.graddiff.members import Member
from rlqual.graddiff.sample_stages import prompt_gaps, row_gaps, sample_gaps, weight_gaps
from rlqual.graddiff.shared_probes import shared_tensors
from rlqual.graddiff.tensor_stages import gradient_gaps, slope_gaps, update_gaps
from rlqual.reference import tolerances

_SAME_SUMS = 64  # epsilons: the gradient's tolerance where both sides add the same numbers in the same order


@dataclass(frozen=True)
class Parting:
    stage: str
    update: int
    detail: str

    @property
    def earliness(self) -> tuple[int, int]:
        return self.update, STAGES.index(self.stage)


@dataclass(frozen=True)
class Walk:
    real: Parting | None
    rounding: Parting | None  # the first, if it comes before any real one
    updates: int  # compared in full


def walk(one: Member, other: Member) -> Walk:
    rounding, compared, drifted = None, 0, 0
    steps, other_steps = ({step.index: step for step in member.timeline.steps} for member in (one, other))
    for update in range(1, len(steps) + 2):
        pair = (steps[update], other_steps[update]) if update in steps and update in other_steps else None
        found = sorted(
            _gaps(one, other, update, pair, drifted), key=lambda gap: (STAGES.index(gap.stage), gap.rounding)
        )
        for gap in found:
            if not gap.rounding:
                return Walk(Parting(gap.stage, update, gap.detail), rounding, compared)
            rounding = rounding or Parting(gap.stage, update, gap.detail)
        if pair is None:
            break
        compared, drifted = update, drifted + bool(rounding)
    return Walk(None, rounding, compared)


def _gaps(one: Member, other: Member, update: int, steps: tuple[Step, Step] | None, drifted: int) -> Iterator[Gap]:
    """`drifted` counts the earlier updates since the weights first differed by rounding."""
    if update == 1:
        yield from weight_gaps(one, other)
    ours, theirs = _first_used(one, update), _first_used(other, update)
    if not (ours and theirs) and (steps is None or one.arm.damage or other.arm.damage):  # a lost file is no difference
        return
    pairs = list(zip((one, other), steps or (None, None), strict=True))
    dtype = max((forward_dtype(step, member.declared) for member, step in pairs), key=tolerances.epsilon)
    logprob_noise, gradient_noise = (_noise(one, other, kind) for kind in ("logprob_noise", "gradient_noise"))
    logprob_tolerance = tolerances.logprob_tolerance(dtype, logprob_noise) * (1 + 4 * drifted)
    found = list(prompt_gaps(ours, theirs))
    found = found or list(sample_gaps(ours, theirs, logprob_tolerance))
    yield from found
    if steps is None or not all(gap.rounding for gap in found):
        return

    found += row_gaps(*steps, logprob_tolerance)
    yield from found
    tensors, tolerance = (
        shared_tensors(*steps),
        tolerances.gradient_tolerance(dtype, gradient_noise) * (1 + 4 * drifted),
    )
    same_sums = not (found or drifted) and _layout(*pairs[0]) == _layout(*pairs[1])
    same_sums &= one.declared.deterministic and other.declared.deterministic
    tight = min(tolerance, _SAME_SUMS * tolerances.epsilon(dtype))
    gradient = list(gradient_gaps(*steps, tensors, tight if same_sums else tolerance))
    yield from gradient
    if gradient and same_sums:
        yield from slope_gaps(
            *(TrainedBatch(m.timeline, s, m.declared) for m, s in zip((one, other), steps, strict=True))
        )
    if tensors:
        yield from update_gaps(*steps, tensors, None if same_sums and not gradient else tolerance)


def _first_used(member: Member, update: int) -> list[Batch]:
    """A rollout belongs to the first update that trains on it; under a lag it was drawn earlier."""
    used: dict[int, int] = {}
    for step in member.timeline.steps:
        for row in step.rows:
            used.setdefault(row.rollout, step.index)
    return [batch for batch in member.timeline.batches if used.get(batch.index, batch.after_update + 1) == update]


def _noise(one: Member, other: Member, kind: str) -> float:
    workers = (worker for member in (one, other) for worker in member.arm.continuous.workers)
    noises = (getattr(seen, kind) for worker in workers for seen in worker.witnessed_updates.values())
    return max(filter(math.isfinite, noises), default=0.0)


def _layout(member: Member, step: Step | None) -> object:
    rows = (
        [[(row.micro_batch, row.tokens, row.left_padding) for row in share.rows] for share in step.shares]
        if step
        else []
    )
    host = (member.start.device, member.start.process.host) if member.start else None
    return member.declared.trainer, host, member.settings().get("training.layout"), rows
