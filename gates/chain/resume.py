"""resume-recovery: new processes hold what was saved, and go on as if nothing had happened."""

from rlqual.evidence.records import State
from rlqual.gates.case import Case, Failed, Place, Unmeasured
from rlqual.gates.divergence import GLOBAL_GENERATORS, Difference, differences, state_differences
from rlqual.gates.wording import some

_ORDER_AND_SCHEDULE = ("prompts", "resampling", "schedule", "scheduler", "cursor")
_ADVICE = {
    "weights": "Save every trained tensor, in the dtype that it is trained in, and load it before training.",
    "optimizer": "Save the optimizer's state, and load it after the optimizer is built.",
    "reference": "Take the reference from the initial weights before loading the checkpoint, or save it too.",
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
    """Where the two runs first differ, if no checkpoint is to blame: before it, or in a reward declared random."""
    found = differences(case.continuous, case.restarted, range(1, case.declared.updates + 1))
    first = next((difference for difference in found if difference.stage not in GLOBAL_GENERATORS), None)
    by_chance = first and first.stage == "rewards" and case.declared.reward.random
    return first if first and (by_chance or first.update <= case.declared.split_after) else None


def resume_recovery(case: Case) -> None:
    arm, split_after = case.arm, case.declared.split_after
    if not (arm.split.workers and arm.resume.workers):
        raise Unmeasured("the split and resume phases did not both run")
    _require_new_processes(case)
    lost = _restoration(case)
    unstable = nondeterminism(case)
    exact = case.declared.deterministic and not unstable
    parted = _continuation(case, exact)
    case.measured.update(split_after=split_after, updates_compared=len(arm.resume.steps), bit_for_bit=exact)

    # A global generator may be idle, or serve only a logger; it counts once the run shows that it matters.
    if exact and not parted:
        for topic in [topic for topic in lost if topic in GLOBAL_GENERATORS]:
            case.did_not_arise(f"{topic}: it was not restored, but the resumed updates do not depend on it")
            del lost[topic]
    if lost:
        topic = next(iter(lost))
        cause = f"what was saved after update {split_after} is not restored: {'; '.join(lost.values())}"
        cause += f". Then, in update {parted.update}, {parted.detail}" if parted else ""
        raise Failed(Place("resume", split_after), cause, _advice(topic), topic)
    if parted:
        cause = f"the resumed run parts from the continuous one: {parted.detail}"
        raise Failed(
            Place("resume", split_after, f"update {parted.update}"), cause, _advice(parted.stage), parted.stage
        )
    _require_judgeable(case, unstable)
    _note_unexercised(case)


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
            if topic not in GLOBAL_GENERATORS or _advances(saver.start.state, saved, topic):
                lost.setdefault(topic, detail)
    return lost


def _continuation(case: Case, exact: bool) -> Difference | None:
    declared, resume = case.declared, case.arm.resume
    later = range(declared.split_after + 1, declared.updates + 1)
    unlike = {d.stage for d in differences(case.continuous, case.restarted, range(1, later.start))}
    for difference in differences(case.continuous, case.restarted, later):
        if difference.stage in unlike or not (exact or difference.stage in _ORDER_AND_SCHEDULE):
            continue
        if difference.stage not in GLOBAL_GENERATORS or _in_use_after_split(case, difference.stage):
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
                if topic not in GLOBAL_GENERATORS:
                    return Difference(topic, declared.updates, f"at the end {detail}")
    return None


def _require_judgeable(case: Case, unstable: Difference | None) -> None:
    if unstable and (case.declared.deterministic or unstable.stage in _ORDER_AND_SCHEDULE):
        when = f"before any checkpoint, in update {unstable.update} of the split phase"
        if unstable.update > case.declared.split_after:
            when = f"the reward is declared random, and in update {unstable.update}"
        raise Unmeasured(
            "restoration is exact, but continuation cannot be judged, as the stack is nondeterministic: "
            f"{when}, {unstable.detail}. {SWITCHES}"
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
    if not declared.deterministic:
        case.did_not_arise("bit-for-bit continuation: the stack is declared nondeterministic")
    if len(case.arm.resume.workers) == 1:
        case.did_not_arise("several workers")
    drawn = sum(len(batch.groups) for batch in case.restarted.batches if batch.phase == "split")
    if declared.data.prompt_ids and drawn < len(declared.data.prompt_ids):
        case.did_not_arise("a checkpoint past the end of an epoch")
    if declared.data.updates_per_rollout > 1 and not declared.split_after % declared.data.updates_per_rollout:
        case.did_not_arise("a checkpoint inside a rollout batch")


def _in_use_after_split(case: Case, generator: str) -> bool:
    updates = case.arm.continuous.workers[0].updates
    return _advances(updates[case.declared.split_after].state, updates[max(updates)].state, generator)


def _advances(earlier: State | None, later: State | None, generator: str) -> bool:
    return bool(earlier and later and earlier.parts.get(generator) != later.parts.get(generator))


def _advice(topic: str) -> str:
    return _ADVICE.get(topic.partition(".")[0], _OTHER_ADVICE)
