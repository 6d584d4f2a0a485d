"""Writes the weights that replay needs. Each rank of one replica writes its own shards of what changed."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from rlqual.capture import COST
from rlqual.capture.architecture import module_settings, stock_twin
from rlqual.capture.stored_weights import model_folder, on_disk
from rlqual.errors import RlqualError, Unmeasured
from rlqual.evidence.codec import write_record
from rlqual.evidence.layout import WorkerFolder
from rlqual.evidence.snapshots import DropoutDraw, ModelRecord, Piece, SnapshotFolder
from rlqual.files import sha256_file
from rlqual.models.rounding import uses_tf32
from rlqual.tensors.fingerprints import fingerprints
from rlqual.tensors.ranks import from_every_rank, rank_and_world_size
from rlqual.tensors.shards import Shard, TensorSource, dtype_name, saved_buffers, stock_name

MOST_VERSIONS = 2
_FILE_BYTES = 2**28  # so much at most is copied off the device at a time, or one shard
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH")


class Snapshots:
    """All ranks make the same calls."""

    def __init__(self, path: Path, source: TensorSource, own_model: str) -> None:
        self.folder, self._source, self._rank = SnapshotFolder(path), source, rank_and_world_size()[0]
        self.versions: list[int] = []
        self.written = 0  # versions that hold trained weights
        self.files: dict[str, str] = {}
        self.own_model, self.foreign, self._architecture = own_model, list[str](), None
        try:
            if not own_model:
                self._architecture, self.foreign = stock_twin(source.model)
        except Unmeasured as reason:
            self.own_model = reason.reason
        tensors, weights = self._tensors(), source.weights()
        self._stored_in = None if self.own_model else model_folder(source.model)
        if not self.own_model:
            kept = on_disk(self._stored_in, tensors)
        else:  # it will still hold them
            kept = {name for name, weight in weights.items() if not (weight.requires_grad or source.is_sharded)}
        self._unwritten = self._held = fingerprints({name: tensors[name] for name in tensors if name in kept})
        self._used_as: dict[str, torch.dtype] = {}
        self.settings: dict[str, dict[str, bool | int | float | None]] | None = None

    def require_room(self, forward_dtype: str | None) -> str:
        """Says what is needed."""
        tensors, used_as = self._tensors(), self._dtypes(forward_dtype, autocast=True)
        sizes = {name: tensor.numel() * used_as[name].itemsize for name, tensor in tensors.items()}
        trained = {name for name, tensor in tensors.items() if tensor.requires_grad}
        disk = sum(
            size * (MOST_VERSIONS if name in trained else name not in self._held) for name, size in sizes.items()
        )
        memory = 4 * sum(tensor.numel() for tensor in tensors.values())
        self.folder.path.mkdir(parents=True, exist_ok=True)
        if disk > (free := min(from_every_rank(shutil.disk_usage(self.folder.path).free))):
            raise RlqualError(
                f"the snapshots for replay need {_size(disk)} in {self.folder.path}, and {_size(free)} are free. "
                "Free some space, or choose another `--out`."
            )
        moments = 8 * sum(tensors[name].numel() for name in trained)
        checkpoint = sum(tensors[name].numel() * tensors[name].dtype.itemsize for name in trained) + moments
        return (
            f"{COST}up to {_size(disk)} of disk for snapshots and about {_size(checkpoint)} for a checkpoint; "
            f"{_size(memory)} of memory for replay, beside its activations, once the job has stopped"
        )

    def take(self, version: int, forward_dtype: str | None, autocast: bool) -> None:
        if version in self.versions:
            return
        tensors = self._tensors()
        if not self.versions:
            self._used_as = self._dtypes(forward_dtype, autocast)
            self._describe(tensors, forward_dtype)
        now = fingerprints(tensors)
        changed = [name for name in tensors if now[name] != self._held.get(name)]
        self.written += any(from_every_rank(any(tensors[name].requires_grad for name in changed)))
        shards = {name: Shard.of(tensors[name]) for name in changed}
        self._write(version, [(name, box) for name, own in shards.items() if 0 in own.holders for box in own.boxes()])
        self._held = now
        self.versions.append(version)

    def keep_draws(self, update: int, draws: Sequence[DropoutDraw | None]) -> None:
        if any(draws):
            write_record(listing := self.folder.draws(self._rank, update), list(draws))
            self._note(listing, listing.with_suffix(".safetensors"))

    def _tensors(self) -> dict[str, Tensor]:
        return self._source.weights() | saved_buffers(self._source.model)

    def _dtypes(self, forward_dtype: str | None, autocast: bool) -> dict[str, torch.dtype]:
        """As the forward pass reads each tensor. Autocast narrows the linear layers, and FSDP2 every weight."""
        model, weights = self._source.model, self._source.weights()
        dtypes = {name: tensor.dtype for name, tensor in self._tensors().items()}
        linear = {f"{stock_name(name)}.weight" for name, own in model.named_modules() if isinstance(own, nn.Linear)}
        narrow = getattr(torch, forward_dtype or "", None)
        if narrow in (torch.bfloat16, torch.float16) and (autocast or self._source.is_sharded):
            wide = (name for name in weights if dtypes[name] == torch.float32)
            dtypes |= {name: narrow for name in wide if stock_name(name) in linear or not autocast}
        return dtypes

    def _describe(self, tensors: dict[str, Tensor], forward_dtype: str | None) -> None:
        if self._rank == 0:
            record = ModelRecord(
                self._architecture,
                str(self._stored_in) if self._stored_in else None,
                self._unwritten,
                held_as={name: dtype_name(tensor.dtype) for name, tensor in tensors.items()},
                used_as={name: dtype_name(dtype) for name, dtype in self._used_as.items()},
                forward_dtype=forward_dtype,
                tf32=uses_tf32(),
                device=next(iter(tensors.values())).device.type,
                module_settings=self.settings or module_settings(self._source.model),
                import_path=[os.path.abspath(entry) for entry in sys.path],  # noqa: PTH100
                environment={name: os.environ[name] for name in _VARIABLES if name in os.environ},
            )
            write_record(self.folder.model, record)
            self._note(self.folder.model)

    def _write(self, version: int, waiting: list[tuple[str, Shard]]) -> None:
        folder, pieces = WorkerFolder.of(self.folder.path, self._rank).path, list[Piece]()
        folder.mkdir(parents=True, exist_ok=True)
        while waiting:
            file, batch = folder / f"weights-{version}-{len(pieces)}.safetensors", dict[str, Tensor]()
            while waiting and sum(tensor.nbytes for tensor in batch.values()) < _FILE_BYTES:
                name, box = waiting.pop()
                pieces.append(Piece(name, file.name, list(box.offset), f"{name} at {box.offset}"))
                batch[pieces[-1].key] = box.local.to("cpu", copy=True).to(self._used_as[name]).contiguous()
            save_file(batch, file)
            self._note(file)
        write_record(self.folder.pieces(self._rank, version), pieces)
        self._note(self.folder.pieces(self._rank, version))

    def _note(self, *files: Path) -> None:
        self.files |= {file.relative_to(self.folder.path).as_posix(): sha256_file(file) for file in files}


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{max(1, round(count / 1e6))} MB"
