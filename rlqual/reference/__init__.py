"""The formulas, in float64 NumPy and closed form. No trainer shares this code.

A file given as `--reference` names its own with `loss` and `estimator`, as the built-in ones are named.
"""

from rlqual.reference.formulas import Tokens, estimator, loss

__all__ = ["Tokens", "estimator", "loss"]
