"""A DeepSpeed ZeRO optimizer, seen tensor by tensor. It steps flat buffers, of which each rank holds a part."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from rlqual.errors import RecorderError
from rlqual.tensors.flat_parts import FlatPart, zero_partition
from rlqual.tensors.ranks import ranks_of


class ZeroOptimizer:
    """Has what capture reads of a torch optimizer."""

    def __init__(self, engine: Any) -> None:
        self._zero, self.stage = engine.optimizer, int(engine.zero_optimization_stage())
        if not hasattr(self._zero, "fp32_partitioned_groups_flat" if self.stage == 3 else "params_in_partition"):
            kind = type(self._zero).__name__
            raise RecorderError(f"the check cannot read DeepSpeed's {kind}. Use ZeRO's own, as stages 2 and 3 do.")
        if getattr(self._zero, "swap_optimizer", False) or hasattr(self._zero, "backup_optimizer"):
            raise RecorderError(
                "the check cannot read an optimizer on NVMe, or offloaded in part. Offload it to `cpu`."
            )
        self.inner = self._zero.optimizer
        self._places = dict(self._partitions() if self.stage == 3 else self._fragments())
        self.state = _State({place.master: place for place in self._places.values()}, self.inner)
        self._names = {id(weight): name for name, weight in engine.module.named_parameters()}

    @property
    def param_groups(self) -> Any:
        return self.inner.param_groups

    def register_step_pre_hook(self, hook: Callable[..., None]) -> Any:
        return self.inner.register_step_pre_hook(hook)

    def stepped(self) -> dict[str, tuple[Any, dict[str, Any]]]:
        groups = self.inner.param_groups
        return {self._names[key]: (place.master, groups[place.group]) for key, place in self._places.items()}

    def stepping(self) -> set[str]:
        """During a step, which ZeRO takes for one buffer at a time."""
        held = {id(flat) for group in self.inner.param_groups for flat in group["params"]}
        return {self._names[key] for key, place in self._places.items() if id(place.flat) in held}

    def _fragments(self) -> Iterator[tuple[int, "_Place"]]:
        zero = self._zero
        for group, (weights, flat) in enumerate(
            zip(zero.bit16_groups, zero.single_partition_of_fp32_groups, strict=True)
        ):
            holders = ranks_of(zero.real_dp_process_group[group])
            for weight in weights:
                start = offset = count = 0
                if mapping := weight._hp_mapping:  # none, if all of it lies on other ranks
                    start, count = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
                    offset = mapping.hp_fragment_address.start

                def gradient(weight: Any = weight) -> Any:
                    own = weight._hp_mapping
                    return own.get_lp_grad_fragment(weight._index_in_param_group) if own else weight.new_zeros(0)

                yield id(weight), _Place(flat, group, offset, count, (start, tuple(weight.shape), holders), gradient)

    def _partitions(self) -> Iterator[tuple[int, "_Place"]]:
        zero = self._zero
        for weight in (weight for weights in zero.fp16_groups for weight in weights):
            buffer, offset, _ = zero.grad_position[zero.get_param_id(weight)]
            part, group = zero_partition(weight), zero.sub_group_to_group_id[buffer]

            def gradient(weight: Any = weight) -> Any:
                return zero.get_local_fp32_grad_for_param(weight)

            flat, where = zero.fp32_partitioned_groups_flat[buffer], (part.start, part.shape, part.holders)
            yield id(weight), _Place(flat, group, offset, len(part.read()), where, gradient)


class _Place:
    """Where this rank's run of one tensor lies in a flat buffer, and in the tensor."""

    def __init__(
        self,
        flat: Tensor,
        group: int,
        offset: int,
        count: int,
        where: tuple[int, tuple[int, ...], tuple[int, ...]],
        reduced: Callable[[], Tensor],
    ) -> None:
        self.flat, self.group, self._run, self._reduced = flat, group, slice(offset, offset + count), reduced
        self.master = FlatPart(lambda: flat[self._run], *where, flat.dtype, flat.device, True, self._gradient)

    def part_of(self, buffer: Tensor) -> FlatPart:
        return replace(self.master, read=lambda: buffer[self._run], dtype=buffer.dtype, requires_grad=False)

    def _gradient(self) -> FlatPart:
        """The buffer has one only from its step on, unless it is offloaded."""
        if self.flat.grad is not None:
            return self.part_of(self.flat.grad)
        return replace(self.master, read=lambda: self._reduced().flatten()[: self._run.stop - self._run.start])


class _State:
    def __init__(self, places: Mapping[FlatPart, _Place], optimizer: Any) -> None:
        self._places, self._optimizer = places, optimizer

    def get(self, master: Any, default: Any = None) -> Any:
        if (place := self._places.get(master)) is None:
            return default
        return {
            slot: place.part_of(value) if isinstance(value, Tensor) and value.shape == place.flat.shape else value
            for slot, value in self._optimizer.state.get(place.flat, {}).items()
        }

    def clear(self) -> None:
        self._optimizer.state.clear()
