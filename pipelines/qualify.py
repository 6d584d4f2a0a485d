"""A whole qualification: every stage in order, and a receipt however it ends."""

import logging
from collections.abc import Callable
from pathlib import Path

from rlqual.errors import OWN_BUG, RlqualError
from rlqual.evidence.codec import read_record
from rlqual.evidence.layout import RunFolder
from rlqual.evidence.records import PHASES, Outcome, RunHeader
from rlqual.gates.result import Judgement
from rlqual.pipelines import driver_notes, stages
from rlqual.pipelines.attempts import interruption, save_outcome, saved_outcome
from rlqual.pipelines.interrupts import Interrupts
from rlqual.pipelines.stages import Progress, silent
from rlqual.receipts import SigningKey
from rlqual.recipe.schema import Recipe
from rlqual.redaction import redact
from rlqual.workers import Launcher
from rlqual.workers.worker import DISK_FULL, explain


class Interrupted(KeyboardInterrupt):
    """The run was asked to stop. It has been judged and signed as far as it got."""

    def __init__(self, folder: RunFolder, judgement: Judgement) -> None:
        super().__init__(folder, judgement)
        self.folder, self.judgement = folder, judgement


def qualify(
    recipe: Recipe,
    out: Path | None,
    *,
    launcher: Launcher,
    key: SigningKey,
    parts: str | None = None,
    progress: Progress = silent,
    ended: Callable[[str, str, Outcome], None] = lambda arm, phase, outcome: None,
) -> tuple[RunFolder, Judgement]:
    """Qualifies a recipe on a launcher that has been entered. `ended` hears of each phase's end."""
    folder = stages.prepare(recipe, out, progress)

    def run_phase(arm: str, phase: str) -> Outcome:
        progress(f"{arm} {phase}: starting")
        outcome = stages.run_phase(
            folder, arm, phase, launcher, parts=parts, progress=lambda text: progress(f"{arm} {phase}: {text}")
        )
        ended(arm, phase, outcome)
        return outcome

    return folder, conduct(folder, run_phase, key, progress)


def conduct(
    folder: RunFolder, run_phase: Callable[[str, str], Outcome], key: SigningKey, progress: Progress = silent
) -> Judgement:
    """Takes a prepared folder, a recipe's or a script's, through `run_phase(arm, phase)` to its receipt."""
    schedule = [(arm, phase) for arm in read_record(folder.header, RunHeader).arms for phase in PHASES]
    stopped, interrupted = "", False
    with Interrupts() as interrupts:
        try:
            for arm, phase in schedule:
                if DISK_FULL in run_phase(arm, phase).reason:
                    stopped = f"{DISK_FULL}."
                    break
            interrupts.hold()
        except KeyboardInterrupt as interrupt:
            interrupts.hold()
            stopped, interrupted = interruption(interrupt), True
        except Exception as error:
            interrupts.hold()
            if not isinstance(error, RlqualError | OSError):
                logging.getLogger(__name__).exception("The run in %s stopped.", folder.path)
            stopped = explain(error)
        driver_notes.release_reserve(folder)
        try:
            if stopped:
                _close_remaining(folder, schedule, stopped)
            progress("judging the evidence")
            judgement = _judge(folder)
            progress("signing the receipt")
            stages.sign(folder, judgement, key)
        except OSError as error:
            raise RlqualError(f"{folder.path}: no receipt could be written: {error.strerror}.") from error
    if interrupted or interrupts.received:
        raise Interrupted(folder, judgement)
    return judgement


def _judge(folder: RunFolder) -> Judgement:
    try:
        return stages.audit(folder)
    except Exception as error:  # the evidence is still worth signing, and can be audited again
        logging.getLogger(__name__).exception("The gates could not be evaluated on %s.", folder.path)
        return Judgement([], [], [redact(f"The gates could not be evaluated: {error!r}. {OWN_BUG}")], [])


def _close_remaining(folder: RunFolder, schedule: list[tuple[str, str]], reason: str) -> None:
    """One phase carries the reason for stopping, and those after it are skipped."""
    outcomes = {slot: saved_outcome(folder, *slot) for slot in schedule}
    told = any(outcome and reason.rstrip(".") in outcome.reason for outcome in outcomes.values())
    for (arm, phase), outcome in outcomes.items():
        if outcome is None:
            closing = Outcome("skipped", f"the run stopped: {reason}") if told else Outcome("broken", reason)
            save_outcome(folder, arm, phase, closing)
            told = True
