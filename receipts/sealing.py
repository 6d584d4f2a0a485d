"""Signing a finished folder."""

import json
import os
from pathlib import Path
from typing import Any

from rlqual.errors import RlqualError
from rlqual.files import sha256_file, write_atomically
from rlqual.receipts.exclusive import create_exclusively
from rlqual.receipts.keys import SigningKey
from rlqual.receipts.listing import list_evidence
from rlqual.receipts.statement import PAYLOAD_TYPE, PREDICATE_TYPES, RECEIPT, SUMS, Statement


def seal(folder: Path, predicate: dict[str, Any], key: SigningKey, kind: str = "qualification") -> Path:
    """Writes SHA256SUMS and then the receipt, whose path it returns. Nothing in the folder may change afterwards."""
    from securesystemslib.dsse import Envelope

    if kind not in PREDICATE_TYPES:
        raise ValueError(f"kind must be one of {', '.join(PREDICATE_TYPES)}, not {kind!r}")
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
