"""Which of a live model's tensors lie on disk already, in the folder that it was loaded from."""

import math
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from rlqual.models.forward import unwrapped
from rlqual.tensors.ranks import from_every_rank
from rlqual.tensors.shards import Shard, stock_name

_ADDED_BY_PEFT = re.compile(r"^base_model\.model\.|\.(base_layer|original_module|token_adapter)(?=\.)")
_OF_AN_ADAPTER = re.compile(r"lora_|\.modules_to_save\.|trainable_tokens_")
_SLAB = 2**22  # elements


def model_folder(model: nn.Module) -> Path | None:
    """A hub model's is in the cache. The hub itself is not asked."""
    from huggingface_hub import try_to_load_from_cache

    config = unwrapped(model).config
    if not (name := str(config.name_or_path)):
        return None
    if Path(name).is_dir():
        return Path(name).absolute()
    with suppress(ValueError):
        found = try_to_load_from_cache(name, "config.json", revision=getattr(config, "_commit_hash", None))
        return Path(found).parent if isinstance(found, str) else None
    return None


def on_disk(folder: Path | None, tensors: Mapping[str, Tensor]) -> set[str]:
    """All ranks ask together. Each of the first replica compares its own shards."""
    with ExitStack() as files:
        stored = _open(folder, files) if folder else {}
        keys = {name: _key(name, stored) for name in tensors if not _OF_AN_ADAPTER.search(name)}
        differing = {name for name, key in keys.items() if key and not _equal(Shard.of(tensors[name]), *stored[key])}
    differing = set().union(*from_every_rank(differing))
    found = {name for name, key in keys.items() if key} - differing
    # transformers fuses some tensors as it loads them, such as experts. Replay holds these to their fingerprints.
    fused = {name for name, key in keys.items() if not key and not tensors[name].requires_grad}
    unclaimed = sum(math.prod(stored[key][1]) for key in stored.keys() - set(keys.values()))
    is_untouched = all(tensors[name].requires_grad for name in differing)
    if is_untouched and sum(tensors[name].numel() for name in fused) <= unclaimed:
        found |= fused
    return set.intersection(*from_every_rank(found))


def _open(folder: Path, files: ExitStack) -> dict[str, tuple[Any, tuple[int, ...]]]:
    """Each tensor, as something to slice, and its shape. Nothing is read yet."""
    stored: dict[str, Any] = {}
    for path in sorted(folder.glob("model*.safetensors")):
        file = files.enter_context(safe_open(path, framework="pt"))
        stored |= {key: (file.get_slice(key), tuple(file.get_slice(key).get_shape())) for key in list(file.keys())}
    for path in [] if stored else sorted(folder.glob("pytorch_model*.bin")):
        with suppress(RuntimeError):  # one from before torch 1.6 cannot be mapped
            mapped = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
            stored |= {key: (tensor, tuple(tensor.shape)) for key, tensor in mapped.items()}
    return stored


def _key(name: str, stored: Mapping[str, Any]) -> str | None:
    name = _ADDED_BY_PEFT.sub("", stock_name(name))
    return next((key for key in (name, name.partition(".")[2]) if key in stored), None)  # or a bare body was saved


def _equal(shard: Shard, stored: Any, shape: tuple[int, ...]) -> bool:
    if shape != shard.shape or not shape:
        return False
    slabs = shard.slabs(_SLAB) if 0 in shard.holders and shard.local.numel() else ()
    return all(torch.equal(slab.local, stored[slab.box].to(slab.local.device, slab.local.dtype)) for slab in slabs)
