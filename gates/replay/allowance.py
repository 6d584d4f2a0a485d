"""How far two log-probabilities of one token may lie apart, by the noise that the witness measured."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from rlqual.evidence import Floats, WitnessedRollout, WitnessedSample, joined
from rlqual.gates.case import Case, Unmeasured
from rlqual.gates.needs import Need
from rlqual.gates.objective import forward_dtype
from rlqual.reference.tolerances import USELESS_NATS, logprob_tolerance

MEAN_SHARE = 0.25  # of the worst token's tolerance
FEWEST_TOKENS = 16  # for a mean to tell more than the worst token
DROPOUT_WORST, DROPOUT_MEAN = 10, 4  # times what one draw of the masks does, whose tails are heavy


@dataclass(frozen=True, order=True)
class Allowance:
    """In nats."""

    worst: float
    mean: float

    def times(self, factor: float) -> "Allowance":
        return Allowance(factor * self.worst, factor * self.mean)

    def covers(self, gaps: Floats) -> bool:
        return worst(gaps) <= self.worst and (len(gaps) < FEWEST_TOKENS or float(abs(gaps).mean()) <= self.mean)

    def with_dropout(self, case: Case, gaps: Floats, samples: Sequence[WitnessedSample]) -> "Allowance":
        """For a pass whose masks cannot be drawn again. One that ran without dropout needs no more room."""
        if not case.declared.model.dropout or self.covers(gaps):
            return self
        effect = dropout_effect(samples)
        return Allowance(self.worst + DROPOUT_WORST * worst(effect), self.mean + DROPOUT_MEAN * effect.mean())

    def admits(self, case: Case, whose: str, gaps: Floats) -> bool:
        """Raises Unmeasured where the values are within an allowance that is too wide to mean anything."""
        limit = min(self.worst, USELESS_NATS) if self.covers(gaps) else self.worst
        case.largest("tolerance", limit)
        near = case.within(f"{whose}_gap", worst(gaps), f"{whose}_tolerance", limit)
        if len(gaps) >= FEWEST_TOKENS:
            case.within(f"{whose}_mean_gap", float(abs(gaps).mean()), f"{whose}_mean_tolerance", self.mean)
        if not self.covers(gaps):
            return False
        if not near or self.mean > MEAN_SHARE * USELESS_NATS:
            culprit, cure = ("dropout", "turn it off") if case.declared.model.dropout else ("rounding", "try float32")
            raise Unmeasured(f"{culprit} alone moves this model's log-probabilities too far to judge them; {cure}")
        return True

    def describe(self, gaps: Floats) -> str:
        if not worst(gaps) <= self.worst or self.covers(gaps):
            return f"up to {worst(gaps):.2g} nats (tolerance {self.worst:.2g})"
        return f"{abs(gaps).mean():.2g} nats on average (tolerance {self.mean:.2g})"


def _noises(case: Case) -> list[float]:
    rollouts = (seen for worker in case.arm.workers for seen in worker.witnessed_rollouts.values() if seen.samples)
    updates = (seen for worker in case.arm.workers for seen in worker.witnessed_updates.values() if seen.rows)
    return [seen.noise for seen in rollouts] + [seen.logprob_noise for seen in updates]


WITNESS = Need(
    "witness",
    lambda case: any(map(math.isfinite, _noises(case))),
    "the witness did not run the model",
    "training.replay",
)


class Noise:
    def __init__(self, case: Case) -> None:
        noises = _noises(case)
        finite = [noise for noise in noises if math.isfinite(noise)]
        if len(finite) < len(noises):
            case.could_not_look("the model's own log-probabilities are not finite")
        self._dtype = forward_dtype(next(iter(case.continuous.steps), None), case.declared)
        self._usual = float(np.median(finite))
        rollouts = [seen for worker in case.arm.workers for seen in worker.witnessed_rollouts.values()]
        self.widest = max(self.allowance(finite), self.of_sampler(rollouts))
        case.measured.update(dtype=self._dtype, noise=max(finite))
        for dtype, _ in filter(None, (seen.narrower for seen in rollouts)):
            case.warn("sampling", f"The sampler computes in {dtype}, and the trainer in {self._dtype}.")

    def of_sampler(self, rollouts: Sequence[WitnessedRollout]) -> Allowance:
        tolerances = [logprob_tolerance(*seen.narrower) for seen in rollouts if seen.narrower]
        narrower = [Allowance(tolerance, MEAN_SHARE * tolerance) for tolerance in filter(math.isfinite, tolerances)]
        return max([self.allowance(seen.noise for seen in rollouts), *narrower])

    def allowance(self, noises: Iterable[float]) -> Allowance:
        """One update's noise widens no other's tolerance. It is measured on few rows, so the usual one is a floor."""
        tolerance = logprob_tolerance(self._dtype, max([self._usual, *filter(math.isfinite, noises)]))
        return Allowance(tolerance, MEAN_SHARE * tolerance)


def dropout_effect(samples: Sequence[WitnessedSample]) -> Floats:
    if not samples or any(seen.with_dropout is None for seen in samples):
        raise Unmeasured("dropout is active, and how far it moves a log-probability was not measured")
    return abs(joined([seen.with_dropout for seen in samples]) - joined([seen.logprobs for seen in samples]))


def far_closer(recorded: Floats, rival: Floats, declared: Floats) -> bool:
    """A wide tolerance must not hide a wrong formula that fits many times better than the declared one."""
    miss, rival_miss = (float(np.sqrt(np.mean((recorded - values) ** 2))) for values in (declared, rival))
    return len(recorded) >= FEWEST_TOKENS and miss > max(3 * rival_miss, 1e-3)


def worst(gaps: Floats) -> float:
    return float(np.abs(gaps).max(initial=0))
