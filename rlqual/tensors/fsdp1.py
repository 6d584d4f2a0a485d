"""FSDP 1, seen tensor by tensor. Each unit keeps its weights end to end in one flat parameter, cut among the ranks."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from rlqual.tensors.flat_parts import FlatPart
from rlqual.tensors.ranks import rank_and_world_size, ranks_of

WRAPPED = "_fsdp_wrapped_module"


class Member(NamedTuple):
    """One weight of a flat parameter."""

    name: str
    handle: Any
    whole: slice  # its place in the gathered flat parameter
    stepped: Tensor  # what an optimizer holds for it: the flat parameter, or with `use_orig_params` a view
    run: slice  # this rank's run of it, in the flat shard
    start: int  # and where that begins in the weight
    shape: tuple[int, ...]

    def part(self) -> FlatPart:
        flat, handle = self.handle.flat_param, self.handle
        holders = ranks_of(handle.process_group) if handle.uses_sharded_strategy else rank_and_world_size()[:1]

        def gradient() -> FlatPart | None:
            grad = flat.grad if self.stepped.requires_grad else None
            return None if grad is None else replace(part, read=lambda: grad[self.run], dtype=grad.dtype)

        def read() -> Tensor:
            shard: Tensor = getattr(flat, "_local_shard", flat.data)  # the parameter itself may be gathered
            return shard[self.run]

        place = self.start, self.shape, holders
        part = FlatPart(read, *place, read().dtype, handle.device, self.stepped.requires_grad, gradient)
        return part


def members_of(model: nn.Module) -> Iterator[Member]:
    for prefix, unit in model.named_modules():
        if WRAPPED not in unit._modules or (handle := vars(unit).get("_handle")) is None:
            continue
        flat, places, end = handle.flat_param, [], 0
        for size, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask, strict=True):
            places += [] if is_padding else [slice(end, end + size)]
            end += size
        for at, (inner, own) in enumerate(zip(flat._fqns, flat._shard_param_infos, strict=True)):
            name = ".".join(word for word in f"{prefix}.{inner}".split(".") if word not in ("", WRAPPED))
            run = slice(own.offset_in_shard, own.offset_in_shard + own.numel_in_shard) if own.in_shard else slice(0)
            stepped = flat if flat._params is None else flat._params[at]
            yield Member(name, handle, places[at], stepped, run, own.intra_param_start_idx or 0, (*flat._shapes[at],))


class Fsdp1Optimizer:
    """Has what capture reads of a torch optimizer. `weights` are the members' parts."""

    def __init__(self, inner: Any, model: nn.Module, weights: Mapping[str, Any]) -> None:
        self.inner, self.state = inner, self
        self._members = {weights[member.name]: member for member in members_of(model)}

    @property
    def param_groups(self) -> Any:
        return self.inner.param_groups

    def register_step_pre_hook(self, hook: Callable[..., None]) -> Any:
        return self.inner.register_step_pre_hook(hook)

    def stepped(self) -> dict[str, tuple[Any, dict[str, Any]]]:
        groups = {id(tensor): group for group in self.inner.param_groups for tensor in group["params"]}
        held = ((part, member) for part, member in self._members.items() if id(member.stepped) in groups)
        return {member.name: (part, groups[id(member.stepped)]) for part, member in held}

    def get(self, part: FlatPart, default: Any = None) -> Any:
        """As of `state`."""
        member = self._members[part]
        run = member.run if member.stepped is member.handle.flat_param else slice(member.stepped.numel())
        state = self.inner.state.get(member.stepped, default or {})
        if not member.stepped.numel():  # all of it lies on other ranks, so this one has only another's step count
            state = next(iter(self.inner.state.values()), {})

        def cut(value: Any) -> Any:
            is_flat = isinstance(value, Tensor) and value.dim() == 1
            return replace(part, read=lambda: value[run], dtype=value.dtype, requires_grad=False) if is_flat else value

        return {slot: cut(value) for slot, value in state.items()}

    def clear(self) -> None:
        self.inner.state.clear()
