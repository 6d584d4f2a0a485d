"""What a launch's own steps show: the first and last window of each curve, and signs of trouble. One pass, any size."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice, pairwise
from operator import attrgetter
from typing import NamedTuple

from rlqual.compare.conclusion import listed
from rlqual.launchlogs import Launch, Step
from rlqual.launchlogs.launch import columns

# The first name that a step holds is the curve's.
CURVES = {
    "reward": (
        *("critic/score/mean", "critic/rewards/mean", "reward/avg_raw_reward", "rollout/raw_reward"),
        *("Avg Reward", "Avg Total Reward", "reward"),
    ),
    "gradient norm": ("actor/grad_norm", "policy/grad_norm", "policy/raw_grad_norm", "train/grad_norm", "grad_norm"),
    "critic gradient norm": ("critic/grad_norm", "critic/raw_grad_norm", "train/critic-grad_norm"),
    "loss": ("actor/pg_loss", "policy/policy_loss", "train/loss", "Loss", "loss"),
    "entropy": ("actor/entropy", "actor/entropy_loss", "policy/policy_entropy", "train/entropy_loss", "entropy"),
    "response length": (
        *("response_length/mean", "generate/avg_num_tokens", "rollout/response_lengths", "Mean Generation Length"),
        *("completions/mean_length", "response_length"),
    ),
    "sampler gap": ("training/rollout_probs_diff_mean", "train/train_rollout_logprob_abs_diff", "Generation KL Error"),
}
_NORMS = ("gradient norm", "critic gradient norm")
_FLAT_AFTER = 3  # two equal means are common with few samples and a reward of 0 or 1
_EXAMPLES = 5
_BATCH = 256


class Point(NamedTuple):
    step: int
    line: int
    value: float


class Window(NamedTuple):
    first: Point
    last: Point
    size: int
    mean: float


class Trouble(NamedTuple):
    kind: str
    message: str
    line: int


class Curve:
    def __init__(self, metric: str, window: int) -> None:
        self.metric = metric
        self.count = self.non_finite = 0
        self.first_non_finite: Point | None = None
        self.flat = True
        self.head: list[Point] = []
        self.tail = deque[Point](maxlen=window)
        self._window = window

    def extend(self, steps: Sequence[Step], values: Sequence[float]) -> None:
        def points(rows: Iterable[int]) -> list[Point]:
            return [Point(steps[row].number, steps[row].line, values[row]) for row in rows]

        rows = range(len(steps))
        self.count += len(steps)
        self.head += points(rows[: self._window - len(self.head)])
        self.tail += points(rows[-self._window :])
        self.flat = self.flat and all(value == self.head[0].value for value in values)
        if not math.isfinite(sum(values)) and (bad := [row for row in rows if not math.isfinite(values[row])]):
            self.non_finite += len(bad)
            self.first_non_finite = self.first_non_finite or points(bad)[0]

    @property
    def windows(self) -> list[Window]:
        """In a short run they shrink, so as not to overlap."""
        size = max(1, min(self._window, self.count // 2))
        ends = self.head[:size], list(self.tail)[-size:]
        return [Window(end[0], end[-1], size, sum(point.value for point in end) / size) for end in ends]


@dataclass
class Progress:
    """How the step numbers went."""

    count: int = 0
    first: Step | None = None
    last: Step | None = None
    strides: Counter[int] = field(default_factory=Counter)
    jumps: dict[int, list[tuple[int, int, int]]] = field(default_factory=dict)  # by size: from, to, line

    def extend(self, steps: Sequence[Step]) -> None:
        strides = self.strides
        for before, step in pairwise([self.last, *steps] if self.last else steps):
            stride = step.number - before.number
            if stride in strides or len(strides) < 1000:
                strides[stride] = seen = strides[stride] + 1
                if seen <= _EXAMPLES:
                    self.jumps.setdefault(stride, []).append((before.number, step.number, step.line))
        self.count, self.first, self.last = self.count + len(steps), self.first or steps[0], steps[-1]

    @property
    def stride(self) -> int:
        """The usual distance between logged steps; the least of them, in a tie."""
        return min((size for size in self.strides if size > 0), key=lambda s: (-self.strides[s], s), default=1)


@dataclass
class Summary:
    curves: dict[str, Curve]
    progress: Progress
    stride: int  # as its config sets it, or else as its steps went
    warnings: list[Trouble]


def summarise(launch: Launch, window: int, extra: Sequence[str]) -> Summary:
    wanted = CURVES | {name: (name,) for name in extra if name not in CURVES}
    curves, progress = _follow(launch.steps, wanted, window)
    curves |= _follow(launch.rollouts, {n: m for n, m in wanted.items() if n not in curves}, window)[0]
    stride, logging_steps = progress.stride, launch.config.get("logging_steps")
    if logging_steps and type(logging_steps.value) is int and logging_steps.value > 0:
        stride = logging_steps.value
    return Summary(curves, progress, stride, [*_curve_warnings(curves), *_order_warnings(progress, stride)])


def restart_warnings(earlier_id: str, earlier: Summary, later: Summary) -> Iterable[Trouble]:
    """For a launch that follows another in one file."""
    end, start = earlier.progress.last, later.progress.first
    if not end or not start:
        return
    where = f"it starts at step {start.number}, and {earlier_id} ended at step {end.number}"
    if start.number <= end.number:
        yield Trouble("repeated-steps", f"steps are repeated after a restart: {where}", start.line)
    elif start.number - end.number > max(later.stride, earlier.progress.stride):
        yield Trouble("skipped-steps", f"steps are skipped after a restart: {where}", start.line)


def _follow(
    steps: Iterable[Step], wanted: dict[str, tuple[str, ...]], window: int
) -> tuple[dict[str, Curve], Progress]:
    curves: dict[str, Curve] = {}
    progress = Progress()
    for names, alike in groupby(steps, attrgetter("names")):
        shown = []
        for label, candidates in wanted.items():
            candidates = (curves[label].metric,) if label in curves else candidates
            if metric := next((name for name in candidates if name in names), None):
                shown.append(curves.setdefault(label, Curve(metric, window)))
        # A resumed run validates at the step that it loaded, and that repeats nothing.
        trained = not all(name.startswith(("val", "eval", "test", "timing", "perf")) for name in names)
        while batch := list(islice(alike, _BATCH)):
            for curve, values in zip(shown, columns(batch, [names.index(c.metric) for c in shown]), strict=True):
                curve.extend(batch, values)
            if trained and "train_runtime" not in names:
                progress.extend(batch)
    return curves, progress


def _curve_warnings(curves: dict[str, Curve]) -> Iterable[Trouble]:
    for label in (*_NORMS, "loss", "reward"):
        if (curve := curves.get(label)) and (first := curve.first_non_finite):
            yield Trouble(
                f"non-finite-{label.replace(' ', '-')}",
                f"the {label} ({curve.metric}) is non-finite in {curve.non_finite} of {curve.count} steps, "
                f"first {first.value} at step {first.step}",
                first.line,
            )
    for label in _NORMS:
        if (curve := curves.get(label)) and curve.flat and curve.head[0].value == 0 and curve.count > 1:
            message = f"the {label} ({curve.metric}) is zero in all {curve.count} steps, to the digits shown"
            yield Trouble(f"zero-{label.replace(' ', '-')}", message, curve.head[0].line)
    if (curve := curves.get("reward")) and curve.flat and curve.count >= _FLAT_AFTER:
        message = f"the reward ({curve.metric}) is flat: {curve.head[0].value:g} in all {curve.count} steps"
        yield Trouble("flat-reward", message, curve.head[0].line)


def _order_warnings(progress: Progress, stride: int) -> Iterable[Trouble]:
    for kind, sizes in (
        ("repeated", [size for size in progress.jumps if size <= 0]),
        ("skipped", [size for size in progress.jumps if size > stride]),
    ):
        if jumps := sorted((jump for size in sizes for jump in progress.jumps[size]), key=lambda jump: jump[2]):
            shown = [f"{before} is followed by {after}" for before, after, _ in jumps[:_EXAMPLES]]
            if more := sum(progress.strides[size] for size in sizes) - len(shown):
                shown.append(f"{more} more")
            yield Trouble(f"{kind}-steps", f"steps are {kind}: {listed(shown)}", jumps[0][2])
