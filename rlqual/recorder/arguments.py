"""Reads what a loop hands to the recorder, be it tensors, arrays or lists, and says what does not fit."""

import math
from typing import Any

import torch
from torch import Tensor

from rlqual.errors import RecorderError


def entries(name: str, values: Any, count: int) -> list[Any]:
    """One plain entry for each of `count` sequences."""
    try:
        found = [_plain(value) for value in _plain(values)]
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
    if tokens is None or not all(type(token) is int and token >= 0 for token in tokens):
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
