"""resume-recovery: new processes hold what was saved, and go on as if nothing had happened."""

from rlqual.evidence.records import State
from rlqual.gates.case import Case, Failed, Place, Unmeasured
from rlqual.gates.divergence import Difference, differences, may_be_idle, state_differences
from rlqual.gates.phrases import some
from rlqual.gates.waivers import NONDETERMINISTIC

_ORDER_AND_SCHEDULE = ("prompts", "resampling", "schedule", "scheduler", "cursor")
_ADVICE = {
    "weights": "Save every trained tensor, in the dtype that it is trained in, and load it before training.",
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
    "rewards": "The reward keeps state of its own; save it with the checkpoint.",
}
_OTHER_ADVICE = "Something that this stage reads is not in the checkpoint; save and restore it."
SWITCHES = (
    "Seed every generator, use torch.use_deterministic_algorithms(True), set CUBLAS_WORKSPACE_CONFIG=:4096:8 and keep "
    "the thread count fixed; or declare the stack nondeterministic (training.deterministic: false, or "
    "`rlqual check --nondeterministic`)"
)


def nondeterminism(case: Case) -> Difference | None:
    """Where the two runs first differ, if no checkpoint is to blame: before it, or as the user declared they might."""
    declared = case.declared
    found = differences(case.continuous, case.restarted, range(1, declared.updates + 1))
    first = next((difference for difference in found if not may_be_idle(difference.stage)), None)
    by_chance = not declared.deterministic or (first and first.stage == "rewards" and declared.reward.random)
    return first if first and (by_chance or first.update <= declared.split_after) else None


def resume_recovery(case: Case) -> None:
    arm, split_after = case.arm, case.declared.split_after
    if not (arm.split.workers and arm.resume.workers):
        raise Unmeasured("the split and resume phases did not both run")
    with case.check("processes"):
        _require_new_processes(case)
    lost = _restoration(case)
    unstable = nondeterminism(case)
    parted = _continuation(case, exact=not unstable)
    case.measured.update(split_after=split_after, updates_compared=len(arm.resume.steps), bit_for_bit=not unstable)
    _require_recorded(case, exact=not unstable)

    # What may be idle counts once the run shows that it matters.
    for topic in [topic for topic in lost if may_be_idle(topic) and not (unstable or parted)]:
        case.did_not_arise(f"{topic}: it was not restored, but the resumed updates do not depend on it")
        del lost[topic]
    if lost:
        topic = next(iter(lost))
        cause = f"what was saved after update {split_after} is not restored: {some(lost.values(), 8, '; ')}"
        cause += f". Then, in update {parted.update}, {parted.detail}" if parted else ""
        raise Failed(Place("resume", split_after), cause, _advice(topic), topic)
    if parted:
        cause = f"the resumed run parts from the continuous one: {parted.detail}"
        raise Failed(
            Place("resume", split_after, f"update {parted.update}"), cause, _advice(parted.stage), parted.stage
        )
    _require_judgeable(case, unstable)
    _note_unexercised(case)


def _require_recorded(case: Case, exact: bool) -> None:
    """What is missing on one side does not differ from the other, and is not equal to it either."""
    whole = [
        all(
            share.state and step.index in worker.probes for worker, share in zip(step.workers, step.shares, strict=True)
        )
        for _, step in case.all_steps()
    ]
    case.cover("updates", recorded=len(whole), compared=sum(whole) if exact else 0)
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
        if saved.updates != held.updates:
            lost.setdefault("updates", f"it counts {held.updates} updates done for {saved.updates}")
        for topic, detail in state_differences(saved, held):
            if not may_be_idle(topic) or _advances(saver.start.state, saved, topic):
                lost.setdefault(topic, detail)
    return lost


def _continuation(case: Case, exact: bool) -> Difference | None:
    declared, resume = case.declared, case.arm.resume
    later = range(declared.split_after + 1, declared.updates + 1)
    unlike = {d.stage for d in differences(case.continuous, case.restarted, range(1, later.start))}
    if unsteady := sorted(unlike & set(_ORDER_AND_SCHEDULE)):
        case.could_not_look(
            f"two launches differ in their {some(unsteady)} before any checkpoint, so it cannot be told whether a "
            "resume keeps to the order and the schedule; seed the shuffle"
        )
    for difference in differences(case.continuous, case.restarted, later):
        if difference.stage in unlike or not (exact or difference.stage in _ORDER_AND_SCHEDULE):
            continue
        if not may_be_idle(difference.stage) or _in_use_after_split(case, difference.stage):
            return difference
    done, expected = ([step.index for step in steps] for steps in (case.restarted.steps, case.continuous.steps))
    if resume.finished and case.arm.continuous.finished and done != expected:
        ran = (
            f"it ran the updates {some(done, 8)}"
            if len(done) >= len(expected)
            else f"it ended after {len(done)} updates"
        )
        return Difference(
            "cursor", later.start, f"{ran} where {len(expected)} were expected, as when an epoch is skipped or repeated"
        )
    for worker, twin in zip(case.arm.continuous.workers, resume.workers, strict=False):
        if exact and worker.done and twin.done and worker.done.state and twin.done.state:
            for topic, detail in state_differences(worker.done.state, twin.done.state):
                if not may_be_idle(topic):
                    return Difference(topic, declared.updates, f"at the end {detail}")
    return None


def _require_judgeable(case: Case, unstable: Difference | None) -> None:
    if unstable and case.declared.deterministic:
        when = f"before any checkpoint, in update {unstable.update} of the split phase"
        if unstable.update > case.declared.split_after:
            when = f"the reward is declared random, and in update {unstable.update}"
        raise Unmeasured(
            "restoration is exact, but continuation cannot be judged, as the stack is nondeterministic: "
            f"{when}, {unstable.detail}. {SWITCHES}"
        )
    if unstable:
        case.could_not_look(
            "restoration, data order and schedule are exact, but the resumed updates cannot be compared bit for bit: "
            f"in update {unstable.update} of the second launch, {unstable.detail}",
            NONDETERMINISTIC,
        )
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


def _note_unexercised(case: Case) -> None:
    declared = case.declared
    if len(case.arm.resume.workers) == 1:
        case.did_not_arise("several workers")
    drawn = sum(len(batch.groups) for batch in case.restarted.batches if batch.phase == "split")
    if declared.data.prompt_ids and drawn < len(declared.data.prompt_ids):
        case.did_not_arise("a checkpoint past the end of an epoch")
    if declared.data.updates_per_rollout > 1 and not declared.split_after % declared.data.updates_per_rollout:
        case.did_not_arise("a checkpoint inside a rollout batch")


def _in_use_after_split(case: Case, generator: str) -> bool:
    states = [step.shares[0].state for step in case.continuous.steps if step.index >= case.declared.split_after]
    return _advances(states[0], states[-1], generator)


def _advances(earlier: State | None, later: State | None, generator: str) -> bool:
    return bool(earlier and later and earlier.parts.get(generator) != later.parts.get(generator))


def _advice(topic: str) -> str:
    return _ADVICE.get("buffer" if "buffer " in topic else topic.partition(".")[0], _OTHER_ADVICE)
