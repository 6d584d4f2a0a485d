"""A linear layer whose weight needs no gradient, through oneDNN: on x86 CPUs about twice as fast as torch's BLAS."""

import functools
import platform
from typing import Any

import torch
from torch import Tensor

_SMALLEST_WEIGHT = 2**16


def suits(inputs: Tensor, weight: Tensor) -> bool:
    return (
        weight.is_cpu
        and weight.dim() == 2
        and weight.numel() >= _SMALLEST_WEIGHT
        and inputs.numel() > 0
        and inputs.dtype == weight.dtype == torch.float32
        and not weight.requires_grad
        and _available()
    )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output: Tensor = _ByConstant.apply(inputs, weight)  # type: ignore[no-untyped-call]
    return output if bias is None else output + bias


class _ByConstant(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Any:
        ctx.weight = weight
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Any, None]:
        return torch.ops.mkldnn._linear_pointwise(slope.contiguous(), ctx.weight.T, None, "none", [], ""), None


@functools.cache
def _available() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64") and hasattr(torch.ops.mkldnn, "_linear_pointwise")
