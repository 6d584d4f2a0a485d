"""Notes the environment variables that the user's code and the frameworks' settings depend on."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rlqual.errors import theirs
from rlqual.guard.journal import Kind
from rlqual.guard.places import caller, is_users

_SETTING = re.compile(
    r"(?!.*(CACHE|HOME|DIR|PATH|LOG|VERBOS|DEBUG|TRACE|WARN|PROGRESS|OFFLINE|ALLOC|NCCL|PORT$|HOST|IS_CI|SILENCE))"
    r"((ACCELERATE|TRL|TRANSFORMERS|PEFT|FSDP|DEEPSPEED|PARALLELISM_CONFIG|VLLM|TORCH|TORCHDYNAMO|PYTORCH)_\w+|WORLD_SIZE)"
)
_READ_NATIVELY = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")


def watch(note: Callable[[Kind, str], None], frameworks: bool) -> None:
    kind: Any = type(os.environ)
    get, put, names = kind.__getitem__, kind.__setitem__, kind.__iter__
    assigned: set[Any] = set()
    listed: dict[Any, Any] = {}  # a name that comes back as the very object that was listed is part of a copy

    def watched_get(self: Any, name: Any) -> Any:
        is_lookup = isinstance(name, str | bytes) and name not in assigned and listed.get(name) is not name
        if is_lookup and (is_users(caller()) or (frameworks and _SETTING.fullmatch(os.fsdecode(name)))):
            note("variable", os.fsdecode(name))
        return theirs(get, self, name)

    def watched_put(self: Any, name: Any, value: Any) -> None:
        theirs(put, self, name, value)
        assigned.add(name)

    def watched_names(self: Any) -> Iterator[Any]:
        if is_users(frame := caller()):
            note("unseen", f"variables that {Path(frame.f_code.co_filename).name} takes from a copy of them all")
            for constant in frame.f_code.co_consts:
                if isinstance(constant, str) and re.fullmatch(r"[A-Z][A-Z\d_]+", constant):
                    note("variable", constant)
        found = list(names(self))
        listed.update(zip(found, found, strict=True))
        return iter(found)

    kind.__getitem__, kind.__setitem__, kind.__iter__ = watched_get, watched_put, watched_names
    for name in _READ_NATIVELY if frameworks else ():
        note("variable", name)
