"""What a receipt may say of a file or a value, so that it can be compared later and no secret in it can be guessed."""

import functools
import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rlqual.errors import RlqualError
from rlqual.evidence.codec import read_record, write_record
from rlqual.files import sha256_file
from rlqual.guard.places import cache_home, is_installed
from rlqual.redaction import Match, is_secret, match_seal, redact, seal, without_secrets

_LARGE_BYTES = 16 * 2**20
_GUESSABLE_BYTES = 2**18  # a larger file is data, and no place for a password
_SEALED = re.compile(r"(?:([0-9a-f]{64}) )?(sealed:\w+:\w+)")
_public_part = functools.lru_cache(maxsize=256)(without_secrets)  # each phase and each tick pins the same files


@dataclass(frozen=True)
class _Remembered:
    identity: list[int]
    sha256: str


def cached_sha256(path: Path) -> str:
    """Reads a large file again only after it was written."""
    status = path.stat()
    if status.st_size < _LARGE_BYTES:
        return sha256_file(path)
    identity = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    note = cache_home() / "rlqual" / "digests" / f"{_sha256(os.fsencode(path.resolve()))}.json"
    with suppress(RlqualError):
        if (remembered := read_record(note, _Remembered)).identity == identity:
            return remembered.sha256
    sha256 = sha256_file(path)
    with suppress(OSError):
        write_record(note, _Remembered(identity, sha256))
    return sha256


def file_pin(path: Path) -> str:
    """Its SHA-256. If it holds a secret: that of the rest, which anyone can compare, and a seal of the whole."""
    if path.stat().st_size > _GUESSABLE_BYTES:
        return cached_sha256(path)
    content = path.read_bytes()
    public = content if is_installed(str(path)) else _public_part(path.name, content)
    return _sha256(content) if public == content else f"{_sha256(public)} {seal(content)}"


def match_file(pin: str, path: Path) -> Match:
    if not (sealed := _SEALED.fullmatch(pin)):
        return Match.EQUAL if cached_sha256(path) == pin else Match.DIFFERENT
    if path.stat().st_size > _GUESSABLE_BYTES:
        return Match.DIFFERENT
    match = match_seal(sealed[2], content := path.read_bytes())
    rest_differs = match is Match.UNKNOWN and _sha256(_public_part(path.name, content)) != sealed[1]
    return Match.DIFFERENT if rest_differs else match


def variable_pin(name: str) -> str | None:
    value = os.environ.get(name)
    return seal(value) if value and (is_secret(name, value) or redact(value) != value) else value


def match_variable(pin: str | None, name: str) -> Match:
    value = os.environ.get(name)
    if pin and value and _SEALED.fullmatch(pin):
        return match_seal(pin, value)
    return Match.EQUAL if pin == value else Match.DIFFERENT


def shown(pin: str | None) -> str:
    if pin is None:
        return "not set"
    return "a secret" if _SEALED.fullmatch(pin) else repr(pin)


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
