"""A rollout's advantages under one estimator, and how far a trainer's rounding may move them."""

from dataclasses import dataclass, replace

import numpy as np

from rlqual.evidence import DeclaredObjective, Floats
from rlqual.gates.case import Unmeasured
from rlqual.reference.advantages import centred_and_divisors, scored_groups
from rlqual.reference.formulas import Formula
from rlqual.reference.tolerances import epsilon, fits_16_bits

ROUNDING = 4 * epsilon("float32")  # of a reward, in the trainer's mean and deviation


@dataclass(frozen=True)
class Estimate:
    rewards: list[float | None]
    groups: list[int]
    baseline: str
    std: str
    eps: float
    eps_inside_root: bool = False
    episodes: list[int | None] | None = None  # if the parts of one count once
    inherited: float = 0.0  # the size of what the rewards were computed from, whose rounding they carry

    def centred_and_divisors(self) -> tuple[Floats, Floats]:
        if self.baseline == "none":
            return np.array([reward or 0.0 for reward in self.rewards]), np.ones(len(self.rewards))
        counted = list(range(len(self.rewards)))  # for each sample, the one that stands for it
        first: dict[tuple[int, int], int] = {}
        for at, episode in enumerate(self.episodes or []):
            if episode is not None:
                counted[at] = first.setdefault((self.groups[at], episode), at)
        once = [reward if counted[at] == at else None for at, reward in enumerate(self.rewards)]
        centred, divisors = centred_and_divisors(once, self.groups, self.baseline, self.std, self.eps)
        return centred[counted], divisors[counted]

    def values_and_tolerances(self) -> tuple[Floats, Floats]:
        centred, divisors = self.centred_and_divisors()
        if self.eps_inside_root:
            divisors = np.sqrt((divisors - self.eps) ** 2 + self.eps)
        largest = dict.fromkeys(self.groups, 0.0)
        for group, reward in zip(self.groups, self.rewards, strict=True):
            largest[group] = max(largest[group], abs(reward or 0.0))
        values = centred / divisors
        rounding = ROUNDING * np.array([largest[group] for group in self.groups]) / divisors
        rounding[self._exactly_flat()] = 0.0
        rounding += 2 * ROUNDING * self.inherited / divisors
        return values, rounding * (1 + abs(values) * (self.std != "none")) + ROUNDING * abs(values)

    def gives(self, recorded: Floats) -> bool:
        values, tolerances = self.values_and_tolerances()
        # Rounding leaves the same on every member of a flat group.
        alike = all(np.ptp(recorded[members]) <= 1e-6 * tolerances[members].max() for members in self._flat_groups())
        return (alike or self.inherited > 0) and bool((abs(recorded - values) <= tolerances).all())

    def fitted_eps(self, recorded: Floats) -> float:
        centred, divisors = replace(self, eps=0.0).centred_and_divisors()
        return float(np.median((centred / recorded - divisors)[centred != 0])) if centred.any() else 0.0

    def __str__(self) -> str:
        return f"baseline `{self.baseline}`, std `{self.std}`"

    def _flat_groups(self) -> list[list[int]]:
        return [own for own in scored_groups(self.rewards, self.groups) if len({self.rewards[at] for at in own}) == 1]

    def _exactly_flat(self) -> list[int]:
        """Where no rounding can arise: 2^n equal rewards of few digits, such as 1 or 0.5, have an exact mean."""
        whole = (own for own in self._flat_groups() if len(own).bit_count() == 1 and self.baseline == "group_mean")
        return [at for own in whole for at in own if fits_16_bits(np.array([self.rewards[at]]))]


@dataclass(frozen=True, kw_only=True)
class NamedEstimate(Estimate):
    """By any other registered estimator. Its divisors are not known, so how far it carries rounding is measured."""

    formula: Formula
    objective: DeclaredObjective

    def of(self, rewards: Floats) -> Floats:
        objective = replace(self.objective, std_eps=self.eps)
        return self.formula.values(len(rewards), rewards.copy(), np.array(self.groups), objective)

    def _or_nan(self, rewards: Floats) -> Floats:
        """It need not be defined for the other groups and rewards that are tried in search of a cause."""
        try:
            return self.of(rewards)
        except Unmeasured:
            return np.full(len(rewards), np.nan)

    def values_and_tolerances(self) -> tuple[Floats, Floats]:
        rewards = np.array(self.rewards, float)
        values, exact = self._or_nan(rewards), set(self._exactly_flat())
        flat = [own for own in self._flat_groups() if len(own) > 1 and own[0] not in exact]
        nudged = rewards.copy()
        nudged[[own[0] for own in flat]] *= 1 + 1e-12
        response = np.nan_to_num(self._or_nan(nudged))
        gains = np.full(len(rewards), _gain(np.nan_to_num(rewards), values))
        sizes = np.zeros(len(rewards))
        for own in scored_groups(self.rewards, self.groups):
            sizes[own] = abs(rewards[own]).max()
            gains[own] = _gain(rewards[own], values[own]) or gains[own]
        for own in flat:  # no more than a division by the epsilon would give
            gains[own] = min(_gain(nudged[own], response[own]), 1 / (self.eps or 1.0)) or gains[own]
        tolerances = ROUNDING * (sizes * gains * (1 + abs(values)) + abs(values).max())
        return np.where(abs(values) < 1e-6 * tolerances, 0.0, values), tolerances  # without float64's own rounding

    def fitted_eps(self, recorded: Floats) -> float:
        return self.eps

    def __str__(self) -> str:
        return str(self.formula)


def _gain(rewards: Floats, advantages: Floats) -> float:
    return float(np.ptp(advantages) / np.ptp(rewards)) if np.ptp(rewards) else 0.0
