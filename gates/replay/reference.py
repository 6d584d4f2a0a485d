"""The part of logprob-agreement that follows the KL reference's weights: they stand still, or move as declared."""

from itertools import pairwise

import numpy as np

from rlqual.evidence import Step
from rlqual.evidence.declaration import LOOP
from rlqual.gates.case import Case, Failed, Unmeasured

FROZEN_COPY = "Keep a frozen copy of the initial model, and score it as the policy is scored."
_SYNC = "Check that the sync gets the live reference and the policy, and counts optimizer steps."


def reference_moves_as_declared(case: Case) -> None:
    """Exact, where a reference that follows the policy would stay inside a wide tolerance."""
    objective = case.declared.objective
    if objective.reference_sync_every:
        for timeline in case.arm.timelines:
            for earlier, step in pairwise(timeline.steps):
                if earlier.phase == step.phase:  # resume-recovery judges what a restart does to it
                    _check_sync(case, earlier, step, objective.reference_sync_every)
        if not case.measured.get("reference_syncs"):
            case.did_not_arise("a sync of the KL reference that moves it beyond rounding")
    elif not objective.moving_reference and (objective.kl_beta or case.declared.trainer == LOOP):
        _require_still(case)


def _require_still(case: Case) -> None:
    for step in case.continuous.steps:
        for worker, share in zip(step.workers, step.shares, strict=True):
            if not (worker.start and share.state):
                raise Unmeasured(f"the KL reference's weights after update {step.index} were not recorded")
            if share.state.reference != worker.start.state.reference:
                raise Failed(step, "the KL reference's weights changed; it must stay the initial model", FROZEN_COPY)


def _check_sync(case: Case, earlier: Step, step: Step, every: int) -> None:
    declared = case.declared.objective.reference_mix
    for worker in step.workers:
        before, now = (worker.references.get(own.index) for own in (earlier, step))
        if before is None or now is None or before.reference.shape != now.reference.shape:
            raise Unmeasured("the KL reference moves, and its weights were not seen", "reference=")
        start, gap = before.reference.astype(float), now.policy.astype(float) - before.reference
        moved, mix = now.reference - start, declared * (earlier.index % every == 0)
        rounding = 4 * now.epsilon * np.maximum(abs(start), abs(now.policy))
        if (abs(moved - mix * gap) <= rounding).all():
            case.count("reference_syncs", (abs(mix * gap) > 2 * rounding).any())
            continue
        found = float(moved @ gap / (gap @ gap)) if gap.any() else np.nan
        due = f"a sync every {every} updates takes {declared:g} of the policy"
        if not moved.any():
            raise Failed(step, f"the KL reference was not synced after update {earlier.index}, though {due}", _SYNC)
        fits = (abs(moved - found * gap) <= 2 * rounding).all()
        how = f"took {found:.3g} of the policy" if fits else "changed in another way"
        raise Failed(step, f"after update {earlier.index} the KL reference {how}; {due}", _SYNC)
