"""Which estimates are clear of their standard errors, so that a headline may name them."""

import numpy as np

from conceptlens.core.significance import DEFAULT_LEVEL

MOST_NAMED = 3  # A sentence that lists more concepts is hard to read.
UPPER_QUANTILE = 0.975  # That of a two-sided 95% interval.
CHANCE_ERRORS = 2  # The usual rule: a gap of up to two standard errors may be chance.
# Eight times float32's precision. Beside the values that gave it, a smaller estimate is rounding.
FLOAT32_ROUNDING = 1e-6


def clear_of_zero(values: np.ndarray, errors: np.ndarray, examples: int) -> np.ndarray:
    """A two-sided t-test of each value, corrected for picking the largest (Bonferroni)."""
    from scipy.special import stdtrit

    critical = stdtrit(max(examples - 1, 1), 1 - DEFAULT_LEVEL / (2 * np.size(values)))
    return np.asarray(np.abs(values) > critical * errors)
