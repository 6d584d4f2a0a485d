"""Where two runs' files differ, update by update."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlqual.evidence.checkpoints import CheckpointSummary
from rlqual.evidence.records import Sample, TrainedRow
from rlqual.evidence.views import Batch, Step, Timeline
from rlqual.gates.divergence import prompts_of
from rlqual.gates.phrases import some

BEYOND_KERNELS = 0.1  # relative; the order of a sum does not move a norm or a moment this far


@dataclass(frozen=True)
class Parting:
    topic: str
    detail: str
    certain: bool = False  # no nondeterminism explains it


def batch_parting(one: Batch, other: Batch, timeline: Timeline) -> Parting | None:
    if sorted(prompts_of(one)) != sorted(prompts_of(other)):
        drawn = sorted(prompts_of(other))
        earlier = [b.index for b in timeline.batches if b.index < one.index and sorted(prompts_of(b)) == drawn]
        detail = f"it trains on other prompts ({len(set(drawn) - set(prompts_of(one)))} of {len(drawn)} are not due)"
        if earlier:
            return Parting("prompts", f"{detail}, which replays the data order of rollout {earlier[0]}", True)
        # Gaps in the groups' numbers show over-sampling, where the sampler's luck decides which prompts stay.
        return Parting("prompts", detail, certain=not any(map(_has_gaps, [other, *timeline.batches])))
    views: list[tuple[str, Callable[[Sample], Any]]] = [
        ("samples", lambda s: (s.prompt_id, s.tokens or s.text)),
        ("rewards", lambda s: (s.prompt_id, s.tokens or s.text, s.reward)),
        ("sampler's log-probabilities", lambda s: (s.prompt_id, s.tokens, s.logprobs)),
    ]
    for what, view in views:
        if what.startswith("sampler's") and not all(any(s.logprobs for s in b.samples) for b in (one, other)):
            continue
        if sorted(repr(view(s)) for s in one.samples) != sorted(repr(view(s)) for s in other.samples):
            return Parting(what, f"its {what} differ")
    return None


def step_parting(one: Step, other: Step, same_samples: bool) -> Parting | None:
    views: list[tuple[str, Callable[[TrainedRow], Any]]] = [
        ("trained tokens", lambda row: (row.tokens, row.trained)),
        ("advantages", lambda row: row.advantage),
        ("trainer's log-probabilities", lambda row: row.logprobs),
        ("KL reference's log-probabilities", lambda row: row.ref_logprobs),
    ]
    found = None
    for what, view in views:
        ours, theirs = ([view(row) for row in step.rows] for step in (one, other))
        if all(any(value is not None for value in side) for side in (ours, theirs)) and repr(ours) != repr(theirs):
            found = found or Parting(what, f"its {what} differ")
    norms, other_norms = ({t.name: t.gradient_norm or 0.0 for t in step.shares[0].tensors} for step in (one, other))
    for name in (name for name in norms if repr(norms[name]) != repr(other_norms.get(name, norms[name]))):
        far = same_samples and abs(other_norms[name] - norms[name]) > BEYOND_KERNELS * norms[name]
        detail = f"its gradient norm is {other_norms[name]:.9g} for {norms[name]:.9g} ({name})"
        if far or not found:
            return Parting("gradient", detail + " on the same samples" * far, far)
    return found


def checkpoint_parting(one: CheckpointSummary, other: CheckpointSummary, same_samples: bool) -> Parting | None:
    for name in (name for name, count in one.steps.items() if other.steps.get(name, count) != count):
        return Parting("optimizer", f"Adam's step count is {other.steps[name]:g} for {one.steps[name]:g}", True)
    for name in (name for name, value in one.schedule.items() if other.schedule.get(name, value) != value):
        return Parting("schedule", f"{name} is {other.schedule[name]} for {one.schedule[name]}", True)
    changed = [
        name for name in shared_tensors(one, other) if one.tensors[name].checksum != other.tensors[name].checksum
    ]
    if not changed:
        return None
    moments = [n for n in shared_tensors(one, other) if n in one.of_role("first", "second") and one.tensors[n].nonzero]
    odd_moments = sorted(set(moments) & set(changed))
    odd_weights = [name for name in changed if name in one.of_role("weight", "master")]
    # Chance reaches every trained tensor, and reaches the weights whenever it moves the moments far.
    confined = 2 * len(odd_moments) <= len(moments) and bool(moments)
    far = _gap(one, other, odd_moments) > BEYOND_KERNELS
    weights_agree = not odd_weights and any(name in other.tensors for name in one.of_role("weight", "master"))
    parts = [
        f"{what} differ in {len(names)} tensors ({some(names, 1)})"
        for what, names in (("Adam's moments", odd_moments), ("the weights", odd_weights))
        if names
    ]
    detail = " and ".join(parts) or f"{some(changed, 1)} differs"
    return Parting(
        "optimizer" if odd_moments else "weights", detail, confined or (far and (same_samples or weights_agree))
    )


def shared_tensors(one: CheckpointSummary, other: CheckpointSummary) -> list[str]:
    return [name for name in one.tensors if name in other.tensors]


def _gap(one: CheckpointSummary, other: CheckpointSummary, names: list[str]) -> float:
    """Relative, in the median tensor."""
    pairs = [(one.tensors[name].probes, other.tensors[name].probes) for name in names]
    gaps = [np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in pairs if len(a) == len(b) and a.any()]
    return float(np.median(gaps)) if gaps else 0.0


def _has_gaps(batch: Batch) -> bool:
    return bool(batch.groups) and max(batch.groups) - min(batch.groups) >= len(batch.groups)
