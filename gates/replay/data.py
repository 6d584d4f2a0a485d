"""data-ledger: the declared prompts in their order, sampled independently and trained on as often as declared."""

from collections import Counter, defaultdict
from itertools import combinations

import numpy as np

from rlqual.evidence.arrays import joined
from rlqual.evidence.trajectories import Trajectory
from rlqual.evidence.views import Batch, Step, Timeline, WorkerEvidence
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.gates.chain.signal import is_mixed
from rlqual.gates.divergence.samples import prompts_of
from rlqual.gates.objective import trainable_tokens
from rlqual.gates.phrases import some
from rlqual.gates.replay.order import check_order

_IMPOSSIBLE = -30.0  # the log-probability of a coincidence that chance does not explain
_OWN_STREAMS = "Seed each sample's stream by its place in the whole batch, or each worker's by its rank."


def data_ledger(case: Case) -> None:
    if not case.continuous.batches:
        raise Unmeasured("no rollout was recorded")
    for timeline in case.arm.timelines:
        streams: dict[int, tuple[int, int]] = {}
        for batch in timeline.batches:
            with case.check("groups"):
                _check_groups(case, batch)
            with case.check("streams"):
                _check_streams(batch, streams)
                _check_coincidences(batch)
        with case.check("pairing"):
            _check_pairing(timeline)
        with case.check("order"):
            check_order(case, timeline)
        with case.check("use"):
            _check_use(case, timeline)
    with case.check("order"):
        _check_restart(case)
    _check_generators(case)


def _check_generators(case: Case) -> None:
    """Where samples have no seeds of their own, the generators that the run draws from show if workers share one."""
    workers = case.arm.continuous.workers
    seeded = {sample.stream is not None for _, batch in case.all_batches() for sample in batch.samples}
    if len(seeded) > 1:
        raise Unmeasured("only some samples name their random stream")
    if len(workers) == 1:
        case.did_not_arise("several workers")
    if len(workers) == 1 or True in seeded:
        return
    in_use = list(map(_generators_in_use, workers))
    if not all(in_use):
        raise Unmeasured("the workers' random streams were not recorded, so they may share one", "state=")
    for (rank, one), (other_rank, other) in combinations(enumerate(in_use), 2):
        if one == other:
            shared = f"Workers {rank} and {other_rank} start from the same random state, so their draws are correlated."
            case.warn("sampling", f"{shared} {_OWN_STREAMS}")
            return


def _generators_in_use(worker: WorkerEvidence) -> dict[str, str]:
    """As they were at the start."""
    states = [update.state.parts for update in worker.updates.values() if update.state]
    first = worker.start.state.parts if worker.start else {}
    generators = {name: value for name, value in first.items() if name.startswith("rng") or "sha256:" in value}
    return {name: value for name, value in generators.items() if any(state.get(name) != value for state in states)}


def _check_groups(case: Case, batch: Batch) -> None:
    repeated = [sample for sample, times in Counter(sample.id for sample in batch.samples).items() if times > 1]
    if repeated:
        raise Failed(batch, f"sample {some(repeated)} was drawn more than once", "Give each worker its own share.")
    size = case.declared.sampling.samples_per_prompt
    case.cover("groups", recorded=len(batch.groups))
    if size is None:
        case.infer("sampling.samples_per_prompt", max(map(len, batch.groups.values()), default=0))
    for number, group in batch.groups.items():
        prompts = list(dict.fromkeys(sample.prompt_id for sample in group))
        if len(prompts) > 1:
            cause = f"group {number} holds several prompts ({some(prompts)})"
            raise Failed(batch, cause, "Repeat each prompt in place (a, a, b, b), or group by prompt id.")
        if size is not None and len(group) != size:
            cause = f"group {number} (prompt {prompts[0]}) has {len(group)} samples, and {size} are declared"
            raise Failed(batch, cause, "Check that no sample is lost when the batch is divided among workers.")
        case.count("groups")
        case.cover("groups", compared=1)


def _check_streams(batch: Batch, streams: dict[int, tuple[int, int]]) -> None:
    for rank, samples in enumerate(batch.samples_by_rank):
        for sample in samples:
            if sample.stream in streams:
                rollout, other_rank = streams[sample.stream]
                cause = f"sample {sample.id} uses a random stream that rollout {rollout} already used"
                if rollout == batch.index and other_rank != rank:
                    cause = (
                        f"workers {other_rank} and {rank} share a sampling stream, so they produce identical rollouts"
                    )
                raise Failed(batch, cause, _OWN_STREAMS)
            if sample.stream is not None:
                streams[sample.stream] = batch.index, rank


def _check_coincidences(batch: Batch) -> None:
    """Two workers' n-th samples of one prompt may agree, but not so often that chance is ruled out."""
    drawn: list[dict[tuple[str, int], Trajectory]] = []
    for samples in batch.samples_by_rank:
        by_prompt = defaultdict(list)
        for sample in samples:
            by_prompt[sample.prompt_id].append(sample)
        drawn.append({(prompt, n): sample for prompt, own in by_prompt.items() for n, sample in enumerate(own)})
    for (rank, one), (other_rank, other) in combinations(enumerate(drawn), 2):
        shared = [key for key in one if key in other]
        if shared and all(np.array_equal(one[key].completion, other[key].completion) for key in shared):
            # Each match has at most the chance of a completion's own probability, or 1/k if k others were seen.
            varied = len({(key[0], one[key].completion.tobytes()) for key in shared}) - len({key[0] for key in shared})
            if joined(one[key].logprobs for key in shared).sum() < _IMPOSSIBLE or varied >= 10:
                cause = (
                    f"workers {rank} and {other_rank} produced identical rollouts in all {len(shared)} paired samples"
                )
                raise Failed(batch, cause, _OWN_STREAMS)


def _check_pairing(timeline: Timeline) -> None:
    known = {sample.prompt.tobytes(): sample.prompt_id for batch in timeline.batches for sample in batch.samples}
    for step in timeline.steps:
        for segment in step.segments:
            sample = timeline.sample_of(segment)
            if sample is None or np.array_equal(segment.tokens[: sample.prompt_length], sample.prompt):
                continue
            trained = known.get(segment.tokens[: len(segment.tokens) - len(sample.completion)].tobytes())
            if trained not in (None, sample.prompt_id):
                raise Failed(
                    step,
                    f"the trained prompt differs from the sampled prompt: sample {sample.id} was drawn for prompt "
                    f"{sample.prompt_id}, and is trained under prompt {trained}",
                    "Carry each prompt's tokens along with its completion; do not look them up again by index.",
                )


def _check_use(case: Case, timeline: Timeline) -> None:
    data, uses = case.declared.data, Counter[tuple[int, int]]()
    advice = "Check how a rollout batch is divided into updates, workers and micro-batches."
    served: list[tuple[Step, set[int]]] = []  # each update with the rollouts that it trains on
    for step in timeline.steps:
        served.append((step, {segment.rollout for segment in step.segments}))
        for segment in step.segments:
            uses[segment.rollout, segment.sample] += 1
            if timeline.sample_of(segment) is None:
                raise Failed(
                    step,
                    f"it trains on sample {segment.sample} of rollout {segment.rollout}, which was not drawn",
                    advice,
                )
            if uses[segment.rollout, segment.sample] > data.passes:
                times = uses[segment.rollout, segment.sample]
                cause = (
                    f"sample {segment.sample} of rollout {segment.rollout} is trained on {times} times; declared is "
                    f"{data.passes}"
                )
                raise Failed(step, cause, advice)
    for batch in timeline.batches:
        later = [(step, rollouts) for step, rollouts in served if step.index > batch.after_update]
        own = [step for step, rollouts in later if batch.index in rollouts]
        passed_over = any(rollout > batch.index for _, rollouts in later for rollout in rollouts)
        if len(own) < data.updates_per_rollout and not passed_over:
            continue
        groups = [group for group in batch.groups.values() if is_mixed(group) or not data.drops_flat_groups]
        unused = [
            sample.id
            for group in groups
            for sample in group
            if uses[batch.index, sample.id] < data.passes and trainable_tokens(sample, case.declared)
        ]
        if unused:
            cause = (
                f"{len(unused)} of its {len(batch.samples)} samples are trained on less often than declared "
                f"({some(unused)})"
            )
            mismatch = Failed(own[-1] if own else batch, cause, advice)
            # With no stop token declared, nothing tells which samples were left out as truncated.
            raise case.unless_left_out(mismatch, "sampling.stop_tokens") if _may_mask(case) else mismatch


def _may_mask(case: Case) -> bool:
    return case.declared.objective.mask_truncated or case.declared.omits("objective.mask_truncated")


def _check_restart(case: Case) -> None:
    for batch, again in zip(case.continuous.batches, case.restarted.batches, strict=False):
        if prompts_of(batch) != prompts_of(again):
            if again.phase != "resume":
                raise Unmeasured(
                    "the order of prompts differs from launch to launch, so it cannot be followed across the restart; "
                    "seed the shuffle"
                )
            cause = f"after the restart it draws {some(prompts_of(again))} in place of {some(prompts_of(batch))}"
            raise Failed(again, cause, "Save and restore the data cursor and the shuffling generator.", "restart")
    if not case.arm.resume.batches:
        case.did_not_arise("the order across the restart")
