"""resume-recovery: new processes hold what was saved, and go on as if nothing had happened.

The files that a trainer saves by itself show no processes, no restored state and no split phase: only how it went on.
"""

from dataclasses import replace

from rlqual.evidence import State
from rlqual.gates.case import Case, Failed, Place, Unmeasured
from rlqual.gates.chain.repeatability import ORDER_AND_SCHEDULE, Launches, decodes_of, may_be_idle, must_repeat
from rlqual.gates.divergence.difference import Difference, Excuse
from rlqual.gates.divergence.state import paired_checkpoints, state_differences, update_of
from rlqual.gates.needs import NONDETERMINISTIC, why_not_replayed
from rlqual.gates.phrases import some

_WEAKER = (
    "The stack does not repeat itself bit for bit, so its resume was judged by exact restoration, data order, schedule "
    "and a replay from the restored weights."
)
_ADVICE = {
    "weights": "Save every trained tensor, in the dtype that it is trained in, and load it before training.",
    "dtype": "Load the checkpoint into the dtype that was trained in.",
    "loss_scale": "Save the scaler's state, and load it with the optimizer's.",
    "optimizer": "Save the optimizer's state, and load it after the optimizer is built.",
    "reference": "Take the reference from the initial weights before loading the checkpoint, or save it too.",
    "buffer": "Register the buffer as persistent, and save the model's whole state_dict.",
    "rng": "Save every generator's state, restore it last, and do not seed again afterwards.",
    "cursor": "Save the epoch and the position in it together, and restore both as they were.",
    "prompts": "Save the data order's position and its shuffling generator, and restore both.",
    "resampling": "Save the unfinished rollout batch with the checkpoint, or checkpoint only between rollout batches.",
    "pending": "Save the samples that wait to be trained on, with their old log-probabilities.",
    "scheduler": "Save the scheduler's state, and keep the schedule's length as it was.",
    "schedule": "Save the scheduler's state, and keep the schedule's length as it was.",
    "rollouts": "Save and restore every generator that the sampler draws from.",
    "rewards": "The reward keeps state of its own; save it with the checkpoint.",
}
_OTHER_ADVICE = "Something that this stage reads is not in the checkpoint; save and restore it."


def needs_replay_after_restart(case: Case) -> bool:
    """Before the resume: whether its updates will not be comparable bit for bit."""
    declared = case.declared
    by_design = not declared.deterministic or declared.reward.random or declared.data.rows_in_any_order
    return by_design or Launches(case).proof is not None


def needs_second_resume(case: Case) -> bool:
    """Whether the resume parted from the continuous run in a way that only another launch can put down to either."""
    runs = Launches(case)
    if not runs.exact or not case.declared.deterministic:
        return False
    try:
        if not all(map(may_be_idle, _restoration(case))):
            return False
    except Unmeasured:
        return False
    if parted := _continuation(case, runs) or _ending(case, runs):
        is_by_luck = case.declared.data.drops_flat_groups and parted.stage == "prompts"
        return is_by_luck or parted.topic not in ORDER_AND_SCHEDULE
    return decodes_of(case.arm.continuous) != decodes_of(case.arm.resume)


def resume_recovery(case: Case) -> None:
    arm, split_after, runs = case.arm, case.declared.split_after, Launches(case)
    if not arm.resume.workers or not (runs.partial or arm.split.workers):
        raise Unmeasured("the split and resume phases did not both run")
    with case.check("processes"):
        _require_new_processes(case)
    lost = {} if runs.partial else _restoration(case)
    parted = _continuation(case, runs)
    if runs.partial:
        case.measured.update(resumed_at=runs.restart, compared=sorted({item.what for item in runs.after}))
        case.measured["updates_compared"] = len({item.update for item in runs.after})
    else:
        case.measured.update(split_after=split_after, updates_compared=len(arm.resume.steps), bit_for_bit=runs.exact)
        _require_recorded(case, runs)
        parted = parted or _ending(case, runs)

    # What may be idle counts once the run shows that it matters.
    for topic in [topic for topic in lost if may_be_idle(topic) and runs.exact and not parted]:
        case.did_not_arise(f"{topic}: it was not restored, but the resumed updates do not depend on it")
        del lost[topic]
    for topic in [topic for topic in lost if may_be_idle(topic) and runs.proof and topic.startswith("rng.")]:
        if _may_be_left_unrestored(case, topic):
            del lost[topic]
    if lost:
        topic = next(iter(lost))
        cause = f"what was saved after update {split_after} is not restored: {some(lost.values(), 8, '; ')}"
        cause += f". Then, in update {parted.update}, {parted.detail}" if parted else ""
        raise Failed(Place("resume", split_after), cause, _advice(topic), topic)
    if parted:
        place = Place("resume", parted.update if runs.partial else split_after, runs.label(parted))
        cause = f"the resumed run parts from the continuous one: {parted.detail}"
        if arm.first_resume and not arm.resume.finished:
            raise Unmeasured(f"{cause}, and a second launch, which would tell whether by chance, broke off")
        if arm.first_resume:
            cause += "; a second launch of the resume shows that this is no rounding"
        raise Failed(place, cause, _advice(parted.topic), parted.topic)
    if runs.partial:
        _require_shown(case, runs)
    else:
        _require_judgeable(case, runs)
        _note_unexercised(case)


def _require_recorded(case: Case, runs: Launches) -> None:
    """What is missing on one side does not differ from the other, and is not equal to it either."""
    if unsteady := sorted(runs.unlike.intersection(runs.kept)):
        case.could_not_look(
            f"two launches differ in their {some(unsteady)} before any checkpoint, so it cannot be told whether a "
            "resume keeps to the order and the schedule; seed the shuffle"
        )
    whole = [
        all(worker.updates[step.index].state and step.index in worker.probes for worker in step.workers)
        for _, step in case.all_steps()
    ]
    case.cover("updates", recorded=len(whole), compared=sum(whole) if runs.exact else 0)
    ends = [worker.done and worker.done.state for worker in (*case.arm.continuous.workers, *case.arm.resume.workers)]
    if not all(whole) or (case.arm.resume.finished and not all(ends)):
        case.could_not_look("the probes or the state of an update were not recorded, so the runs cannot be compared")


def _require_new_processes(case: Case) -> None:
    earlier = {worker.start.process for worker in case.arm.split.workers if worker.start}
    for worker in case.arm.resume.workers:
        if worker.start and worker.start.process in earlier:
            process = worker.start.process
            raise Failed(
                Place("resume", 0, f"worker {worker.rank}"),
                f"it is the same process that wrote the checkpoint (pid {process.pid} on {process.host}), so state "
                "left in memory could stand in for what was not saved",
                "Resume in a new process.",
            )


def _restoration(case: Case) -> dict[str, str]:
    lost: dict[str, str] = {}
    if len(case.arm.split.workers) != len(case.arm.resume.workers):
        raise Unmeasured("the split and resume phases had different numbers of workers")
    for saver, loader in zip(case.arm.split.workers, case.arm.resume.workers, strict=True):
        if not (saver.start and saver.checkpoint and loader.start):
            raise Unmeasured("no checkpoint was both saved and loaded")
        saved, held = saver.checkpoint.state, loader.start.state
        if not saved.weights:
            raise Unmeasured("the checkpoint's weights were not recorded")
        case.measured.update(tensors_restored=len(saved.weights) + len(saved.optimizer), parts=sorted(saved.parts))
        before, after = (start.settings.get("model.master_dtype") for start in (saver.start, loader.start))
        if before != after:
            lost.setdefault("dtype", f"the trained tensors were {before}, and are {after} after the restart")
        if saved.updates != held.updates:
            lost.setdefault("updates", f"it counts {held.updates} updates done for {saved.updates}")
        for found in state_differences(saved, held):
            if not may_be_idle(found.topic) or _advances(saver.start.state, saved, found.topic):
                lost.setdefault(found.topic, found.detail)
    return lost


def _continuation(case: Case, runs: Launches) -> Difference | None:
    """The first difference that the restart is to blame for."""
    for found in runs.differences:
        on_any_stack = found.excuse is Excuse.NONE if runs.partial else found.topic in runs.kept
        if found.topic in runs.unlike or not (runs.exact or on_any_stack):
            continue
        if not may_be_idle(found.topic) or _in_use_after_split(case, found.topic):
            return found
    return None


def _ending(case: Case, runs: Launches) -> Difference | None:
    arm, declared = case.arm, case.declared
    expected, done = ([step.index for step in timeline.steps] for timeline in arm.timelines)
    if arm.resume.finished and arm.continuous.finished and done != expected:
        ran = f"ended after {len(done)} updates" if len(done) < len(expected) else f"ran the updates {some(done, 8)}"
        detail = f"it {ran} where {len(expected)} were expected, as when an epoch is skipped or repeated"
        return Difference("state", "cursor", detail, Excuse.NONE, declared.split_after + 1)
    for worker, twin in zip(arm.continuous.workers, arm.resume.workers, strict=False):
        if runs.exact and worker.done and twin.done and worker.done.state and twin.done.state:
            for found in state_differences(worker.done.state, twin.done.state):
                if not runs.is_idle(found):
                    return replace(found, detail=f"at the end {found.detail}", update=declared.updates)
    return None


def _require_shown(case: Case, runs: Launches) -> None:
    """What a trainer's own files leave open. Most engines do not repeat themselves, so a difference needs a control."""
    if runs.first:
        seen = f"in {runs.label(runs.first)} of the resumed run {runs.first.detail}"
        if runs.precedes(runs.first.update):
            raise Unmeasured(
                "the runs differ before the restart, so the stack is nondeterministic or they are set up unlike: "
                f"{seen}. Turn on the engine's and the trainer's deterministic modes"
            )
        raise Unmeasured(
            f"{seen}, which a lost state or a nondeterministic engine may cause. If this stack repeats itself bit for "
            "bit, pass --deterministic, which makes this a failure"
        )
    if not runs.after or (runs.restart is None and runs.after[-1].update < _last_update(case)):
        raise Unmeasured(
            "the two runs share nothing that is known to follow the restart. Let both save the same updates to the "
            "end, or name the first rollout after the restart with --resumed-at"
        )
    case.held_in_part("the runs agree, but the files do not show what the new processes loaded, or that they are new")
    pairs = paired_checkpoints(case.arm.continuous.checkpoints, case.arm.resume.checkpoints)
    later = (pairs[item.update] for item in runs.after if item.what == "checkpoints")
    if not any(one.of_role("second") and other.of_role("second") for one, other in later):
        case.could_not_look("the runs share no checkpoint with Adam's state from after the restart")
    if not any(item.what == "samples" for item in runs.after):
        case.could_not_look("the runs share no rollout from after the restart, to show the order of prompts")


def _last_update(case: Case) -> int:
    """Of the continuous run, in a kind of file that the resumed one saves too."""
    ours, theirs = (
        [[b.index for b in phase.batches], [s.index for s in phase.steps], list(map(update_of, phase.checkpoints))]
        for phase in (case.arm.continuous, case.arm.resume)
    )
    return max((max(own) for own, other in zip(ours, theirs, strict=True) if own and other), default=0)


def _require_judgeable(case: Case, runs: Launches) -> None:
    if runs.proof and must_repeat(case):
        raise Unmeasured(
            "restoration is exact, but continuation cannot be judged, as the stack is nondeterministic: "
            f"{runs.proof.detail}. Seed every generator, use torch.use_deterministic_algorithms(True) (in TRL, "
            "`full_determinism=True`), set CUBLAS_WORKSPACE_CONFIG=:4096:8 and keep the thread count fixed; or have it "
            "judged in the weaker form (`training.deterministic: false`, or `rlqual check` without --deterministic)"
        )
    if not runs.exact:
        _weaker_form(case, runs)
    if not (all(phase.finished for phase in case.arm.phases) and case.arm.resume.steps):
        raise Unmeasured("restoration is exact, but the phases did not all run to their end")
    saver = case.arm.split.workers[0]
    moved = saver.start and saver.checkpoint and saver.start.state.weights != saver.checkpoint.state.weights
    taught = any(step.gradient_norm for step in case.arm.split.steps)
    if not (moved or taught):
        raise Unmeasured(
            "the checkpoint holds nothing learned, so losing it would not show; split after a later update"
        )
    if not moved:
        case.did_not_arise("restoring weights: none had changed before the checkpoint")
    if not taught:
        case.did_not_arise("restoring Adam's moments: they were still zero")


def _weaker_form(case: Case, runs: Launches) -> None:
    """logprob-agreement and gradient-replay judge what the replay of the resume found."""
    held = "restoration, data order and schedule are exact, but"
    if runs.proof is None and runs.first:
        unproven = f"{held} in update {runs.first.update} of the resume, {runs.first.detail}"
        case.could_not_look(unproven, NONDETERMINISTIC)
    elif not any(seen.rows for worker in case.arm.resume.workers for seen in worker.replayed_updates.values()):
        needs = "training.replay" if case.declared.deterministic or case.arm.resume.order else NONDETERMINISTIC
        case.could_not_look(f"{held} two launches differ, and {why_not_replayed(case.arm.resume)}", needs)
    elif runs.proof:
        case.measured["launches_differ"] = runs.proof.detail
        case.caveats.append(_WEAKER)


def _note_unexercised(case: Case) -> None:
    declared = case.declared
    if len(case.arm.resume.workers) == 1:
        case.did_not_arise("several workers")
    drawn = sum(len(batch.groups) for batch in case.restarted.batches if batch.phase == "split")
    if declared.data.prompt_ids and drawn < len(declared.data.prompt_ids):
        case.did_not_arise("a checkpoint past the end of an epoch")
    if declared.data.updates_per_rollout > 1 and not declared.split_after % declared.data.updates_per_rollout:
        case.did_not_arise("a checkpoint inside a rollout batch")


def _may_be_left_unrestored(case: Case, generator: str) -> bool:
    """On a stack that does not repeat itself, where the draws cannot show whether it matters."""
    arm = case.arm
    starts = (worker.start.state if worker.start else None for phase in arm.phases for worker in phase.workers[:1])
    first, again, resumed = (next((step.shares[0].state for step in phase.steps), None) for phase in arm.phases)
    twin = next((step.shares[0].state for step in arm.continuous.steps if step.index > case.declared.split_after), None)
    if _advances(next(starts), next(starts), generator) or _advances(first, again, generator):
        case.did_not_arise(f"{generator}: it was not restored, but no launch seeds it")
    elif not _advances(again, resumed, generator):  # it draws the first update's numbers again
        return False
    elif not _advances(twin, resumed, generator):
        case.did_not_arise(f"{generator}: it was not restored, but each update seeds it")
    else:
        case.could_not_look(f"{generator} was not restored, and it does not show whether each update seeds it; save it")
    return True


def _in_use_after_split(case: Case, generator: str) -> bool:
    states = [step.shares[0].state for step in case.continuous.steps if step.index >= case.declared.split_after]
    return _advances(states[0], states[-1], generator)


def _advances(earlier: State | None, later: State | None, generator: str) -> bool:
    return bool(earlier and later and earlier.parts.get(generator) != later.parts.get(generator))


def _advice(topic: str) -> str:
    return _ADVICE.get("buffer" if "buffer " in topic else topic.partition(".")[0], _OTHER_ADVICE)
