"""convergence: held-out reward rose by more than chance explains."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from rlqual.evidence.records import Evaluation
from rlqual.gates.case import Case, Failed, Place, Unmeasured
from rlqual.reference.paired import CONFIDENCE, FEWEST_PAIRS, paired_interval


def convergence(case: Case) -> None:
    if "convergence" not in case.arm.plan.require:
        raise Unmeasured(
            "measured only where it is required: add `require: [convergence]`, with enough updates to learn"
        )
    workers = case.arm.continuous.workers
    before, after = _mean_rewards(w.before for w in workers), _mean_rewards(w.after for w in workers)
    prompts = sorted(before.keys() & after.keys())
    if not prompts or not case.arm.continuous.finished:
        raise Unmeasured("held-out reward was not sampled both before and after training")
    first, last = (np.array([means[prompt] for prompt in prompts]) for means in (before, after))
    if not np.isfinite(last - first).all():
        raise Unmeasured("a held-out reward is not finite")
    case.measured.update(prompts=len(prompts), before=first.mean().item(), after=last.mean().item())
    case.cover("held-out prompts", recorded=len(before.keys() | after.keys()), compared=len(prompts))
    if len(prompts) < FEWEST_PAIRS:
        raise Unmeasured(
            f"{len(prompts)} held-out prompts cannot show a change beyond chance; hold out {FEWEST_PAIRS} or more"
        )
    low, high = paired_interval(last - first)
    case.measured.update(gain=(last - first).mean().item(), interval=[low, high], confidence=CONFIDENCE)
    change = (
        f"held-out reward went from {first.mean():.3g} to {last.mean():.3g} "
        f"({CONFIDENCE:.0%} interval of the change: {low:+.3g} to {high:+.3g})"
    )
    rounding = 1e-9 * max(abs(first).max(), abs(last).max())
    if high < -rounding:
        cause = f"reward does not rise but falls: {change}"
        advice = "Check the sign of the loss and of the advantages, then lower the rate."
        raise Failed(Place("continuous", case.declared.updates + 1, "held-out prompts"), cause, advice)
    if low <= rounding:
        raise Unmeasured(f"{change}, which chance explains; train longer or at a higher rate, or hold out more prompts")


def _mean_rewards(evaluations: Iterable[Evaluation | None]) -> dict[str, float]:
    pooled: dict[str, list[float]] = defaultdict(list)
    for evaluation in filter(None, evaluations):
        for prompt, rewards in evaluation.rewards.items():
            pooled[prompt] += [reward for reward in rewards if reward is not None]
    return {prompt: float(np.mean(rewards)) for prompt, rewards in pooled.items() if rewards}
