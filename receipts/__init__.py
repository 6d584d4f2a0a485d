"""Receipts: signed statements of what a run found, over the evidence that it left."""

from rlqual.receipts.envelope import Verification, seal, verify
from rlqual.receipts.keys import SigningKey, generate_keys, signing_key
from rlqual.receipts.statement import RECEIPT, SUMS

__all__ = ["RECEIPT", "SUMS", "SigningKey", "Verification", "generate_keys", "seal", "signing_key", "verify"]
