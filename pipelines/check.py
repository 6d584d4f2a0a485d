"""Qualifies someone else's training command: the same phases, gates and receipt as a recipe gets."""

import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlqual.adapters.script.command import check_command, named_files
from rlqual.adapters.script.running import run_command
from rlqual.evidence.codec import write_record
from rlqual.evidence.layout import RunFolder
from rlqual.evidence.records import Outcome, Plan, RunHeader, Waivers
from rlqual.gates.result import Judgement
from rlqual.packets import load_packet, locate_packet
from rlqual.pipelines import driver_notes, folders
from rlqual.pipelines.attempts import attempt_phase
from rlqual.pipelines.check_pins import ARM, Pinning
from rlqual.pipelines.qualify import conduct
from rlqual.pipelines.stages import Progress, silent
from rlqual.receipts import SigningKey
from rlqual.recorder.session import Options, Session
from rlqual.redaction import redact_command


@dataclass(frozen=True)
class Check:
    command: Sequence[str]
    options: Options = field(default_factory=Options)
    require: Sequence[str] = ()
    timeout: float | None = None  # seconds, for each phase
    waivers: Waivers = field(default_factory=Waivers)


def heldout_prompts(packet: str | None, base: Path) -> list[dict[str, Any]]:
    rows = load_packet(locate_packet(packet, base)).heldout if packet is not None else []
    return [{**row.fields, "prompt": row.prompt} for row in rows]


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
    pinning = Pinning(files)
    folder = prepare_check(wanted, out, next((file.stem for file in files if file.suffix == ".py"), ARM))

    def run_phase(arm: str, phase: str) -> Outcome:
        def tell(text: str) -> None:
            progress(f"{arm} {phase}: {text}")

        tell("starting")
        outcome = attempt_phase(folder, arm, phase, lambda: launch_phase(wanted, pinning, folder, phase, tell))
        ended(arm, phase, outcome)
        return outcome

    return folder, conduct(folder, run_phase, key, progress)


def prepare_check(wanted: Check, out: Path | None, name: str) -> RunFolder:
    folder = folders.create(out, RunHeader(name, [ARM], folders.now(), command=redact_command(wanted.command)))
    write_record(folder.plan(ARM), Plan(require=list(wanted.require), waivers=wanted.waivers))
    return folder


def launch_phase(wanted: Check, pinning: Pinning, folder: RunFolder, phase: str, progress: Progress) -> Outcome:
    """Runs the command once, in the current directory."""
    folder = RunFolder(folder.path.absolute())
    scratch = Path(tempfile.mkdtemp(prefix=f"{phase}-", dir=driver_notes.home(folder)))
    places = str(folder.plan(ARM).parent), str(folder.checkpoints(ARM)), str(scratch)
    session = Session(phase, *places, socket.gethostname(), os.getpid(), wanted.options)
    try:
        return run_command(wanted.command, session, wanted.timeout, progress)
    finally:
        pinning.note_phase(folder, scratch)
        shutil.rmtree(scratch, ignore_errors=True)
