"""Finishes a run whose replay did not fit where it ran, and signs it anew."""

from collections.abc import Sequence
from pathlib import Path

from rlqual.adapters.script.replay import Interpreter, run_replay
from rlqual.errors import InputError
from rlqual.evidence import read_run
from rlqual.evidence.codec import write_record
from rlqual.evidence.layout import REPLAY, RunFolder
from rlqual.gates.result import Judgement
from rlqual.pipelines import folders, stages
from rlqual.pipelines.attempts import reopen
from rlqual.pipelines.audit import audit_saved
from rlqual.pipelines.stages import Progress
from rlqual.receipts import SigningKey, verify
from rlqual.reference.registry import Registry


def finish_replay(
    folder: RunFolder,
    python: str,
    model: Path | None,
    reference: Registry,
    key: SigningKey,
    signers: Sequence[Path],
    progress: Progress,
) -> Judgement:
    """The earlier receipt moves under attempts/. A run that waits for no replay stays as it is."""
    judgement = audit_saved(folder, reference=reference)
    if blocking := next((one for one in judgement.breakages if one.kind in ("damage", "still running")), None):
        raise InputError(f"{folder.path}: cannot be finished. {blocking.text}.")
    earlier = verify(folder.path, [key, *signers])
    if not earlier.intact:  # our signature would vouch for it
        raise InputError(
            f"{folder.path}: its receipt does not vouch for it: {earlier.problems[0].rstrip('.')}. If another key "
            "signed it, name its public key with --signed-by."
        )
    run = read_run(folder.path)
    used = next((arm.plan.reference for arm in run.arms if arm.plan.reference), None)
    own = reference.for_a_run_with(used)
    if used and not own.file:
        raise InputError(f"{folder.path}: {own.remedy}.")
    waiting = [
        (arm.name, phase.name)
        for arm in run.arms
        for phase in arm.phases
        if phase.order and not (phase.replay or phase.order.own_model)
    ]
    if not waiting:
        progress("no replay is waiting, so the run stays as it is")
        return judgement
    for arm, phase in waiting:
        if not folder.snapshots(arm, phase).is_dir():
            raise InputError(
                f"{folder.snapshots(arm, phase)}: the snapshots are gone. Copy them along, or check again."
            )
    reopen(folder)
    try:
        for arm, phase in waiting:
            progress(f"{arm} {phase}: replaying")
            places = folder.phase(arm, phase).absolute(), folder.snapshots(arm, phase).absolute()
            with folders.exclusively(folder, arm):
                outcome = run_replay(*places, Interpreter(python), own.source, model=model and model.absolute())
                write_record(folder.phase(arm, phase) / REPLAY / "outcome.json", outcome)
    finally:  # it is never left without a receipt
        judgement = stages.audit(folder, reference)
        stages.sign(folder, judgement, key, earlier.predicate)
    return judgement
