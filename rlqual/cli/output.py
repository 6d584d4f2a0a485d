"""Exit statuses and output, shared by the commands."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from rlqual.files import strict_json
from rlqual.receipts import SigningKey, signing_key
from rlqual.text import printable

EXIT_REJECTED = 1
EXIT_BAD_INPUT = 2
EXIT_INCONCLUSIVE = 3

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(strict_json(document), indent=2, allow_nan=False))


def announced_key(file: Path | None) -> SigningKey:
    """Says where it is, if it had to be made."""
    key = signing_key(file)
    if key.created:
        print(printable(f"Made a signing key: {key.path}. Verify with {key.public_path}."), file=sys.stderr)
    return key
