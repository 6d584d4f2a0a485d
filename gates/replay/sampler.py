"""sampler-weights: the sampler held the policy that it claims, and all replicas agree."""

from rlqual.evidence.records import Rollout, SamplerReport
from rlqual.evidence.views import Batch, Step, Timeline
from rlqual.gates.case import Case, Failed, Place, Unmeasured
from rlqual.gates.wording import some

Versions = dict[int, dict[str, str]]  # the weights' fingerprints, by the updates in them

_SYNC = "Copy all trained weights to the sampler after every update and after a resume, and let nothing reload it."


def sampler_weights(case: Case) -> None:
    for timeline in case.arm.timelines:
        problems = []
        try:
            for step in timeline.steps:
                _check_replicas(case, step)
        except Failed as problem:
            problems.append(problem)
        try:
            for batch in timeline.batches:
                for rank, rollout in enumerate(batch.shares):
                    _check_rollout(case, timeline, batch, rollout, rank)
        except Failed as problem:
            problems.append(problem)
        if problems:
            raise min(problems, key=lambda problem: problem.place.update or 0)
    if not case.measured.get("rollouts"):
        raise Unmeasured("the sampler's weights were not recorded under the trainer's names and dtype")
    if not case.measured.get("rollouts_after_a_change"):
        case.did_not_arise("a rollout from weights that training had changed")
    if len(case.arm.continuous.workers) == 1:
        case.did_not_arise("replicas: there is one worker")


def _check_replicas(case: Case, step: Step) -> None:
    first, *others = (share.state.weights if share.state else {} for share in step.shares)
    for rank, weights in enumerate(others, 1):
        if differing := [name for name in first if weights.get(name) != first[name]]:
            raise Failed(
                Place(step.phase, step.index + 1, f"after update {step.index}"),
                f"the replicas differ: workers 0 and {rank} disagree in {len(differing)} tensors "
                f"({some(differing, 1)})",
                "Reduce every gradient over all workers before clipping and stepping.",
            )
        case.count("replica_comparisons")


def _check_rollout(case: Case, timeline: Timeline, batch: Batch, rollout: Rollout, rank: int) -> None:
    lag, per_rollout = case.declared.sampling.lag, case.declared.data.updates_per_rollout
    due = max(0, batch.index - 1 - lag) * per_rollout if lag else rollout.after_update
    if rollout.policy_version != due:
        cause = (
            f"the sampler claims the weights of step {rollout.policy_version}; at a lag of {lag} they must be "
            f"of step {due}"
        )
        raise Failed(batch, cause, _SYNC)
    versions = _versions(timeline, rank)
    if rollout.sampler is None or due not in versions or not rollout.samples:
        return
    trained = {tensor.name for step in timeline.steps[:1] for tensor in step.shares[rank].tensors if tensor.trainable}
    _check_adapter(batch, rollout.sampler, trained)

    held = rollout.sampler.fingerprints
    comparable = [name for name, mark in versions[due].items() if _dtype(held.get(name, "")) == _dtype(mark)]
    if stale := [name for name in comparable if held[name] != versions[due][name]]:
        like = [step for step, marks in versions.items() if all(held[name] == marks.get(name) for name in stale)]
        which = "the weights" if trained <= set(stale) else f"in {len(stale)} tensors ({some(stale, 1)}) the weights"
        found = f"{which} of step {like[0]}" if like else f"{which} of no step of this run"
        raise Failed(batch, f"worker {rank}'s sampler holds {found}, and claims those of step {due}", _SYNC)
    if trained & set(comparable):
        case.count("rollouts")
        case.count("rollouts_after_a_change", versions[due] != versions.get(0))
        if not trained <= set(comparable):
            case.did_not_arise("trained tensors that the sampler holds under other names or dtypes")


def _check_adapter(batch: Batch, sampler: SamplerReport, trained: set[str]) -> None:
    if sampler.ran and trained and trained <= sampler.fingerprints.keys() and not trained & set(sampler.ran):
        raise Failed(
            batch,
            f"the sampler runs the base model without the adapter: none of the {len(trained)} trained tensors took "
            f"part in generation ({some(sorted(trained), 1)})",
            "Generate with the adapter enabled, or merged.",
        )


def _versions(timeline: Timeline, rank: int) -> Versions:
    start = timeline.phases[0].workers[rank].start if timeline.phases[0].workers else None
    states = (step.shares[rank].state for step in timeline.steps)
    return ({0: start.fingerprints} if start else {}) | {state.updates: state.weights for state in states if state}


def _dtype(fingerprint: str) -> str:
    return fingerprint.partition(":")[0]
