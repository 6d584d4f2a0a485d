"""Main memory that tensors have given up."""

import ctypes
from contextlib import suppress
from pathlib import Path


def release_freed_memory() -> None:
    """glibc keeps freed blocks that lie between live ones, which after a model is gigabytes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def forget_peak_memory() -> None:
    """Linux then counts this process's peak from what it holds now."""
    release_freed_memory()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
