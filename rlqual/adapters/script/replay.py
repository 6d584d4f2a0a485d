"""The driver's side of a replay: a clean process of the job's own Python, once the job has given its devices back."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rlqual.evidence.codec import read_record
from rlqual.evidence.layout import REPLAY, WorkerFolder
from rlqual.evidence.records import Outcome, Start
from rlqual.evidence.snapshots import ModelRecord, SnapshotFolder
from rlqual.guard import stalls
from rlqual.receipts.keys import environment_without_key
from rlqual.redaction import redact
from rlqual.workers import logs
from rlqual.workers.supervisor import POLL_SECONDS, describe_exit, end_session

_STARTER = str(Path(__file__).with_name("startup") / "replay.py")
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


@dataclass(frozen=True)
class Interpreter:
    python: str = sys.executable
    import_path: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of_the_job(cls, phase_folder: Path, snapshots: Path) -> "Interpreter":
        """Only for the driver that has just run that job, as nothing is ever run from a run folder."""
        start = read_record(WorkerFolder.of(phase_folder, 0).record("start"), Start)
        model = read_record(SnapshotFolder(snapshots).model, ModelRecord)
        return cls(start.python, model.import_path, model.environment)

    def command(self, request: str) -> list[str]:
        return [self.python, _STARTER, request]


def run_replay(
    phase_folder: Path,
    snapshots: Path,
    interpreter: Interpreter,
    reference: tuple[str, str] | None,
    stall_seconds: float = stalls.STALL_SECONDS,
    model: Path | None = None,
) -> Outcome:
    folder, started = phase_folder / REPLAY, time.monotonic()
    folder.mkdir(exist_ok=True)
    (folder / "outcome.json").unlink(missing_ok=True)
    request = {"phase": phase_folder, "snapshots": snapshots, "model": model, "reference": reference}
    text = json.dumps(request | {"driver": os.getpid(), "import_path": list(interpreter.import_path)}, default=str)
    environment = {**environment_without_key(), **_OFFLINE, **interpreter.environment}
    if interpreter.import_path:  # which has it all, without a `sitecustomize` of the job's
        environment.pop("PYTHONPATH", None)
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                interpreter.command(text),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            return Outcome("broken", f"{interpreter.python} cannot be run here: {error.strerror}")
        stall = stalls.Stall(stall_seconds, lambda: stalls.written(folder))
        try:
            while process.poll() is None and not stall.is_over():
                time.sleep(POLL_SECONDS)
            stalled = process.poll() is None
        finally:
            end_session(process.pid)
            process.wait()
        printed = redact(logs.tail(log, 2**16))
    seconds = round(time.monotonic() - started, 3)
    if (folder / "done.json").exists():
        return Outcome("finished", "", seconds)
    logs.keep_output(folder, [], printed)
    reason = f"its process {describe_exit(process.returncode)}"
    if stalled:
        reason = f"it made no progress for {stall_seconds:g} s"
    elif (folder / "outcome.json").exists():
        reason = read_record(folder / "outcome.json", Outcome).reason
    return Outcome("broken", reason, seconds)
