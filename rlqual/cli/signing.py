"""The key that a command signs with."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from rlqual.text import printable

if TYPE_CHECKING:
    from rlqual.receipts import SigningKey


def announced_key(file: Path | None) -> "SigningKey":
    """Says where it is, if it had to be made."""
    from rlqual.receipts import signing_key

    key = signing_key(file)
    if key.created:
        print(printable(f"Made a signing key: {key.path}. Verify with {key.public_path}."), file=sys.stderr)
    return key
