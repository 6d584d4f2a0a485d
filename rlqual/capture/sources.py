"""The script that this process runs, and its digest."""

import hashlib
import os
import sys
from pathlib import Path

from rlqual.guard import tracer
from rlqual.redaction import redact_command, without_secrets


def script_sha256() -> str:
    """Without its secrets, as it is published."""
    name = getattr(sys.modules.get("__main__"), "__file__", None)
    if not (isinstance(name, str) and Path(name).is_file()):  # as under `python -c`
        return hashlib.sha256(repr(redact_command(sys.orig_argv)).encode()).hexdigest()
    for kind in ("script", "read"):
        tracer.note(kind, os.path.abspath(name))  # noqa: PTH100 (a link may be pointed elsewhere)
    return hashlib.sha256(without_secrets(name, Path(name).read_bytes())).hexdigest()
