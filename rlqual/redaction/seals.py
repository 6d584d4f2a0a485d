"""Digests under the user's private key, against which nobody else can try a guess."""

import hashlib
import hmac
import os
import re
import secrets
import tempfile
from contextlib import suppress
from enum import Enum
from pathlib import Path

_KEY_BYTES = 32
_PASSING_KEY = secrets.token_bytes(_KEY_BYTES)  # where none can be kept: its seals compare in this process only


class Match(Enum):
    EQUAL = "equal"
    DIFFERENT = "different"
    UNKNOWN = "cannot be compared"


def is_guessable(secret: str) -> bool:
    """Whether a plain digest of something that holds it would give it away."""
    return not any(len(set(part)) >= 12 for part in re.findall(r"[A-Za-z\d]{24,}", secret))


def seal(value: str | bytes) -> str:
    """`sealed:KEY_ID:HMAC`, fit to publish. One user's seals of one value are the same."""
    return _seal(value, _stored_key() or _new_key())


def match_seal(sealed: str, value: str | bytes) -> Match:
    """Unknown wherever the key that made the seal is not at hand."""
    now = _seal(value, _stored_key() or _PASSING_KEY)
    if now.rpartition(":")[0] != sealed.rpartition(":")[0]:
        return Match.UNKNOWN
    return Match.EQUAL if now == sealed else Match.DIFFERENT


def _seal(value: str | bytes, key: bytes) -> str:
    content = value.encode(errors="surrogatepass") if isinstance(value, str) else value
    return f"sealed:{hashlib.sha256(key).hexdigest()[:16]}:{hmac.new(key, content, 'sha256').hexdigest()}"


def _key_file() -> Path:
    """Not from platformdirs, which a training process may lack."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "rlqual", "seal.key")


def _stored_key() -> bytes | None:
    with suppress(OSError, RuntimeError):
        key = _key_file().read_bytes()
        return key if len(key) >= _KEY_BYTES else None
    return None


def _new_key() -> bytes:
    with suppress(OSError, RuntimeError):
        file = _key_file()
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent) as draft:  # mode 0600
            draft.write(secrets.token_hex(_KEY_BYTES).encode())
            draft.flush()
            os.link(draft.name, file)  # of several ranks that start at once, the first wins
    return _stored_key() or _PASSING_KEY
