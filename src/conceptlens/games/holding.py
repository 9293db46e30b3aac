"""When a masked input still gives the answer."""

import math

import numpy as np
from scipy.special import expit

# A score that is no probability must keep this share of its way from the fully masked input's.
_OF_A_PLAIN_SCORE = 0.9
_ROUNDING = 1e-9  # Of values that are summed again from their dividends.
_TO_PROBABILITIES = {"log_odds": expit, "log_probability": np.exp, "probability": np.asarray}


def probabilities(score: str, values: np.ndarray) -> np.ndarray | None:
    """Those that the values stand for. A lone output is one if it always lies in [0, 1]."""
    if score == "output" and (np.abs(values - 0.5) <= 0.5 + _ROUNDING).all():
        return values
    return np.asarray(_TO_PROBABILITIES[score](values)) if score in _TO_PROBABILITIES else None


def holds(score: str, values: np.ndarray, full: float, empty: float) -> np.ndarray:
    """Boolean: whether the target keeps at least half the probability that it has in ``full``."""
    values = np.append(values, [full, empty])
    if score == "log_odds":  # In logarithms, since a long answer's probability underflows.
        values, score = -np.logaddexp(0, -values), "log_probability"
    if score == "log_probability":
        return np.asarray(values[:-2] >= values[-2] - math.log(2) - _ROUNDING)
    if probabilities(score, values) is not None:
        return np.asarray(values[:-2] >= full / 2 - _ROUNDING * full)
    way = full - empty
    kept = (values[:-2] - empty) * way >= _OF_A_PLAIN_SCORE * way**2
    return np.asarray(kept if way else np.isclose(values[:-2], full))
