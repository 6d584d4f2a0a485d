"""One run's rollouts, trained batches and norms, joined into a phase."""

import dataclasses
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from rlqual.adapters.dumps.archive import Unreadable
from rlqual.adapters.dumps.folder import Found
from rlqual.adapters.dumps.rollout_dump import RolloutDump, prompt_id
from rlqual.adapters.dumps.train_dump import TrainedRollout, TrainRecord, merge_ranks
from rlqual.evidence.arrays import floats, integers
from rlqual.evidence.records import Outcome, Rollout, TensorStep, Update
from rlqual.evidence.trajectories import Segment, Trajectory
from rlqual.evidence.views import PhaseEvidence, WorkerEvidence
from rlqual.gates.replay.estimates import Estimate


@dataclass
class Joined:
    phase: PhaseEvidence
    damage: list[str] = field(default_factory=list)
    unjoined: set[str] = field(default_factory=set)
    repeats: int = 0
    groups_known: bool = True
    per_token_advantages: bool = False

    @property
    def with_advantages(self) -> list[Segment]:
        return [segment for step in self.phase.steps for segment in step.segments if segment.advantage is not None]


def join(name: str, found: Found, group_size: int | None) -> Joined:
    worker = WorkerEvidence(0)
    joined = Joined(PhaseEvidence(name, [worker], Outcome("finished")))
    tensors = _norms(found)
    for index in sorted(found.rollouts.keys() | {rollout for rollout, _ in found.train_files} | tensors.keys()):
        dump, rows = found.rollouts.get(index), list[Segment]()
        samples = dump.samples if dump else []
        if dump and dump.misaligned:
            joined.phase.misaligned[index] = dump.misaligned
        joined.groups_known &= dump is None or dump.groups_known
        if files := [file for (rollout, _), file in found.train_files.items() if rollout == index]:
            try:
                trained = merge_ranks(files, len(dump.samples) if dump else None)
                ordered = _in_rollout_order(trained.samples, dump)
            except Unreadable as problem:
                joined.damage.append(f"{found.root}, train dump of rollout {index}: {problem}")
                continue
            samples = samples or _samples_from_training(joined, ordered, trained, group_size)
            rows = [_row(joined, index, at, sample) for at, sample in enumerate(ordered)]
            samples = [_completed(*parts) for parts in zip(samples, ordered, rows, strict=True)]
            joined.repeats += trained.repeats
            joined.unjoined |= trained.unjoined
            if any(file.version == 2 and (file.several_steps or len(tensors.get(index, [])) > 1) for file in files):
                joined.phase.drifting.add(index)
        if samples:
            worker.rollouts[index], worker.trajectories[index] = Rollout(index, index - 1, index - 1), samples
        if rows or index in tensors:
            worker.updates[index], worker.segments[index] = Update(index, tensors.get(index, [])), rows
    return joined


def _norms(found: Found) -> dict[int, list[TensorStep]]:
    """A critic's norm counts only if it is not finite; one without a rollout in its name comes after all others."""
    known = [*found.rollouts, *(rollout for rollout, _ in found.train_files)]
    known += [norm.rollout for norm in found.norms if norm.rollout is not None]
    by_rollout = defaultdict(list)
    for norm, value in sorted(found.norms.items(), key=lambda item: item[0].step):
        if not (norm.critic and math.isfinite(value)):
            name = f"the {'critic' if norm.critic else 'actor'}'s step {norm.step}"
            rollout = max(known, default=-1) + 1 if norm.rollout is None else norm.rollout
            by_rollout[rollout].append(TensorStep(name, 0, "float32", True, value))
    return by_rollout


def _in_rollout_order(samples: list[TrainRecord], dump: RolloutDump | None) -> list[TrainRecord]:
    if all(sample.position is not None for sample in samples):
        places = [sample.position or 0 for sample in samples]
    elif dump is None:
        return sorted(samples, key=lambda sample: sample.index or 0)
    else:  # by index; the parts of an episode may share one, and are then told apart by their tokens
        times, free = Counter(dump.indices), defaultdict(list)

        def key_of(index: int | None, tokens: list[int]) -> tuple[int | None, ...]:
            return (index, *tokens) if times[index] > 1 else (index,)

        for index, drawn in zip(dump.indices, dump.samples, strict=True):
            free[key_of(index, drawn.tokens.tolist())].append(drawn.id)
        keys = [key_of(sample.index, sample.prompt + sample.response) for sample in samples]
        places = [free[key].pop(0) if free[key] else -1 for key in keys]
    if sorted(places) != list(range(len(samples))):
        raise Unreadable(
            "its samples are not those of the rollout, each once. Check that all files are there, and are of one run"
        )
    return [sample for _, sample in sorted(zip(places, samples, strict=True), key=lambda pair: pair[0])]


def _samples_from_training(
    joined: Joined, ordered: list[TrainRecord], trained: TrainedRollout, size: int | None
) -> list[Trajectory]:
    placed = all(sample.position is not None or sample.index is not None for sample in ordered)
    rewards = trained.raw_rewards if trained.raw_rewards and placed else [None] * len(ordered)
    samples = [
        Trajectory.of(
            own.prompt,
            own.response,
            own.mask if len(own.mask) == len(own.response) else None,
            id=at,
            prompt_id=prompt_id(own.prompt),
            finish="length" if own.truncated else "stop",
            reward=rewards[at] if own.raw_reward is None else own.raw_reward,
            episode=own.episode,
            second_hand=True,
        )
        for at, own in enumerate(ordered)
    ]
    stored = np.array([own.normalised for own in ordered], dtype=float)
    size = size or _group_size(samples, stored)
    numbers = {prompt: at for at, prompt in enumerate(dict.fromkeys(sample.prompt_id for sample in samples))}
    groups = [s.id // size if size else numbers[s.prompt_id] for s in samples]
    # A hook may save other raw rewards than those that it normalises.
    flat = len({(group, sample.reward) for group, sample in zip(groups, samples, strict=True)}) == len(set(groups))
    hidden = flat and np.isfinite(stored).all() and len(set(zip(groups, stored, strict=True))) > len(set(groups))
    if not size or len(samples) % size or not placed or hidden or all(s.reward is None for s in samples):
        joined.groups_known = False
    prompts: dict[int, str] = {}  # later turns have longer prompts
    return [
        dataclasses.replace(sample, group=group, prompt_id=prompts.setdefault(group, sample.prompt_id))
        for sample, group in zip(samples, groups, strict=True)
    ]


def _group_size(samples: list[Trajectory], stored: np.ndarray) -> int | None:
    """The largest whose blocks each hold one prompt, and normalise the raw rewards to the stored ones."""
    rewards = [sample.reward for sample in samples]
    if not all(reward is not None and math.isfinite(reward) for reward in rewards):
        return None
    run = math.gcd(len(samples), *(s.id for s in samples[1:] if s.prompt_id != samples[s.id - 1].prompt_id))
    for size in (size for size in range(run, 1, -1) if run % size == 0):
        groups = [sample.id // size for sample in samples]
        if any(Estimate(rewards, groups, "group_mean", std, 1e-6).gives(stored) for std in ("group_sample", "none")):
            return size
    return None


def _row(joined: Joined, rollout: int, at: int, sample: TrainRecord) -> Segment:
    length, start = len(sample.response), len(sample.prompt)
    aligned: dict[str, list[bool] | list[float]] = {"loss_masks": sample.mask, **sample.per_token}
    for key, values in aligned.items():
        if len(values) != length:
            problem = f"sample {at} has {len(values)} items of `{key}` for {length} response tokens"
            joined.phase.misaligned.setdefault(rollout, problem)
            sample.per_token.pop(key, None)
    kept = np.flatnonzero(sample.mask[:length])
    on_kept = {key: floats(values)[kept] for key, values in sample.per_token.items()}
    advantages = sample.per_token.get("advantages", [])
    # NaN times a mask of 0 is still NaN.
    shown = [value for value in advantages if not math.isfinite(value)]
    shown = shown or [advantages[at] for at in kept if advantages] or advantages
    joined.per_token_advantages |= min(shown, default=0) < max(shown, default=0)
    return Segment(
        rollout=rollout,
        sample=at,
        tokens=integers(sample.prompt + sample.response),
        trained=integers(kept + start),
        advantage=max(shown, key=abs, default=sample.normalised if "advantages" in sample.per_token else None),
        logprobs=on_kept.get("log_probs"),
        ref_logprobs=on_kept.get("ref_log_probs"),
    )


def _completed(sample: Trajectory, trained: TrainRecord, segment: Segment) -> Trajectory:
    advantage = segment.advantage
    if advantage is not None and math.isfinite(advantage):
        if sample.reward is None:  # here that is a reward which was not saved, so there is nothing to replay
            advantage = None
        elif trained.normalised is not None:
            advantage = trained.normalised
    logprobs = sample.logprobs
    if logprobs is None and len(trained.response) == len(sample.completion):
        saved = trained.per_token.get("rollout_log_probs")
        logprobs = None if saved is None else floats(saved)[sample.sampled - sample.prompt_length]
    return dataclasses.replace(sample, advantage=advantage, logprobs=logprobs)
