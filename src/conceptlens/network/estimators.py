"""Calling a scikit-learn estimator as though it were a network."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.special import softmax

from conceptlens.core.errors import ConceptLensError
from conceptlens.network.batches import Batch, pick
from conceptlens.network.outputs import Output, output_matrix
from conceptlens.readers.categories import as_argument, as_fitted
from conceptlens.readers.inspection import comes_from, estimator_of, last_step

# The method that gives what the user says the outputs are.
_METHODS: dict[str | None, str] = {
    "probabilities": "predict_proba",
    "multi_label_probabilities": "predict_proba",
    "multi_label_logits": "decision_function",
}
# Boosters that may have no decision_function give their margins by this argument of predict.
_MARGIN_ARGUMENTS: dict[str, dict[str, Any]] = {
    "xgboost": {"output_margin": True},
    "lightgbm": {"raw_score": True},
    "catboost": {"prediction_type": "RawFormulaVal"},
}
# Decisions are logits if their softmax is predict_proba, to the rounding of float32. The absolute
# part is tiny, so that probabilities near 0 must agree as well.
_RELATIVE_TOLERANCE = 1e-5
_ABSOLUTE_TOLERANCE = 1e-12


class EstimatorCall:
    """Returns an estimator's logits if it has them, else its probabilities, margins or values.

    Attributes:
        labels: its ``classes_``.
        outputs: what it returns, as a key of ``TASKS``, once it has been called; None if unknown.
    """

    def __init__(self, model: Any, declared: str | None) -> None:
        self._estimator = estimator = estimator_of(model)
        self._given_method = None if model is estimator else model.__name__
        method = _METHODS.get(declared, "")
        if model is estimator and hasattr(model, method):
            self._given_method = method
        self._method: str | None = None
        self.outputs: str | None = None
        classes = list(getattr(estimator, "classes_", ()))
        # An estimator with several targets keeps an array for each, which names no one output.
        self.labels = () if any(map(np.ndim, classes)) else tuple(np.array(classes).tolist())
        self._classifies = bool(classes)
        self._margins = getattr(estimator, "decision_function", None) or _margins_of(estimator)

    def __call__(self, batch: Batch) -> np.ndarray:
        batch = as_fitted(self._estimator, batch)
        if self._method is None:
            self._settle(batch)
        return self._call(str(self._method), batch)

    def matrix(self, output: Output, rows: int) -> torch.Tensor:
        """With several yes-or-no targets, ``predict_proba`` gives ``(targets, rows, 2)``."""
        return output_matrix(output[..., 1].T if np.ndim(output) == 3 else output, rows)

    def decisions(self, batch: Batch) -> list[Any] | None:
        """The labels that its own ``predict`` gives, where it picks one class for each row."""
        if self._given_method or not self.labels or not hasattr(self._estimator, "predict"):
            return None
        predicted = self._estimator.predict(as_fitted(self._estimator, batch))
        labels = np.ravel(predicted).tolist()
        return labels if len(labels) == len(predicted) and set(labels) <= set(self.labels) else None

    def _call(self, method: str, batch: Batch) -> np.ndarray:
        call = self._margins if method == "decision_function" else getattr(self._estimator, method)
        assert call is not None
        found = call(as_argument(self._estimator, batch))
        if isinstance(found, list) and any(np.shape(each)[1:] > (2,) for each in found):
            raise ConceptLensError(
                "The estimator predicts several targets, and some have more than two classes. Give "
                "a function for one of them, such as lambda rows: model.predict_proba(rows)[0]."
            )
        found = np.asarray(found)
        is_margin = method == "decision_function" and not self._given_method
        if is_margin and found.ndim == 1 and self._classifies:
            # One margin stands for two classes; halving it keeps their difference.
            return np.stack([-found / 2, found / 2], axis=1)
        return found

    def _settle(self, batch: Batch) -> None:
        estimator = self._estimator
        methods = ("predict_proba", "decision_function", "predict")
        method = self._given_method or next(name for name in methods if hasattr(estimator, name))
        one = batch[:1] if hasattr(batch, "tocsr") else pick(batch, slice(0, 1))
        classifies = self._classifies and hasattr(estimator, "predict") and method != "predict"
        if classifies and np.prod(np.shape(estimator.predict(one))) > 1:
            self.labels = ()
            self.outputs = "multi_label_probabilities" if method == "predict_proba" else "values"
        elif method == "predict_proba":
            self.outputs = "probabilities"
            if not self._given_method and self._decisions_are_logits(one):
                method = "decision_function"
                self.outputs = "logits"
        elif method == "predict_log_proba":
            self.outputs = "logits"
        elif method == "decision_function" and self._classifies:
            _check_one_margin_a_class(estimator)
            self.outputs = "margins"
        elif hasattr(estimator, "get_params"):
            self.outputs = "values"
        self._method = method

    def _decisions_are_logits(self, batch: Batch) -> bool:
        if self._margins is None:
            return False
        decisions = self._call("decision_function", batch)
        chances = self._call("predict_proba", batch)
        # Of two probabilities in float32, the small one may be 1 less the other.
        least = np.finfo(np.float32).eps if chances.dtype == np.float32 else _ABSOLUTE_TOLERANCE
        return decisions.shape == chances.shape and np.allclose(
            softmax(decisions, axis=1), chances, rtol=_RELATIVE_TOLERANCE, atol=least
        )


def _margins_of(estimator: Any) -> Callable[[Batch], Any] | None:
    estimator = getattr(estimator, "best_estimator_", estimator)
    for library, arguments in _MARGIN_ARGUMENTS.items():
        if comes_from(last_step(estimator), library):
            return partial(estimator.predict, **arguments)
    return None


def _check_one_margin_a_class(estimator: Any) -> None:
    estimator = last_step(estimator)
    if getattr(estimator, "decision_function_shape", "") == "ovo" and len(estimator.classes_) > 2:
        raise ConceptLensError(
            'With decision_function_shape="ovo" the estimator gives one margin per pair of '
            'classes, not one per class. Set it to "ovr" with set_params; it needs no refit.'
        )
