"""Whether a phase should run, and recording how it ended. This holds for any trainer."""

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from rlqual.errors import InputError, RlqualError
from rlqual.evidence.codec import read_record, write_record
from rlqual.evidence.layout import FIRST_RESUME, REPLAY, RunFolder, WorkerFolder
from rlqual.evidence.reader import read_arm
from rlqual.evidence.records import PHASES, Outcome, Plan, ReplayOrder
from rlqual.evidence.views import PhaseEvidence
from rlqual.gates.case import Case
from rlqual.gates.chain import resume
from rlqual.gates.judgement import judge_gate
from rlqual.gates.table import CHAIN
from rlqual.pipelines import folders
from rlqual.receipts import RECEIPT, SUMS
from rlqual.redaction import redact
from rlqual.report.files import REPORTS
from rlqual.workers.worker import DISK_FULL, explain, kind_of

Launch = Callable[[bool], Outcome]  # runs a phase, and its replay if asked to

_NEARLY_FULL_BYTES = 2**20


class DiskFull(RlqualError):
    """A phase has filled the disk, so no other is tried."""


def attempt_phase(folder: RunFolder, arm: str, phase: str, run: Launch) -> Outcome:
    """Calls `run`, unless the phase has finished already or cannot tell anything. A breakage is saved, not raised.

    What an earlier attempt left is moved under attempts/, and so is a receipt for it.
    """
    with folders.exclusively(folder, arm):
        earlier = saved_outcome(folder, arm, phase)
        if earlier and earlier.status == "finished":
            return earlier
        reason = _why_skip(folder, arm, phase)
        if reason and earlier and earlier.status == "skipped":
            return earlier
        started = time.monotonic()
        reopen(folder)
        _set_aside(folder, arm, phase)
        if reason:
            return save_outcome(folder, arm, phase, Outcome("skipped", reason))
        try:
            folders.mark_unfinished(folder)
            outcome = _launch(folder, arm, phase, run)
        except Exception as error:
            outcome = broken_by(error, time.monotonic() - started)
        except KeyboardInterrupt as interrupt:
            save_outcome(folder, arm, phase, broken_by(interrupt, time.monotonic() - started))
            raise
        return save_outcome(folder, arm, phase, outcome)


def _launch(folder: RunFolder, arm: str, phase: str, run: Launch) -> Outcome:
    """A resume that equals the continuous phase bit for bit needs no replay of its own."""
    if phase != "resume":
        return run(phase == "continuous")
    outcome = run(_asks(folder, arm, resume.needs_replay_after_restart))
    if outcome.status != "finished":
        return outcome
    save_outcome(folder, arm, phase, outcome)
    if not _asks(folder, arm, resume.needs_second_resume):
        return outcome
    folder.phase(arm, phase).rename(folder.phase(arm, FIRST_RESUME))
    return run(True)


def _asks(folder: RunFolder, arm: str, question: Callable[[Case], bool]) -> bool:
    evidence = read_arm(folder, arm)
    with np.errstate(all="ignore"):
        return bool(evidence.declared and not evidence.damage and question(Case(evidence, evidence.declared)))


def replay_after(folder: RunFolder, arm: str, phase: str, ended: Outcome, replay: Callable[[], Outcome]) -> None:
    """Calls `replay` if the phase left work for a clean process. One that fails leaves its gates unmeasured."""
    record = WorkerFolder.of(folder.phase(arm, phase), 0).record("replay-order")
    order = folders.read_or_none(record, ReplayOrder)
    if order and not order.own_model and ended.kind != "full disk":
        write_record(folder.phase(arm, phase) / REPLAY / "outcome.json", replay())
    else:
        shutil.rmtree(folder.snapshots(arm, phase), ignore_errors=True)


def broken_by(error: BaseException, seconds: float = 0.0) -> Outcome:
    if isinstance(error, KeyboardInterrupt):
        return Outcome("broken", f"interrupted by {str(error) or 'Ctrl-C'}.", seconds, "interrupt")
    return Outcome("broken", explain(error), seconds, "full disk" if isinstance(error, DiskFull) else kind_of(error))


def stop_if_disk_full(outcome: Outcome) -> None:
    if outcome.kind == "full disk":
        raise DiskFull(f"{DISK_FULL}.")


def saved_outcome(folder: RunFolder, arm: str, phase: str) -> Outcome | None:
    return folders.read_or_none(folder.outcome(arm, phase), Outcome)


def save_outcome(folder: RunFolder, arm: str, phase: str, outcome: Outcome) -> Outcome:
    outcome = replace(outcome, reason=redact(outcome.reason))
    nearly_full = shutil.disk_usage(folder.path).free < _NEARLY_FULL_BYTES
    if outcome.status == "broken" and outcome.kind != "full disk" and nearly_full:
        outcome = replace(outcome, reason=f"{DISK_FULL}, and then {outcome.reason}", kind="full disk")
    if outcome.kind == "full disk" or nearly_full:
        folders.release_reserve(folder)
    write_record(folder.outcome(arm, phase), outcome)
    return outcome


def reopen(folder: RunFolder) -> None:
    """Moves the receipt of a run that broke off, and its reports, under attempts/."""
    if not (folder.path / RECEIPT).exists():
        return
    folders.mark_unfinished(folder)
    aside = folders.unused(folder.path / folders.ATTEMPTS, "receipt")
    aside.mkdir()
    for name in (RECEIPT, SUMS, folders.GATES, *REPORTS):
        with suppress(FileNotFoundError):
            (folder.path / name).rename(aside / name)


def _why_skip(folder: RunFolder, arm: str, phase: str) -> str:
    for before in PHASES[: PHASES.index(phase)]:
        outcome = saved_outcome(folder, arm, before)
        if outcome is None:
            raise InputError(f"{folder.path}: the {before} phase of `{arm}` has not ended, so {phase} cannot run.")
        if outcome.status != "finished":
            return outcome.reason if outcome.status == "skipped" else f"the {before} phase broke off"
    if phase == "resume":
        return ""
    if phase == "split" and read_record(folder.plan(arm), Plan).waivers.quick:
        return "--quick launches once"
    evidence = read_arm(folder, arm)
    for later in PHASES[PHASES.index(phase) :]:  # an earlier attempt at this phase is no reason to skip it
        setattr(evidence, later, PhaseEvidence(later))
    failed = next((gate for gate in CHAIN if judge_gate(evidence, gate).rejects), None)
    when = "before training" if phase == "continuous" else "in the continuous phase"
    return f"{failed} failed {when}" if failed else ""


def _set_aside(folder: RunFolder, arm: str, phase: str) -> None:
    for name in (phase, FIRST_RESUME):
        if folder.phase(arm, name).exists():
            folder.phase(arm, name).rename(folders.unused(folder.path / folders.ATTEMPTS / arm, name))
    shutil.rmtree(folder.snapshots(arm, phase), ignore_errors=True)
    if phase == "split" and folder.checkpoints(arm).exists():
        folder.checkpoints(arm).rename(folders.unused(folder.checkpoints(f".{folders.ATTEMPTS}"), arm))
