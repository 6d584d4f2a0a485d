"""Why a checked script stopped, in words for its user."""

import sys
import traceback
from pathlib import Path
from typing import Literal

from rlqual.errors import OWN_BUG, RlqualError, is_own_error

UNOBSERVED = (
    "It must train with TRL's GRPOTrainer or RLOOTrainer, or call rlqual.recorder.start (see docs/recorder.md)."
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
    text = redact(str(error)).strip()[:1000]
    if is_own_error(error):
        return f"rlqual's hooks raised {type(error).__name__}: {text}. {OWN_BUG}", "own bug"
    return f"the script raised {type(error).__name__}{where}: {text}", "error"
