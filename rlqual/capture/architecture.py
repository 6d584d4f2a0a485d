"""Whether a live model has a stock twin that replay can build, and where the two differ."""

import inspect
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rlqual.errors import Unmeasured
from rlqual.evidence.snapshots import Architecture
from rlqual.models.forward import damped_loop, is_transformers, loop_mix, unwrapped
from rlqual.tensors.shards import TensorSource, dtype_name, saved_buffers, stock_name

_LIBRARIES = ("torch", "transformers", "peft", "accelerate", "kernels", "deepspeed", "rlqual")


def stock_twin(model: nn.Module) -> tuple[Architecture, list[str]]:
    """And what the live model has that the twin lacks, to name a fault by. Raises Unmeasured if there is none."""
    if not is_transformers(model):
        raise Unmeasured("the model is not one of transformers")
    from rlqual.models.stock import build

    if getattr(unwrapped(model), "hf_quantizer", None) is not None:
        raise Unmeasured("the model is quantised")
    if any(adapter.peft_type != "LORA" for adapter in getattr(model, "peft_config", {}).values()):
        raise Unmeasured("its adapter is not LoRA")
    try:
        architecture = _describe(model)
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            twin = build(architecture)
    except Exception as error:  # of any model's constructor
        raise Unmeasured("transformers has no stock class for its configuration") from error
    if odd := sorted(_shapes(model) ^ _shapes(twin)):
        raise Unmeasured(f"its tensors are not those of the stock {architecture.name} ({odd[0][0]})")
    return architecture, list(dict.fromkeys([*_foreign_code(model), *_other_settings(model, twin)]))


def module_settings(model: nn.Module) -> dict[str, dict[str, Any]]:
    """What a script may set on a model once it is built, without changing what it computes in use."""
    return {
        stock_name(name): {key: value for key, value in vars(module).items() if _is_for_training(key, value)}
        for name, module in model.named_modules()
    }


def has_dropout(model: nn.Module) -> bool:
    rates = [module.p for module in model.modules() if isinstance(module, nn.Dropout)]
    settings = (item for module in model.modules() for item in vars(module).items())
    return any(rates) or any(
        own for key, own in settings if isinstance(own, float) and ("drop" in key or "jitter" in key)
    )


def _is_for_training(key: str, value: Any) -> bool:
    is_rate = isinstance(value, int | float) and (key == "p" or "drop" in key or "jitter" in key)
    return is_rate or (key in ("training", "padding_idx") and isinstance(value, int | None))


def _describe(model: nn.Module) -> Architecture:
    from rlqual.models.stock import is_stock

    base, loop, mix = unwrapped(model), damped_loop(model), loop_mix(model)
    kind = next((kind for kind in type(base).__mro__ if is_stock(kind) and "forward" in vars(kind)), type(base))
    attention = base.config._attn_implementation
    if attention not in ("sdpa", "eager"):  # sdpa needs far less memory, but leaves out a soft cap
        capped = getattr(base.config, "attn_logit_softcapping", None)
        attention = "sdpa" if base._supports_sdpa and not capped else "eager"
    adapters = {name: adapter.to_dict() for name, adapter in getattr(model, "peft_config", {}).items()}
    active = getattr(model, "active_adapters", []) if adapters else []
    return Architecture(
        kind.__name__,
        json.dumps(base.config.to_dict(), default=str),
        attention,
        json.dumps(adapters, default=sorted),
        list(active() if callable(active) else active),
        (loop.loops, loop.first, loop.first + len(loop.block) - 1) if loop else None,
        None if mix is None else len(mix),
        adapters_in_place=bool(adapters) and base is model,
    )


def _shapes(model: nn.Module) -> set[tuple[str, tuple[int, ...]]]:
    tensors = TensorSource(model).weights() | saved_buffers(model)
    return {(stock_name(name), tuple(tensor.shape)) for name, tensor in tensors.items()}


def _foreign_code(model: nn.Module) -> Iterator[str]:
    """By the file of each function's code, which a wrapper that borrows its name cannot hide."""
    base = unwrapped(model)
    functions: dict[str, Any] = {}
    for module in model.modules():
        name = type(module).__name__.removeprefix("FSDP")
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values(), *module._backward_hooks.values()]
        yield from (f"{name} has the hook {origin}" for origin in filter(None, map(_origin, hooks)))
        yield from (f"{name}.forward is {origin}" for origin in filter(None, [_origin(module.forward)]))
        if type(module).__module__.startswith("transformers.models."):
            functions |= vars(sys.modules[type(module).__module__])
    functions |= {f"torch.nn.functional.{name}": value for name, value in vars(nn.functional).items()}
    for name, function in functions.items():
        if inspect.isfunction(function) and name.rpartition(".")[2] != "overload" and (origin := _origin(function)):
            yield f"{name} is {origin}"
    attention = base.config._attn_implementation
    kernels = getattr(sys.modules["transformers.modeling_utils"], "ALL_ATTENTION_FUNCTIONS", {})
    if origin := _origin(kernels.get(attention)):
        yield f"its attention kernel `{attention}` is {origin}"
    elif attention not in ("sdpa", "eager"):
        yield f"its attention kernel is `{attention}`"


def _origin(function: Any) -> str:
    """Empty for the libraries' own."""
    function = getattr(function, "func", function)
    code = getattr(getattr(function, "__func__", function), "__code__", None)
    homes = tuple(sys.modules[name].__path__[0] + "/" for name in _LIBRARIES if sys.modules.get(name))
    if code is None or code.co_filename.startswith((*homes, str(Path(inspect.__file__).parent) + "/typing")):
        return ""
    return f"`{code.co_name}` of {Path(code.co_filename).name}, line {code.co_firstlineno}"


def _other_settings(model: nn.Module, twin: nn.Module) -> Iterator[str]:
    stock = dict(twin.named_modules())
    for name, module in model.named_modules():
        own, kind = stock.get(stock_name(name)), type(module).__name__.removeprefix("FSDP")
        for key, value in vars(own).items() if own is not None else ():
            if isinstance(value, float) and not _is_for_training(key, value) and vars(module).get(key, value) != value:
                yield f"{kind}.{key} is {vars(module)[key]}, where its configuration gives {value}"
        buffer = module._buffers.get("inv_freq")
        if buffer is not None and buffer.element_size() < 4:
            yield f"{kind}.inv_freq was rounded to {dtype_name(buffer.dtype)}, as by `model.to(dtype)`"
