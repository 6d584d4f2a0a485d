"""A loop's reward functions, each of which scores one completion's token ids."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rlqual.capture.rewards import Candidate, Scorer, Scores
from rlqual.errors import RecorderError, theirs
from rlqual.evidence.trajectories import Trajectory
from rlqual.recorder import arguments

Reward = Callable[[Any, list[int]], float | None]


class LoopScorer(Scorer):
    def __init__(
        self,
        reward: Reward | Mapping[str, Reward],
        weights: Mapping[str, float],
        rows: Mapping[str, Any],
        tokenizer: Any,
    ) -> None:
        """`rows` are by prompt id, and grow with each rollout."""
        self.functions: Mapping[str, Any] = {getattr(reward, "__name__", "reward").strip("<>"): reward}
        if isinstance(reward, Mapping):
            self.functions = {str(name): function for name, function in reward.items()}
        if not self.functions or not all(map(callable, self.functions.values())):
            raise RecorderError("`reward` must be a function, or a dict of functions by name.")
        if unknown := sorted(weights.keys() - self.functions.keys()):
            raise RecorderError(f"`reward.weights` names `{unknown[0]}`, and `reward` has no function of that name.")
        self.tokenizer, self._weights, self._rows = tokenizer, weights, rows

    def row(self, rollout: int, sample: Trajectory) -> Any:
        return self._rows[sample.prompt_id]

    def score(self, name: str, candidates: Sequence[Candidate]) -> Scores:
        rows = [self.row(one.rollout, one.sample) for one in candidates]
        rows = [{**row, **one.changes} if one.changes else row for row, one in zip(rows, candidates, strict=True)]
        values = [
            theirs(self.functions[name], row, list(one.tokens)) for row, one in zip(rows, candidates, strict=True)
        ]
        numbers = arguments.numbers("reward", values, len(values))
        return [None if value is None else number for value, number in zip(values, numbers, strict=True)]

    def combine(self, candidate: Candidate, scores: Scores) -> tuple[float | None, float | None]:
        named = zip(self.functions, scores, strict=True)
        weighted = [self._weights.get(name, 1.0) * score for name, score in named if score is not None]
        total = sum(weighted) if weighted else None
        return total, total
