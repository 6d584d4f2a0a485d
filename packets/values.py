"""Values from any file format, as plain JSON data within stated limits."""

import datetime
import decimal
import json
import math
from typing import Any

MAX_DEPTH = 32
MAX_ROW_CHARACTERS = 8_000_000
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels. Flatten the row"
TOO_LARGE = f"longer than the limit of {MAX_ROW_CHARACTERS:,} characters for one row"

to_json = json.JSONEncoder(ensure_ascii=False, sort_keys=True).encode


class BadRow(Exception):
    """What is wrong with a row. Whoever knows its file and line turns this into an InputError."""


class DoubtfulRow(BadRow):
    """A row that may not be what it seems. It is named and left out, and the other rows are frozen."""


def plain(value: Any, depth: int = 0) -> Any:
    """A copy with Unix line ends, and None for NaN, which tables use for a gap."""
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float | decimal.Decimal):
        if math.isinf(value):
            return str(value)
        if math.isnan(value):
            return None
        return int(value) if str(value).lstrip("-").isdigit() else float(value)
    if depth >= MAX_DEPTH:
        raise BadRow(TOO_DEEP)
    if isinstance(value, dict):
        return {str(key): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    raise BadRow(f"holds a value of type {type(value).__name__}; a packet holds text and numbers. Drop that column")
