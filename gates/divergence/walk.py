"""The walk over two timelines. It holds one update of each at a time, and compares whatever both recorded."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from rlqual.evidence import Batch, Declaration, Start, Step, Timeline
from rlqual.gates.divergence import samples, state, tensors
from rlqual.gates.divergence.difference import Difference, Excuse
from rlqual.gates.objective import TrainedBatch, forward_dtype
from rlqual.reference.tolerances import epsilon, gradient_tolerance, logprob_tolerance

_SAME_SUMS = 64  # epsilons: the gradient's tolerance where both sides add the same numbers in the same order


@dataclass(frozen=True)
class Setups:
    """What sizes the rounding between two runs that need not be launches of one job."""

    declared: tuple[Declaration, Declaration]
    logprob_noise: float
    gradient_noise: float
    same_kernels: bool  # given the same rows in the same places, both add in the same order


@dataclass(frozen=True)
class Compared:
    """One kind of record in one update."""

    update: int
    what: str  # weights (the initial ones), samples, checkpoints; or a step, as norms or, without them, as batches
    label: str
    differences: list[Difference]  # earliest first

    @property
    def is_step(self) -> bool:
        return self.what in ("norms", "batches")


def start_of(timeline: Timeline) -> Start | None:
    """None in the files that a trainer saved by itself."""
    return next((worker.start for worker in timeline.phases[0].workers), None)


class Walk:
    """Without `setups`, nothing that a model computes is put down to rounding."""

    def __init__(self, one: Timeline, other: Timeline, setups: Setups | None = None) -> None:
        self.one, self.other, self.setups = one, other, setups
        self.partial = not (start_of(one) or start_of(other))  # then what a side lacks is no difference
        self._drifted = 0  # updates since the first difference by rounding

    def __iter__(self) -> Iterator[Compared]:
        one, other, self._drifted = self.one, self.other, 0
        if (start := start_of(one)) and (again := start_of(other)):
            yield self._compared(1, "weights", "the start", tensors.weight_differences(start, again))
        checkpoints = state.paired_checkpoints(one.phases[-1].checkpoints, other.phases[-1].checkpoints)
        drawn = {batch.after_update + 1 for batch in (*one.batches, *other.batches)}
        updates = sorted(drawn | {step.index for step in other.steps} | checkpoints.keys())
        turns = zip(updates, self._turns(one, updates), self._turns(other, updates), strict=True)
        order = samples.DataOrder(one)
        same_samples: bool | None = None  # in every rollout so far
        for update, (ours, step), (theirs, twin) in turns:
            found: list[Difference] = []
            if (ours and theirs) or ((ours or theirs) and step and twin and not self.partial):
                found += samples.batch_differences(ours, theirs, order, self._tolerances(step, twin)[0], self.partial)
                same_samples = samples.drew_alike(found) and same_samples is not False
                yield self._compared(update, "samples", f"rollout {(theirs or ours)[0].index}", found)
            if step and twin:
                norms = {t.name for t in step.shares[0].tensors} & {t.name for t in twin.shares[0].tensors}
                if norms or (step.segments and twin.segments) or not self.partial:
                    trained = self._step(step, twin, found, bool(ours and theirs and same_samples))
                    yield self._compared(update, "norms" if norms else "batches", f"update {update}", trained)
            if pair := checkpoints.get(update):
                saved = state.checkpoint_differences(*pair, bool(same_samples))
                yield self._compared(update, "checkpoints", f"checkpoint {pair[1].name}", saved)

    def _compared(self, update: int, what: str, label: str, found: Iterable[Difference]) -> Compared:
        kept = _beyond_layout(found) if self.partial else found
        return Compared(update, what, label, [replace(own, update=update) for own in kept])

    def _turns(self, timeline: Timeline, updates: list[int]) -> Iterator[tuple[list[Batch], Step | None]]:
        """A rollout belongs to the update that follows it. Two setups may lag unlike, so there it waits to be used."""
        steps, drawn = {step.index: step for step in timeline.steps}, defaultdict(list)
        for batch in timeline.batches:
            drawn[batch.after_update + 1].append(batch)
        waiting: list[Batch] = []
        for update in updates:
            step = steps.pop(update, None)
            waiting += drawn.pop(update, [])
            last = max(step.rollouts, default=math.inf) if self.setups and step else math.inf
            yield [batch for batch in waiting if batch.index <= last], step
            waiting = [batch for batch in waiting if batch.index > last]

    def _tolerances(self, step: Step | None, twin: Step | None) -> tuple[float, float, float]:
        """For log-probabilities, for a gradient, and for a gradient of the same sums."""
        if not self.setups:
            return 0.0, 0.0, 0.0
        dtype = max(map(forward_dtype, (step, twin), self.setups.declared), key=epsilon)
        growth = 1 + 4 * self._drifted
        gradient = gradient_tolerance(dtype, self.setups.gradient_noise) * growth
        logprobs = logprob_tolerance(dtype, self.setups.logprob_noise) * growth
        return logprobs, gradient, min(gradient, _SAME_SUMS * epsilon(dtype))

    def _step(self, step: Step, twin: Step, earlier: list[Difference], same_samples: bool) -> list[Difference]:
        setups, found = self.setups, list[Difference]()
        for_logprobs, tolerance, tight = self._tolerances(step, twin)
        if (step.segments and twin.segments) or not self.partial:
            found += samples.row_differences(step, twin, for_logprobs, self.partial)
        probed = tensors.shared_tensors(step, twin) if setups else {}  # they size what the digests only detect
        same_sums = setups and setups.same_kernels and not (self._drifted or _beyond_layout(earlier + found))
        same_sums = same_sums and _placement(step) == _placement(twin)
        limit = tight if same_sums else tolerance
        gradient = list(tensors.gradient_differences(step, twin, probed, limit, same_samples, self.partial))
        if same_sums and not _beyond_layout(gradient):
            tolerance = 0.0
        elif same_sums and setups:
            batches = map(TrainedBatch, (self.one, self.other), (step, twin), setups.declared)
            gradient += tensors.slope_differences(*batches)
        found += [*gradient, *tensors.update_differences(step, twin, probed, tolerance)]
        if self._drifted or any(own.excuse is Excuse.ROUNDING for own in earlier + found):
            self._drifted += 1
        return found


def _beyond_layout(found: Iterable[Difference]) -> list[Difference]:
    return [difference for difference in found if difference.excuse is not Excuse.LAYOUT]


def _placement(step: Step) -> list[list[tuple[int, bytes, int]]]:
    return [[(one.micro_batch, one.tokens.tobytes(), one.column) for one in own] for own in step.segments_by_rank]
