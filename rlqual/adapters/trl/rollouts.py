"""One generation on its way through TRL's trainer: its samples, and the rewards that score them again."""

import asyncio
import copy
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlqual.capture.door import Capture
from rlqual.capture.generate_tap import Generated
from rlqual.capture.ledger import as_segment, pair_up
from rlqual.capture.micro_batch import MicroBatch
from rlqual.capture.prompts import name_of
from rlqual.capture.rewards import Candidate, Scores
from rlqual.errors import RecorderError, theirs
from rlqual.evidence.trajectories import Segment, Trajectory
from rlqual.tensors.ranks import from_every_rank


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


def reward_names(trainer: Any) -> list[str]:
    """Two lambdas, say, share a name in TRL's logs."""
    names = list(trainer.reward_func_names)
    return [name if names.count(name) == 1 else f"{name} {at + 1}" for at, name in enumerate(names)]


class Rewards:
    """Calls the script's reward functions again, as TRL documents that it calls them."""

    def __init__(self, trainer: Any, tokenizer: Any) -> None:
        self._trainer, self.tokenizer = trainer, tokenizer
        self.functions: Mapping[str, Any] = dict(zip(reward_names(trainer), trainer.reward_funcs, strict=True))
        self._parses = any(getattr(tokenizer, name, None) for name in ("response_template", "response_schema"))
        self._rollouts: dict[int, _Scored] = {}

    def keep(self, rollout: int, rows: dict[int, dict[str, Any]], completions: dict[int, Any]) -> None:
        self._rollouts[rollout] = _Scored(copy.deepcopy(self._trainer.state), rows, completions if self._parses else {})

    def row(self, rollout: int, sample: Trajectory) -> Any:
        return self._rollouts[rollout].rows[sample.id]

    def score(self, name: str, candidates: Sequence[Candidate]) -> Scores:
        state, trainer = self._rollouts[candidates[0].rollout].state, self._trainer
        rows = [{**self.row(one.rollout, one.sample), **one.changes} for one in candidates]
        arguments = {key: [row.get(key) for row in rows] for key in rows[0] if key not in ("prompt", "completion")}
        arguments["prompts"] = [row["prompt"] for row in rows]
        arguments["completions"] = list(map(self._completion, candidates))
        arguments["completion_ids"] = [one.tokens for one in candidates]
        keywords: dict[str, Any] = copy.deepcopy(arguments)
        keywords.update(trainer_state=state, log_extra=_ignore, log_metric=_ignore)
        present = dict(vars(trainer.state))
        vars(trainer.state).update(vars(state))  # a reward may read the step from the trainer itself
        try:
            scores = [
                None if value is None else theirs(float, value) for value in self._call(self.functions[name], keywords)
            ]
        finally:
            vars(trainer.state).update(present)
        if len(scores) != len(candidates):
            raise RecorderError(f"`{name}` gave {len(scores)} rewards for {len(candidates)} completions.")
        return scores

    def combine(self, candidate: Candidate, scores: Scores) -> tuple[float | None, float | None]:
        if any(score is not None and math.isnan(score) for score in scores):  # TRL takes it for None, unsaid
            return math.nan, math.nan
        by_function = torch.tensor([[math.nan if score is None else score for score in scores]])
        (total,) = total_rewards(by_function, self._trainer.args.reward_weights)
        return total, total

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
        return theirs(asyncio.run_coroutine_threadsafe(result, self._trainer.async_loop).result)


def _ignore(*arguments: Any, **keywords: Any) -> None:
    """The script's logs are not told of a replay."""


@dataclass
class RolloutTrace:
    """What the hooks saw of one process's share of a generation. The lists are [completion]."""

    names: list[str]  # of the prompts, as the data loader gave them
    generated: Generated = field(default_factory=Generated)
    prompt_tokens: list[list[int]] = field(default_factory=list)
    rows: list[dict[str, Any]] = field(default_factory=list)  # from here on, as the reward functions got them
    completions: list[Any] = field(default_factory=list)
    tokens: list[list[int]] = field(default_factory=list)
    rewards: Tensor | None = None  # [completion of any process, function]
    scorings: int = 0  # the lists are of the last
    flattened: bool = False

    def before_scoring(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> None:
        self.scorings += 1
        self.rows = copy.deepcopy([{**row, "prompt": prompt} for row, prompt in zip(inputs, prompts, strict=True)])
        self.completions = copy.deepcopy(completions)
        self.tokens = [[int(token) for token in tokens] for tokens in completion_ids_list]


def micro_batch(batch: dict[str, Any], logprobs: Tensor | None = None) -> MicroBatch:
    """Of a whole generation, or of the part that the loss gets."""
    loss_mask, advantages = batch["completion_mask"] * batch.get("tool_mask", 1), batch["advantages"]
    if advantages.numel() == len(loss_mask):
        advantages = advantages.flatten()
    return MicroBatch(
        torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1),
        loss_mask,
        logprobs,
        attention_mask=torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1),
        advantages=advantages,
        old_logprobs=batch.get("old_per_token_logps"),
        ref_logprobs=batch.get("ref_per_token_logps"),
    )


def record(capture: Capture, trace: RolloutTrace, batch: dict[str, Any], rewards: Rewards, config: Any) -> None:
    """`batch` is what the generation came to. A subclass may have reordered or changed its rows."""
    sampling, index = capture.declared.sampling, capture.ledger.last_rollout + 1
    samples = [
        replace(
            sample,
            finish="stop" if sampling.is_stopped(sample.completion) else "length",
            second_hand=sample.second_hand or not trace.generated.drawn,
        )
        for sample in trace.generated.as_drawn(_samples(capture.rank, trace, config, list(rewards.functions)), sampling)
    ]
    segments, masked = micro_batch(batch).segments(), capture.declared.objective.mask_truncated
    pairs = pair_up(segments, [as_segment(sample, index, sample.id, masked) for sample in samples])
    if trace.scorings > 1 and not all(is_same for _, is_same in pairs):
        raise RecorderError(
            "the trainer puts one batch together from several generations, as dynamic sampling does, which the check "
            "cannot follow. Record such a trainer with rlqual.recorder."
        )
    made = {at: replace(one, rollout=index, sample=at) for (at, _), one in zip(pairs, segments, strict=True)}
    samples = [_with_advantage(sample, made.get(sample.id)) for sample in samples]
    rows = {sample.prompt_id: row["prompt"] for sample, row in zip(samples, trace.rows, strict=True)}
    capture.rollout(samples, trace.generated.report, rows=rows, index=index, flattened=trace.flattened)
    capture.ledger.expected |= {(index, number): segment for number, segment in made.items()}
    ids = [sample.id for sample in samples]
    rewards.keep(index, dict(zip(ids, trace.rows, strict=True)), dict(zip(ids, trace.completions, strict=True)))


def _with_advantage(sample: Trajectory, segment: Segment | None) -> Trajectory:
    if segment is None:
        return sample
    if segment.token_advantages is None:
        return replace(sample, advantage=segment.advantage)
    if np.array_equal(segment.trained, sample.sampled):
        return replace(sample, advantage=segment.advantage, token_advantages=segment.token_advantages)
    return sample


def _samples(rank: int, trace: RolloutTrace, config: Any, functions: list[str]) -> list[Trajectory]:
    count = len(trace.tokens)
    if trace.rewards is None or len(trace.prompt_tokens) != count:
        raise RecorderError(
            "the trainer made a batch without one `_generate` and one `_calculate_rewards` over the same rows, so the "
            "check cannot follow it. Record such a trainer with rlqual.recorder."
        )
    first = sum(from_every_rank(count)[:rank])
    totals = total_rewards(trace.rewards, config.reward_weights)[first : first + count]
    by_function = [[None if math.isnan(own) else own for own in row] for row in trace.rewards[first:].tolist()]
    given = set(trace.names)
    names = [name_of(row["prompt"]) for row in trace.rows]
    if len(trace.names) == count:  # a prompt that a subclass rewrote keeps its row's name
        names = [name if name in given else own for name, own in zip(names, trace.names, strict=True)]
    return [
        Trajectory.of(
            trace.prompt_tokens[at],
            trace.tokens[at],
            id=first + at,
            group=(first + at) // config.num_generations,
            prompt_id=names[at],
            reward=totals[at],
            rewards=dict(zip(functions, by_function[at], strict=False)),
        )
        for at in range(count)
    ]
