"""Whether the user's own code, or a library, is the one that reads something."""

import sys
from types import FrameType

from rlqual.guard.places import is_installed

_GO_BETWEENS = {"os", "posixpath", "pathlib", "glob", "codecs", "gzip", "collections", "_collections_abc"}


def caller(past: str = "") -> FrameType:
    """The nearest frame that is neither the guard's nor that of a thin wrapper in the standard library."""
    frame = sys._getframe(1)
    while frame.f_back is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in (past, *_GO_BETWEENS) and not module.startswith("rlqual.guard."):
            break
        frame = frame.f_back
    return frame


def is_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return frame.f_globals.get("__name__") == "__main__" if file.startswith("<") else not is_installed(file)


def user_is_on_stack() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame):
        frame = frame.f_back
    return frame is not None
