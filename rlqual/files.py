"""Hashing and writing files, and naming what is installed."""

import hashlib
import math
import os
import platform
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import rlqual

_PACKAGES = "torch transformers tokenizers safetensors peft numpy ray dagster trl accelerate math-verify"


def sha256_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def listing_digest(digests: Mapping[str, str]) -> str:
    """The SHA-256 of what `sha256sum` prints for these files, sorted by name."""
    listing = "".join(f"{digests[name]}  {name}\n" for name in sorted(digests))
    return hashlib.sha256(listing.encode(errors="surrogateescape")).hexdigest()


def source_sha256() -> str:
    """Of every module of rlqual, named by its import path, so that a checkout and an installed wheel agree."""
    root, digests = str(Path(rlqual.__file__).parent), {}
    for folder, _, names in os.walk(root, followlinks=True):
        for file in filter(Path.is_file, (Path(folder, name) for name in names if name.endswith(".py"))):
            digests[f"rlqual{folder.removeprefix(root)}/{file.name}"] = sha256_file(file)
    return listing_digest(digests)


def package_versions() -> dict[str, str]:
    from importlib import metadata

    versions = {"rlqual": rlqual.__version__, "python": platform.python_version()}
    for name in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the whole file or none of it, even if this process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def create_exclusively(path: Path, content: bytes, mode: int = 0o666) -> None:
    """The file appears whole or not at all. Of several writers one succeeds, and the rest get FileExistsError."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        _write_new(partial, content, mode)
        try:
            os.link(partial, path)
        except FileExistsError:
            raise
        except OSError:  # a file system without hard links: claim the name, then fill it
            _write_new(path, b"", mode)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_new(path: Path, content: bytes, mode: int) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def strict_json(value: Any) -> Any:
    """JSON that any verifier reads: NaN and infinity as text, and no NumPy scalars or paths."""
    if isinstance(value, Mapping):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if hasattr(value, "tolist"):
        return strict_json(value.tolist())
    return os.fspath(value) if isinstance(value, os.PathLike) else value
