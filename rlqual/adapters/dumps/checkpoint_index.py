"""Reads a distributed checkpoint's `.metadata`. It is a plain pickle, so every name in it becomes an inert stand-in."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rlqual.adapters.dumps.loading import Unreadable

_PACKAGE = "torch.distributed.checkpoint"
_ALLOWED = {
    f"{_PACKAGE}.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
    },
    f"{_PACKAGE}.filesystem": {"_StorageInfo"},
    f"{_PACKAGE}.planner": {"SavePlan", "WriteItem", "WriteItemType", "TensorWriteData"},  # Megatron keeps its plans
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}
_AGAIN = "If the trainer is still saving, wait; else copy the checkpoint again"


@dataclass(frozen=True)
class Piece:
    file: Path
    start: int
    length: int
    offsets: tuple[int, ...]  # in the whole tensor

    def read(self) -> bytes:
        with self.file.open("rb") as file:
            file.seek(self.start)
            return file.read(self.length)


@dataclass(frozen=True)
class Entry:
    shape: tuple[int, ...] | None  # None: it is no tensor
    pieces: list[Piece]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()) and module.partition(".")[0] != "megatron":
            raise Unreadable(f"its .metadata holds a refused type ({module}.{name}), which is never loaded")

        class StandIn:
            def __new__(cls, *arguments: Any, **_: Any) -> "StandIn":
                self = super().__new__(cls)
                vars(self).update(arguments=arguments, state=None)
                return self

            def __setstate__(self, state: Any) -> None:
                vars(self)["state"] = state

        return StandIn


def read_index(folder: Path) -> dict[str, Entry]:
    if not (folder / ".metadata").is_file():
        raise Unreadable(f"it has no .metadata, which is written last. {_AGAIN}")
    with (folder / ".metadata").open("rb") as file:
        try:
            metadata = _Unpickler(file).load().state
            entries = {str(key): _entry(value) for key, value in metadata["state_dict_metadata"].items()}
            for index, stored in metadata["storage_data"].items():
                offsets = _size(index.state["offset"]) if index.state.get("offset") else ()
                entries[index.state["fqn"]].pieces.append(_piece(folder, stored.state, offsets))
        except Unreadable:
            raise
        except Exception as error:  # a damaged pickle can fail in any way
            raise Unreadable(f"its .metadata is empty, truncated or not a checkpoint's. {_AGAIN}") from error
    if not entries:
        raise Unreadable("it is empty: its .metadata lists nothing. Check what was saved")
    return entries


def _entry(stand_in: Any) -> Entry:
    return Entry(_size(stand_in.state["size"]) if stand_in.state else None, [])


def _size(stand_in: Any) -> tuple[int, ...]:
    sizes = stand_in if isinstance(stand_in, tuple | list) else stand_in.arguments[0]
    if not all(type(size) is int and 0 <= size < 2**48 for size in sizes):
        raise ValueError("not a size")
    return tuple(sizes)


def _piece(folder: Path, stored: dict[str, Any], offsets: tuple[int, ...]) -> Piece:
    name, (start, length) = Path(stored["relative_path"]), _size((stored["offset"], stored["length"]))
    if name.is_absolute() or ".." in name.parts:
        raise Unreadable(f"its .metadata points outside the checkpoint ({name}), which is never followed")
    if stored.get("transform_descriptors"):
        raise Unreadable("its pieces are compressed or otherwise transformed. Save it without stream extensions")
    if not (folder / name).is_file():
        raise Unreadable(f"{name} is missing. {_AGAIN}")
    if (folder / name).stat().st_size < start + length:
        raise Unreadable(f"{name} is truncated. {_AGAIN}")
    return Piece(folder / name, start, length, offsets)
