"""Calls the script's reward functions again, as TRL documents that it calls them."""

import asyncio
import copy
import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlqual.errors import theirs
from rlqual.evidence.trajectories import Trajectory
from rlqual.witness.rewards import Scores


@dataclass(frozen=True)
class _Scored:
    """One rollout, as it was when it was scored."""

    state: Any
    rows: dict[int, dict[str, Any]]  # by sample id
    parsed: dict[int, Any]  # where the tokenizer parses a response into more than its text


def total_rewards(by_function: Tensor, weights: Sequence[float] | None) -> list[float | None]:
    """In float32, as TRL has them. `by_function` is [row, function], with NaN where a function gave None."""
    by_function = by_function.detach().float().cpu()
    totals = (by_function * torch.tensor(weights or [1.0] * by_function.shape[1])).nansum(1)
    return [None if row.isnan().all() else float(total) for row, total in zip(by_function, totals, strict=True)]


class Rewards:
    def __init__(self, trainer: Any, tokenizer: Any) -> None:
        self._trainer, self._tokenizer = trainer, tokenizer
        self._parses = any(getattr(tokenizer, name, None) for name in ("response_template", "response_schema"))
        self._rollouts: dict[int, _Scored] = {}

    def keep(self, rollout: int, rows: dict[int, dict[str, Any]], completions: dict[int, Any]) -> None:
        self._rollouts[rollout] = _Scored(copy.deepcopy(self._trainer.state), rows, completions if self._parses else {})

    def __call__(self, rollout: int, samples: Sequence[Trajectory]) -> Scores:
        scored, trainer = self._rollouts[rollout], self._trainer
        rows = [scored.rows[sample.id] for sample in samples]
        arguments = {key: [row.get(key) for row in rows] for key in rows[0] if key not in ("prompt", "completion")}
        arguments["prompts"] = [row["prompt"] for row in rows]
        arguments["completions"] = [self._completion(sample, scored) for sample in samples]
        arguments["completion_ids"] = [sample.completion.tolist() for sample in samples]
        keywords = copy.deepcopy(arguments) | {
            "trainer_state": scored.state,
            "log_extra": _ignore,
            "log_metric": _ignore,
        }
        present = dict(vars(trainer.state))
        vars(trainer.state).update(vars(scored.state))  # a reward may read the step from the trainer itself
        try:
            columns = [self._call(function, keywords) for function in trainer.reward_funcs]
        finally:
            vars(trainer.state).update(present)
        by_function = torch.tensor(
            [[math.nan if value is None else float(value) for value in each] for each in columns]
        )
        totals = total_rewards(by_function.T, trainer.args.reward_weights)
        for place, values in enumerate(zip(*columns, strict=True)):
            if any(value is not None and math.isnan(value) for value in values):  # TRL takes it for None, unsaid
                totals[place] = math.nan
        return [(total, total) for total in totals]

    def _completion(self, sample: Trajectory, scored: _Scored) -> Any:
        text = self._tokenizer.decode(sample.completion.tolist(), skip_special_tokens=True)
        if isinstance(scored.rows[sample.id]["prompt"], str):
            return text
        return scored.parsed.get(sample.id) or [{"role": "assistant", "content": text}]

    def _call(self, function: Any, keywords: dict[str, Any]) -> Any:
        result = theirs(function, **keywords)
        if not inspect.iscoroutine(result):
            return result
        return theirs(asyncio.run_coroutine_threadsafe(result, self._trainer.async_loop).result)


def _ignore(*arguments: Any, **keywords: Any) -> None:
    """The script's logs are not told of a replay."""
