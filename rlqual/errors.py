"""Errors whose message is written for the user, and is shown without a traceback; and whose error another is."""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

OWN_BUG = "This is a bug in rlqual, and says nothing about your job. Please report it."


class RlqualError(Exception):
    """Something went wrong that the message explains in full."""


class InputError(RlqualError):
    """A file, flag or value cannot be used. The message names it, and the fix."""


class RecorderError(RlqualError):
    """A call to the recorder came out of order, or with arguments that do not fit."""


class Unmeasured(Exception):
    """Says why a check could not look, and what would let it. `needs` names the keyword, key or flag at its root."""

    def __init__(self, reason: str, needs: str = "") -> None:
        super().__init__(reason)
        self.reason, self.needs = reason, needs


def theirs(function: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> Result:
    """Calls the user's code or their framework's, as their job would. What it raises is not rlqual's error."""
    return function(*arguments, **keywords)


def is_own_error(error: BaseException) -> bool:
    """Whether rlqual was at work of its own when this was raised, be it deep in a library or in the user's model."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    ours = [frame for frame in frames if str(frame.f_globals.get("__name__")).startswith("rlqual.")]
    return bool(ours) and ours[-1].f_code is not theirs.__code__
