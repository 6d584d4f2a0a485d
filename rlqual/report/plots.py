"""Curves by update, laid out for SVG: the continuous phase as a line, and the restarted run as rings on it."""

import math
from dataclasses import dataclass

from rlqual.evidence.metrics import step_metrics
from rlqual.evidence.views import ArmEvidence
from rlqual.report.phrases import number

LEFT, RIGHT, TOP, BOTTOM = 52, 308, 22, 132
_MOST_POINTS = 200
_TITLES = {"reward": "Mean reward", "grad_norm": "Gradient norm, before clipping", "response_length": "Response tokens"}


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    label: str


@dataclass(frozen=True)
class Plot:
    title: str
    continuous: list[Mark]
    restarted: list[Mark]
    not_finite: list[Mark]
    x_ticks: list[Mark]
    y_ticks: list[Mark]
    restart_x: float | None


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


def plots(arm: ArmEvidence) -> list[Plot]:
    continuous = step_metrics(arm.continuous)
    restarted = step_metrics(arm.split) | step_metrics(arm.resume, arm.split)
    split_after = arm.declared.split_after if arm.declared and arm.resume.steps else None
    found = []
    for key, title in _TITLES.items():
        curves = [{update: row[key] for update, row in run.items() if key in row} for run in (continuous, restarted)]
        if any(curves):
            found.append(_plot(title, curves[0], curves[1], split_after))
    return found


def _plot(title: str, continuous: dict[int, float], restarted: dict[int, float], split_after: int | None) -> Plot:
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
    return Plot(
        title,
        marks(continuous),
        marks(restarted),
        [Mark(across.at(update), TOP - 6, number(broken[update])) for update in _spread(sorted(broken), 8)],
        [Mark(across.at(update), BOTTOM + 16, str(update)) for update in _spread(updates, 6)],
        [Mark(LEFT - 6, up.at(value), number(value, 2)) for value in (up.low, up.low / 2 + up.high / 2, up.high)],
        across.at(split_after + 0.5) if split_after and updates[0] <= split_after < updates[-1] else None,
    )


def _spread(updates: list[int], most: int) -> list[int]:
    """Evenly many, with both ends."""
    if len(updates) <= most:
        return updates
    return [updates[round(index * (len(updates) - 1) / (most - 1))] for index in range(most)]
