"""Reading Ed25519 keys from PEM, as files and CI variables hold it."""

import getpass
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rlqual.decoding import decode
from rlqual.errors import InputError

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from securesystemslib.signer import Key  # type: ignore[attr-defined]

PASSPHRASE_VARIABLE = "RLQUAL_KEY_PASSPHRASE"
PRIVATE, PUBLIC = "rlqual.key", "rlqual.pub"
KEYGEN = "Make a pair with `rlqual keygen --out DIR`."
_MAX_KEY_BYTES = 1 << 16
_KEY_TEXT = re.compile(r"-----|[A-Za-z0-9+/]{40}")  # where a path belongs


def load_private_key(path: Path) -> "Ed25519PrivateKey":
    return parse_private_key(_read(path), str(path))


def parse_private_key(content: bytes, name: str) -> "Ed25519PrivateKey":
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    content = _as_pem(content)
    if b"PUBLIC KEY" in content and b"PRIVATE KEY" not in content:
        raise InputError(f"{name}: this is a public key. Signing takes the private one, {PRIVATE}.")
    encrypted = b"BEGIN ENCRYPTED PRIVATE KEY" in content
    try:
        private = load_pem_private_key(content, os.fsencode(ask_passphrase(name)) if encrypted else None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        if encrypted:
            raise InputError(f"{name}: the passphrase does not open this key. Check {PASSPHRASE_VARIABLE}.") from None
        raise InputError(f"{name}: not a private key in PKCS #8 PEM form. {KEYGEN}") from None
    if not isinstance(private, Ed25519PrivateKey):
        raise InputError(f"{name}: not an Ed25519 key. {KEYGEN}")
    return private


def load_public_key(path: Path) -> "Key":
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
    from cryptography.hazmat.primitives.serialization import load_pem_public_key
    from securesystemslib.signer import SSlibKey  # type: ignore[attr-defined]

    content = _as_pem(_read(path))
    if b"PRIVATE KEY" in content:
        raise InputError(f"{path}: this is a private key. Verifying takes the public one, {PUBLIC}.")
    if content.count(b"BEGIN PUBLIC KEY") > 1:
        raise InputError(f"{path}: holds several keys. Put each in its own file, and repeat --key.")
    try:
        public = load_pem_public_key(content)
    except (ValueError, UnsupportedAlgorithm):
        raise InputError(f"{path}: not a public key in PEM form. Name the signer's {PUBLIC}.") from None
    if not isinstance(public, Ed25519PublicKey):
        raise InputError(f"{path}: not an Ed25519 key. Name the signer's {PUBLIC}.")
    return SSlibKey.from_crypto(public)


def ask_passphrase(name: str, confirm: bool = False) -> str:
    """From the environment, or else from the person at the terminal."""
    if passphrase := os.environ.get(PASSPHRASE_VARIABLE):
        return passphrase
    if sys.stdin is not None and sys.stdin.isatty():
        with suppress(EOFError):
            passphrase = getpass.getpass(f"Passphrase for {name}: ")
            if passphrase and confirm and getpass.getpass("The same again: ") != passphrase:
                raise InputError("the two passphrases differ. Try again.")
    if not passphrase:
        raise InputError(f"{name}: an encrypted key needs a passphrase. Set {PASSPHRASE_VARIABLE}, or use a terminal.")
    return passphrase


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_MAX_KEY_BYTES)
    except OSError as error:
        shown = "the key" if _KEY_TEXT.search(str(path)) else path
        raise InputError(f"{shown}: cannot be read as a key file: {error.strerror}. {KEYGEN}") from None


def _as_pem(content: bytes) -> bytes:
    """Undoes what editors and shells do to a pasted key."""
    lines = decode(content, "replace").replace("\\r", "\n").replace("\\n", "\n").splitlines()
    return "".join(f"{line.strip()}\n" for line in lines if line.strip()).encode()
