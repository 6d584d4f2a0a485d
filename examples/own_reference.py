"""Two losses and an estimator that rlqual lacks. A loop declares them as `objective.name` and `objective.estimator`.

rlqual check --reference examples/own_reference.py -- python train.py
"""

import numpy as np

from rlqual.reference import estimator, loss


@loss("cispo")
def cispo(tokens, objective):
    """In place of the built-in one: the capped ratio is a weight that carries no gradient."""
    return -np.minimum(tokens.ratio, objective.clip_high) * tokens.advantages


@loss("gspo", mistakes=lambda objective: [{"clip_low": np.inf, "clip_high": np.inf}])
def gspo(tokens, objective):
    """One clipped ratio for the sequence, the geometric mean of its tokens'. It goes with `sample_mean`."""
    ratio = np.exp(np.mean(tokens.logprobs - tokens.old))
    clipped = np.where(tokens.advantages > 0, ratio > 1 + objective.clip_high, ratio < 1 - objective.clip_low)
    return np.where(clipped, 0.0, -ratio * tokens.advantages)


@estimator("over_the_mean")
def over_the_mean(rewards, groups, objective):
    """A reward's gain on its group's mean, as a share of that mean."""
    means = np.array([np.nanmean(rewards[groups == group]) for group in groups])
    return np.nan_to_num((rewards - means) / (means + objective.std_eps))
