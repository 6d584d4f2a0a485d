"""How two sides learn, and whether their gap is more than a change of seed makes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlqual.errors import InputError
from rlqual.evidence import Trajectory
from rlqual.graddiff.members import SEED, Member, Side, differing_settings
from rlqual.reference.paired import CONFIDENCE

WIDEST_WINDOW = 10
FEWEST_SEEDS = 3  # a side; two say next to nothing of the spread


@dataclass(frozen=True)
class Estimate:
    mean: float
    interval: tuple[float, float] | None  # None: too few seeds


@dataclass(frozen=True)
class Measure:
    first: Estimate
    second: Estimate
    difference: Estimate  # the second less the first


@dataclass(frozen=True)
class Learning:
    sides: tuple[list[str], list[str]]  # the arms that count as seeds
    settings: list[str]  # that differ between the sides
    updates: int
    window: int
    measures: dict[str, Measure]
    verdict: str  # beyond_seed_noise, within_seed_noise, too_few_seeds or unmeasured
    sentence: str
    left_out: list[str]


def compare_learning(one: Side, other: Side, window: int | None) -> Learning | None:
    """None if a side has no run to speak of."""
    left_out: list[str] = []
    ours, theirs = _independent(one, left_out), _independent(other, left_out)
    if not (ours and theirs):
        return None
    updates = min(len(member.timeline.steps) for member in ours + theirs)
    if window and 2 * window > updates:
        raise InputError(f"--window {window}: two windows must fit in {updates} updates. Give at most {updates // 2}.")
    window = window or max(1, min(WIDEST_WINDOW, updates // 3))
    values = [[_measures(member, updates, window) for member in side] for side in (ours, theirs)]
    measures = {}
    for name in values[0][0]:
        first, second = ([own[name] for own in side] for side in values)
        measures[name] = Measure(mean_of(first), mean_of(second), difference_of(first, second))
    verdict, sentence = _conclude(measures["late_reward"], len(ours), len(theirs))
    settings = [key for key in differing_settings(ours[0], theirs[0]) if key != SEED]
    labels = [member.label for member in ours], [member.label for member in theirs]
    return Learning(labels, settings, updates, window, measures, verdict, sentence, left_out)


def _independent(side: Side, left_out: list[str]) -> list[Member]:
    """A repeat of a seed would narrow the interval with no new information."""
    kept: dict[object, Member] = {}
    for member in side:
        drawn = tuple(sample.completion.tobytes() for batch in member.timeline.batches[:1] for sample in batch.samples)
        key = drawn if member.seed is None else repr(member.seed)
        if member.arm.damage or not (member.arm.continuous.finished and member.timeline.steps):
            left_out.append(f"{member.label}, which broke off or is damaged")
        elif key in kept:
            left_out.append(f"{member.label}, which repeats the seed of {kept[key].label}")
        else:
            kept[key] = member
    return list(kept.values())


def _measures(member: Member, updates: int, window: int) -> dict[str, float]:
    early, late = (_samples(member, start, start + window) for start in (0, updates - window))
    return {
        "early_reward": _reward(early),
        "late_reward": _reward(late),
        "gain": _reward(late) - _reward(early),
        "final_length": _mean([len(sample.completion) for sample in late]),
    }


def _samples(member: Member, start: int, end: int) -> list[Trajectory]:
    """Whole rollouts, as a trainer may keep flat groups from its loss."""
    steps = member.timeline.steps[start:end]
    used = {rollout for step in steps for rollout in step.rollouts}
    rowless = {step.index for step in steps if not step.segments}
    used |= {batch.index for batch in member.timeline.batches if batch.after_update + 1 in rowless}
    return [sample for batch in member.timeline.batches if batch.index in used for sample in batch.samples]


def _reward(samples: list[Trajectory]) -> float:
    """Before shaping, which may be the very thing that the sides differ in."""
    rewards = (sample.reward if sample.raw_reward is None else sample.raw_reward for sample in samples)
    return _mean([reward for reward in rewards if reward is not None])


def _mean(values: list[float]) -> float:
    return sum(values) / len(values) if values else math.nan


def _conclude(late: Measure, seeds: int, other_seeds: int) -> tuple[str, str]:
    gap = late.difference
    if not math.isfinite(gap.mean):
        return "unmeasured", "A late reward is missing or not finite, so the sides cannot be compared."
    found = f"Late reward differs by {gap.mean:+.3g}"
    if gap.interval is None:
        return "too_few_seeds", (
            f"{found}, but {seeds} and {other_seeds} seeds are too few to tell that from seed noise. Run each side "
            f"with {FEWEST_SEEDS} or more seeds."
        )
    low, high = gap.interval
    found += f" ({CONFIDENCE:.0%} interval {low:+.3g} to {high:+.3g})"
    rounding = 1e-6 * max(abs(late.first.mean), abs(late.second.mean))
    if low > rounding or high < -rounding:
        return "beyond_seed_noise", f"{found}, which is beyond seed noise."
    found += ", which is within seed noise; a true gap anywhere in that interval is possible."
    return "within_seed_noise", found


def mean_of(values: Sequence[float]) -> Estimate:
    return _estimate(float(np.mean(values)), [values])


def difference_of(one: Sequence[float], other: Sequence[float]) -> Estimate:
    """The second less the first. Seeds are not paired: the question is whether another seed could give the gap."""
    return _estimate(float(np.mean(other) - np.mean(one)), [one, other])


def t_quantile(freedom: float) -> float:
    """Two-sided. With t = sqrt(freedom) tan(angle), the density is a power of the angle's cosine."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:]))


def _estimate(mean: float, samples: list[Sequence[float]]) -> Estimate:
    if min(map(len, samples)) < FEWEST_SEEDS or not math.isfinite(mean):
        return Estimate(mean, None)
    shares = np.array([np.var(values, ddof=1) / len(values) for values in samples])
    if not shares.any():
        return Estimate(mean, (mean, mean))
    freedom = 1 / np.sum((shares / shares.sum()) ** 2 / [len(values) - 1 for values in samples])
    half = t_quantile(float(freedom)) * math.sqrt(shares.sum())
    return Estimate(mean, (mean - half, mean + half))
