"""Digests of tensors and of the other things that a trainer's state is made of."""

import dataclasses
import hashlib
import json
import random
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlqual.capture.wrappers import unwrap_model
from rlqual.errors import RecorderError
from rlqual.tensors.fingerprints import fingerprints
from rlqual.tensors.shards import Shard, dtype_name, is_sharded

_SHOWN_IN_FULL = 120  # characters
_SLAB = 2**22  # elements that are copied off a GPU at a time


def sha256s(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Only a sum can be taken of shards, so a sharded tensor gets its fingerprint."""
    sharded = fingerprints({name: tensor for name, tensor in tensors.items() if is_sharded(tensor)})
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        running = {name: pool.submit(_sha256, tensor) for name, tensor in tensors.items() if name not in sharded}
    return {name: sharded.get(name) or running[name].result() for name in tensors}


def combine(digests: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def weights_sha256(model: nn.Module) -> str:
    return combine(sha256s(dict(unwrap_model(model).named_parameters())))


def describe(value: Any) -> str:
    """A short value in full, so that a cause can quote it; a long one by its digest."""
    text = json.dumps(value, sort_keys=True, default=_plain)
    return text if len(text) <= _SHOWN_IN_FULL else f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


def _sha256(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{dtype_name(tensor.dtype)} {list(tensor.shape)}".encode())
    for slab in Shard.of(tensor).slabs(_SLAB):
        digest.update(slab.local.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        is_short = value.numel() <= 16 and not is_sharded(value)
        return value.tolist() if is_short else f"sha256:{sha256s({'': value})['']}"
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, deque | set):
        return sorted(value) if isinstance(value, set) else list(value)
    if dataclasses.is_dataclass(value):
        return {key.name: getattr(value, key.name) for key in dataclasses.fields(value)}
    kind = type(value).__name__
    raise RecorderError(f"a {kind} cannot be recorded as state; give numbers, text, tensors or generators.")
