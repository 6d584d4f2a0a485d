"""Finds, in a completion of any number of turns, the tokens that a sampler was seen to draw."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rlqual.evidence.arrays import Integers, floats, integers
from rlqual.evidence.trajectories import Trajectory, shared_start


class _Turn(NamedTuple):
    draw: Trajectory
    kept: int  # of its tokens, the first so many


def follow_turns(samples: Sequence[Trajectory], drawn: Sequence[Trajectory]) -> list[Trajectory]:
    """A turn is what one call drew after exactly the tokens before it.

    The samples come with the trainer's own word on what was sampled, which is trusted only to cut a turn short.
    """
    by_prompt: dict[bytes, list[Trajectory]] = defaultdict(list)
    for draw in drawn:
        by_prompt[draw.prompt.tobytes()].append(draw)
    starts, unclaimed = sorted({draw.prompt_length for draw in drawn}), dict.fromkeys(drawn)
    found = [_turns_of(sample, by_prompt, starts, unclaimed) for sample in samples]
    return [_as_drawn(sample, turns, unclaimed) for sample, turns in zip(samples, found, strict=True)]


def with_string_stops(sample: Trajectory, strings: Sequence[str], tokenizer: Any) -> Trajectory:
    def holds_one(start: int, end: int) -> bool:
        text = tokenizer.decode(sample.tokens[start:end].tolist(), skip_special_tokens=True)
        return any(string in text for string in strings)

    stops = []
    for start, end in (span for span in sample.spans if strings and holds_one(*span)):
        while end - 1 > start and holds_one(start, end - 1):
            end -= 1
        stops.append(end - 1)
    return replace(sample, string_stops=integers(stops)) if stops else sample


def without_doubled_start(prompt: list[int], encoded: list[int], tokenizer: Any) -> list[int]:
    """A prompt that the user's own code built is its own measure, unless it has a BOS twice where its row has not."""
    doubled = [getattr(tokenizer, "bos_token_id", None)] * 2
    return prompt[1:] if prompt[:2] == doubled != encoded[:2] else prompt


def padded(rows: Sequence[Any]) -> Integers:
    """As `Trajectory.candidate_ids`."""
    ids = np.full((len(rows), max(map(len, rows), default=0)), -1, np.int32)
    for own, row in zip(ids, rows, strict=True):
        own[: len(row)] = row
    return ids


def _turns_of(
    sample: Trajectory, by_prompt: dict[bytes, list[Trajectory]], starts: list[int], unclaimed: dict[Trajectory, None]
) -> list[_Turn]:
    turns, reached, claimed_ends = [], sample.prompt_length, dict(sample.spans)
    for start in starts:
        if not reached <= start < len(sample.tokens):
            continue
        rest, fits = sample.tokens[start:], []
        for draw in by_prompt.get(sample.tokens[:start].tobytes(), []):
            shared = shared_start(draw.completion, rest)
            cuts = (len(draw.completion), len(rest), claimed_ends.get(start, start) - start)
            fits += [_Turn(draw, kept) for kept in cuts if 0 < kept <= shared][:1]
        if fits:
            turns.append(max(fits, key=lambda one: (one.kept, one.draw in unclaimed, -len(one.draw.completion))))
            unclaimed.pop(turns[-1].draw, None)
            reached = start + turns[-1].kept
    return turns


def _as_drawn(sample: Trajectory, turns: list[_Turn], unclaimed: dict[Trajectory, None]) -> Trajectory:
    seen = _joined(sample, turns) if turns else replace(sample, second_hand=True)
    for start, end in sample.spans:
        if turns and np.isin(np.arange(start, end), seen.sampled).any():
            continue
        # A turn that the trainer calls sampled, and no call drew: its tokens were changed since, or those before it.
        context, span = sample.tokens[:start], sample.tokens[start:end]
        rivals = [
            one for one in unclaimed if np.array_equal(one.prompt, context) or np.array_equal(one.completion, span)
        ]
        if rivals:
            origin = max(
                rivals, key=lambda one: (shared_start(one.completion, span), shared_start(one.prompt, context))
            )
            del unclaimed[origin]
            earlier = [
                turn for turn in turns if turn.draw.prompt_length + turn.kept <= shared_start(origin.prompt, context)
            ]
            has_prompt = (
                shared_start(origin.prompt, sample.prompt) == sample.prompt_length and start > sample.prompt_length
            )
            changed = replace(sample, tokens=origin.tokens, prompt_length=origin.prompt_length)
            changed = replace(changed, prompt_length=sample.prompt_length) if has_prompt else changed
            return _joined(changed, [*earlier * has_prompt, _Turn(origin, len(origin.completion))])
    return seen


def _joined(sample: Trajectory, turns: list[_Turn]) -> Trajectory:
    logprobs = [draw.logprobs[:kept] for draw, kept in turns if draw.logprobs is not None]
    supports = [draw.candidate_ids[:kept] for draw, kept in turns if draw.candidate_ids is not None]
    return replace(
        sample,
        sampled=integers(np.concatenate([draw.sampled[:kept] for draw, kept in turns])),
        logprobs=floats(np.concatenate(logprobs)) if len(logprobs) == len(turns) else None,
        candidate_ids=padded([row for own in supports for row in own]) if len(supports) == len(turns) else None,
        second_hand=False,
    )
