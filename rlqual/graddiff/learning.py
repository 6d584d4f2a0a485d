"""How two sides learn, and whether their gap is more than a change of seed makes."""

import math
from dataclasses import dataclass

from rlqual.errors import InputError
from rlqual.evidence.records import Sample
from rlqual.graddiff.intervals import FEWEST_SEEDS, Estimate, difference_of, mean_of
from rlqual.graddiff.members import SEED, Member, Side, differing_settings
from rlqual.reference.paired import CONFIDENCE

WIDEST_WINDOW = 10
DECIDING = "late_reward"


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
    verdict, sentence = _conclude(measures[DECIDING], len(ours), len(theirs))
    settings = [key for key in differing_settings(ours[0], theirs[0]) if key != SEED]
    labels = [member.label for member in ours], [member.label for member in theirs]
    return Learning(labels, settings, updates, window, measures, verdict, sentence, left_out)


def _independent(side: Side, left_out: list[str]) -> list[Member]:
    """A repeat of a seed would narrow the interval with no new information."""
    kept: dict[object, Member] = {}
    for member in side.members:
        drawn = [sample.tokens for batch in member.timeline.batches[:1] for sample in batch.samples]
        key = repr(drawn if member.seed is None else member.seed)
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
        "final_length": _mean([len(sample.tokens) for sample in late]),
    }


def _samples(member: Member, start: int, end: int) -> list[Sample]:
    """Whole rollouts, as a trainer may keep flat groups from its loss."""
    steps = member.timeline.steps[start:end]
    used = {row.rollout for step in steps for row in step.rows}
    used |= {b.index for b in member.timeline.batches for s in steps if not s.rows and b.after_update == s.index - 1}
    return [sample for batch in member.timeline.batches if batch.index in used for sample in batch.samples]


def _reward(samples: list[Sample]) -> float:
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
    return (
        "within_seed_noise",
        f"{found}, which is within seed noise; a true gap anywhere in that interval is possible.",
    )
