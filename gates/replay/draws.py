"""Right log-probabilities do not show that the tokens were drawn by them; their ranks do."""

import math

import numpy as np

from rlqual.evidence.witnessed import WitnessedSample
from rlqual.gates.case import Case, Failed, Place
from rlqual.reference.filters import jointly_inside

UNFAIR_DRAWS = 6.0  # standard deviations; fair draws go beyond it less than once in ten million runs
HIDDEN_FILTER = math.log(1e-8)

SAMPLING_DEFAULTS = (
    "Look for a default of the library or of the model's generation_config that overrides the declared sampling."
)


def check_draws(case: Case, samples: list[WitnessedSample]) -> None:
    ranks = np.array([rank for seen in samples for rank in seen.ranks])
    if not len(ranks) or not np.isfinite(ranks).all():
        case.did_not_arise("whether tokens are drawn as often as their probabilities say")
        return
    inside = jointly_inside([seen.inside for seen in samples])
    if inside and min(inside.values()) < HIDDEN_FILTER:
        narrowest = min(inside, key=lambda name: inside[name])
        raise Failed(
            Place("continuous", 1),
            f"the sampler draws as if with {narrowest}, which is not declared: all {len(ranks)} tokens lie inside "
            f"it, at a chance of 1e{inside[narrowest] / math.log(10):.0f}",
            SAMPLING_DEFAULTS,
            "draws",
        )
    # A filter's edge may lie anywhere within the bounds, and the ranks shift with it.
    edge = np.mean(-np.expm1(np.concatenate([np.subtract(s.filtered_low, s.filtered_high) for s in samples])))
    score = max(0.0, abs(ranks.mean() - 0.5) - edge) * math.sqrt(12 * len(ranks))
    case.measured.update(draw_bias=float(score), draw_bias_limit=UNFAIR_DRAWS)
    if score > UNFAIR_DRAWS:
        raise Failed(
            Place("continuous", 1),
            f"the sampler draws {'likelier' if ranks.mean() < 0.5 else 'rarer'} tokens than the declared temperature "
            f"and filter give ({score:.1f} standard deviations over {len(ranks)} tokens)",
            SAMPLING_DEFAULTS,
            "draws",
        )
