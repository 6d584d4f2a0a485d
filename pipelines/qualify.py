"""A whole qualification: every stage in order, and a receipt however it ends."""

import logging
from collections.abc import Callable
from pathlib import Path

from rlqual.errors import OWN_BUG, RlqualError
from rlqual.evidence.layout import RunFolder
from rlqual.evidence.records import PHASES, Outcome
from rlqual.gates.result import Breakage, Judgement
from rlqual.pipelines import folders, stages
from rlqual.pipelines.attempts import broken_by, save_outcome, saved_outcome, stop_if_disk_full
from rlqual.pipelines.interrupts import Interrupts
from rlqual.pipelines.stages import Progress, silent
from rlqual.receipts import SigningKey
from rlqual.recipe.schema import Recipe
from rlqual.redaction import redact
from rlqual.reference.registry import BUILT_IN, Registry
from rlqual.workers import Launcher

Ended = Callable[[str, str, Outcome], None]  # hears of each phase's end, with its arm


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
    ended: Ended = silent,
) -> tuple[RunFolder, Judgement]:
    """Qualifies a recipe on a launcher that has been entered."""
    folder = stages.prepare(recipe, out, progress)

    def run_phase(arm: str, phase: str, tell: Progress) -> Outcome:
        return stages.run_phase(folder, arm, phase, launcher, parts=parts, progress=tell)

    return folder, conduct(folder, run_phase, key, progress, ended)


def conduct(
    folder: RunFolder,
    run_phase: Callable[[str, str, Progress], Outcome],
    key: SigningKey,
    progress: Progress = silent,
    ended: Ended = silent,
    reference: Registry = BUILT_IN,
) -> Judgement:
    """Takes a prepared folder, a recipe's or a script's, through `run_phase(arm, phase, progress)` to its receipt."""
    schedule = [(arm, phase) for arm in folders.read_header(folder).arms for phase in PHASES]

    def take(arm: str, phase: str) -> None:
        progress(f"{arm} {phase}: starting")
        outcome = run_phase(arm, phase, lambda text: progress(f"{arm} {phase}: {text}"))
        ended(arm, phase, outcome)
        stop_if_disk_full(outcome)

    stop = None
    with Interrupts() as interrupts:
        try:
            for arm, phase in schedule:
                take(arm, phase)
            interrupts.hold()
        except (Exception, KeyboardInterrupt) as error:
            interrupts.hold()
            if not isinstance(error, RlqualError | OSError | KeyboardInterrupt):
                logging.getLogger(__name__).exception("The run in %s stopped.", folder.path)
            stop = broken_by(error)
        folders.release_reserve(folder)
        try:
            if stop:
                _close_remaining(folder, schedule, stop)
            progress("judging the evidence")
            judgement = _judge(folder, reference)
            progress("signing the receipt")
            stages.sign(folder, judgement, key)
        except OSError as error:
            raise RlqualError(f"{folder.path}: no receipt could be written: {error.strerror}.") from error
    if interrupts.received or (stop and stop.kind == "interrupt"):
        raise Interrupted(folder, judgement)
    return judgement


def _judge(folder: RunFolder, reference: Registry) -> Judgement:
    try:
        return stages.audit(folder, reference)
    except Exception as error:  # the evidence is still worth signing, and can be audited again
        logging.getLogger(__name__).exception("The gates could not be evaluated on %s.", folder.path)
        crash = Breakage(redact(f"The gates could not be evaluated: {error!r}. {OWN_BUG}"), "own bug")
        return Judgement([], [], [crash], [])


def _close_remaining(folder: RunFolder, schedule: list[tuple[str, str]], stop: Outcome) -> None:
    """One phase carries the reason for stopping, and those after it are skipped."""
    outcomes = {slot: saved_outcome(folder, *slot) for slot in schedule}
    told = stop.kind != "error" and any(outcome and outcome.kind == stop.kind for outcome in outcomes.values())
    for (arm, phase), outcome in outcomes.items():
        if outcome is None:
            save_outcome(folder, arm, phase, Outcome("skipped", f"the run stopped: {stop.reason}") if told else stop)
            told = True
