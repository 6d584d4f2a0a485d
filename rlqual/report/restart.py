"""The continuous phase beside the run that was stopped and resumed, update by update."""

from dataclasses import dataclass

import numpy as np

from rlqual.evidence.views import ArmEvidence, PhaseEvidence, Step
from rlqual.gates.divergence.difference import Difference
from rlqual.gates.divergence.samples import drew_alike
from rlqual.gates.divergence.walk import Walk

_MOST_ROWS = 12


@dataclass(frozen=True)
class Pair:
    update: int
    phase: str
    gradient_norms: tuple[float | None, float | None]
    comparisons: list[bool | None]  # samples, weights, optimizer, other state: the same? None: not recorded


@np.errstate(all="ignore")
def pairs(arm: ArmEvidence) -> list[Pair]:
    """Of a long run, the updates at its ends, around the restart and around the first difference."""
    one, other = arm.timelines
    steps, other_steps = ({step.index: step for step in timeline.steps} for timeline in (one, other))
    walk, found, same_samples = Walk(one, other), [], None
    for item in walk:
        if item.what == "samples":
            same_samples = drew_alike(item.differences)
        elif item.is_step:
            found.append(_pair(steps[item.update], other_steps[item.update], same_samples, item.differences))
            if walk.partial:  # else a rollout serves until the next one
                same_samples = None
    if len(found) <= _MOST_ROWS:
        return found
    restart = next((index for index, pair in enumerate(found) if pair.phase == "resume"), 0)
    parting = next((index for index, pair in enumerate(found) if False in pair.comparisons), 0)
    centres = (0, restart, parting, len(found) - 1)
    return [pair for index, pair in enumerate(found) if any(abs(index - centre) <= 1 for centre in centres)]


def heldout_agreement(arm: ArmEvidence) -> tuple[int, int] | None:
    """How many held-out prompts decode to the same tokens, and of how many."""
    continuous, resumed = _decodes(arm.continuous), _decodes(arm.resume)
    if not continuous or not resumed:
        return None
    return sum(resumed.get(prompt) == tokens for prompt, tokens in continuous.items()), len(continuous)


def _pair(step: Step, twin: Step, same_samples: bool | None, differences: list[Difference]) -> Pair:
    topics = {own.topic for own in differences if own.stage in ("update", "state")}
    parts = {own.topic for own in differences if own.stage == "state"} - {"weights", "optimizer", "reference"}
    comparisons = [same_samples]
    for field, differs in (("weights", "weights" in topics), ("optimizer", "optimizer" in topics), ("parts", parts)):
        recorded = all(getattr(share.state, field, None) for share in (*step.shares, *twin.shares))
        comparisons.append(not differs if recorded else None)
    return Pair(twin.index, twin.phase, (step.gradient_norm, twin.gradient_norm), comparisons)


def _decodes(phase: PhaseEvidence) -> dict[str, list[int]]:
    heldouts = (worker.heldout for worker in phase.workers if worker.heldout)
    return {decode.prompt_id: decode.tokens for heldout in heldouts for decode in heldout.decodes}
