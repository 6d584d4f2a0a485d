"""Qualifies someone else's training command: the same phases, gates and receipt as a recipe gets."""

import math
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlqual.adapters.script.command import check_command
from rlqual.adapters.script.launch import run_command
from rlqual.adapters.script.replay import Interpreter, run_replay
from rlqual.capture import COST
from rlqual.capture.session import Options, Session
from rlqual.evidence.codec import write_record
from rlqual.evidence.layout import RunFolder
from rlqual.evidence.records import Outcome, Plan, RunHeader, Waivers
from rlqual.gates.result import Judgement
from rlqual.guard.stalls import STALL_SECONDS
from rlqual.packets import load_packet, locate_packet
from rlqual.pipelines import folders
from rlqual.pipelines.attempts import attempt_phase, replay_after
from rlqual.pipelines.pins import journal_of
from rlqual.pipelines.qualify import Ended, conduct
from rlqual.pipelines.script_pins import ARM, write_pins
from rlqual.pipelines.stages import Progress, silent
from rlqual.receipts import SigningKey
from rlqual.recipe.schema import gate_problems
from rlqual.redaction import redact_command
from rlqual.reference.registry import BUILT_IN, Registry


@dataclass(frozen=True)
class Check:
    command: Sequence[str]
    options: Options = field(default_factory=Options)
    require: Sequence[str] = ()
    timeout: float | None = None  # seconds, for each phase
    waivers: Waivers = field(default_factory=Waivers)
    stall_seconds: float = STALL_SECONDS
    reference: Registry | None = None  # the user's own formulas

    def problems(self) -> Iterator[tuple[str, str]]:
        """Each as the key or flag, and what to say after its name."""
        yield from gate_problems(self.require, self.waivers.allow_unmeasured, self.waivers.accept)
        if "convergence" in self.require:
            yield "require", "names `convergence`, which a check is too short to measure. Use `rlqual run`."
        updates, split_after = self.options.updates, self.options.split_after
        if updates and split_after and split_after >= updates:
            yield "split_after", f"must be less than the {updates} updates, as an update must follow the restart."
        limits = {
            "timeout": self.timeout,
            "stall_seconds": self.stall_seconds,
            "join_seconds": self.options.join_seconds,
        }
        for key, seconds in limits.items():
            if seconds is not None and not 0 < seconds < math.inf:
                yield key, "must be a number of seconds above 0."


def heldout_prompts(packet: str | None, base: Path) -> list[dict[str, Any]]:
    rows = load_packet(locate_packet(packet, base)).heldout if packet is not None else []
    return [{**row.fields, "prompt": row.prompt} for row in rows]


def check(
    wanted: Check, out: Path | None, *, key: SigningKey, progress: Progress = silent, ended: Ended = silent
) -> tuple[RunFolder, Judgement]:
    check_command(wanted.command)
    scripts = (Path(word).stem for word in wanted.command if word.endswith(".py") and os.path.isfile(word))  # noqa: PTH113
    folder = prepare_check(wanted, out, next(scripts, ARM))
    launches = "once" if wanted.waivers.quick else "3 times, or 4 if its launches do not repeat"
    progress(f"{COST}the command is launched {launches}. Updates, disk and memory follow before the first update.")

    def run_phase(arm: str, phase: str, tell: Progress) -> Outcome:
        return attempt_phase(folder, arm, phase, lambda replays: launch_phase(wanted, folder, phase, tell, replays))

    return folder, conduct(folder, run_phase, key, progress, ended, wanted.reference or BUILT_IN)


def prepare_check(wanted: Check, out: Path | None, name: str) -> RunFolder:
    folder = folders.create(out, RunHeader(name, [ARM], folders.now(), command=redact_command(wanted.command)))
    reference = wanted.reference.file if wanted.reference else None
    write_record(folder.plan(ARM), Plan(require=list(wanted.require), waivers=wanted.waivers, reference=reference))
    return folder


def launch_phase(wanted: Check, folder: RunFolder, phase: str, progress: Progress, replays: bool) -> Outcome:
    """Runs the command once, in the current directory."""
    folder = RunFolder(folder.path.absolute())
    scratch = Path(tempfile.mkdtemp(prefix=f"{phase}-", dir=folders.driver_home(folder)))
    places = str(folder.plan(ARM).parent), str(folder.checkpoints(ARM)), str(scratch)
    guarded = str(folder.path), str(journal_of(folder, ARM).folder)
    reference, snapshots = (wanted.reference or BUILT_IN).source, folder.snapshots(ARM, phase)
    session = Session(phase, *places, os.uname().nodename, os.getpid(), wanted.options, *guarded, reference)
    session = replace(session, quick=wanted.waivers.quick, launched=time.time())
    session = replace(session, snapshots=str(snapshots) if replays else None)
    try:
        outcome = run_command(wanted.command, session, wanted.timeout, wanted.stall_seconds, progress)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    progress("hashing what the script read")
    write_pins(folder, wanted.command)

    def replay() -> Outcome:
        progress("replaying on the stock model, in a clean process")
        interpreter = Interpreter.of_the_job(session.folder(), snapshots)
        return run_replay(session.folder(), snapshots, interpreter, reference, wanted.stall_seconds)

    replay_after(folder, ARM, phase, outcome, replay)
    return outcome
