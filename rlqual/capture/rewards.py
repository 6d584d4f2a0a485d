"""Scores recorded completions again, function by function, where the reward lives."""

import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from rlqual.errors import RlqualError, is_own_error
from rlqual.evidence.replays import ReplayedRewards, Rescored
from rlqual.evidence.trajectories import Trajectory
from rlqual.redaction import redact

Scores = list[float | None]


@dataclass(frozen=True)
class Candidate:
    """A completion to score under a sample's row."""

    rollout: int
    sample: Trajectory
    tokens: list[int]
    text: str | None = None  # None: as the trainer decodes the tokens
    truncated: bool = False
    changes: Mapping[str, Any] = field(default_factory=dict)  # to the row's fields

    @classmethod
    def of(cls, rollout: int, sample: Trajectory) -> "Candidate":
        return cls(rollout, sample, sample.completion.tolist(), truncated=sample.finish == "length")


class Scorer(Protocol):
    """A trainer's reward functions, called as that trainer calls them."""

    functions: Mapping[str, Any]  # by name
    tokenizer: Any  # None: only token ids can be tried
    reading_environments: Collection[str] = ()  # the functions that have done so

    def row(self, rollout: int, sample: Trajectory) -> Any: ...

    def score(self, name: str, candidates: Sequence[Candidate]) -> Scores: ...

    def combine(self, candidate: Candidate, scores: Scores) -> tuple[float | None, float | None]:
        """From each function's score, the reward before and after shaping."""


def is_the_rewards_error(error: Exception) -> bool:
    return isinstance(error, RlqualError) or not is_own_error(error)


def replay_rewards(scorer: Scorer, rollouts: Mapping[int, Sequence[Trajectory]]) -> ReplayedRewards:
    """The last rollout goes first, so a reward that counts its calls gives itself away."""
    rescored = [_rescore_rollout(scorer, *pair) for pair in reversed(list(rollouts.items()))][::-1]
    return ReplayedRewards([replace(one, reading_environments=sorted(scorer.reading_environments)) for one in rescored])


def _rescore_rollout(scorer: Scorer, index: int, drawn: Sequence[Trajectory]) -> Rescored:
    called: list[str] = []

    def shuffled_call(samples: Sequence[Trajectory], seed: int) -> tuple[dict[str, Scores], Scores, Scores]:
        order = _shuffled_within_and_between_groups(samples, random.Random(seed))
        candidates, back = (
            [Candidate.of(index, sample) for sample in samples],
            sorted(range(len(order)), key=order.__getitem__),
        )
        by_function = {}
        for name in scorer.functions:
            called.append(name)
            scores = scorer.score(name, [candidates[place] for place in order]) if samples else []
            by_function[name] = [scores[place] for place in back]
        rewards = [scorer.combine(one, [own[at] for own in by_function.values()]) for at, one in enumerate(candidates)]
        return by_function, [raw for raw, _ in rewards], [shaped for _, shaped in rewards]

    try:
        (functions, first, shaped), (again, second, _) = shuffled_call(drawn, 1), shuffled_call(drawn, 2)
    except Exception as error:  # the user's code, which may raise anything
        if not is_the_rewards_error(error):
            raise
        return Rescored(index, [], [], [], error=redact(f"{type(error).__name__}: {error}"), unsteady=called[-1:])
    unsteady = [name for name in functions if repr(functions[name]) != repr(again[name])]
    rescored = Rescored(index, first, second, shaped, functions=functions, unsteady=unsteady)
    if rescored.shaped == [sample.reward for sample in drawn]:
        return rescored
    try:
        return replace(rescored, with_prompt=shuffled_call([replace(one, prompt_length=0) for one in drawn], 1)[1])
    except Exception:  # only a guess at the cause is lost
        return rescored


def _shuffled_within_and_between_groups(samples: Sequence[Trajectory], generator: random.Random) -> list[int]:
    """A group stays together, as some rewards compare its members."""
    groups = {sample.group: generator.random() for sample in samples}
    return sorted(range(len(samples)), key=lambda place: (groups[samples[place].group], generator.random()))
