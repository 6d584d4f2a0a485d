"""Scores recorded completions again, from their token ids."""

import dataclasses
import random
from collections.abc import Callable, Mapping, Sequence

from rlqual.errors import RlqualError, is_own_error
from rlqual.evidence.replays import ReplayedRewards, Rescored
from rlqual.evidence.trajectories import Trajectory
from rlqual.redaction import redact

Scores = list[tuple[float | None, float | None]]  # before and after shaping
Rescore = Callable[[int, Sequence[Trajectory]], Scores]  # takes a rollout's index, and its samples in any order


def replay_rewards(rescore: Rescore, rollouts: Mapping[int, Sequence[Trajectory]]) -> ReplayedRewards:
    """The last rollout goes first, so a reward that counts its calls gives itself away."""
    return ReplayedRewards([_rescore_rollout(rescore, *pair) for pair in reversed(list(rollouts.items()))][::-1])


def _rescore_rollout(rescore: Rescore, index: int, drawn: Sequence[Trajectory]) -> Rescored:
    def shuffled_call(samples: Sequence[Trajectory], seed: int) -> Scores:
        order = _shuffled_within_and_between_groups(samples, random.Random(seed))
        scores = rescore(index, [samples[place] for place in order]) if samples else []
        return [score for _, score in sorted(zip(order, scores, strict=True), key=lambda pair: pair[0])]

    try:
        first, second = shuffled_call(drawn, 1), shuffled_call(drawn, 2)
    except Exception as error:  # the user's code, which may raise anything
        if is_own_error(error) and not isinstance(error, RlqualError):
            raise
        return Rescored(index, [], [], [], error=redact(f"{type(error).__name__}: {error}"))
    rescored = Rescored(index, [raw for raw, _ in first], [raw for raw, _ in second], [s for _, s in first])
    if rescored.shaped == [sample.reward for sample in drawn]:
        return rescored
    whole = [dataclasses.replace(sample, prompt_length=0) for sample in drawn]
    try:
        return dataclasses.replace(rescored, with_prompt=[raw for raw, _ in shuffled_call(whole, 1)])
    except Exception:  # only a guess at the cause is lost
        return rescored


def _shuffled_within_and_between_groups(samples: Sequence[Trajectory], generator: random.Random) -> list[int]:
    """A group stays together, as some rewards compare its members."""
    groups = {sample.group: generator.random() for sample in samples}
    return sorted(range(len(samples)), key=lambda place: (groups[samples[place].group], generator.random()))
