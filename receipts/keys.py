"""Ed25519 keys: making a pair, reading PEM as files and CI variables hold it, and choosing the key that signs."""

import getpass
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from rlqual.errors import InputError
from rlqual.files import create_exclusively, write_atomically
from rlqual.streams import decode

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from securesystemslib.signer import Key, Signer  # type: ignore[attr-defined]

KEY_VARIABLE = "RLQUAL_SIGNING_KEY"
PASSPHRASE_VARIABLE = "RLQUAL_KEY_PASSPHRASE"
PRIVATE, PUBLIC = "rlqual.key", "rlqual.pub"
KEYGEN = "Make a pair with `rlqual keygen --out DIR`."
_MAX_KEY_BYTES = 1 << 16
_KEY_TEXT = re.compile(r"-----|[A-Za-z0-9+/]{40}")  # where a path belongs


@dataclass(frozen=True)
class SigningKey:
    path: Path | None  # None for a key that the environment holds as text
    public_path: Path | None  # the matching .pub file beside the key, if there is one
    key_id: str
    created: bool
    signer: "Signer" = field(repr=False, compare=False)


def generate_keys(folder: Path, passphrase: str | None = None) -> SigningKey:
    """Writes a new pair into `folder`, and never replaces a key."""
    private = None if os.path.lexists(folder / PUBLIC) else _create(folder, passphrase)
    if private is None:
        raise InputError(f"{folder}: holds a key already, which earlier receipts may need. Choose another --out.")
    _publish(private, folder)
    return _as_signing_key(private, folder / PRIVATE, created=True)


def signing_key(path: Path | None = None) -> SigningKey:
    """The key at `path`, else the one in RLQUAL_SIGNING_KEY, else the user's own, which the first call makes."""
    if path is not None:
        return _as_signing_key(_parse_private_key(_read(path), str(path)), path)
    value = os.environ.get(KEY_VARIABLE, "").strip()
    if "-----BEGIN" in value:
        return _as_signing_key(_parse_private_key(os.fsencode(value), KEY_VARIABLE), None)
    if value:
        with suppress(OSError, RuntimeError):
            if (named := Path(value).expanduser()).exists():
                return signing_key(named)
        # The value may be a secret in the wrong form, so it is shown only if it is plainly a file's name.
        shown = f" ({value})" if value.endswith((".key", ".pem")) else ""
        raise InputError(f"{KEY_VARIABLE}: neither the path of an existing file{shown} nor a PEM key. {KEYGEN}")
    return _own_key()


def _own_key() -> SigningKey:
    import platformdirs

    folder = platformdirs.user_config_path("rlqual")
    path = folder / PRIVATE
    new = None if os.path.lexists(path) else _create(folder, None)
    private = new or _parse_private_key(_read(path), str(path))
    if new or not (folder / PUBLIC).exists():
        _publish(private, folder)
    return _as_signing_key(private, path, created=new is not None)


def _create(folder: Path, passphrase: str | None) -> "Ed25519PrivateKey | None":
    """None if the folder has a key, even one that another process made a moment ago."""
    from cryptography.hazmat.primitives import serialization as pem
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    private = Ed25519PrivateKey.generate()
    encryption = pem.BestAvailableEncryption(os.fsencode(passphrase)) if passphrase else pem.NoEncryption()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            content = private.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, encryption)
            create_exclusively(folder / PRIVATE, content, 0o600)
            return private
    except OSError as error:
        raise InputError(
            f"{folder}: cannot write a key there: {error.strerror}. "
            f"Make one elsewhere with `rlqual keygen --out DIR`, and name it with --key or {KEY_VARIABLE}."
        ) from None
    return None


def _publish(private: "Ed25519PrivateKey", folder: Path) -> None:
    from cryptography.hazmat.primitives import serialization as pem

    content = private.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    try:
        with suppress(FileExistsError):
            create_exclusively(folder / PUBLIC, content)
        if (folder / PUBLIC).read_bytes() != content:  # left behind by a key that was deleted
            write_atomically(folder / PUBLIC, content)
    except OSError as error:
        raise InputError(f"{folder / PUBLIC}: cannot be written: {error.strerror}.") from None


def _as_signing_key(private: "Ed25519PrivateKey", path: Path | None, created: bool = False) -> SigningKey:
    from securesystemslib.signer import CryptoSigner  # type: ignore[attr-defined]

    signer = CryptoSigner(private)
    public_path = None
    with suppress(InputError):
        if path is not None and load_public_key(path.with_suffix(".pub")).keyid == signer.public_key.keyid:
            public_path = path.with_suffix(".pub")
    return SigningKey(path, public_path, signer.public_key.keyid, created, signer)


def environment_without_key() -> dict[str, str]:
    """For the code that is being judged, which has no use for the key that signs the verdict, nor for the UI's."""
    ours = (KEY_VARIABLE, PASSPHRASE_VARIABLE, "RLQUAL_UI_TOKEN", "RLQUAL_WEBHOOK_URL")
    return {name: value for name, value in os.environ.items() if name not in ours}


def _parse_private_key(content: bytes, name: str) -> "Ed25519PrivateKey":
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
