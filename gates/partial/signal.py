"""A kept advantage and a gradient, where rewards, trained batches or norms may each be missing."""

import math

from rlqual.gates.case import Case, Failed, Place, Unmeasured
from rlqual.gates.chain.signal import is_mixed, signal_rows
from rlqual.gates.phrases import some


def nonzero_masked_advantages(case: Case) -> None:
    timeline = case.continuous
    rows = [row for step in timeline.steps for row in step.rows if row.advantage is not None]
    tokens = sum(len(row.trained) for row in rows if row.advantage and math.isfinite(row.advantage))
    if rows and not case.declared.grouped:
        case.measured.update(tokens=tokens, tokens_required=1)
        if not tokens:
            raise case.never_seen(
                f"none of the {len(rows)} trained rows has a nonzero advantage on a token that the loss keeps",
                "Check the loss mask and the advantage estimator.",
            )
        case.held_in_part("advantages are kept, but not relative to a group, so they may not come from the reward")
        return
    mixed = [s for batch in timeline.batches for group in batch.groups.values() if is_mixed(group) for s in group]
    if case.declared.grouped and any(sample.tokens for sample in mixed) and not any(s.kept_offsets for s in mixed):
        raise case.never_seen(
            f"no unmasked token can have an advantage: all {len(mixed)} samples of mixed groups are masked whole",
            "Check what masks or removes samples before training.",
        )
    raise Unmeasured(case.declared.absent.get("nonzero-masked-advantages", "no advantage of a mixed group was saved"))


def finite_gradients(case: Case) -> None:
    """Reached once every reward and norm is known to be finite."""
    timeline, objective = case.continuous, case.declared.objective
    steps = [step for step in timeline.steps if step.gradient_norm is not None]
    if not steps:
        raise Unmeasured(
            f"no gradient norm was saved. {case.declared.advice.get('finite-gradients:record', '')}".strip()
        )
    case.cover("updates", recorded=len(timeline.steps), compared=len(steps))
    if len(steps) < len(timeline.steps):
        case.could_not_look(f"only {len(steps)} of {len(timeline.steps)} updates have a saved gradient norm")
    case.measured["gradient_norms"] = [step.gradient_norm for step in steps]
    moving = [step for step in steps if step.gradient_norm]
    if not moving and any(step.rows for step in timeline.steps) and not any(step.rows for step in steps):
        raise Unmeasured("the saved gradient norms are 0, but none belongs to a saved batch")
    if not moving:
        raise Failed(
            Place("continuous", steps[0].index),
            f"the gradient is zero in every update (update {some(step.index for step in steps)})",
            "Look for rewards without spread, an empty loss mask, or a detach in the policy loss.",
        )
    taught = [
        step.index
        for step in moving
        if (
            signal_rows(timeline, step)
            if case.declared.grouped
            else any(row.trained and row.advantage for row in step.rows)
        )
    ]
    found = f"the gradient is finite, and nonzero in {len(moving)} of {len(steps)} updates"
    if not taught:
        raise Unmeasured(
            f"{found}, but a KL or entropy term alone could have made it, as none of them is known to have an "
            "advantage on a kept token; save the trained batches too"
        )
    if objective.kl_beta != 0 or objective.entropy_coef:
        raise Unmeasured(
            f"{found}, but a norm cannot tell the reward's gradient from a KL or entropy term's. If the run had "
            "neither, say so with --kl-loss-coef 0 --entropy-coef 0"
        )
    case.measured["updates_with_all_three_signals"] = taught
