"""Main memory that tensors have given up."""

import ctypes


def release_freed_memory() -> None:
    """glibc keeps freed blocks that lie between live ones, which after a model is gigabytes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
