"""resume-recovery from two runs' files. Most engines do not repeat themselves, so a difference needs a control."""

from collections.abc import Iterator
from dataclasses import dataclass

from rlqual.evidence.checkpoints import CheckpointSummary
from rlqual.evidence.views import ArmEvidence, PhaseEvidence
from rlqual.gates.case import Case, Failed, Place, Unmeasured
from rlqual.gates.partial.parting import Parting, batch_parting, checkpoint_parting, shared_tensors, step_parting

_ADVICE = {
    "prompts": "Save the data source's position with the checkpoint, and load both from the same folder.",
    "optimizer": "Save the optimizer's state, and load it with the weights.",
    "schedule": "Save the scheduler's state, and keep the schedule's length as it was.",
}
_OTHER_ADVICE = "Check that the weights, the optimizer and every seed are restored, and reach the sampler."


@dataclass(frozen=True)
class _Compared:
    update: int
    what: str  # samples, batches, norms or checkpoints
    parting: Parting | None
    label: str


def resume_recovery(case: Case) -> None:
    arm = case.arm
    if not arm.resume.finished:
        raise case.unrecorded("resume-recovery")
    compared, restart = list(_comparisons(case, arm)), _restart(arm)
    after = [item for item in compared if restart is None or item.update >= restart]
    case.measured.update(resumed_at=restart, compared=sorted({item.what for item in after}))
    case.measured["updates_compared"] = len({item.update for item in after})
    if parted := [item for item in compared if item.parting]:
        raise _explain(case, compared, parted, restart)
    if not after or (restart is None and after[-1].update < _last_update(case, arm)):
        raise Unmeasured(
            "the two runs share nothing that is known to follow the restart. Let both save the same updates to the "
            "end, or name the first rollout after the restart with --resumed-at"
        )
    case.held_in_part("the runs agree, but the files do not show what the new processes loaded, or that they are new")
    pairs = [pair for pair in _paired_checkpoints(arm) if restart is None or _update_of(pair[0]) >= restart]
    if not any(one.of_role("second") and other.of_role("second") for one, other in pairs):
        case.could_not_look("the runs share no checkpoint with Adam's state from after the restart")
    if "samples" not in case.measured["compared"]:
        case.could_not_look("the runs share no rollout from after the restart, to show the order of prompts")


def _explain(case: Case, compared: list[_Compared], parted: list[_Compared], restart: int | None) -> Exception:
    arm, declared, first = case.arm, case.declared, parted[0]
    alike = compared[: compared.index(first)]
    before_restart = restart is not None and first.update < restart
    # Two equal updates show that the stack repeats itself, its training included.
    repeats = len({item.update for item in alike if item.update < first.update}) > 1
    repeats |= any(item.what == "checkpoints" for item in alike)
    exact = (repeats if "deterministic" in declared.assumed else declared.deterministic) and not before_restart
    unlike_from_start = {i.parting.topic for i in parted if i.parting and _precedes(i, restart, compared, arm)}
    for item in parted:
        if item.parting and item.parting.topic not in unlike_from_start and (exact or item.parting.certain):
            cause = f"the resumed run parts from the continuous one: {item.parting.detail}"
            advice = _ADVICE.get(item.parting.topic, _OTHER_ADVICE)
            return Failed(Place("resume", item.update, item.label), cause, advice, item.parting.topic)
    detail = first.parting.detail if first.parting else ""
    if _precedes(first, restart, compared, arm):
        return Unmeasured(
            "the runs differ before the restart, so the stack is nondeterministic or they are set up unlike: in "
            f"{first.label} of the resumed run {detail}. Turn on the engine's and the trainer's deterministic modes"
        )
    return Unmeasured(
        f"in {first.label} of the resumed run {detail}, which a lost state or a nondeterministic engine may cause. "
        "If this stack repeats itself bit for bit, pass --deterministic, which makes this a failure"
    )


def _precedes(item: _Compared, restart: int | None, compared: list[_Compared], arm: ArmEvidence) -> bool:
    """A run's very first update lies before its restart, wherever that is."""
    if restart is not None:
        return item.update < restart
    return (
        len({other.update for other in compared}) > 1 and item.update == _first_update(arm.resume) and item.update <= 1
    )


def _comparisons(case: Case, arm: ArmEvidence) -> Iterator[_Compared]:
    one, other = case.continuous, case.restarted
    steps, other_steps = ({step.index: step for step in timeline.steps} for timeline in (one, other))
    checkpoints = {_update_of(pair[0]): pair for pair in _paired_checkpoints(arm)}
    same_samples: bool | None = None  # in every rollout so far
    for update in sorted({batch.index for batch in other.batches} | other_steps.keys() | checkpoints.keys()):
        batch, other_batch = one.batch(update), other.batch(update)
        if batch and other_batch:
            parting = batch_parting(batch, other_batch, one)
            same = parting is None or parting.topic == "sampler's log-probabilities"
            same_samples = same and same_samples is not False
            yield _Compared(update, "samples", parting, f"rollout {update}")
        if (step := steps.get(update)) and (twin := other_steps.get(update)):
            norms = {t.name for t in step.shares[0].tensors} & {t.name for t in twin.shares[0].tensors}
            if norms or (step.rows and twin.rows):
                parting = step_parting(step, twin, bool(batch and other_batch and same_samples))
                yield _Compared(update, "norms" if norms else "batches", parting, f"update {update}")
        if update in checkpoints:
            parting = checkpoint_parting(*checkpoints[update], bool(same_samples))
            yield _Compared(update, "checkpoints", parting, f"checkpoint {checkpoints[update][1].name}")


def _paired_checkpoints(arm: ArmEvidence) -> list[tuple[CheckpointSummary, CheckpointSummary]]:
    ours, theirs = arm.continuous.checkpoints, arm.resume.checkpoints
    pairs = [(a, b) for a in ours for b in theirs if a.after_update is not None and a.after_update == b.after_update]
    if len(ours) == len(theirs) == 1 and None in (ours[0].after_update, theirs[0].after_update):
        pairs = [(ours[0], theirs[0])]
    elif not pairs:  # folders without numbers are told by Adam's count
        unnumbered = [(a, b) for a in ours for b in theirs if a.after_update is b.after_update is None]
        pairs = [(a, b) for a, b in unnumbered if a.steps and a.steps == b.steps]
    return [pair for pair in pairs if shared_tensors(*pair)]


def _update_of(checkpoint: CheckpointSummary) -> int:
    if checkpoint.after_update is not None:
        return checkpoint.after_update
    return int(max(checkpoint.steps.values(), default=0))


def _restart(arm: ArmEvidence) -> int | None:
    if arm.declared and arm.declared.resumed_at is not None:
        return arm.declared.resumed_at
    ours, theirs = _first_update(arm.continuous), _first_update(arm.resume)
    return theirs if ours is not None and theirs is not None and theirs > ours else None


def _first_update(phase: PhaseEvidence) -> int | None:
    return min((index for worker in phase.workers for index in (*worker.rollouts, *worker.updates)), default=None)


def _last_update(case: Case, arm: ArmEvidence) -> int:
    """Of the continuous run, in a kind of file that the resumed one saves too."""
    ours, theirs = case.continuous, case.restarted
    kinds = [
        ([batch.index for batch in ours.batches], theirs.batches),
        ([step.index for step in ours.steps], theirs.steps),
        (
            [_update_of(checkpoint) for checkpoint in arm.continuous.checkpoints],
            arm.resume.checkpoints,
        ),
    ]
    return max((update for updates, shared in kinds if shared for update in updates), default=0)
