"""Checking a receipt: its signature first, then the files, then what it says."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlqual.errors import InputError
from rlqual.files import sha256_file
from rlqual.receipts.keys import load_public_key
from rlqual.receipts.listing import list_evidence
from rlqual.receipts.statement import PAYLOAD_TYPE, RECEIPT, SUMS, Statement
from rlqual.text import suggest

if TYPE_CHECKING:
    from securesystemslib.signer import Key  # type: ignore[attr-defined]

_MAX_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Verification:
    problems: list[str]
    predicate: dict[str, Any] = field(default_factory=dict)
    """Empty unless a trusted key signed it."""
    kind: str | None = None
    """`qualification`, or `comparison`, which qualifies nothing even when it is accepted."""
    key_id: str | None = None
    files: int = 0

    @property
    def accepted(self) -> bool:
        return not self.problems


class _Unusable(Exception):
    """The receipt, or its list of sums, cannot be relied on."""


def verify(folder: Path, trusted_keys: Sequence[Path], require: Sequence[str] = ()) -> Verification:
    """Checks `folder` against public key files. Raises InputError only if the folder or a key cannot be used."""
    if not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        hint = f"Name its folder, {folder.parent}." if folder.name == RECEIPT else "Name the folder of a run."
        raise InputError(f"{folder}: not a folder. {hint}")
    if not trusted_keys:
        raise InputError("no key is trusted. Name the signer's public key with --key.")
    if inside := [path for path in trusted_keys if _lies_inside(path, folder)]:
        reason = "lies inside the run folder, where a forger would put it. Use a copy that you got from the signer."
        return Verification([f"the key {path} {reason}" for path in inside])
    keys = [load_public_key(path) for path in trusted_keys]
    try:
        statement, key_id = _open_receipt(folder, keys)
    except _Unusable as error:
        return Verification([str(error)])
    problems = list(_file_problems(folder, statement))
    if statement.kind == "qualification":
        problems += _verdict_problems(statement.predicate, require)
    elif require:
        problems.append(f"this is a signed {statement.kind}: it has no gates, so it cannot meet --require")
    return Verification(problems, statement.predicate, statement.kind, key_id, len(statement.digests))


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


def _verdict_problems(predicate: dict[str, Any], require: Sequence[str]) -> Iterator[str]:
    gates = predicate.get("gates")
    if not isinstance(gates, list) or not all(map(_is_result, gates)):
        yield "the receipt's gate results are malformed"
        return
    failed = [result for result in gates if result["status"] == "fail"]
    if (verdict := predicate.get("verdict")) != "qualified":
        first = f": {failed[0]['gate']} failed in arm {failed[0]['arm']}" if failed else ""
        yield f"the verdict is {verdict}, not qualified{first}"
    elif failed or not any(result["status"] == "pass" for result in gates):
        yield "the verdict is qualified, but the receipt's own gate results do not bear that out"
    names = {result["gate"] for result in gates}
    for gate in dict.fromkeys(require):
        if gate not in names:
            yield f"the required gate {gate} is not in this receipt.{suggest(gate, names)}"
            continue
        for arm in dict.fromkeys(result["arm"] for result in gates):
            statuses = {result["status"] for result in gates if (result["arm"], result["gate"]) == (arm, gate)}
            if statuses != {"pass"}:
                status = min(statuses - {"pass"}, default="absent")
                yield f"the required gate {gate} did not pass in arm {arm}: its status is {status}"


def _is_result(result: object) -> bool:
    return isinstance(result, dict) and all(isinstance(result.get(key), str) for key in ("arm", "gate", "status"))
