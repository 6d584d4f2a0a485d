"""Exit statuses and JSON output, shared by the commands."""

import json
import math
from typing import Annotated, Any

import typer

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
