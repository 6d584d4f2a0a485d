"""The script that this process runs, and its digest."""

import hashlib
import os
import re
import sys
from pathlib import Path

from rlqual.guard import watching
from rlqual.redaction import HIDDEN, redact_command
from rlqual.redaction.forms import find_secrets

_OF_SECRETS = re.compile(r"(?i)(.*\.)?env(\..*)?|\.netrc|.*secret.*|.*credential.*|.*\.(key|pem)")


def script_sha256() -> str:
    """Without its secrets, as it is published."""
    name = getattr(sys.modules.get("__main__"), "__file__", None)
    if not (isinstance(name, str) and Path(name).is_file()):  # as under `python -c`
        return hashlib.sha256(repr(redact_command(sys.orig_argv)).encode()).hexdigest()
    for kind in ("script", "read"):
        watching.note(kind, os.path.abspath(name))  # noqa: PTH100 (a link may be pointed elsewhere)
    return hashlib.sha256(without_secrets(name, Path(name).read_bytes())).hexdigest()


def without_secrets(file_name: str, content: bytes) -> bytes:
    """What of a small file may be hashed in the open. A lone word may be a password, so nothing of it may."""
    text = content.decode(errors="surrogateescape")
    is_code = file_name.endswith(".py")
    if not is_code and (_OF_SECRETS.fullmatch(file_name) or re.fullmatch(r"\s*[^\s{\[]\S{0,200}\s*", text)):
        return b""
    for start, end in reversed(find_secrets(text)):
        text = text[:start] + HIDDEN + text[end:]
    return text.encode(errors="surrogateescape")
