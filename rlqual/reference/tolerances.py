"""How far a correct trainer may lie from the reference. docs/tolerances.md gives the reasons and measurements."""

import numpy as np

from rlqual.errors import Unmeasured
from rlqual.evidence import Floats

# The gap between 1 and the next number.
EPSILON = {"float64": 2.0**-23, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}  # probes are float32
SMALLEST_NORMAL = {"float16": 2.0**-14}

# The replay measures noise on a few rows, and a trainer's is the worst of many. In float32 a trainer's other
# kernels and shapes add more than the replay can imitate, and faults lie far enough away to allow for that.
NOISE_MARGIN, FLOAT32_NOISE_MARGIN = 6, 20
SLOPE = 1e-4  # relative; losses are computed in float32
SCALE = 0.04  # relative; what 16 bits may do to the size of a dense model's gradient
USELESS_NATS = 3.0  # no token passes that is further off, however noisy the model
USELESS_RESIDUAL = 0.5  # likewise a gradient, relative
HELDOUT_ATOL, HELDOUT_RTOL = 1e-5, 3e-5


def epsilon(dtype: str | None) -> float:
    if (dtype or "float32") not in EPSILON:
        raise Unmeasured(f"it is not known how `{dtype}` rounds")
    return EPSILON[dtype or "float32"]


def logprob_tolerance(dtype: str | None, noise: float) -> float:
    """In nats, for the worst token."""
    return max(5e-4, 8 * epsilon(dtype), _margin(dtype) * noise)


def gradient_tolerance(dtype: str | None, noise: float) -> float:
    """Relative, in the Euclidean norm over the probes."""
    return max(2e-4, 2 * epsilon(dtype), _margin(dtype) * noise)


def scale_tolerance(dtype: str | None, noise: float) -> float:
    """Of the gradient's projection on the replayed one. Rounding is mostly at right angles to it."""
    return min(gradient_tolerance(dtype, noise), max(SCALE, 0.5 * noise))


def sum_tolerance(dtype: str | None, passes: int) -> float:
    """Relative, for a sum of that many gradients, each step of which may round to `dtype`."""
    return max(SLOPE, epsilon(dtype) * (1 + float(np.sqrt(passes)) / 2))


def _margin(dtype: str | None) -> int:
    return FLOAT32_NOISE_MARGIN if epsilon(dtype) == EPSILON["float32"] else NOISE_MARGIN


def unit_in_last_place(values: Floats, dtype: str) -> Floats:
    size = np.maximum(np.abs(values), SMALLEST_NORMAL.get(dtype, 2.0**-126))
    return np.asarray(epsilon(dtype) * 2.0 ** np.floor(np.log2(size)))


def fits_16_bits(values: Floats) -> bool:
    """Whether these float32 values lack the low bits that both 16-bit formats lack."""
    return not (np.asarray(values, np.float32).view(np.uint32) & 0x1FFF).any()
