"""sampler-weights: the sampler held the policy that it claims, and all replicas agree."""

import numpy as np

from rlqual.evidence import Batch, Step, Timeline
from rlqual.evidence.records import Rollout, SamplerReport
from rlqual.gates.case import Case, Failed, Place, Unmeasured
from rlqual.gates.needs import ROLLOUTS, needs
from rlqual.gates.phrases import some
from rlqual.gates.replay.staleness import judge_by_logprobs

Versions = dict[int, dict[str, str]]  # the weights' fingerprints, by the updates in them

_SYNC = "Copy all trained weights to the sampler after every update and after a resume, and let nothing reload it."
_LAG = "If it is meant to lag, declare sampling.lag, and pass `policy_version=`."


def replicas_agree(case: Case) -> None:
    for _, step in case.all_steps():
        with case.check("replicas"):
            _check_replicas(case, step)
    if len(case.arm.continuous.workers) == 1:
        case.did_not_arise("replicas: there is one worker")


@needs(ROLLOUTS)
def holds_the_policy(case: Case) -> None:
    after_a_change = 0
    for timeline, batch in case.all_batches():
        for rank, rollout in enumerate(batch.shares):
            with case.check("version"):
                _check_claim(case, batch, rollout)
            if batch.samples_by_rank[rank]:
                case.cover("rollouts", recorded=1)
                with case.check("weights"):
                    after_a_change += _check_rollout(case, timeline, batch, rollout, rank)
    case.measured["rollouts_after_a_change"] = after_a_change
    if not after_a_change:
        case.did_not_arise("a rollout from weights that training had changed")


def _check_replicas(case: Case, step: Step) -> None:
    first, *others = (share.state.weights if share.state else {} for share in step.shares)
    for rank, weights in enumerate(others, 1):
        case.cover("replicas", recorded=1, compared=bool(first and weights))
        if not (first and weights):
            raise Unmeasured(f"the replicas' weights after update {step.index} were not recorded")
        if differing := [name for name in first if weights.get(name) != first[name]]:
            raise Failed(
                Place(step.phase, step.index + 1, f"after update {step.index}"),
                f"the replicas differ: workers 0 and {rank} disagree in {len(differing)} tensors "
                f"({some(differing, 1)})",
                "Reduce every gradient over all workers before clipping and stepping.",
            )
        case.count("replica_comparisons")


def _check_claim(case: Case, batch: Batch, rollout: Rollout) -> None:
    lag, per_rollout = case.declared.sampling.lag, case.declared.data.updates_per_rollout
    due = max(0, batch.index - 1 - lag) * per_rollout if lag else rollout.after_update
    if rollout.policy_version != due:
        cause = f"the sampler claims the weights of step {rollout.policy_version}"
        cause += f"; at a lag of {lag} they must be of step {due}"
        follows = any(share.policy_version for _, later in case.all_batches() for share in later.shares)
        raise case.unless_left_out(Failed(batch, cause, _SYNC), "sampling.lag", fits=follows)


def _check_rollout(case: Case, timeline: Timeline, batch: Batch, rollout: Rollout, rank: int) -> bool:
    """Returns whether training had changed the weights that were due."""
    if rollout.sampler is None:
        raise Unmeasured(f"the sampler's weights in rollout {batch.index} were not seen", "sampling()")
    versions, claimed = _versions(timeline, rank), rollout.policy_version
    if not versions.get(claimed):
        raise Unmeasured(f"the trainer's weights of step {claimed} were not recorded")
    due = versions[claimed]
    trained = {tensor.name for step in timeline.steps[:1] for tensor in step.shares[rank].tensors if tensor.trainable}
    if rollout.sampler.engine:
        return _check_engine(case, batch, rank, versions, trained)
    for call in rollout.sampler.calls:
        _check_adapter(batch, call, trained)
        held = call.fingerprints
        comparable = {name for name, mark in due.items() if _dtype(held.get(name, "")) == _dtype(mark)}
        case.cover("tensors", recorded=len(due), compared=len(comparable))
        _require_due(case, batch, rank, {name: held[name] for name in due if name in comparable}, versions, trained)
        if unread := [name for name in due if name not in comparable]:
            raise Unmeasured(
                f"the sampler holds {len(unread)} of {len(due)} tensors under other names or dtypes ({some(unread, 1)})"
            )
        if not call.ran:
            raise Unmeasured("none of the sampler's modules was seen to run")
    case.count("rollouts")
    case.cover("rollouts", compared=1)
    return due != versions.get(0)


def _require_due(
    case: Case, batch: Batch, rank: int, held: dict[str, str], versions: Versions, trained: set[str]
) -> None:
    claimed = batch.shares[rank].policy_version
    if stale := [name for name, mark in held.items() if mark != versions[claimed][name]]:
        like = [step for step, marks in versions.items() if all(held[name] == marks.get(name) for name in stale)]
        where = "" if trained <= set(stale) else f"in {len(stale)} tensors ({some(stale, 1)}) "
        found = f"{where}the weights of " + (f"step {like[0]}" if like else "no step of this run")
        advice = f"{_SYNC} {_LAG}" if like and case.declared.omits("sampling.lag") else _SYNC
        raise Failed(batch, f"worker {rank}'s sampler holds {found}, and claims those of step {claimed}", advice)


def _check_engine(case: Case, batch: Batch, rank: int, versions: Versions, trained: set[str]) -> bool:
    """An engine may keep a tensor quantised or laid out otherwise. Its first rollout shows which compare."""
    rollout, first = batch.shares[rank], case.continuous.batches[0].shares[rank]
    assert rollout.sampler is not None
    due, initial = versions[rollout.policy_version], _versions(case.continuous, rank).get(first.policy_version, {})
    alike = {
        name for name, mark in (first.sampler or rollout.sampler).fingerprints.items() if initial.get(name) == mark
    }
    alike -= rollout.sampler.probes.keys()
    held = {name: mark for name, mark in rollout.sampler.fingerprints.items() if name in alike}
    _require_due(case, batch, rank, held, versions, trained)
    merged = [name for name in rollout.merged if name in rollout.sampler.probes and _holds(first, first, name)]
    if stale := [name for name in merged if not _holds(rollout, rollout, name)]:
        what = "no adapter" if all(_holds(rollout, first, name) for name in stale) else "another version of the adapter"
        cause = (
            f"worker {rank}'s sampler has {what} merged into {len(stale)} of {len(merged)} tensors ({some(stale, 1)})"
        )
        raise Failed(batch, f"{cause}, and claims the weights of step {rollout.policy_version}", _SYNC)
    read = held.keys() | {part for name in merged for part in rollout.merged[name].parts}
    case.cover("tensors", recorded=len(trained), compared=len(trained & read))
    if unread := sorted(trained - read):
        lack = f"{len(unread)} trained tensors ({some(unread, 1)}) could not be read inside {rollout.sampler.engine}"
        is_closed = not rollout.sampler.fingerprints
        return judge_by_logprobs(case, case.declared.unsaved.get("engine", lack) if is_closed else lack)
    if rollout.policy_version and any(_holds(first, rollout, name) for name in merged) and due != initial:
        case.did_not_arise("a change of each adapted tensor beyond the engine's rounding")
    case.count("rollouts")
    case.cover("rollouts", compared=1)
    moved = any(due[name] != initial[name] for name in held)
    return moved or not all(_holds(rollout, first, name) for name in merged)


def _holds(sampled: Rollout, due: Rollout, name: str) -> bool:
    """Whether the sampler of one rollout has the merged weight that was due in another."""
    if sampled.sampler is None or name not in sampled.sampler.probes or name not in due.merged:
        return False
    merged = due.merged[name]
    return bool((abs(np.subtract(sampled.sampler.probes[name], merged.values)) <= merged.tolerances).all())


def _check_adapter(batch: Batch, sampler: SamplerReport, trained: set[str]) -> None:
    if sampler.ran and trained and trained <= sampler.fingerprints.keys() and not trained & set(sampler.ran):
        raise Failed(
            batch,
            f"the sampler runs the base model without the adapter: none of the {len(trained)} trained tensors took "
            f"part in generation ({some(sorted(trained), 1)})",
            "Generate with the adapter enabled, or merged.",
        )


def _versions(timeline: Timeline, rank: int) -> Versions:
    start = next((worker.start for worker in timeline.phases[0].workers if worker.rank == rank), None)
    states = (share.state for step in timeline.steps for share in step.shares[rank : rank + 1])
    initial = {0: start.fingerprints} if start else {}
    versions = initial | {state.updates: state.weights for state in states if state}
    for rollout in (share for batch in timeline.batches for share in batch.shares[rank : rank + 1]):
        if rollout.cast and rollout.after_update in versions:  # as the sampler's dtype holds them
            versions[rollout.after_update] = versions[rollout.after_update] | rollout.cast
    return versions


def _dtype(fingerprint: str) -> str:
    return fingerprint.partition(":")[0]
