"""Scores recorded completions again, from their token ids."""

import dataclasses
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlqual.errors import RlqualError, is_own_error
from rlqual.evidence.records import Rollout, Sample
from rlqual.evidence.replays import Rescored, WitnessedRewards
from rlqual.redaction import redact
from rlqual.rewards import Completion, Reward
from rlqual.rewards.shaping import Shaping

Scores = list[tuple[float | None, float | None]]  # before and after shaping
Rescore = Callable[[int, Sequence[Sample]], Scores]  # takes a rollout's index, and its samples in any order


@dataclass(frozen=True)
class Rescorer:
    """The `Rescore` of a recipe's reward."""

    tokenizer: Any
    reward: Reward
    shaping: Shaping
    rows_by_id: Mapping[str, Any]  # packet rows
    timeout: float | None = None

    def __call__(self, rollout: int, samples: Sequence[Sample]) -> Scores:
        completions = [self._completion(sample) for sample in samples]
        rewards = self.reward.score(completions, self.timeout)
        return [
            (raw, self.shaping.apply(raw, completion)) for raw, completion in zip(rewards, completions, strict=True)
        ]

    def _completion(self, sample: Sample) -> Completion:
        row = self.rows_by_id[sample.prompt_id]
        text = self.tokenizer.decode(sample.tokens, skip_special_tokens=True)
        return Completion(row.prompt, text, sample.tokens, row.fields, sample.finish == "length")


def witness_rewards(rescore: Rescore, rollouts: Sequence[Rollout]) -> WitnessedRewards:
    """The last rollout goes first, so a reward that counts its calls gives itself away."""
    return WitnessedRewards([_rescore_rollout(rescore, rollout) for rollout in reversed(rollouts)][::-1])


def _rescore_rollout(rescore: Rescore, rollout: Rollout) -> Rescored:
    def shuffled_call(samples: list[Sample], seed: int) -> Scores:
        order = _shuffled_within_and_between_groups(samples, random.Random(seed))
        scores = rescore(rollout.index, [samples[place] for place in order]) if samples else []
        return [score for _, score in sorted(zip(order, scores, strict=True), key=lambda pair: pair[0])]

    try:
        first, second = shuffled_call(rollout.samples, 1), shuffled_call(rollout.samples, 2)
    except Exception as error:  # the user's code, which may raise anything
        if is_own_error(error) and not isinstance(error, RlqualError):
            raise
        return Rescored(rollout.index, [], [], [], error=redact(f"{type(error).__name__}: {error}"))
    rescored = Rescored(rollout.index, [raw for raw, _ in first], [raw for raw, _ in second], [s for _, s in first])
    if rescored.shaped == [sample.reward for sample in rollout.samples]:
        return rescored
    whole = [dataclasses.replace(sample, tokens=sample.prompt_tokens + sample.tokens) for sample in rollout.samples]
    try:
        return dataclasses.replace(rescored, with_prompt=[raw for raw, _ in shuffled_call(whole, 1)])
    except Exception:  # only a guess at the cause is lost
        return rescored


def _shuffled_within_and_between_groups(samples: Sequence[Sample], generator: random.Random) -> list[int]:
    """A group stays together, as some rewards compare its members."""
    groups = {sample.group: generator.random() for sample in samples}
    return sorted(range(len(samples)), key=lambda place: (groups[samples[place].group], generator.random()))
