"""Tells from its log-probabilities whether an engine that does not show its weights has taken the trained ones."""

import numpy as np

from rlqual.evidence import joined
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.gates.replay.draws import as_sampled, replays_of, sampler_gaps

STANDARD_ERRORS = 6
_SHARE = "share_of_the_way_back"


def judge_by_logprobs(case: Case, why: str) -> bool:
    """The sampler's gaps from the due policy are fitted to the way back to the initial one: 0 is right, 1 is stale."""
    if _SHARE in case.measured:
        return False
    case.measured[_SHARE] = None
    later = [batch for batch in case.continuous.batches if batch.after_update and replays_of(case, batch)]
    pairs = [pair for batch in later for pair in as_sampled(case, batch)]
    pairs = [(sample, seen) for sample, seen in pairs if sample.logprobs is not None and seen.initial is not None]
    gaps = sampler_gaps(case, pairs)
    back = joined(seen.initial for _, seen in pairs) - joined(seen.as_trained for _, seen in pairs)
    if not back.any() or not np.isfinite(gaps @ back):
        raise Unmeasured(f"{why}. No log-probabilities from changed weights could stand in for them")
    share = case.measured[_SHARE] = float(gaps @ back / (back @ back))
    margin = STANDARD_ERRORS * float(np.std(gaps - share * back) / np.linalg.norm(back))
    if share - margin > 0.25:
        cause = f"the sampler's log-probabilities lie {share:.0%} of the way back to those of the initial weights"
        raise Failed(later[0], cause, "Send the engine all trained weights after every update.")
    if share + margin > 0.5 or abs(gaps).mean() > abs(gaps - back).mean():
        raise Unmeasured(f"{why}. Training moved its log-probabilities too little to tell new weights from old")
    case.caveats.append(
        "The engine's weights were judged by its log-probabilities, which a few stale tensors may pass."
    )
    case.notes.append(f"{why[:1].upper()}{why[1:]}.")
    return True
