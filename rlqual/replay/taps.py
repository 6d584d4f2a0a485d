"""Reads each row's gradient at a few coordinates of each weight, without paying for the rest."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlqual.models.kernels import fast_linear

SMALLEST_TAPPED = 2**16  # elements; a smaller weight's whole gradient costs less than a tap


class RowsMixed(Exception):
    """A weight was used in a way that gives only the sum of several rows' gradients."""


class Taps(TorchFunctionMode):
    """Adds a zero to each wanted coordinate of a weight, and that zero's gradient is the coordinate's.

    It follows linear layers, embeddings and a norm's scale. Any other use of a weight takes autograd's usual road, and
    the two add up, so for one row this holds for any architecture. Several `rows` must lie along the first axis.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], coordinates: Mapping[str, Tensor], quick: bool, rows: int = 1
    ) -> None:
        super().__init__()
        self._quick, self._rows = quick, rows
        self._weights = [weights[name] for name in coordinates]
        self._indices = [index.to(weights[name].device) for name, index in coordinates.items()]
        self._zeros = [torch.zeros(rows, len(at), device=at.device, requires_grad=True) for at in self._indices]
        self._taps = {
            id(weight): (*((at // weight.shape[1], at % weight.shape[1]) if weight.dim() == 2 else (at, at)), zero)
            for weight, at, zero in zip(self._weights, self._indices, self._zeros, strict=True)
            if rows > 1 or (weight.dim() == 2 and weight.numel() >= SMALLEST_TAPPED)
        }
        self.is_needed = bool(self._taps) or (quick and any(w.numel() >= SMALLEST_TAPPED for w in weights.values()))

    def gradient(self, scalar: Tensor) -> Tensor:  # [row, coordinate], in the order given
        """`scalar` is the sum of one term for each row."""
        found: Sequence[Tensor | None] = [None] * (2 * len(self._zeros))
        if scalar.requires_grad:
            found = torch.autograd.grad(scalar, self._zeros + self._weights, retain_graph=True, allow_unused=True)
        parts = []
        for index, zero, tapped, dense in zip(
            self._indices, self._zeros, found, found[len(self._zeros) :], strict=False
        ):
            if dense is not None and self._rows > 1:
                raise RowsMixed
            part = zero.detach() if tapped is None else tapped
            parts.append(part if dense is None else part + dense.flatten()[index])
        return torch.cat([part.cpu() for part in parts], 1)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and len(args) > 1:
            return self._linear(*args, **kwargs)
        if func is F.embedding and len(args) == 2 and (tap := self._taps.get(id(args[1]))):
            (ids, columns, zero), padding = tap, kwargs.get("padding_idx")
            is_read = (args[0][..., None] == ids) & (ids != (-1 if padding is None else padding))
            return self._add(func(args[0], args[1].detach(), **kwargs), columns, zero, is_read)
        if func is Tensor.mul and (tap := self._taps.get(id(args[0]))) and _is_scale(*args):
            channels, _, zero = tap
            return self._add(args[0].detach() * args[1], channels, zero, args[1].detach().index_select(-1, channels))
        return func(*args, **kwargs)

    def _linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        tap, bias_tap = self._taps.get(id(weight)), self._taps.get(id(bias))
        weight, bias = weight.detach() if tap else weight, bias.detach() if bias is not None and bias_tap else bias
        output = (fast_linear if self._quick and not weight.requires_grad else F.linear)(inputs, weight, bias)
        if tap:
            output = self._add(output, tap[0], tap[2], inputs.detach().index_select(-1, tap[1]))
        if bias_tap:
            output = self._add(output, bias_tap[0], bias_tap[2], output.new_ones(*output.shape[:-1], 1))
        return output

    def _add(self, output: Tensor, channels: Tensor, zero: Tensor, factors: Tensor) -> Tensor:
        """`factors` [..., coordinate] are what each coordinate is multiplied by on its way to its output channel."""
        if self._rows == 1:
            return output.index_add(-1, channels, (factors * zero[0]).to(output.dtype))
        if output.dim() < 3 or len(output) % self._rows:
            raise RowsMixed
        by_row = zero.repeat(len(output) // self._rows, 1)  # a looped model stacks its loops along the same axis
        return output.index_add(-1, channels, factors * by_row.view(len(output), *[1] * (output.dim() - 2), -1))


def _is_scale(weight: Tensor, states: Any) -> bool:
    return isinstance(states, Tensor) and states.dim() > 2 and weight.shape == states.shape[-1:]
