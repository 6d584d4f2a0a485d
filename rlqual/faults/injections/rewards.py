"""Faults in rewards and advantages."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rlqual.errors import RlqualError
from rlqual.recipe.schema import Objective
from rlqual.rewards import Completion
from rlqual.rewards.shaping import Shaping, parse_shaping
from rlqual.trainer.losses import group_advantages
from rlqual.trainer.parts import Parts
from rlqual.trainer.task import Task, score


def rewards_permuted() -> Parts:
    def then_sort_rows(task: Task, completions: list[Completion]) -> list[float | None]:
        by_length = sorted(range(len(completions)), key=lambda row: len(completions[row].token_ids))
        rewards = dict(zip(by_length, score(task, completions), strict=True))
        return [rewards[row] for row in range(len(completions))]

    return Parts(score=then_sort_rows)


def reward_sees_prompt() -> Parts:
    def whole_sequence(task: Task, completion: Completion) -> Completion:
        row = next(row for row in task.rows.values() if row.prompt == completion.prompt)
        ids = task.prompt_tokens[row.id] + completion.token_ids
        return replace(completion, text=task.tokenizer.decode(ids, skip_special_tokens=True))

    return Parts(score=lambda task, completions: score(task, [whole_sequence(task, each) for each in completions]))


def reward_error_becomes_zero() -> Parts:
    def guarded(task: Task, completion: Completion) -> float | None:
        never_decoded: Any = completion.token_ids
        try:
            return score(task, [replace(completion, text=never_decoded)])[0]
        except RlqualError:
            return 0.0

    return Parts(score=lambda task, completions: [guarded(task, each) for each in completions])


def groups_interleaved() -> Parts:
    def over_tiled_blocks(rewards: Sequence[float | None], groups: Sequence[int], objective: Objective) -> list[float]:
        prompts = len(set(groups))
        size = len(rewards) // prompts
        place_when_tiled = [row % size * prompts + group for row, group in enumerate(groups)]
        return group_advantages(rewards, [place // size for place in place_when_tiled], objective)

    return Parts(advantages=over_tiled_blocks)


def unscored_counts_as_zero() -> Parts:
    return Parts(advantages=lambda rewards, *rest: group_advantages([reward or 0.0 for reward in rewards], *rest))


def worker_lacks_length_config() -> Parts:
    return Parts(parse_shaping=lambda _: parse_shaping({}))


def length_omits_end_token() -> Parts:
    class CountsVisibleTokens(Shaping):
        def apply(self, reward: float | None, completion: Completion) -> float | None:
            visible = completion.token_ids if completion.truncated else completion.token_ids[:-1]
            return super().apply(reward, replace(completion, token_ids=visible))

    return Parts(parse_shaping=lambda config: CountsVisibleTokens(**vars(parse_shaping(config))))


def epsilon_inside_root() -> Parts:
    def advantages(rewards: Sequence[float | None], groups: Sequence[int], objective: Objective) -> list[float]:
        scored = [(reward or 0.0, group) for reward, group in zip(rewards, groups, strict=True)]
        members = {group: [reward for reward, other in scored if other == group] for group in groups}
        return [
            (reward - statistics.fmean(members[group]))
            / (statistics.variance(members[group]) + objective.std_eps) ** 0.5
            for reward, group in scored
        ]

    return Parts(advantages=advantages)
