"""Tells whose code an error came from, and why a checked script stopped, in words for its user."""

import functools
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from rlqual.errors import OWN_BUG, RecorderError, RlqualError, is_own_error, theirs

UNOBSERVED = (
    "It must train with verl or TRL's GRPOTrainer or RLOOTrainer, or call rlqual.recorder.start (see docs/recorder.md)."
)


def explain(error: BaseException) -> tuple[str, Literal["error", "own bug"]]:
    """The error, at the last line of the user's own code that led to it, and its kind."""
    from rlqual.redaction import redact

    frames = traceback.extract_tb(error.__traceback__)
    libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<")
    own = [frame for frame in frames if not frame.filename.startswith(libraries) and "-packages" not in frame.filename]
    where = "".join(f" in {Path(frame.filename).name}, line {frame.lineno}" for frame in own[-1:])
    if isinstance(error, RlqualError):
        return f"the check stopped{where}: {error}", "error"
    text = redact(str(getattr(error, "cause", None) or error)).strip()  # Ray's holds a whole traceback
    text = re.sub(r"\x1b\[\d*m", "", text)[:1000]
    if is_own_error(error):
        return f"rlqual's hooks raised {type(error).__name__}: {text}. {OWN_BUG}", "own bug"
    return f"the script raised {type(error).__name__}{where}: {text}", "error"


@contextmanager
def reporting_errors() -> Iterator[None]:
    """An error ends the process. It is not raised further, as the script's own handlers may save or upload."""
    from rlqual.capture.session import give_up

    try:
        yield
    except RecorderError as error:
        give_up(str(error))
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        give_up(*explain(error))


def wrap_methods(owner: Any, wrappers: Mapping[str, Any]) -> None:
    """On the instance, where a subclass's overrides are seen too. Each wrapper gets the method first."""
    for name, wrapper in wrappers.items():
        if (method := getattr(owner, name, None)) is not None:
            observed = functools.partial(wrapper, functools.partial(theirs, method))
            setattr(owner, name, functools.wraps(method)(observed))
