"""Reads the weights inside an engine, under the names and in the shapes that transformers gives them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rlqual.capture.merged import merged_coordinates
from rlqual.evidence.records import ADDITIVE, SamplerReport
from rlqual.tensors.fingerprints import partial_sum
from rlqual.tensors.shards import Shard, dtype_name, stock_name

Piece = dict[str, Any]  # it travels as JSON
_ADDED_BY_PEFT = re.compile(r"^base_model\.model\.|\.(base_layer|modules_to_save\.default)(?=\.)")


def read_pieces(model: Any) -> list[Piece]:
    """Runs in one of the engine's workers."""
    pieces = []
    for name, shard in _shards(model):
        here, values = shard.take(merged_coordinates(shard.shape))
        pieces.append(
            {
                "name": name,
                "offset": list(shard.offset),
                "dtype": dtype_name(shard.local.dtype),
                "sum": str(partial_sum(shard, shard.local.dtype)),
                "probes": list(zip(here.tolist(), values.float().tolist(), strict=True)),
            }
        )
    return pieces


def report_of(
    pieces: Iterable[Piece], learners: Iterable[str], settings: Mapping[str, Any], engine: str
) -> SamplerReport:
    """From the pieces of all workers of one engine, under the names that the learner has."""
    by_name: dict[str, dict[object, Piece]] = defaultdict(dict)
    for piece in pieces:  # workers that hold the same part count once, unless they differ
        by_name[piece["name"]][tuple(piece["offset"]), piece["sum"]] = piece
    report = SamplerReport(settings=dict(settings), engine=engine)
    if weights := [piece for own in by_name.values() for piece in own.values()]:
        report.settings["sampling.dtype"] = weights[0]["dtype"]
    for name in learners:
        if own := list(by_name.get(_ADDED_BY_PEFT.sub("", stock_name(name)), {}).values()):
            total = sum(int(piece["sum"]) for piece in own) % 2**64
            report.fingerprints[name] = f"{own[0]['dtype']}{ADDITIVE}{total:016x}"
            if ".base_layer." in name:
                probes = dict(probe for piece in own for probe in piece["probes"])
                report.probes[name] = [probes[place] for place in sorted(probes)]
    return report


def _shards(model: Any) -> Iterator[tuple[str, Shard]]:
    fused = getattr(model, "packed_modules_mapping", {})
    for prefix, module in model.named_modules():
        parent, dot, leaf = prefix.rpartition(".")
        for kind, weight in module.named_parameters(recurse=False):
            parts = _parts(module, weight.detach()) if weight.dim() else []
            names = fused.get(leaf, [leaf])
            if len(names) != len(parts):  # transformers fuses it too
                names, parts = [leaf], [_spread(weight.detach(), 0, 0, 1)] if weight.dim() else []
            for name, part in zip(names, parts, strict=False):
                yield f"{parent}{dot}{name}.{kind}".lstrip("."), part


def _parts(module: Any, weight: Any) -> list[Shard]:
    kinds = {kind.__name__ for kind in type(module).__mro__}
    if "VocabParallelEmbedding" in kinds:  # its rows are padded
        start, end = module.shard_indices.org_vocab_start_index, module.shard_indices.org_vocab_end_index
        rest = weight.shape[1:]
        return [Shard(weight[: end - start], (module.org_vocab_size, *rest), (start, *[0] * len(rest)), ())]
    if "RowParallelLinear" in kinds and weight.dim() == 2:
        return [_spread(weight, 1, module.tp_rank, module.tp_size)]
    if "ColumnParallelLinear" not in kinds or sum(module.output_partition_sizes) != len(weight):
        return [_spread(weight, 0, 0, 1)]
    # With fewer key and value heads than workers, several workers hold each.
    copies = [1, *[getattr(module, "num_kv_head_replicas", 1)] * len(module.output_partition_sizes)]
    pairs = zip(weight.split(module.output_partition_sizes), copies, strict=False)
    return [_spread(part, 0, module.tp_rank // each, module.tp_size // each) for part, each in pairs]


def _spread(local: Any, axis: int, place: int, count: int) -> Shard:
    shape, offset = list(local.shape), [0] * local.dim()
    shape[axis], offset[axis] = count * shape[axis], place * shape[axis]
    return Shard(local, tuple(shape), tuple(offset), ())
