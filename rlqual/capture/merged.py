"""What an engine should hold of a LoRA model, whose adapter is merged for it: a few values of each adapted weight."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from rlqual.capture.coordinates import fixed_coordinates
from rlqual.capture.probes import values_at
from rlqual.evidence.arrays import Integers
from rlqual.evidence.records import Merged, SamplerReport
from rlqual.reference.tolerances import EPSILON
from rlqual.tensors.fsdp1 import WRAPPED
from rlqual.tensors.shards import TensorSource, dtype_name

_PROBES = 32
_PRODUCT_ROUNDING = EPSILON["bfloat16"]  # the adapter's two matrices may be multiplied in that


def merged_coordinates(shape: tuple[int, ...]) -> Integers:
    return fixed_coordinates("merged", shape)[:_PROBES]


def merged_weights(source: TensorSource, sampler: SamplerReport) -> dict[str, Merged]:
    """All ranks ask together."""
    weights, merged = source.weights(), {}
    for prefix, layer in _plain_lora_layers(source):
        name, shape = f"{prefix}.base_layer.weight", (layer.out_features, layer.in_features)
        index = merged_coordinates(shape)
        rows, columns = np.unravel_index(index, shape)
        base = _dequantised(weights[name])
        values, spread, parts = values_at({name: base}, {name: index})[name].astype(float), 0.0, list[str]()
        for adapter in (adapter for adapter in layer.active_adapters if adapter in layer.lora_A):
            ranks, up, down = np.arange(layer.r[adapter]), *(f"{prefix}.lora_{side}.{adapter}.weight" for side in "BA")
            places = {up: rows[:, None] * len(ranks) + ranks, down: ranks * shape[1] + columns[:, None]}
            found = values_at(weights, {part: own.ravel() for part, own in places.items()})
            terms = (layer.scaling[adapter] * found[up].astype(float) * found[down]).reshape(len(index), -1)
            values, spread, parts = values + terms.sum(1), spread + abs(terms).sum(1), [*parts, up, down]
        held_as = sampler.fingerprints.get(name, "").partition(":")[0]
        rounding = max(EPSILON.get(held_as, 0.0), EPSILON[dtype_name(base.dtype)])
        tolerances = rounding * abs(values) + _PRODUCT_ROUNDING * spread + 2.0**-24 * (held_as == "float16")
        merged[name] = Merged(parts, values.tolist(), tolerances.tolist())
    return merged


def _plain_lora_layers(source: TensorSource) -> Iterator[tuple[str, Any]]:
    for prefix, module in source.model.named_modules():
        layer: Mapping[str, Any] = vars(module)
        is_linear = len(module._modules.get("lora_A") or ()) and not layer.get("fan_in_fan_out")
        if is_linear and not layer.get("lora_variant") and type(module).__name__.startswith("Linear"):
            yield prefix.replace(f"{WRAPPED}.", ""), module


def _dequantised(weight: Any) -> Tensor:
    if getattr(weight, "quant_state", None) is None:
        return weight  # type: ignore[no-any-return]
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, weight.quant_state)  # type: ignore[no-any-return]
