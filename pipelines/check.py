"""Qualifies someone else's training command: the same phases, gates and receipt as a recipe gets."""

import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rlqual.adapters.script.command import check_command, named_files
from rlqual.adapters.script.running import run_command
from rlqual.evidence.codec import write_record
from rlqual.evidence.layout import RunFolder
from rlqual.evidence.records import Outcome, Plan, RunHeader
from rlqual.gates.result import Judgement
from rlqual.pipelines import folders
from rlqual.pipelines.attempts import attempt_phase
from rlqual.pipelines.check_pins import ARM, Pinning
from rlqual.pipelines.qualify import conduct
from rlqual.pipelines.stages import Progress, silent
from rlqual.receipts import SigningKey
from rlqual.recorder.session import Options, Session
from rlqual.workers.redaction import redact_command


@dataclass(frozen=True)
class Check:
    command: Sequence[str]
    options: Options = field(default_factory=Options)
    require: Sequence[str] = ()
    timeout: float | None = None  # seconds, for each phase


def check(
    wanted: Check,
    out: Path | None,
    *,
    key: SigningKey,
    progress: Progress = silent,
    ended: Callable[[str, str, Outcome], None] = lambda arm, phase, outcome: None,
) -> tuple[RunFolder, Judgement]:
    check_command(wanted.command)
    files = list(named_files(wanted.command))
    name = next((file.stem for file in files if file.suffix == ".py"), ARM)
    pinning = Pinning(files)
    folder = folders.create(out, RunHeader(name, [ARM], folders.now(), command=redact_command(wanted.command)))
    write_record(folder.plan(ARM), Plan(require=list(wanted.require)))

    def launch(phase: str) -> Outcome:
        absolute = RunFolder(folder.path.absolute())
        scratch = Path(tempfile.mkdtemp(prefix=f"{phase}-", dir=folders.notes(absolute)))
        evidence, checkpoints = absolute.plan(ARM).parent, absolute.checkpoints(ARM)
        session = Session(
            phase, str(evidence), str(checkpoints), str(scratch), socket.gethostname(), os.getpid(), wanted.options
        )
        try:
            return run_command(wanted.command, session, wanted.timeout, lambda text: progress(f"{ARM} {phase}: {text}"))
        finally:
            pinning.note_phase(folder, scratch)
            shutil.rmtree(scratch, ignore_errors=True)

    def run_phase(arm: str, phase: str) -> Outcome:
        progress(f"{arm} {phase}: starting")
        outcome = attempt_phase(folder, arm, phase, lambda: launch(phase))
        ended(arm, phase, outcome)
        return outcome

    return folder, conduct(folder, run_phase, key, progress)
