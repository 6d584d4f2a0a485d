"""Ways to make a forward pass round as a trainer's does, or a little otherwise."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

NOISE_SEQUENCES = 3
# With this set, a 4-bit layer of bitsandbytes rewrites its weight for good in a pass outside training.
REPACKING = "support_avx512bf16_for_cpu"

_LOW_PRECISION = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_MATMUL = torch.backends.cuda.matmul
# torch raises on reading the older switch once the newer one has been set.
_SWITCH, _OFF, _ON = ("fp32_precision", "ieee", "tf32") if torch.__version__ >= "2.9" else ("allow_tf32", False, True)


def autocast(device: torch.device, dtype: str | None) -> torch.autocast:
    return torch.autocast(device.type, dtype=_LOW_PRECISION.get(dtype or ""), enabled=dtype in _LOW_PRECISION)


def uses_tf32() -> bool:
    return bool(getattr(_MATMUL, _SWITCH) == _ON)


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    before = getattr(_MATMUL, _SWITCH)
    setattr(_MATMUL, _SWITCH, _ON if allowed else _OFF)
    try:
        yield
    finally:
        setattr(_MATMUL, _SWITCH, before)


@contextmanager
def jittered(model: nn.Module) -> Iterator[None]:
    """Moves each embedding by about one unit in the last place, so that all that follows rounds differently."""

    def jitter(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        signs = 1 - 2 * (torch.arange(output.shape[-1], device=output.device) % 2)
        return output * (1 + torch.finfo(output.dtype).eps * signs.to(output.dtype))

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_hook(jitter))
        yield


def gaps(some: Sequence[Any], others: Sequence[Any]) -> np.ndarray:
    """Of each token, over as many sequences as both have."""
    pairs = zip(some, others, strict=False)
    return np.concatenate([np.zeros(0), *(abs(np.subtract(one, other, dtype=float)) for one, other in pairs)])


def largest_gap(some: Sequence[Any], others: Sequence[Any]) -> float:
    return float(gaps(some, others).max(initial=0))
