"""A Gaussian process that predicts a game between its sampled coalitions.

A few hundred samples cannot tell which of many thousand terms are best. A smooth model weighs all
of them at once, and the terms can then be chosen to match it on as many coalitions as needed.

The kernel a·exp(−Σₖ θₖ[zₖ ≠ z′ₖ]) lets the players that matter most interact most. Its parameters
maximise the marginal likelihood (Rasmussen and Williams, 2006, section 5.4).
"""

import numpy as np
from scipy import linalg, optimize
from scipy.linalg import blas

_TUNING_SAMPLES = 800
_TUNING_STEPS = 12
_MOST_SAMPLES = 3000
# Precision of the prior that ties each log θ to that player's slope.
_PRIOR = 4.0
# Scores saturate at both ends of their range; the process models them stretched there.
_STRETCH = 0.9
_KNOTS = np.linspace(-1.5, 1.5, 5)


class Smoother:
    """Fitted to boolean ``coalitions`` ``(m, n)`` in random order, and ``values`` ``(m,)``.

    Attributes:
        left_out: each of the first samples, as predicted from the others.
    """

    def __init__(self, coalitions: np.ndarray, values: np.ndarray) -> None:
        self._range = values.min(), values.max()
        stretched = np.arctanh(np.interp(values, self._range, (-_STRETCH, _STRETCH)))
        target, signs = (stretched - stretched.mean()) / stretched.std(), 2.0 * coalitions - 1
        parameters = _tune(signs[:_TUNING_SAMPLES], target[:_TUNING_SAMPLES], _guess(signs, target))
        self._rates, (self._size, noise) = np.exp(parameters[:-2]), np.exp(parameters[-2:])
        self._signs, target = signs[:_MOST_SAMPLES], target[:_MOST_SAMPLES]
        covariance = _kernel(self._signs, self._signs, self._rates, self._size)
        self._inverse, _ = _invert(covariance, noise)
        self._weights = blas.dsymv(1, self._inverse, target, lower=True)
        # Leave-one-out predictions have a closed form, and calibrate the way back to scores.
        basis = _link_basis(target - self._weights / self._inverse.diagonal())
        ridge = np.diag([0.0, 1e-6, *np.ones(len(_KNOTS))])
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
            for part in np.array_split(coalitions, -(-len(coalitions) // 512))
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
    slopes = np.linalg.solve(signs.T @ signs + 0.3 * players * np.eye(players), signs.T @ target)
    weight = np.sqrt(slopes**2 + 0.1 * np.mean(slopes**2) + 1e-12)
    return np.asarray(np.log(1.5 * weight / weight.sum()))


def _tune(signs: np.ndarray, target: np.ndarray, guess: np.ndarray) -> np.ndarray:
    def cost(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        rates, (size, noise) = np.exp(parameters[:-2]), np.exp(parameters[-2:])
        covariance = _kernel(signs, signs, rates, size)
        inverse, log_determinant = _invert(covariance.copy("F"), noise)
        weights = blas.dsymv(1, inverse, target, lower=True)
        # The cost's slope in the covariance is half of this, so one triangle stands for both.
        slope = blas.dsyr(-1, weights, lower=True, a=inverse, overwrite_a=True)
        by_entry = np.multiply(slope, covariance, out=covariance)
        total, agreeing = by_entry.sum(), blas.dtrmm(1, by_entry, signs, lower=True) * signs
        by_rate = -rates * (total - agreeing.sum(axis=0)) / 2
        by_scale = [total - by_entry.trace() / 2, noise * slope.trace() / 2]
        stray = parameters[:-2] - guess - np.mean(parameters[:-2] - guess)
        value = target @ weights / 2 + log_determinant + _PRIOR * stray @ stray / 2
        return value, np.append(by_rate + _PRIOR * stray, by_scale)

    found = optimize.minimize(
        cost,
        np.append(guess, np.log([1, 0.03])),
        jac=True,
        method="L-BFGS-B",
        bounds=[(-20, 2)] * len(guess) + [(-5, 6), (-9, 1)],
        options={"maxfun": _TUNING_STEPS, "maxiter": _TUNING_STEPS},
    )
    return np.asarray(found.x)


def _link_basis(latent: np.ndarray) -> np.ndarray:
    column = latent[..., None]
    return np.concatenate([np.ones_like(column), column, np.tanh(1.5 * (column - _KNOTS))], axis=-1)
