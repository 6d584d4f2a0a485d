"""Numbers and foreign text, short enough to read."""

import math
import re
from collections.abc import Iterable
from typing import Any

from rlqual.text import printable

LONGEST_TEXT = 2000
LONGEST_LIST = 12


def line(text: object, limit: int = LONGEST_TEXT) -> str:
    """One printable line, so that quoted text cannot pose as a line of the report."""
    whole = str(text)
    flat = printable(" ".join(whole[: 4 * limit].split()))
    return flat if len(flat) <= limit and len(whole) <= 4 * limit else flat[: limit - 3] + "..."


def number(value: Any, digits: int = 3) -> str:
    if value is None:
        return "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if not isinstance(value, float):
        return line(value, 80)
    if not math.isfinite(value) or value == 0 or 0.01 <= abs(value) < 10**digits:
        return f"{value + 0.0:.{digits}g}"
    return re.sub(r"\.?0*e\+?(-?)0*", r"e\1", f"{value:.{max(1, digits - 1)}e}")


def shown(value: Any) -> str:
    """A measured value of any shape."""
    if isinstance(value, dict):
        return listed(f"{line(key, 80)} {shown(item)}" for key, item in value.items()) or "none"
    if isinstance(value, list | tuple):
        return listed(map(shown, value)) or "none"
    if isinstance(value, str) and re.fullmatch(r"(sha256:)?[0-9a-f]{64}", value):
        return value[-64:][:12]
    return number(value)


def listed(items: Iterable[str], limit: int = LONGEST_LIST, separator: str = ", ") -> str:
    return separator.join(capped(list(items), limit))


def capped(items: list[str], limit: int) -> list[str]:
    return items if len(items) <= limit else [*items[:limit], f"and {len(items) - limit:,} more"]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
