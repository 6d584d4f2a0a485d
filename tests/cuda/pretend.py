"""GPUs without a GPU: tensors stay on the CPU with their values, and are held to CUDA's rules on devices.

Meta and fake tensors have no values, so no sampler or gate could run on them. A backward pass is not looked into.
"""

from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
_DRAWING = {"dropout", "scaled_dot_product_attention", "multinomial", "rand", "randn", "randint", "randperm"}
_DRAWING |= {"bernoulli", "bernoulli_", "normal_", "uniform_", "exponential_", "rand_like", "randn_like"}
_ACROSS_DEVICES = {"copy_", "_has_compatible_shallow_copy_type", "is_same_size"}


class DeviceMistake(RuntimeError):
    pass


def _device(value):
    device = torch.device("cuda", value) if isinstance(value, int) else torch.device(value)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def _place_of(tensor):
    return getattr(tensor.untyped_storage(), "pretended", CPU)  # views share it


def _put(result, device, but=()):
    for tensor in tree_leaves(result) if device != CPU else ():
        if isinstance(tensor, Tensor) and not any(tensor.untyped_storage() is other for other in but):
            tensor.untyped_storage().pretended = device
    return result


class _Gpus(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.generators = defaultdict(torch.Generator)
        self.largest_copy_to_host = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            return self._attribute(func, args)
        if name in ("to", "cuda", "cpu", "type_as"):
            return self._move(name, args[0], args[1:], kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if name in ("numpy", "__array__") and _place_of(args[0]) != CPU:
            raise DeviceMistake(f"NumPy cannot read a tensor on {_place_of(args[0])}")
        if name == "grad":
            found = func(*args, **kwargs)
            return tuple(_put(one, _place_of(of)) for one, of in zip(found, tree_leaves(args[1]), strict=True))
        if name in _ACROSS_DEVICES or name in ("_parse_to", "device"):
            return func(*args, **kwargs)
        device, asked = self._common_device(name, args, tensors), kwargs.get("device")
        if asked is not None and (device := _device(asked)).type == "cuda":
            kwargs["device"] = CPU
        if kwargs.get("generator") is not None and device.type == "cuda":
            raise DeviceMistake(f"{name} on {device} got a generator of the CPU")
        with self._drawing_on(device if name in _DRAWING else CPU):
            result = func(*args, **kwargs)
        if name == "as_tensor" and tensors and _place_of(result) != device:
            result = result.clone()
        return _put(result, device, but=[tensor.untyped_storage() for tensor in tensors])

    def _attribute(self, func, args):
        name, place = getattr(func.__self__, "__name__", ""), _place_of(args[0])
        told = {"device": place, "is_cuda": True, "is_cpu": False} if place != CPU else {}
        if name in told:
            return told[name]
        result = func(*args)
        return _put(result, place) if name == "grad" else result

    def _move(self, name, tensor, args, kwargs):
        copy = kwargs.pop("copy", False)
        if name == "type_as" or (args and isinstance(args[0], Tensor)):
            device, dtype = _place_of(args[0]), args[0].dtype
        elif name == "to":
            device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
        else:
            device, dtype = next(iter(args), name), None
        source = _place_of(tensor)
        device = source if device is None else _device(device)
        if device == CPU != source:
            self.largest_copy_to_host = max(self.largest_copy_to_host, tensor.numel())
        target = CPU if device.type == "cuda" else device
        return _put(
            tensor.to(target, dtype or tensor.dtype, copy=copy or (device != source and not tensor.is_meta)), device
        )

    def _common_device(self, name, args, tensors):
        if name in ("__getitem__", "__setitem__"):
            own = _place_of(args[0])
            indices = {_place_of(leaf) for leaf in tree_leaves(args[1]) if isinstance(leaf, Tensor)}
            if indices - {own, CPU}:
                raise DeviceMistake(f"an index on {indices.pop()} into a tensor on {own}")
            return own
        places = {_place_of(tensor) for tensor in tensors if tensor.dim() or _place_of(tensor) != CPU}
        if len(places) > 1:
            raise DeviceMistake(f"{name} got tensors on {' and '.join(sorted(map(str, places)))}")
        return places.pop() if places else CPU

    @contextmanager
    def _drawing_on(self, device):
        """A GPU has a global generator of its own, and leaves the CPU's alone."""
        if device.type != "cuda":
            yield
            return
        host = torch.get_rng_state()
        torch.set_rng_state(self.generators[device].get_state())
        try:
            yield
        finally:
            self.generators[device].set_state(torch.get_rng_state())
            torch.set_rng_state(host)


@contextmanager
def pretended_gpus(count=2):
    gpus = _Gpus()

    def seed(number):
        for index in range(count):
            gpus.generators[_device(index)].manual_seed(number)
        return torch.default_generator.manual_seed(number)

    answers = {
        "is_available": lambda: True,
        "device_count": lambda: count,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": lambda **_: True,
        "get_device_name": lambda device=None: "pretended",
        "get_device_properties": lambda device=None: SimpleNamespace(total_memory=2**33),
        "max_memory_allocated": lambda device=None: 1,
        "get_rng_state": lambda device=0: gpus.generators[_device(device)].get_state(),
        "set_rng_state": lambda state, device=0: gpus.generators[_device(device)].set_state(state),
    }
    with pytest.MonkeyPatch.context() as patch, gpus:
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, answer)
        patch.setattr(torch, "manual_seed", seed)
        yield gpus
