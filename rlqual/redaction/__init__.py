"""Secrets are hidden in what is shown or saved, and sealed where they must be compared later.

Never compare redacted text, and never publish a plain digest of anything that holds a secret: `seal` it.
"""

from rlqual.redaction.redactor import is_secret, match_command, redact, redact_command, redact_settings, without_secrets
from rlqual.redaction.seals import Match, match_seal, seal

__all__ = [
    "Match",
    "is_secret",
    "match_command",
    "match_seal",
    "redact",
    "redact_command",
    "redact_settings",
    "seal",
    "without_secrets",
]
