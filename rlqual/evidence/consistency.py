"""Whether records that each read well also fit together. No trainer's fault can make them differ in these ways."""

import dataclasses
from collections.abc import Iterator, Sized

import numpy as np

from rlqual.evidence.declaration import Declaration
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
    for index, rollout in worker.rollouts.items():
        if rollout.index != index:
            yield f"rollout {index} calls itself {rollout.index}"
        if not all(_follow(sample.tokens, sample.logprobs, sample.mask) for sample in rollout.samples):
            yield f"rollout {index} has other counts of tokens and log-probabilities"
    for index, witnessed in worker.witnessed_rollouts.items():
        drawn = worker.rollouts[index].samples if index in worker.rollouts else []
        for seen in [*witnessed.samples, *(witnessed.lagged or [])]:
            lists = (value for value in vars(seen).values() if isinstance(value, list))
            lengths = {len(sample.tokens) for sample in drawn if sample.id == seen.sample}
            if len(seen.logprobs) not in lengths or not _follow(seen.logprobs, *lists):
                yield f"the witness of rollout {index} speaks of other samples"
    for rescored in worker.witnessed_rewards.rollouts if worker.witnessed_rewards else []:
        scored = worker.rollouts.get(rescored.rollout)
        lists_ = (rescored.first, rescored.second, rescored.shaped, rescored.with_prompt)
        if scored is None or not (rescored.error or _follow(scored.samples, *lists_)):
            yield f"the second scores of rollout {rescored.rollout} are for other samples"


def _of_updates(worker: WorkerEvidence) -> Iterator[str]:
    for index, update in worker.updates.items():
        if update.index != index:
            yield f"update {index} calls itself {update.index}"
        loops = {len(row.slopes) for row in update.rows if row.slopes is not None}
        if 0 in loops or len(loops) > 1:
            yield f"the rows of update {index} have slopes for different numbers of loops"
        for row in update.rows:
            if not _follow(row.trained, row.logprobs, row.old_logprobs, row.ref_logprobs, *(row.slopes or [])):
                yield f"a row of update {index} has other counts of tokens and values"
        witnessed = worker.witnessed_updates.get(index)
        pairs = zip(update.rows, witnessed.rows if witnessed else [], strict=False)
        if (witnessed and len(witnessed.rows) not in (0, len(update.rows))) or not all(
            _follow(row.trained, seen.logprobs, seen.untempered, seen.unrenormalised) for row, seen in pairs
        ):
            yield f"the witness of update {index} speaks of other rows"
        if not _arrays_fit(worker, index):
            yield f"the probes of update {index} do not fit its tensors and rows"


def _arrays_fit(worker: WorkerEvidence, index: int) -> bool:
    update, probes, gradients = worker.updates[index], worker.probes.get(index), worker.row_gradients.get(index)
    if probes is None:
        return True
    shapes = {getattr(probes, key.name).shape for key in dataclasses.fields(probes)}
    if shapes != {(probes.tensor.size,)} or not np.isin(probes.tensor, np.arange(len(update.tensors))).all():
        return False
    return gradients is None or (
        {gradients.reward.shape, gradients.kl.shape, gradients.entropy.shape}
        == {(len(update.rows), gradients.columns.size)}
        and bool(np.isin(gradients.columns, np.arange(probes.tensor.size)).all())
    )


def _follow(leader: Sized, *lists: Sized | None) -> bool:
    return all(values is None or len(values) == len(leader) for values in lists)
