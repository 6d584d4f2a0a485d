"""A replay as a process of its own."""

import os
import sys
import traceback
from pathlib import Path

from rlqual.errors import RlqualError
from rlqual.evidence.codec import write_record
from rlqual.evidence.layout import REPLAY
from rlqual.evidence.records import Outcome
from rlqual.redaction import redact
from rlqual.reference.registry import adopt
from rlqual.watchdog import on_death


def main(phase: str, snapshots: str, model: str | None, reference: list[str] | None, driver: int) -> None:
    on_death(driver, lambda: os._exit(1))
    try:
        from rlqual.replay.phase import replay_phase

        if reference:
            adopt(Path(reference[0]), reference[1])
        replay_phase(Path(phase), Path(snapshots), model_folder=Path(model) if model else None)
    except Exception as error:
        traceback.print_exc()
        write_record(Path(phase, REPLAY, "outcome.json"), Outcome("broken", reason_of(error)))
        sys.exit(1)


def reason_of(error: Exception) -> str:
    text = redact(" ".join(str(error).split()))[:600]
    return text if isinstance(error, RlqualError) else f"{type(error).__name__}: {text}"
