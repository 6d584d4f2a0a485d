"""A receipt as a DSSE envelope: signing a folder, and checking the signature, then the files, then the verdict."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlqual.errors import InputError, RlqualError
from rlqual.files import create_exclusively, sha256_file, write_atomically
from rlqual.receipts.keys import SigningKey, load_public_key
from rlqual.receipts.statement import PAYLOAD_TYPE, RECEIPT, SUMS, Statement, list_evidence, verdict_problems

if TYPE_CHECKING:
    from securesystemslib.signer import Key  # type: ignore[attr-defined]

_MAX_BYTES = 64 * 2**20
_KINDS = {
    "qualification": "a run's receipt, and no comparison of logs. Check it with `rlqual verify`",
    "comparison": "a comparison of logs, and no run's receipt. Check it with `rlqual verify-comparison`",
}


@dataclass(frozen=True)
class Verification:
    problems: list[str]
    predicate: dict[str, Any] = field(default_factory=dict)  # empty unless a trusted key signed it
    kind: str | None = None  # `qualification` or `comparison`; None unless a trusted key signed it
    key_id: str | None = None
    files: int = 0
    intact: bool = False  # the folder is as a trusted key signed it, so its files are safe to read

    @property
    def accepted(self) -> bool:
        return not self.problems


class _Unusable(Exception):
    """The receipt, or its list of sums, cannot be relied on."""


def verify(
    folder: Path,
    trusted_keys: Sequence[Path | SigningKey],
    require: Sequence[str] = (),
    *,
    strict: bool = False,
    kind: str = "qualification",
) -> Verification:
    """Accepts only a receipt of that `kind`. Raises InputError only if the folder or a key file cannot be used."""
    if not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        hint = f"Name its folder, {folder.parent}." if folder.name == RECEIPT else "Name the folder of a run."
        raise InputError(f"{folder}: not a folder. {hint}")
    if not trusted_keys:
        raise InputError("no key is trusted. Name the signer's public key with --key.")
    if inside := [path for path in trusted_keys if isinstance(path, Path) and _lies_inside(path, folder)]:
        reason = "lies inside the run folder, where a forger would put it. Use a copy that you got from the signer."
        return Verification([f"the key {path} {reason}" for path in inside])
    keys = [key.signer.public_key if isinstance(key, SigningKey) else load_public_key(key) for key in trusted_keys]
    try:
        statement, key_id = _open_receipt(folder, keys)
    except _Unusable as error:
        return Verification([str(error)])
    problems = list(_file_problems(folder, statement))
    intact = not problems
    if statement.kind != kind:
        problems.insert(0, f"this is {_KINDS[statement.kind]}")
    elif kind == "qualification" or require:
        problems += verdict_problems(statement.predicate, require, strict)
    return Verification(problems, statement.predicate, statement.kind, key_id, len(statement.digests), intact)


def _lies_inside(path: Path, folder: Path) -> bool:
    """By where the name is, or by where it leads."""
    root = os.path.realpath(folder)
    return any(Path(os.path.realpath(place)).is_relative_to(root) for place in (path, path.parent))


def _read(folder: Path, name: str) -> bytes:
    path = folder / name
    try:
        if path.is_symlink() or (path.exists() and not path.is_file()):
            raise _Unusable(f"{name} is a link or not a regular file")
        if path.stat().st_size > _MAX_BYTES:
            raise _Unusable(f"{name} is larger than the limit of {_MAX_BYTES >> 20} MiB")
        return path.read_bytes()
    except FileNotFoundError:
        raise _Unusable(f"{name} is missing: the run did not finish, or this is not a whole run folder") from None
    except OSError as error:
        raise _Unusable(f"{name} cannot be read: {error.strerror}") from None


def _open_receipt(folder: Path, keys: "list[Key]") -> tuple[Statement, str]:
    from securesystemslib.dsse import Envelope
    from securesystemslib.exceptions import Error, VerificationError

    try:
        envelope = Envelope.from_dict(json.loads(_read(folder, RECEIPT)))
        if envelope.payload_type != PAYLOAD_TYPE:
            raise _Unusable(f"{RECEIPT} does not hold an in-toto statement")
        (key_id,) = envelope.verify(keys, threshold=1)
    except VerificationError:
        if any(key.keyid in envelope.signatures for key in keys):
            raise _Unusable(f"the signature does not match: {RECEIPT} was changed after it was signed") from None
        claimed = ", ".join(str(key_id)[:12] for key_id in list(envelope.signatures)[:5]) or "none"
        trusted = ", ".join(key.keyid[:12] for key in keys)
        raise _Unusable(f"the signature is not by a trusted key (signed by: {claimed}; trusted: {trusted})") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, Error):
        raise _Unusable(f"{RECEIPT} is damaged: it is not a DSSE envelope") from None
    try:
        return Statement.from_bytes(envelope.payload), key_id
    except ValueError as error:
        raise _Unusable(f"{RECEIPT} is signed, but {error}") from None


def _file_problems(folder: Path, statement: Statement) -> Iterator[str]:
    # Only names found by listing the folder are opened, so no name in a receipt can lead anywhere else.
    listing = list_evidence(folder)
    for name, reason in sorted(listing.refused.items()):
        yield f"{name} {reason}"
    for name, digest in sorted(statement.digests.items()):
        if name.startswith("/") or ".." in name.split("/"):
            yield f"{name} is a path that leaves the run folder"
        elif name in listing.files:
            try:
                if sha256_file(folder / name) != digest:
                    yield f"{name} was changed after signing"
            except OSError as error:
                yield f"{name} cannot be read: {error.strerror}"
        elif name not in listing.refused:
            yield f"{name} is missing"
    for name in sorted(listing.files - statement.digests.keys()):
        yield f"{name} was added after signing"
    try:
        if SUMS not in listing.refused and _read(folder, SUMS) != statement.sums():
            yield f"{SUMS} was changed after signing"
    except _Unusable as error:
        yield str(error)


def seal(folder: Path, predicate: dict[str, Any], key: SigningKey, kind: str = "qualification") -> Path:
    """Writes SHA256SUMS and then the receipt, whose path it returns. Nothing in the folder may change afterwards."""
    from securesystemslib.dsse import Envelope

    receipt = folder / RECEIPT
    sealed_already = RlqualError(f"{receipt}: exists, and a receipt is never replaced. Use a new folder.")
    if os.path.lexists(receipt):
        raise sealed_already
    listing = list_evidence(folder)
    if listing.refused:
        name, reason = min(listing.refused.items())
        raise RlqualError(f"{folder / name} {reason}, so the folder cannot be signed.")
    if not listing.files:
        raise RlqualError(f"{folder}: holds no evidence to sign.")
    try:
        statement = Statement(kind, {name: sha256_file(folder / name) for name in listing.files}, predicate)
        envelope = Envelope(statement.to_bytes(), PAYLOAD_TYPE, {})
        envelope.sign(key.signer)
        write_atomically(folder / SUMS, statement.sums())
        create_exclusively(receipt, json.dumps(envelope.to_dict(), indent=2).encode() + b"\n")
    except FileExistsError:
        raise sealed_already from None
    except OSError as error:
        raise RlqualError(f"{folder}: the receipt could not be written: {error}.") from error
    return receipt
