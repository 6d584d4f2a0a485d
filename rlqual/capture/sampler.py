"""Watches the model that a sampler generates with."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from rlqual.capture.wrappers import computing_dtype, unwrap_model
from rlqual.evidence.records import SamplerReport
from rlqual.tensors.fingerprints import fingerprints
from rlqual.tensors.flat_parts import is_partitioned, zero_partition
from rlqual.tensors.shards import is_sharded


@contextmanager
def watch_sampler(model: nn.Module) -> Iterator[SamplerReport]:
    """Generate inside this. The report has the weights that the model held at its first forward pass, and which ran."""
    model = unwrap_model(model)
    report = SamplerReport()
    hooks: dict[str, RemovableHandle] = {}
    is_spread = any(is_sharded(own) or (is_partitioned(own) and not own.numel()) for own in model.parameters())

    def read_weights() -> None:
        weights = dict(model.named_parameters())
        marks = fingerprints(
            {name: zero_partition(own) if is_partitioned(own) and is_spread else own for name, own in weights.items()}
        )
        by_identity = {id(weights[name]): mark for name, mark in marks.items()}
        named = model.named_parameters(remove_duplicate=False)  # a tied weight, under each of its names
        report.fingerprints.update({name: by_identity[id(weight)] for name, weight in named})

    def note_first_call(prefix: str, module: nn.Module, _: Any) -> None:
        if not report.fingerprints:
            read_weights()
        report.settings.setdefault("sampling.dtype", computing_dtype(module))
        report.ran.extend(name for name, _ in module.named_parameters(prefix, recurse=False))
        hooks.pop(prefix).remove()

    if is_spread:
        read_weights()  # shards are added up by all ranks together, also those with nothing to sample
    for prefix, module in model.named_modules():
        if next(module.parameters(recurse=False), None) is not None:
            hooks[prefix] = module.register_forward_pre_hook(partial(note_first_call, prefix))
    try:
        yield report
    finally:
        for hook in hooks.values():
            hook.remove()
    if not report.fingerprints:
        read_weights()
