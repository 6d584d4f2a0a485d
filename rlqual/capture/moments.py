"""Adam's moments, as torch and DeepSpeed keep them, or bitsandbytes in 32 bits or 8."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlqual.evidence.arrays import Floats, Integers
from rlqual.tensors.shards import is_sharded

_SLOTS = (("exp_avg", "state1"), ("exp_avg_sq", "state2"))
_BLOCK_SIZES = (256, 2048)


class Quantised(NamedTuple):
    codes: Tensor
    levels: Tensor  # what each code stands for, between -1 and 1
    scales: Tensor  # by block
    block_size: int

    def take(self, index: Integers) -> tuple[Floats, Floats]:
        """The values, and how far apart the two neighbours of each lie."""
        places = torch.tensor(index, dtype=torch.long, device=self.codes.device)
        codes, scales = self.codes.take(places).long(), self.scales[places // self.block_size]
        spacing = self.levels[(codes + 1).clamp(max=255)] - self.levels[(codes - 1).clamp(min=0)]
        return (self.levels[codes] * scales).cpu().numpy(), (spacing * scales).cpu().numpy()


def moment_in(state: Mapping[str, Any], number: int, size: int) -> Any:
    """The first (0) or second: a tensor of that size, a `Quantised`, or None if it cannot be read."""
    moment: Any = next((state[slot] for slot in _SLOTS[number] if slot in state), None)
    if not hasattr(moment, "numel") or moment.numel() != size:
        return None
    if moment.dtype.is_floating_point:
        return moment
    levels, scales = state.get(f"qmap{number + 1}"), state.get(f"absmax{number + 1}")
    if levels is None or scales is None or is_sharded(moment):
        return None
    fitting = (block for block in _BLOCK_SIZES if math.ceil(size / block) == len(scales))
    return next((Quantised(moment, levels, scales, block) for block in fitting), None)
