"""Opens `torch.save` files under torch's allow-list, and reads their fields as plain values."""

import io
import pickle
import re
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from rlqual.errors import RlqualError

LONGEST = 2**24  # items in one sample's field; a view can claim any size at no cost on disk
_ZIP_START = b"PK\x03\x04"
_UNREAD = re.compile(r"numpy\.(_?core\.multiarray\._reconstruct|ndarray|dtype)|PIL\.[\w.]+|builtins\.bytes")
_IN_PROGRESS = "If the trainer is still writing it, wait; else copy it again, or move it away"


class Unreadable(RlqualError):
    """Says what is wrong with a file, and the fix. The caller names the file."""


class _Unread:
    """Stands in for a NumPy array or an image, such as a sample's routed experts. No gate needs one."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass

    def __repr__(self) -> str:
        return "<unread>"


def is_torch_archive(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(1024)
    return start.startswith(_ZIP_START) and b"data.pkl" in start


def load(source: Path | bytes, unread: Sequence[str] = ()) -> Any:
    """`unread` names the types that get a stand-in."""
    size = len(source) if isinstance(source, bytes) else source.stat().st_size
    if not size:
        raise Unreadable(f"it is empty. {_IN_PROGRESS}")
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    mapped = isinstance(file, Path) and zipfile.is_zipfile(file)
    try:
        allowed: list[Any] = [range, *((_Unread, name) for name in unread)]  # a rank's share may be a range
        with warnings.catch_warnings(), torch.serialization.safe_globals(allowed):
            warnings.simplefilter("ignore")
            return torch.load(file, weights_only=True, map_location="cpu", mmap=mapped)
    except OSError as error:
        if isinstance(error, PermissionError):
            raise
        raise Unreadable(f"it is truncated or damaged. {_IN_PROGRESS}") from error
    except Exception as error:  # a damaged archive can fail in any way
        if isinstance(error, pickle.UnpicklingError) and (refused := _refused_types(source, str(error))):
            needed = [name for name in refused if isinstance(source, bytes) or not _UNREAD.fullmatch(name)]
            if not needed and not unread:
                return load(source, refused)
            raise Unreadable(
                f"it holds a refused type ({', '.join((needed or refused)[:4])}), and only containers, numbers, text "
                "and tensors are loaded. Convert such values before they are saved, as with float(reward)"
            ) from error
        raise Unreadable(f"it is truncated, damaged or not from torch.save. {_IN_PROGRESS}") from error


def _refused_types(source: Path | bytes, message: str) -> list[str]:
    try:
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)  # reads the opcodes, and runs none
    except Exception:
        names = []
    return sorted(set(names) - {"builtins.range"} or re.findall(r"GLOBAL ([\w.]+)", message)[:1])


def items(value: Any, key: str) -> list[Any]:
    if isinstance(value, torch.Tensor) and value.dim() == 1 and len(value) <= LONGEST and not value.is_meta:
        return list(value.detach().to_dense().tolist())
    if isinstance(value, list | tuple | range) and not value[LONGEST:]:
        return list(value)
    raise _not_a(value, key, f"list of at most {LONGEST} items")


def integers(value: Any, key: str) -> list[int]:
    found = items(value, key)
    return found if set(map(type, found)) <= {int} else [integer(item, key) for item in found]


def numbers(value: Any, key: str) -> list[float]:
    found = items(value, key)
    return found if set(map(type, found)) <= {float} else [number(item, key) for item in found]


def integer(value: Any, key: str) -> int:
    value = _scalar(value)
    if not isinstance(value, int) or abs(value) >= 2**63:
        raise _not_a(value, key, "whole number")
    return int(value)


def number(value: Any, key: str) -> float:
    if not is_number(value):
        raise _not_a(value, key, "number")
    return float(_scalar(value))


def is_number(value: Any) -> bool:
    value = _scalar(value)
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**1000)


def label(value: Any) -> int | None:
    """An id that may be absent, or of a kind that only a custom rollout function knows."""
    value = _scalar(value)
    return value if type(value) is int and abs(value) < 2**63 else None


def records(value: Any, key: str) -> list[dict[str, Any]]:
    found = items(value, key)
    if not found:
        raise Unreadable(f"it is empty: `{key}` holds no sample. Check that the rollout produced any")
    for record in found:
        if not isinstance(record, dict):
            raise _not_a(record, f"an item of `{key}`", "dict")
    return found


def _scalar(value: Any) -> Any:
    single = isinstance(value, torch.Tensor) and value.numel() == 1 and not (value.is_meta or value.is_sparse)
    return value.item() if single else value


def _not_a(value: Any, key: str, kind: str) -> Unreadable:
    name = "NumPy array or an image" if isinstance(value, _Unread) else type(value).__name__
    found = "missing" if value is None else f"a {name}"
    return Unreadable(
        f"{key if '`' in key else f'`{key}`'} is {found}, and must be a {kind}. Check what wrote the file"
    )
