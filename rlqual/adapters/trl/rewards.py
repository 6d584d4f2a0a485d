"""Calls a script's reward functions and reward models again."""

import asyncio
import copy
import inspect
import math
from collections import UserList
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from trl.data_utils import apply_chat_template

from rlqual.adapters.trl.releases import release
from rlqual.capture.rewards import Candidate, Scorer, Scores
from rlqual.errors import RecorderError, theirs
from rlqual.evidence.trajectories import Trajectory


@dataclass(frozen=True)
class _Scored:
    """One rollout, as it was when it was scored."""

    state: Any
    rows: dict[int, dict[str, Any]]  # by sample id
    parsed: dict[int, Any]  # where the tokenizer parses a response into more than its text


def reward_weights(trainer: Any) -> list[float]:
    """An environment's own reward comes last, and has no weight in the configuration."""
    given = [float(weight) for weight in trainer.args.reward_weights or []]
    return given + [1.0] * (len(trainer.reward_funcs) - len(given))


def reward_names(trainer: Any) -> list[str]:
    """Two lambdas, say, share a name in TRL's logs."""
    names = list(trainer.reward_func_names)
    return [name if names.count(name) == 1 else f"{name} {at + 1}" for at, name in enumerate(names)]


class _Watched(UserList[Any]):
    """A list that tells whether it was looked into."""

    def __init__(self, items: Any) -> None:
        super().__init__(items)
        self.was_read = False

    def __getattribute__(self, name: str) -> Any:
        if name == "data":
            self.was_read = True
        return super().__getattribute__(name)


class Rewards(Scorer):
    """Calls the script's reward functions again, as TRL documents that it calls them."""

    def __init__(self, trainer: Any, tokenizer: Any) -> None:
        self._trainer, self.tokenizer = trainer, tokenizer
        self.functions: Mapping[str, Any] = dict(zip(reward_names(trainer), trainer.reward_funcs, strict=True))
        self._parses = any(getattr(tokenizer, name, None) for name in ("response_template", "response_schema"))
        self.reading_environments: set[str] = set()
        self._rollouts: dict[int, _Scored] = {}

    def keep(self, rollout: int, rows: dict[int, dict[str, Any]], completions: dict[int, Any]) -> None:
        self._rollouts[rollout] = _Scored(copy.deepcopy(self._trainer.state), rows, completions if self._parses else {})

    def row(self, rollout: int, sample: Trajectory) -> Any:
        return self._rollouts[rollout].rows[sample.id]

    def score(self, name: str, candidates: Sequence[Candidate]) -> Scores:
        state, trainer = self._rollouts[candidates[0].rollout].state, self._trainer
        rows = [{**self.row(one.rollout, one.sample), **one.changes} for one in candidates]
        columns = (key for key in rows[0] if key not in ("prompt", "completion"))
        arguments: dict[str, Any] = {key: [row.get(key) for row in rows] for key in columns}
        arguments["prompts"] = [row["prompt"] for row in rows]
        arguments["completions"] = list(map(self._completion, candidates))
        arguments["completion_ids"] = [one.tokens for one in candidates]
        if isinstance(self.functions[name], nn.Module):
            pairs = zip(arguments["prompts"], arguments["completions"], strict=True)
            return [self._by_model(name, prompt + completion) for prompt, completion in pairs]
        keywords: dict[str, Any] = copy.deepcopy(arguments)
        keywords |= {"trainer_state": state} if release() > (0, 19) else {}
        keywords |= {"log_extra": _ignore, "log_metric": _ignore} if hasattr(trainer, "_log_metric") else {}
        present = dict(vars(trainer.state))
        vars(trainer.state).update(vars(state))  # a reward may read the step from the trainer itself
        try:
            with self._environments_as_they_were(name, keywords):
                values = self._call(self.functions[name], keywords)
                scores = [None if value is None else theirs(float, value) for value in values]
        finally:
            vars(trainer.state).update(present)
        if len(scores) != len(candidates):
            raise RecorderError(f"`{name}` gave {len(scores)} rewards for {len(candidates)} completions.")
        return scores

    def combine(self, candidate: Candidate, scores: Scores) -> tuple[float | None, float | None]:
        if any(score is not None and math.isnan(score) for score in scores):  # TRL takes it for None, unsaid
            return math.nan, math.nan
        by_function = torch.tensor([[math.nan if score is None else score for score in scores]])
        return self.totals(by_function)[0]

    def totals(self, by_function: Tensor) -> list[tuple[float | None, float | None]]:
        """Before and after RLOO's clip, in float32 as TRL has them. `by_function` is [row, function]; NaN is None."""
        by_function = by_function.detach().float().cpu()
        sums = (by_function * torch.tensor(reward_weights(self._trainer))).nansum(1)
        clipped = sums.clamp(*getattr(self._trainer.args, "reward_clip_range", None) or (-math.inf, math.inf))
        pairs = zip(by_function, sums.tolist(), clipped.tolist(), strict=True)
        return [(None, None) if row.isnan().all() else (raw, shaped) for row, raw, shaped in pairs]

    @contextmanager
    def _environments_as_they_were(self, name: str, keywords: dict[str, Any]) -> Iterator[None]:
        if not (present := getattr(self._trainer, "environments", None)) or "environments" not in keywords:
            yield
            return
        watched = self._trainer.environments = keywords["environments"] = _Watched(keywords["environments"])
        try:
            yield
        finally:
            self._trainer.environments = present
            self.reading_environments |= {name} if watched.was_read else set()

    def _by_model(self, name: str, exchange: Any) -> float:
        """One row alone, so that no padding can move the token whose score is read."""
        trainer = self._trainer
        tokenizer = trainer.reward_processing_classes[list(self.functions).index(name)]
        if not isinstance(exchange, str):
            keywords = getattr(trainer.args, "chat_template_kwargs", None) or {}
            exchange = theirs(apply_chat_template, {"messages": exchange}, tokenizer, **keywords)["text"]
        tokens = tokenizer(text=[exchange], return_tensors="pt", add_special_tokens=False)
        with torch.no_grad():
            return float(theirs(self.functions[name], **tokens.to(trainer.accelerator.device)).logits[0, 0])

    def _completion(self, one: Candidate) -> Any:
        scored = self._rollouts[one.rollout]
        text = self.tokenizer.decode(one.tokens, skip_special_tokens=True) if one.text is None else one.text
        if isinstance(scored.rows[one.sample.id]["prompt"], str):
            return text
        as_drawn = one.text is None and one.tokens == one.sample.completion.tolist()
        return (as_drawn and scored.parsed.get(one.sample.id)) or [{"role": "assistant", "content": text}]

    def _call(self, function: Any, keywords: dict[str, Any]) -> Any:
        result = theirs(function, **keywords)
        if not inspect.iscoroutine(result):
            return result
        return theirs(
            asyncio.run_coroutine_threadsafe(
                result, getattr(self._trainer, "async_loop", None) or self._trainer.async_reward_loop
            ).result
        )


def _ignore(*arguments: Any, **keywords: Any) -> None:
    """The script's logs are not told of a replay."""
