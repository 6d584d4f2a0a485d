"""Names for rows and prompts, and the choice of held-out ones."""

import hashlib
import itertools
import json
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

HELDOUT_PROMPTS = 8


def canonical(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, default=_plain).encode()


def name_of(value: Any) -> str:
    return hashlib.sha256(canonical(value)).hexdigest()[:12]


def first_distinct(
    rows: Iterable[Any], encode: Callable[[Any], list[int]], trained: Mapping[str, list[int]]
) -> dict[str, list[int]]:
    """Held-out prompts by name: the first rows that are none of the `trained` ones, by name or by tokens."""
    seen, chosen = {tuple(tokens) for tokens in trained.values()}, {}
    for row in rows:
        name = name_of(row)
        if name not in trained and name not in chosen and (tokens := encode(row)) and tuple(tokens) not in seen:
            chosen[name] = tokens
            if len(chosen) == HELDOUT_PROMPTS:
                break
    return chosen


def overlap(evaluation: Iterable[str], training: Iterable[str]) -> tuple[int, int]:
    """Of the evaluation's rows, by name: those that are training rows, and all."""
    names = set(evaluation)
    return len(names.intersection(training)), len(names)


def variations(trained: Mapping[str, list[int]]) -> dict[str, list[int]]:
    """For a run that trains on every row: its prompts, each with one token left out or repeated."""
    shorter = (tokens[: len(tokens) // 2] + tokens[len(tokens) // 2 + 1 :] for tokens in trained.values())
    longer = (tokens + tokens[-1:] for tokens in trained.values())
    return first_distinct(itertools.chain(shorter, longer), list, trained)


@contextmanager
def undisturbed_generators() -> Iterator[None]:
    """For calling the user's code more often than their job does."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _plain(value: Any) -> Any:
    """Never `repr`, whose addresses differ from process to process."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, set | frozenset):
        return sorted(map(name_of, value))
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "__dataclass_fields__"):
        return {name: getattr(value, name) for name in value.__dataclass_fields__}
    if any("__str__" in vars(kind) for kind in type(value).__mro__[:-1]):
        return str(value)
    return {name: part for name, part in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
