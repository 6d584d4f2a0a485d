"""Reads what a loop hands to the recorder, be it tensors, arrays or lists, and says what does not fit."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlqual.errors import RecorderError
from rlqual.evidence.trajectories import FINISH_REASONS, Trajectory, advantage_fields


def entries(name: str, values: Any, count: int) -> list[Any]:
    """One plain entry for each of `count` sequences."""
    try:
        found = [_plain(value) for value in _plain(values)]
        found = [list(map(_plain, value)) if isinstance(value, list | tuple) else value for value in found]
    except TypeError:
        raise RecorderError(f"`{name}` must be a list or a tensor, and is {type(values).__name__}.") from None
    if len(found) != count:
        raise RecorderError(f"`{name}` has {len(found)} entries for {count} sequences. Give one for each, in one list.")
    return found


def numbers(name: str, values: Any, count: int) -> list[float]:
    """None becomes NaN."""
    found = [
        value[0] if isinstance(value, list) and len(value) == 1 else value for value in entries(name, values, count)
    ]
    if not all(value is None or isinstance(value, int | float) for value in found):
        raise RecorderError(f"`{name}` must hold one number for each sequence.")
    return [math.nan if value is None else float(value) for value in found]


def token_ids(name: str, value: Any) -> list[int]:
    tokens = _plain(value)
    tokens = [_plain(token) for token in tokens] if isinstance(tokens, list | tuple) else None
    if tokens is None or not all(type(token) is int and 0 <= token < 2**31 for token in tokens):
        raise RecorderError(f"`{name}` must give token ids, and gives {str(value)[:40]!r}.")
    return tokens


def unpadded(name: str, values: Any, mask: Any, count: int) -> list[Any]:
    rows = entries(name, values, count)
    if mask is None:
        return rows
    masks = entries(f"the mask of {name}", mask, count)
    if any(
        not isinstance(row, list) or not isinstance(kept, list) or len(row) != len(kept)
        for row, kept in zip(rows, masks, strict=True)
    ):
        raise RecorderError(f"`{name}` and its mask differ in shape.")
    return [[value for value, keep in zip(*pair, strict=True) if keep] for pair in zip(rows, masks, strict=True)]


def trajectories(
    prompts: list[Any], completions: list[Any], mask: Any, sampled_mask: Any, logprobs: Any, advantages: Any
) -> list[Trajectory]:
    """`mask` hides the padding of the completions, and of the other arguments that follow their tokens."""
    count = len(completions)

    def per_token(name: str, values: Any) -> list[Any]:
        if values is None:
            return [None] * count
        rows = unpadded(name, values, mask, count)
        for row, completion in zip(rows, completions, strict=True):
            is_flat = isinstance(row, list) and all(isinstance(value, int | float | None) for value in row)
            if not is_flat or len(row) != len(completion):
                raise RecorderError(f"`{name}` must hold one value for each token of each completion.")
        return rows

    prompts = [token_ids("prompts", prompt) for prompt in prompts]
    completions = [token_ids("completions", completion) for completion in completions]
    if not all(prompts):
        raise RecorderError("a prompt has no token.")
    masks, chances = per_token("sampled_mask", sampled_mask), per_token("logprobs", logprobs)
    samples = list(map(Trajectory.of, prompts, completions, masks, chances))
    if advantages is None:
        return samples
    gains: list[Any]
    if any(isinstance(own, list) and len(own) != 1 for own in entries("advantages", advantages, count)):
        pairs = zip(samples, per_token("advantages", advantages), strict=True)
        gains = [np.array(own, float)[sample.sampled - sample.prompt_length] for sample, own in pairs]
    else:
        gains = numbers("advantages", advantages, count)
    return [replace(sample, **advantage_fields(own)) for sample, own in zip(samples, gains, strict=True)]


def finish_reasons(values: Any, count: int) -> list[str]:
    reasons = entries("finish", values, count)
    if unknown := [reason for reason in reasons if reason not in FINISH_REASONS]:
        raise RecorderError(f"`finish` holds {str(unknown[0])[:40]!r}. Choose from {', '.join(FINISH_REASONS)}.")
    return reasons


def advantages(values: Any) -> Tensor:
    """One for each sequence, or [row, column]."""
    rows = entries("advantages", values, len(values) if hasattr(values, "__len__") else 1)
    if any(isinstance(row, list) and len(row) != 1 for row in rows):
        return matrix("advantages", values)
    return torch.tensor(numbers("advantages", rows, len(rows)), dtype=torch.float64)


def matrix(name: str, values: Any, like: Tensor | None = None) -> Tensor:
    """[row, column], with the shape of `like`. A tensor stays the very tensor that it is."""
    try:
        tensor = values if isinstance(values, Tensor) else torch.as_tensor(values)
    except (TypeError, ValueError, RuntimeError):
        raise RecorderError(f"`{name}` must be a tensor, or lists of one length.") from None
    if tensor.dim() != 2:
        raise RecorderError(f"`{name}` must be [sequence, token], and has the shape {list(tensor.shape)}.")
    if like is not None and tensor.shape != like.shape:
        raise RecorderError(f"`{name}` has the shape {list(tensor.shape)}, where {list(like.shape)} is expected.")
    return tensor


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
