"""Calling a scikit-learn estimator as though it were a network."""

from typing import Any

import numpy as np
import torch
from scipy.special import softmax

from conceptlens.network.batches import Batch
from conceptlens.readers.categories import as_fitted


def is_estimator(model: object) -> bool:
    """Whether ``model`` follows scikit-learn's interface."""
    return not isinstance(model, torch.nn.Module) and any(
        hasattr(model, method) for method in ("predict_proba", "decision_function", "predict")
    )


class EstimatorCall:
    """Returns an estimator's logits if it has them, else its probabilities or predictions."""

    def __init__(self, estimator: Any) -> None:
        self._estimator = estimator
        self._has_logits: bool | None = None

    def __call__(self, batch: Batch) -> np.ndarray:
        batch = as_fitted(self._estimator, batch)
        if self._has_logits is None:
            self._has_logits = self._decisions_are_logits(batch)
        if self._has_logits:
            return self._decisions(batch)
        if hasattr(self._estimator, "predict_proba"):
            return np.asarray(self._estimator.predict_proba(batch))
        return np.asarray(self._estimator.predict(batch))

    def _decisions(self, batch: Batch) -> np.ndarray:
        decisions = np.asarray(self._estimator.decision_function(batch))
        if decisions.ndim == 1 and hasattr(self._estimator, "classes_"):
            # One margin stands for two classes; halving it keeps their difference.
            return np.stack([-decisions / 2, decisions / 2], axis=1)
        return decisions

    def _decisions_are_logits(self, batch: Batch) -> bool:
        if not hasattr(self._estimator, "decision_function"):
            return False
        if not hasattr(self._estimator, "predict_proba"):
            return True
        decisions, probabilities = self._decisions(batch), self._estimator.predict_proba(batch)
        return decisions.shape == probabilities.shape and np.allclose(
            softmax(decisions, axis=1), probabilities, rtol=1e-5, atol=1e-12
        )
