"""Exit statuses and output, shared by the commands."""

import json
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rlqual.text import printable

if TYPE_CHECKING:
    from rlqual.receipts import SigningKey

EXIT_REJECTED = 1
EXIT_BAD_INPUT = 2
EXIT_INCONCLUSIVE = 3

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(_strict(document), indent=2, allow_nan=False))


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are printed as text."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return value


def announced_key(file: Path | None) -> "SigningKey":
    """Says where it is, if it had to be made."""
    from rlqual.receipts import signing_key

    key = signing_key(file)
    if key.created:
        print(printable(f"Made a signing key: {key.path}. Verify with {key.public_path}."), file=sys.stderr)
    return key
