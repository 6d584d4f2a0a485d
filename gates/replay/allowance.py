"""How far two log-probabilities of one token may lie apart, by the noise that the replay measured."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from rlqual.evidence import Floats, ReplayedRollout, ReplayedSample, joined
from rlqual.gates.case import Case, Unmeasured
from rlqual.gates.needs import why_not_replayed
from rlqual.gates.objective import forward_dtype
from rlqual.gates.phrases import some
from rlqual.reference.tolerances import USELESS_NATS, epsilon, logprob_tolerance

MEAN_SHARE = 0.25  # of the worst token's tolerance
FEWEST_TOKENS = 16  # for a mean to tell more than the worst token
REROUTED, REROUTED_IN_FLOAT32 = 0.1, 0.01  # of the tokens, in a model with routed experts
DROPOUT_WORST, DROPOUT_MEAN = 10, 4  # times what one draw of the masks does, whose tails are heavy


@dataclass(frozen=True, order=True)
class Allowance:
    """In nats."""

    worst: float
    mean: float
    outliers: float = 0.0  # the share of tokens that rounding may have sent to other experts

    def times(self, factor: float) -> "Allowance":
        return Allowance(factor * self.worst, factor * self.mean, self.outliers)

    def covers(self, gaps: Floats) -> bool:
        gaps = self._usual(gaps)
        return worst(gaps) <= self.worst and (len(gaps) < FEWEST_TOKENS or float(abs(gaps).mean()) <= self.mean)

    def _usual(self, gaps: Floats) -> Floats:
        if not self.outliers or not worst(gaps) <= max(self.worst, USELESS_NATS):
            return gaps
        return np.sort(abs(gaps))[: len(gaps) - round(self.outliers * len(gaps))]

    def with_dropout(self, case: Case, gaps: Floats, samples: Sequence[ReplayedSample]) -> "Allowance":
        """For a pass whose masks cannot be drawn again. One that ran without dropout needs no more room."""
        if not case.declared.model.dropout or self.covers(gaps):
            return self
        effect = dropout_effect(samples)
        return Allowance(
            self.worst + DROPOUT_WORST * worst(effect), self.mean + DROPOUT_MEAN * effect.mean(), self.outliers
        )

    def admits(self, case: Case, whose: str, gaps: Floats) -> bool:
        """Raises Unmeasured where the values are within an allowance that is too wide to mean anything."""
        is_covered, gaps = self.covers(gaps), self._usual(gaps)
        limit = min(self.worst, USELESS_NATS) if is_covered else self.worst
        case.largest("tolerance", limit)
        near = case.within(f"{whose}_gap", worst(gaps), f"{whose}_tolerance", limit)
        if len(gaps) >= FEWEST_TOKENS:
            case.within(f"{whose}_mean_gap", float(abs(gaps).mean()), f"{whose}_mean_tolerance", self.mean)
        if not is_covered:
            return False
        if not near or self.mean > MEAN_SHARE * USELESS_NATS:
            culprit, cure = ("dropout", "turn it off") if case.declared.model.dropout else ("rounding", "try float32")
            raise Unmeasured(f"{culprit} alone moves this model's log-probabilities too far to judge them; {cure}")
        return True

    def describe(self, gaps: Floats) -> str:
        if not worst(self._usual(gaps)) <= self.worst or self.covers(gaps):
            return f"up to {worst(gaps):.2g} nats (tolerance {self.worst:.2g})"
        return f"{abs(gaps).mean():.2g} nats on average (tolerance {self.mean:.2g})"


def _noises(case: Case) -> list[float]:
    rollouts = (seen for worker in case.arm.workers for seen in worker.replayed_rollouts.values() if seen.samples)
    updates = (seen for worker in case.arm.workers for seen in worker.replayed_updates.values() if any(seen.rows))
    return [seen.noise for seen in rollouts] + [seen.logprob_noise for seen in updates]


def was_replayed(case: Case) -> bool:
    return any(map(math.isfinite, _noises(case)))


def lacking_replay(case: Case, evidence: str = "replay") -> Unmeasured:
    return case.lacks(evidence, why_not_replayed(case.arm.continuous), "training.replay")


def note_trust(case: Case) -> None:
    phase = case.arm.continuous
    if phase.replay and phase.order and phase.order.own_model:
        why = phase.order.own_model
        case.caveats.append(f"The architecture was trusted: replay ran the script's own model, as {why}.")


def suspects(case: Case) -> tuple[str, str] | None:
    """Where the trainer's model is not the stock one that was replayed, and what to do about it."""
    order = case.arm.continuous.order
    if order is None or not order.foreign:
        return None
    advice = "Mend that code. If the model is meant to differ from the stock one, check with --own-model."
    return f"the trainer's model is not the stock one: {some(order.foreign, 4, '; ')}", advice


class Noise:
    def __init__(self, case: Case) -> None:
        noises = _noises(case)
        finite = [noise for noise in noises if math.isfinite(noise)]
        if len(finite) < len(noises):
            case.could_not_look("the model's own log-probabilities are not finite")
        self._dtype = forward_dtype(next(iter(case.continuous.steps), None), case.declared)
        self._usual = float(np.median(finite))
        rollouts = [seen for worker in case.arm.workers for seen in worker.replayed_rollouts.values()]
        updates = (seen for worker in case.arm.workers for seen in worker.replayed_updates.values())
        means = [seen.mean_noise for seen in rollouts] + [seen.mean_noise for seen in updates]
        self._routed_mean = max((mean for mean in means if mean is not None and math.isfinite(mean)), default=None)
        self.widest = max(self.allowance(finite), self.of_sampler(rollouts))
        case.measured.update(dtype=self._dtype, noise=max(finite))
        for dtype, _ in filter(None, (seen.narrower for seen in rollouts)):
            case.warn("sampling", f"The sampler computes in {dtype}, and the trainer in {self._dtype}.")

    def of_sampler(self, rollouts: Sequence[ReplayedRollout]) -> Allowance:
        tolerances = [logprob_tolerance(*seen.narrower) for seen in rollouts if seen.narrower]
        narrower = [Allowance(tolerance, MEAN_SHARE * tolerance) for tolerance in filter(math.isfinite, tolerances)]
        return max([self.allowance(seen.noise for seen in rollouts), *narrower])

    def allowance(self, noises: Iterable[float]) -> Allowance:
        """One update's noise widens no other's tolerance. It is measured on few rows, so the usual one is a floor."""
        tolerance = logprob_tolerance(self._dtype, max([self._usual, *filter(math.isfinite, noises)]))
        if self._routed_mean is None:
            return Allowance(tolerance, MEAN_SHARE * tolerance)
        mean = min(MEAN_SHARE * tolerance, logprob_tolerance(self._dtype, self._routed_mean))
        is_narrow = epsilon(self._dtype) > epsilon("float32")
        return Allowance(tolerance, mean, REROUTED if is_narrow else REROUTED_IN_FLOAT32)


def dropout_effect(samples: Sequence[ReplayedSample]) -> Floats:
    if not samples or any(seen.with_dropout is None for seen in samples):
        raise Unmeasured("dropout is active, and how far it moves a log-probability was not measured")
    return abs(joined([seen.with_dropout for seen in samples]) - joined([seen.logprobs for seen in samples]))


def far_closer(recorded: Floats, rival: Floats, declared: Floats) -> bool:
    """A wide tolerance must not hide a wrong formula that fits many times better than the declared one."""
    miss, rival_miss = (float(np.sqrt(np.mean((recorded - values) ** 2))) for values in (declared, rival))
    return len(recorded) >= FEWEST_TOKENS and miss > max(3 * rival_miss, 1e-3)


def worst(gaps: Floats) -> float:
    return float(np.abs(gaps).max(initial=0))
