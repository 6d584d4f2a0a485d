"""What each reward function paid in the continuous phase, and the signs of a reward that teaches little."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np

from rlqual.evidence import Batch, Trajectory
from rlqual.gates.case import Case

FEWEST_SAMPLES = 16
NEARLY_ALL = 0.9
FEWEST_PAIRS = 30  # that differ in reward; chance does not order so many by their length
_LARGEST_GROUP = 16

Scores = Sequence[float | None]


def scored_batches(case: Case) -> list[Batch]:
    """Not one whose rewards the check itself made equal."""
    return [batch for batch in case.continuous.batches if not batch.shares[0].flattened]


def scores_by_function(case: Case) -> dict[str, list[float | None]]:
    """As the trainer had them, or else as they were scored again."""
    found = defaultdict(list)
    for sample in (sample for batch in scored_batches(case) for sample in batch.samples):
        for name, score in (sample.rewards or {}).items():
            found[name].append(score)
    replays = filter(None, (worker.replayed_rewards for worker in case.arm.continuous.workers if not found))
    for rescored in [rescored for replay in replays for rescored in replay.rollouts]:
        for name, scores in rescored.functions.items():
            found[name] += scores
    return dict(found)


def weight_of(case: Case, name: str) -> float:
    return case.declared.reward.weights.get(name, 1.0)


def is_constant(scores: Scores) -> bool:
    return len(set(scores) - {None}) <= 1


def report_functions(case: Case) -> None:
    functions = scores_by_function(case)
    for name, scores in functions.items():
        given, weight = np.array([score for score in scores if score is not None]), weight_of(case, name)
        summary = {"weight": weight, "completions": len(scores), "unscored": len(scores) - len(given)}
        paid = "nothing"
        if len(given):
            summary |= {"mean": float(given.mean()), "least": float(given.min()), "most": float(given.max())}
            paid = f"{given.mean():.3g} on average, from {given.min():.3g} to {given.max():.3g}"
        case.measured.setdefault("functions", {})[name] = summary
        if len(functions) > 1:
            case.notes.append(f"The reward function `{name}`, of weight {weight:g}, paid {paid}.")
        if weight and len(scores) >= FEWEST_SAMPLES and is_constant(scores):
            gave = f"{given[0]:g} to all {len(given)} completions that it scored" if len(given) else "no score at all"
            case.warn("reward", f"`{name}` gave {gave}, so it taught nothing here.")
    raw = [one.raw_reward for batch in scored_batches(case) for one in batch.samples if one.raw_reward is not None]
    if raw:
        case.measured["mean_before_shaping"] = float(np.mean(raw))


def warn_of_a_weak_signal(case: Case) -> None:
    groups = [group for batch in scored_batches(case) for group in batch.groups.values()]
    samples = [sample for group in groups for sample in group]
    truncated = sum(sample.finish == "length" for sample in samples)
    if len(samples) >= FEWEST_SAMPLES and truncated >= NEARLY_ALL * len(samples) and case.declared.sampling.stops:
        cut = f"{truncated} of {len(samples)} responses were truncated"
        case.warn("reward", f"{cut}, so the reward seldom sees a finished one. Raise the length limit.")
    lengths: dict[str, Callable[[Trajectory], int]] = {
        "tokens": lambda sample: len(sample.completion),
        "characters": lambda sample: len(sample.text or ""),
    }
    for unit, length in lengths.items():
        order = _order_by(length, groups)
        if len(order) >= FEWEST_PAIRS and abs(np.mean(order)) >= 0.95:
            wins = f"the {'longer' if np.mean(order) > 0 else 'shorter'} in {unit} wins"
            case.warn("reward", f"Length alone explains the reward: of two samples that it tells apart, {wins}.")
            break


def _order_by(length: Callable[[Trajectory], int], groups: list[list[Trajectory]]) -> list[int]:
    """For each pair of a group that the reward tells apart: 1 if the longer wins, -1 if the shorter, 0 if neither."""
    pairs = (pair for group in groups for pair in combinations(group[:_LARGEST_GROUP], 2))
    return [
        int(np.sign(length(one) - length(other))) * (1 if one.reward > other.reward else -1)
        for one, other in pairs
        if one.reward is not None and other.reward is not None and one.reward != other.reward
    ]
