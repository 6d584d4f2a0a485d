"""Whether records that each read well also fit together. No trainer's fault can make them differ in these ways."""

from collections.abc import Iterator

import numpy as np

from rlqual.evidence.arrays import PassGradients
from rlqual.evidence.declaration import Declaration
from rlqual.evidence.trajectories import Segment, Trajectory
from rlqual.evidence.views import ArmEvidence, WorkerEvidence

_MOST_UPDATES = 10**6
_MOST_LOOPS = 1024


def contradictions(arm: ArmEvidence) -> list[str]:
    found = ["the declaration's counts are out of range"] if arm.declared and not _in_range(arm.declared) else []
    for phase in arm.phases:
        for worker in phase.workers:
            problems = dict.fromkeys([*_of_rollouts(worker), *_of_updates(worker)])
            found += [f"{phase.name} phase, worker {worker.rank}: {problem}" for problem in problems]
    return found


def _in_range(declared: Declaration) -> bool:
    counts = (declared.updates, declared.split_after, declared.data.updates_per_rollout, declared.data.passes)
    return all(0 < count <= _MOST_UPDATES for count in counts) and 0 < declared.model.loops <= _MOST_LOOPS


def _of_rollouts(worker: WorkerEvidence) -> Iterator[str]:
    rescored = worker.replayed_rewards.rollouts if worker.replayed_rewards else []
    for index in (worker.replayed_rollouts.keys() | {one.rollout for one in rescored}) - worker.rollouts.keys():
        yield f"the replay speaks of rollout {index}, which was not recorded"
    if (probes := worker.reward_probes) and any(len(one.rewards) != len(probes.functions) for one in probes.attempts):
        yield "the reward's probes have scores of other functions"
    for index, rollout in worker.rollouts.items():
        if rollout.index != index:
            yield f"rollout {index} calls itself {rollout.index}"
        samples = worker.trajectories[index]
        if not all(map(_is_whole, samples)):
            yield f"rollout {index} has other counts of tokens and log-probabilities"
        lengths = {(sample.id, len(sample.sampled)) for sample in samples}
        replayed = worker.replayed_rollouts.get(index)
        for seen in [*replayed.samples, *(replayed.lagged or [])] if replayed else []:
            arrays = (value for value in vars(seen).values() if isinstance(value, np.ndarray))
            if not _follow(seen.logprobs, *arrays) or (seen.sample, len(seen.logprobs)) not in lengths:
                yield f"the replay of rollout {index} speaks of other samples"
        for one in rescored:
            counts = {len(scores) for scores in (one.first, one.second, one.shaped, one.with_prompt or one.first)}
            counts |= set(map(len, one.functions.values()))
            if one.rollout == index and not one.error and counts != {len(samples)}:
                yield f"the second scores of rollout {index} are for other samples"


def _is_whole(sample: Trajectory) -> bool:
    if not (_follow(sample.tokens) and _follow(sample.sampled, sample.logprobs, sample.token_advantages)):
        return False
    rising = np.diff(sample.sampled, prepend=sample.prompt_length - 1, append=len(sample.tokens)) > 0
    return sample.prompt_length >= 0 and bool(rising.all())


def _of_updates(worker: WorkerEvidence) -> Iterator[str]:
    for index, update in worker.updates.items():
        if update.index != index:
            yield f"update {index} calls itself {update.index}"
        segments = worker.segments[index]
        loops = {len(one.slopes) for one in segments if one.slopes is not None}
        if 0 in loops or len(loops) > 1:
            yield f"the rows of update {index} have slopes for different numbers of loops"
        for one in segments:
            values = [one.token_advantages, one.logprobs, one.old_logprobs, one.ref_logprobs, one.entropies]
            if not (_follow(one.tokens) and _follow(one.trained, *values, *([] if one.slopes is None else one.slopes))):
                yield f"a row of update {index} has other counts of tokens and values"
        replayed = worker.replayed_updates.get(index)
        pairs = [(one, seen) for one, seen in zip(segments, replayed.rows if replayed else [], strict=False) if seen]
        if (replayed and len(replayed.rows) not in (0, len(segments))) or not all(
            _follow(one.trained, seen.logprobs, seen.untempered, seen.unrenormalised, seen.entropies)
            for one, seen in pairs
        ):
            yield f"the replay of update {index} speaks of other rows"
        if not _arrays_fit(worker, index, len(pairs) if replayed else len(segments)):
            yield f"the probes of update {index} do not fit its tensors and rows"


def _arrays_fit(worker: WorkerEvidence, index: int, rows: int) -> bool:
    update, probes, gradients = worker.updates[index], worker.probes.get(index), worker.row_gradients.get(index)
    if probes is None:
        return True
    shapes = {array.shape for array in vars(probes).values() if array is not None}
    if shapes != {(probes.tensor.size,)} or not np.isin(probes.tensor, np.arange(len(update.tensors))).all():
        return False
    if (passes := worker.passes.get(index)) and not _passes_fit(passes, worker.segments[index], probes.tensor.size):
        return False
    return gradients is None or (
        {gradients.reward.shape, gradients.kl.shape, gradients.entropy.shape} == {(rows, gradients.columns.size)}
        and bool(np.isin(gradients.columns, np.arange(probes.tensor.size)).all())
    )


def _passes_fit(passes: PassGradients, segments: list[Segment], probes: int) -> bool:
    return (
        passes.gradients.shape[1:] == passes.columns.shape == (passes.columns.size,)
        and bool(np.isin(passes.columns, np.arange(probes)).all())
        and bool(np.isin(passes.of_micro_batch, np.arange(-1, len(passes.gradients))).all())
        and all(0 <= segment.micro_batch < len(passes.of_micro_batch) for segment in segments)
    )


def _follow(leader: np.ndarray, *arrays: np.ndarray | None) -> bool:
    return all(array is None or array.shape == (leader.size,) for array in (leader, *arrays))
