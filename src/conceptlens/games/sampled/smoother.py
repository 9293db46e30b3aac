"""A Gaussian process that predicts a game between its sampled coalitions.

A few hundred samples cannot tell which of many thousand terms are best. A smooth model weighs all
of them at once, and the terms can then be chosen to match it on as many coalitions as needed.

The kernel a·exp(−Σₖ θₖ[zₖ ≠ z′ₖ]) lets the players that matter most interact most. Its parameters
maximise the marginal likelihood (Rasmussen and Williams, 2006, section 5.4).
"""

from math import ceil

import numpy as np
from scipy import linalg, optimize
from scipy.linalg import blas

# Each step of tuning takes time in the cube of its samples. These two keep it well below the time
# of the model's own passes.
_TUNING_SAMPLES = 800
_TUNING_STEPS = 12
# The final fit is one such step, and its matrix then takes 72 MB.
_MOST_SAMPLES = 3000
# Predictions are made for so many coalitions at once, which bounds the memory.
_BATCH = 512

# The rest shape the model. They are judgements, which ``benchmarks.proxyspex`` checks. A poor fit
# is not used, since its leave-one-out error must beat that of the terms fitted directly.
# Precision of the prior that ties each log θ to that player's slope: within a factor of about 1.6.
_PRIOR = 4.0
# Scores saturate at both ends of their range, so the process models the arctanh of the range
# scaled to this. At 1 the extremes would be infinite.
_STRETCH = 0.9
# The way back to scores is a line plus soft steps, placed over the bulk of a standardised score.
_KNOTS = np.linspace(-1.5, 1.5, 5)
# Each step is about as wide as the space between two knots.
_STEEPNESS = 1.5
# The steps have a ridge penalty of 1. The line has only enough to keep the system regular.
_RIDGE_OF_THE_LINE = 1e-6
# The first slopes have this ridge penalty for each player, since masks may be fewer than players.
_RIDGE_OF_SLOPES = 0.3
# Each squared slope gains this share of their mean, as a player may matter only by interacting.
_SHARED_SLOPE = 0.1
# Keeps the logarithm finite if every slope is 0.
_TINY = 1e-12
# At first the θ sum to this, so that two random masks correlate by about a half.
_FIRST_SUM_OF_RATES = 1.5
# At first the noise has this share of the variance: scores are exact, but the kernel is not.
_FIRST_NOISE = 0.03
# Bounds on the logarithms. They are wide, and only keep the covariance positive definite.
_LOG_RATE_BOUNDS = (-20, 2)
_LOG_SIZE_BOUNDS = (-5, 6)
_LOG_NOISE_BOUNDS = (-9, 1)


class Smoother:
    """Fitted to boolean ``coalitions`` ``(m, n)`` in random order, and ``values`` ``(m,)``.

    Attributes:
        left_out: each of the first samples, as predicted from the others.
    """

    def __init__(self, coalitions: np.ndarray, values: np.ndarray) -> None:
        self._range = values.min(), values.max()
        stretched = np.arctanh(np.interp(values, self._range, (-_STRETCH, _STRETCH)))
        target = (stretched - stretched.mean()) / stretched.std()
        signs = 2.0 * coalitions - 1
        parameters = _tune(signs[:_TUNING_SAMPLES], target[:_TUNING_SAMPLES], _guess(signs, target))
        self._rates = np.exp(parameters[:-2])
        self._size, noise = np.exp(parameters[-2:])
        self._signs = signs[:_MOST_SAMPLES]
        target = target[:_MOST_SAMPLES]
        covariance = _kernel(self._signs, self._signs, self._rates, self._size)
        self._inverse, _ = _invert(covariance, noise)
        self._weights = blas.dsymv(1, self._inverse, target, lower=True)
        # Leave-one-out predictions have a closed form, and calibrate the way back to scores.
        basis = _link_basis(target - self._weights / self._inverse.diagonal())
        ridge = np.diag([0.0, _RIDGE_OF_THE_LINE, *np.ones(len(_KNOTS))])
        self._link = np.linalg.solve(basis.T @ basis + ridge, basis.T @ values[:_MOST_SAMPLES])
        self.left_out = (basis @ self._link).clip(*self._range)

    def predict(self, coalitions: np.ndarray, dropped: list[np.ndarray]) -> np.ndarray:
        """Predictions ``(1 + len(dropped), m)``: from all samples, then without each set."""
        pulls = np.zeros((1 + len(dropped), len(self._signs)))
        for pull, samples in zip(pulls[1:], dropped, strict=True):
            gone = np.sort(samples[samples < len(self._signs)])
            block = self._inverse.T[gone].take(gone, axis=1).T
            pull[gone] = linalg.cho_solve(
                (_factor(block), True), self._weights[gone], check_finite=False
            )
        weights = self._weights - blas.dsymm(1, self._inverse, pulls.T, lower=True).T
        latent = [
            blas.dgemm(1, weights, _kernel(self._signs, 2.0 * part - 1, self._rates, self._size))
            for part in np.array_split(coalitions, ceil(len(coalitions) / _BATCH))
        ]
        return np.asarray((_link_basis(np.hstack(latent)) @ self._link).clip(*self._range))


def _kernel(first: np.ndarray, second: np.ndarray, rates: np.ndarray, size: float) -> np.ndarray:
    # SciPy's products throughout: NumPy's have threads of their own, which would compete.
    exponent = blas.dgemm(1, first.T, (second * (rates / 2)).T, trans_a=True)
    exponent += np.log(size) - rates.sum() / 2
    return np.asarray(np.exp(exponent, out=exponent))


def _factor(matrix: np.ndarray) -> np.ndarray:
    """Cholesky's, from the lower triangle, and in place if that is stored by columns."""
    return np.asarray(linalg.cholesky(matrix, lower=True, overwrite_a=True, check_finite=False))


def _invert(covariance: np.ndarray, noise: float) -> tuple[np.ndarray, float]:
    """With its noise, in place: the inverse's lower triangle, and half the log-determinant."""
    covariance[np.diag_indices_from(covariance)] += noise
    factor = _factor(covariance)
    log_determinant = float(np.log(factor.diagonal()).sum())
    return linalg.lapack.dpotri(factor, lower=True, overwrite_c=True)[0], log_determinant


def _guess(signs: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Log θ in proportion to each player's slope in a ridge regression."""
    players = signs.shape[1]
    ridge = _RIDGE_OF_SLOPES * players * np.eye(players)
    slopes = np.linalg.solve(signs.T @ signs + ridge, signs.T @ target)
    weight = np.sqrt(slopes**2 + _SHARED_SLOPE * np.mean(slopes**2) + _TINY)
    return np.asarray(np.log(_FIRST_SUM_OF_RATES * weight / weight.sum()))


def _tune(signs: np.ndarray, target: np.ndarray, guess: np.ndarray) -> np.ndarray:
    def cost(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        rates = np.exp(parameters[:-2])
        size, noise = np.exp(parameters[-2:])
        covariance = _kernel(signs, signs, rates, size)
        inverse, log_determinant = _invert(covariance.copy("F"), noise)
        weights = blas.dsymv(1, inverse, target, lower=True)
        # The cost's slope in the covariance is half of this, so one triangle stands for both.
        slope = blas.dsyr(-1, weights, lower=True, a=inverse, overwrite_a=True)
        by_entry = np.multiply(slope, covariance, out=covariance)
        total = by_entry.sum()
        agreeing = blas.dtrmm(1, by_entry, signs, lower=True) * signs
        by_rate = -rates * (total - agreeing.sum(axis=0)) / 2
        by_scale = [total - by_entry.trace() / 2, noise * slope.trace() / 2]
        stray = parameters[:-2] - guess - np.mean(parameters[:-2] - guess)
        value = target @ weights / 2 + log_determinant + _PRIOR * stray @ stray / 2
        return value, np.append(by_rate + _PRIOR * stray, by_scale)

    found = optimize.minimize(
        cost,
        np.append(guess, np.log([1, _FIRST_NOISE])),
        jac=True,
        method="L-BFGS-B",
        bounds=[_LOG_RATE_BOUNDS] * len(guess) + [_LOG_SIZE_BOUNDS, _LOG_NOISE_BOUNDS],
        options={"maxfun": _TUNING_STEPS, "maxiter": _TUNING_STEPS},
    )
    return np.asarray(found.x)


def _link_basis(latent: np.ndarray) -> np.ndarray:
    column = latent[..., None]
    steps = np.tanh(_STEEPNESS * (column - _KNOTS))
    return np.concatenate([np.ones_like(column), column, steps], axis=-1)
