"""Settings that a loop did not declare, read off its evidence, so that no default of ours can fail a gate."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from rlqual.evidence import Timeline
from rlqual.evidence.declaration import Declaration, with_inferred
from rlqual.gates.chain.signal import is_mixed
from rlqual.gates.objective import is_truncated


def completed(declared: Declaration, timeline: Timeline) -> Declaration:
    for key, infer in _RULES.items():
        if declared.omits(key) and (value := infer(declared, timeline)):
            declared = with_inferred(declared, {key: value})
    return declared


def _all_left_out(samples: list[tuple[int, int]], timeline: Timeline) -> bool:
    trained = {(segment.rollout, segment.sample) for step in timeline.steps for segment in step.trained_rows}
    return bool(trained and samples) and trained.isdisjoint(samples)


def _masks_truncated(declared: Declaration, timeline: Timeline) -> bool:
    cut = [(b.index, sample.id) for b in timeline.batches for sample in b.samples if is_truncated(sample, declared)]
    return _all_left_out(cut, timeline)


def _filter_on(declared: Declaration, timeline: Timeline) -> str | None:
    groups = ((batch.index, group) for batch in timeline.batches for group in batch.groups.values())
    shaped = ((rollout, group) for rollout, group in groups if group[0].raw_reward is not None and is_mixed(group))
    flat = [(rollout, one.id) for rollout, group in shaped if not is_mixed(group, before_shaping=True) for one in group]
    return "raw_reward" if _all_left_out(flat, timeline) else None


def _drops_flat_groups(declared: Declaration, timeline: Timeline) -> bool:
    raw = declared.data.filter_on == "raw_reward"
    groups = ((batch.index, group) for batch in timeline.batches for group in batch.groups.values())
    flat = [(rollout, sample.id) for rollout, group in groups if not is_mixed(group, raw) for sample in group]
    return _all_left_out(flat, timeline)


def _passes(declared: Declaration, timeline: Timeline) -> int | None:
    """A sample that comes twice in one update is no second pass."""
    seen = (key for step in timeline.steps for key in {(segment.rollout, segment.sample) for segment in step.segments})
    most = max(Counter(seen).values(), default=1)
    return most if most > 1 else None


def _updates_per_rollout(declared: Declaration, timeline: Timeline) -> int | None:
    served = Counter(rollout for step in timeline.steps for rollout in step.rollouts)
    most = max(served.values(), default=1)
    return most + (len(served) == 1) if most > 1 else None  # the only rollout may not be used up


def _clip_norm(declared: Declaration, timeline: Timeline) -> float | None:
    for step in timeline.steps:
        probes = step.workers[0].probes.get(step.index)
        before, after = (np.linalg.norm(probes.gradient), np.linalg.norm(probes.clipped)) if probes else (0, 0)
        if 0 < after < 0.99 * before and math.isfinite(step.gradient_norm or math.nan):
            return float(f"{after / before * (step.gradient_norm or 0):.4g}")
    return None


def _undecayed(declared: Declaration, timeline: Timeline) -> list[str] | None:
    tensors = [tensor for step in timeline.steps[:1] for tensor in step.shares[0].tensors]
    return [t.name for t in tensors if t.weight_decay == 0] if any(t.weight_decay for t in tensors) else None


_RULES: dict[str, Callable[[Declaration, Timeline], Any]] = {
    "objective.mask_truncated": _masks_truncated,
    "data.filter_on": _filter_on,
    "data.drops_flat_groups": _drops_flat_groups,
    "data.passes": _passes,
    "data.updates_per_rollout": _updates_per_rollout,
    "optimizer.clip_norm": _clip_norm,
    "optimizer.undecayed": _undecayed,
}
