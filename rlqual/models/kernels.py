"""Float32 linear layers through oneDNN on x86 CPUs, where torch's default BLAS can run at half the speed."""

import functools
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

_SMALLEST_WEIGHT = 2**16  # below this, the call costs more than it saves
_OUTPUTS_AT_ONCE = 2**12  # oneDNN copies their slopes, which for a whole head are as large as its logits


@contextmanager
def fast_linears(model: nn.Module, *, frozen: bool = False) -> Iterator[None]:
    """`frozen` promises no gradient and no change of weights inside, so a repacked copy of them can be reused."""
    layers = [module for module in model.modules() if _is_plain_linear(module) and _suits(module.weight)]
    try:
        for layer in layers:
            vars(layer)["forward"] = _packed(layer) if frozen else functools.partial(_forward, layer)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


@contextmanager
def sparse_tied_embedding(model: Any) -> Iterator[None]:
    """Its gradient's few rows are added to the head's, where torch would first fill a matrix of that size."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = type(embedding) is nn.Embedding and _is_plain_linear(head) and head.weight is embedding.weight
    if not (is_tied and _suits(head.weight)):
        yield
        return
    embedding.sparse = True
    try:
        yield
    finally:
        embedding.sparse = False


def fast_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch's `linear`, which it falls back on."""
    if not (_suits(weight) and inputs.numel() and inputs.dtype == weight.dtype):
        return nn.functional.linear(inputs, weight, bias)
    output: Tensor = _Product.apply(inputs, weight)  # type: ignore[no-untyped-call]
    return output if bias is None else output + bias


def _is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    return type(module) is nn.Linear and "forward" not in vars(module) and type(module.weight) is nn.Parameter


def _suits(weight: Tensor) -> bool:
    return (
        weight.is_cpu
        and weight.dtype == torch.float32
        and weight.dim() == 2
        and weight.numel() >= _SMALLEST_WEIGHT
        and _available()
        and not torch.is_autocast_enabled("cpu")
    )


@functools.cache
def _available() -> bool:
    return (
        platform.machine().lower() in ("x86_64", "amd64")
        and torch.backends.mkldnn.is_available()
        and all(hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight"))
    )


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output


def _packed(layer: Any) -> Any:
    weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 32)
    return functools.partial(_linear, weight=weight, bias=layer.bias)


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return fast_linear(inputs, layer.weight, layer.bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _linear(inputs, weight)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        to_inputs = _linear(slope, weight.T) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return to_inputs, None
        rows = inputs.reshape(-1, weight.shape[1]).contiguous()
        by_output = slope.reshape(-1, len(weight)).T
        if len(weight) <= _OUTPUTS_AT_ONCE:
            return to_inputs, _linear(by_output, rows.T)
        to_weight = weight.new_empty(weight.shape)
        for some, into in zip(by_output.split(_OUTPUTS_AT_ONCE), to_weight.split(_OUTPUTS_AT_ONCE), strict=True):
            into.copy_(_linear(some, rows.T))
        return to_inputs, to_weight
