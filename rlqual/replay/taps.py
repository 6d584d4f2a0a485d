"""Reads a gradient at a few coordinates of each weight, without paying for the rest."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlqual.models.kernels import fast_linear

SMALLEST_TAPPED = 2**16  # elements; a smaller weight's whole gradient costs less than a tap


class Taps(TorchFunctionMode):
    """Adds a zero to each wanted coordinate of a linear or embedding weight; that zero's gradient is the coordinate's.

    Any other use of a weight takes autograd's usual road, and the two add up, so this holds for any architecture.
    """

    def __init__(self, weights: Mapping[str, Tensor], coordinates: Mapping[str, Tensor], quick: bool) -> None:
        super().__init__()
        self._quick = quick
        self._weights = [weights[name] for name in coordinates]
        self._indices = [index.to(weights[name].device) for name, index in coordinates.items()]
        self._zeros = [torch.zeros(len(index), device=index.device, requires_grad=True) for index in self._indices]
        self._matrices = {
            id(weight): (index // weight.shape[1], index % weight.shape[1], zero)
            for weight, index, zero in zip(self._weights, self._indices, self._zeros, strict=True)
            if weight.dim() == 2 and weight.numel() >= SMALLEST_TAPPED
        }
        self.is_needed = bool(self._matrices) or (quick and any(w.numel() >= SMALLEST_TAPPED for w in weights.values()))

    def gradient(self, scalar: Tensor) -> Tensor:  # [coordinate], in the order given
        found: Sequence[Tensor | None] = [None] * (2 * len(self._zeros))
        if scalar.requires_grad:
            found = torch.autograd.grad(scalar, self._zeros + self._weights, retain_graph=True, allow_unused=True)
        parts = []
        for index, tapped, dense in zip(self._indices, found, found[len(self._zeros) :], strict=False):
            part = torch.zeros(len(index), device=index.device) if tapped is None else tapped
            parts.append(part if dense is None else part + dense.flatten()[index])
        return torch.cat([part.cpu() for part in parts])

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (func is not F.linear and func is not F.embedding) or len(args) < 2:
            return func(*args, **kwargs)
        inputs, tap = args[0], self._matrices.get(id(args[1]))
        weight = args[1] if tap is None else args[1].detach()
        quick = func is F.linear and self._quick and not weight.requires_grad
        output = (fast_linear if quick else func)(inputs, weight, *args[2:], **kwargs)
        if tap is None:
            return output
        rows, columns, zero = tap
        if func is F.linear:
            return output.index_add(-1, rows, (inputs.detach().index_select(-1, columns) * zero).to(output.dtype))
        padding = kwargs.get("padding_idx")
        learning = rows != (-1 if padding is None else padding)
        return output.index_add(-1, columns, (((inputs[..., None] == rows) & learning) * zero).to(output.dtype))
