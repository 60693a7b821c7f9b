"""The exact law of the number of pieces when b has standard normal coordinates."""

import math

import numpy as np

from tropbench.errors import require_range
from tropbench.geometry.counting import generic_count

MAX_DIM = 10_000

# Beyond these, the midrange and the half range of MAX_DIM normal numbers have a negligible weight.
_MAX_MIDRANGE = 6.0
_MAX_HALF_RANGE = 10.0
_HALF_RANGE_NODES = 128


def exact_law(dim: int) -> dict[int, float]:
    """The probability of each number of pieces, in rising order. Nothing forces the sum to be 1."""
    require_range("dim", dim, 2, MAX_DIM)
    middle, half_range, weight = _quadrature(dim)
    cdf_low, cdf_middle, cdf_high = (_normal_cdf(middle + side * half_range) for side in (-1, 0, 1))
    # Logarithms throughout: the binomial coefficient overflows from about 1,030 coordinates on.
    log_below, log_above = _log(cdf_middle - cdf_low), _log(cdf_high - cdf_middle)
    log_extremes = np.log(weight / math.pi) - middle**2 - half_range**2

    law = {}
    for below in range(dim // 2, 0, -1):
        above = dim - below
        log_orders = math.lgamma(dim + 1) - math.lgamma(below) - math.lgamma(above)
        exponent = log_extremes + (below - 1) * log_below + (above - 1) * log_above + log_orders
        # Exponentials that underflow are slow to take and add nothing.
        probability = float(np.exp(exponent[exponent > exponent.max() - 50]).sum())
        # -b has the sides swapped, the same count and the same law.
        law[generic_count(dim, below)] = min(1.0, probability if below == above else 2 * probability)
    return law


def _quadrature(dim: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Nodes and weights: the trapezoidal rule in the midrange, Gauss-Legendre in the half range."""
    # Given the sides, the midrange lies in a bell about 1.25 / sqrt(dim) wide, which the step must resolve.
    step = min(0.1, 1 / math.sqrt(dim))
    middles = np.arange(-_MAX_MIDRANGE, _MAX_MIDRANGE, step)
    nodes, weights = np.polynomial.legendre.leggauss(_HALF_RANGE_NODES)
    half = _MAX_HALF_RANGE / 2
    return middles[:, None], half * (nodes + 1), step * half * weights


def _normal_cdf(x: np.ndarray) -> np.ndarray:
    # Importing scipy.special would take longer than the whole integral.
    return np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2


def _log(mass: np.ndarray) -> np.ndarray:
    """Finite even where a mass rounds to 0, so that its power 0 is still 1."""
    return np.log(np.maximum(mass, np.finfo(float).tiny))
