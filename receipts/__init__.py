"""Receipts: signed statements of what a run found, over the evidence that it left."""

from rlqual.receipts.keys import SigningKey, generate_keys, signing_key
from rlqual.receipts.sealing import seal
from rlqual.receipts.statement import RECEIPT, SUMS
from rlqual.receipts.verifying import Verification, verify

__all__ = ["RECEIPT", "SUMS", "SigningKey", "Verification", "generate_keys", "seal", "signing_key", "verify"]
