"""The continuous phase beside the run that was stopped and resumed, by update: as a table, and as curves for SVG."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlqual.evidence.metrics import step_metrics
from rlqual.evidence.views import ArmEvidence, PhaseEvidence, Step
from rlqual.gates.divergence.difference import Difference
from rlqual.gates.divergence.samples import drew_alike
from rlqual.gates.divergence.walk import Walk
from rlqual.report.phrases import number

_MOST_ROWS = 12

LEFT, RIGHT, TOP, BOTTOM = 52, 308, 22, 132
_MOST_POINTS = 200
_TITLES = {"reward": "Mean reward", "grad_norm": "Gradient norm, before clipping", "response_length": "Response tokens"}

Shown = dict[str, Any]  # for the template


@np.errstate(all="ignore")
def pairs(arm: ArmEvidence) -> list[Shown]:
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
    restart = next((index for index, pair in enumerate(found) if pair["phase"] == "resume"), 0)
    parting = next((index for index, pair in enumerate(found) if False in pair["comparisons"]), 0)
    centres = (0, restart, parting, len(found) - 1)
    return [pair for index, pair in enumerate(found) if any(abs(index - centre) <= 1 for centre in centres)]


def heldout_agreement(arm: ArmEvidence) -> tuple[int, int] | None:
    """How many held-out prompts decode to the same tokens, and of how many."""
    continuous, resumed = _decodes(arm.continuous), _decodes(arm.resume)
    if not continuous or not resumed:
        return None
    return sum(resumed.get(prompt) == tokens for prompt, tokens in continuous.items()), len(continuous)


def _pair(step: Step, twin: Step, same_samples: bool | None, differences: list[Difference]) -> Shown:
    topics = {own.topic for own in differences if own.stage in ("update", "state")}
    parts = {own.topic for own in differences if own.stage == "state"} - {"weights", "optimizer", "reference"}
    comparisons = [same_samples]  # whether each is the same; None where it was not recorded
    for field, differs in (("weights", "weights" in topics), ("optimizer", "optimizer" in topics), ("parts", parts)):
        recorded = all(getattr(share.state, field, None) for share in (*step.shares, *twin.shares))
        comparisons.append(not differs if recorded else None)
    norms = step.gradient_norm, twin.gradient_norm
    return {"index": twin.index, "phase": twin.phase, "gradient_norms": norms, "comparisons": comparisons}


def _decodes(phase: PhaseEvidence) -> dict[str, list[int]]:
    heldouts = (worker.heldout for worker in phase.workers if worker.heldout)
    return {decode.prompt_id: decode.tokens for heldout in heldouts for decode in heldout.decodes}


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    label: str


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float
    end: float

    def at(self, value: float) -> float:
        span = self.high / 2 - self.low / 2  # halves, as the whole span may overflow
        share = (value / 2 - self.low / 2) / span if span else 0.5
        return round(self.start + share * (self.end - self.start), 1)


def plots(arm: ArmEvidence) -> list[Shown]:
    continuous = step_metrics(arm.continuous)
    restarted = step_metrics(arm.split) | step_metrics(arm.resume, arm.split)
    split_after = arm.declared.split_after if arm.declared and arm.resume.steps else None
    found = []
    for key, title in _TITLES.items():
        curves = [{update: row[key] for update, row in run.items() if key in row} for run in (continuous, restarted)]
        if any(curves):
            found.append(_plot(title, curves[0], curves[1], split_after))
    return found


def _plot(title: str, continuous: dict[int, float], restarted: dict[int, float], split_after: int | None) -> Shown:
    updates = sorted({*continuous, *restarted})
    points = [*continuous.items(), *restarted.items()]
    finite = [value for _, value in points if math.isfinite(value)]
    low, high = min([0.0, *finite]), max([0.0, *finite])
    across = _Axis(updates[0], updates[-1], LEFT + 10, RIGHT - 10)
    up = _Axis(low, high if high > low else 1.0, BOTTOM, TOP)
    kept = set(_spread(updates, _MOST_POINTS))

    def marks(curve: dict[int, float]) -> list[Mark]:
        drawn = ((update, value) for update, value in curve.items() if update in kept and math.isfinite(value))
        return [
            Mark(across.at(update), up.at(value), f"update {update}: {number(value, 6)}") for update, value in drawn
        ]

    broken = {update: value for update, value in points if not math.isfinite(value)}
    return {
        "title": title,
        "continuous": marks(continuous),
        "restarted": marks(restarted),
        "not_finite": [Mark(across.at(at), TOP - 6, number(broken[at])) for at in _spread(sorted(broken), 8)],
        "x_ticks": [Mark(across.at(update), BOTTOM + 16, str(update)) for update in _spread(updates, 6)],
        "y_ticks": [Mark(LEFT - 6, up.at(y), number(y, 2)) for y in (up.low, up.low / 2 + up.high / 2, up.high)],
        "restart_x": across.at(split_after + 0.5) if split_after and updates[0] <= split_after < updates[-1] else None,
    }


def _spread(updates: list[int], most: int) -> list[int]:
    """Evenly many, with both ends."""
    if len(updates) <= most:
        return updates
    return [updates[round(index * (len(updates) - 1) / (most - 1))] for index in range(most)]
