"""Digests of tensors and of the other things that a trainer's state is made of."""

import dataclasses
import hashlib
import json
import random
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlqual.capture.tensors import dtype_name, unwrap_model, whole
from rlqual.errors import RecorderError

_SHOWN_IN_FULL = 120  # characters


def fingerprint(tensor: Tensor) -> str:
    """A checksum at the speed of memory, taken on the tensor's own device. It tells accidents apart, no more."""
    flat = whole(tensor).reshape(-1).contiguous()
    raw = flat.view(torch.uint8)
    total = raw.sum() if len(raw) % 8 else (raw.clone() if raw.storage_offset() % 8 else raw).view(torch.int64).sum()
    some = flat[:: max(1, len(flat) // 61)].clone().view(torch.uint8).cpu().numpy().tobytes()
    digest = hashlib.blake2b(f"{int(total)} {len(flat)}".encode() + some, digest_size=8)
    return f"{dtype_name(tensor.dtype)}:{digest.hexdigest()}"


def fingerprints(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, str]:
    return {name: fingerprint(tensor) for name, tensor in tensors}


def sha256s(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, str]:
    threads = torch.get_num_threads()
    digests: dict[str, Future[str]] = {}
    running: deque[Future[str]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for name, tensor in tensors:
            digests[name] = pool.submit(_sha256, whole(tensor).cpu())
            running.append(digests[name])
            if len(running) > 4 * threads:  # bounds the copies taken off a GPU
                running.popleft().result()
    return {name: digest.result() for name, digest in digests.items()}


def combine(digests: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def weights_sha256(model: nn.Module) -> str:
    return combine(sha256s(unwrap_model(model).named_parameters()))


def describe(value: Any) -> str:
    """A short value in full, so that a cause can quote it; a long one by its digest."""
    text = json.dumps(value, sort_keys=True, default=_plain)
    return text if len(text) <= _SHOWN_IN_FULL else f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


def _sha256(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{dtype_name(tensor.dtype)} {list(tensor.shape)}".encode())
    digest.update(tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.tolist() if value.numel() <= 16 else f"sha256:{_sha256(whole(value).cpu())}"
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
