"""From a model's output to one number an example."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError, check_choice
from conceptlens.network.estimators import is_estimator
from conceptlens.network.tasks.classes import Target, class_index, class_names
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.inspection import ends_in_sigmoid

Score = str | Callable[[Any], Any]

SCORES = ("log_odds", "logit", "probability", "log_probability", "output")
_OUTPUT_KEYS = ("logits", "logit", "out", "output", "outputs", "scores", "prediction", "probs")
_GIVE_A_CALLABLE = "Give score= a function from the model's output to one number an example."


class SaturatedScore(ConceptLensError):
    """The model gave a probability of exactly 0 or 1, which has no logarithm or odds."""


@dataclass(frozen=True)
class Scorer:
    """A differentiable function from the model's output to float64 scores ``(m,)`` on the CPU.

    Attributes:
        name: one of ``SCORES``, or ``"custom"``. ``"output"`` is an output as it is.
        target: the index of the class, where there are classes.
        gives_probabilities: whether the model ends in a softmax, so that it has no logits.
        independent: whether each class has a sigmoid of its own, in place of the softmax.
        precision: the machine epsilon of the model's output.
    """

    name: str
    target: int | None = None
    target_name: str | None = None
    gives_probabilities: bool = False
    independent: bool = False
    precision: float = 0.0
    function: Callable[[Any], Any] | None = None

    def __call__(self, output: Any, rows: int) -> torch.Tensor:
        if self.function is not None:
            values = _custom_scores(self.function, output, rows)
        else:
            values = output_matrix(output, rows)
        values = values.cpu().double()
        if values.isnan().any():
            raise ConceptLensError(
                "The model's output holds NaN. Check its weights, and that it can take the input "
                "and the baseline: a masked input may divide by zero."
            )
        target = None if self.function else self.target
        scores = values[:, 0] if target is None else self._of_class(values, target)
        if not scores.isfinite().all():
            if self.gives_probabilities or self.independent:
                raise SaturatedScore(
                    "The model gave a probability of exactly 0 or 1, so the "
                    f'{self.name} is infinite. Use score="probability", or a model with logits.'
                )
            raise ConceptLensError("The model's output is infinite. Check its weights and input.")
        return scores

    def about(self, bundle: ModelBundle) -> dict[str, Any]:
        """The fields by which a ``ScoreResult`` says what it is about."""
        return {
            "model": bundle.name,
            "target": self.target,
            "target_name": self.target_name,
            "score": self.name,
        }

    def _of_class(self, values: torch.Tensor, target: int) -> torch.Tensor:
        if self.name == "output" or (
            self.name == "probability" and (self.gives_probabilities or self.independent)
        ):
            return values[:, target]
        if self.independent:
            chance = values[:, target]
            return chance.log() if self.name == "log_probability" else chance.logit()
        logits = values.log() if self.gives_probabilities else values
        if self.name == "logit":
            return logits[:, target]
        if self.name == "log_odds":
            others = torch.cat([logits[:, :target], logits[:, target + 1 :]], dim=1)
            return logits[:, target] - others.logsumexp(dim=1)
        log_probability = logits.log_softmax(dim=1)[:, target]
        return log_probability.exp() if self.name == "probability" else log_probability


def check_score(score: Score) -> None:
    """Refuse an unknown score before any work is done."""
    if not callable(score):
        check_choice("score", score, SCORES)


def choose_scorer(
    bundle: ModelBundle,
    output: Any,
    rows: int,
    *,
    target: Target | None,
    score: Score,
    voters: int | None = None,
) -> Scorer:
    """Fit a scorer to a first batch's ``output``.

    With no ``target``, the class is the one predicted most often in the first ``voters`` rows.
    """
    check_score(score)
    if callable(score):
        values = _custom_scores(score, output, rows)
        return Scorer("custom", precision=_precision(values), function=score)
    values = output_matrix(output, rows).detach()
    classes = values.shape[1]
    if classes == 1:
        if target not in (None, 0, "0"):
            raise ConceptLensError(
                f"The model has one output, so there is no class {target!r}. Leave the target out: "
                "that output is explained as it is."
            )
        return Scorer("output", precision=_precision(values))
    if (
        is_estimator(bundle.model)
        and not hasattr(bundle.model, "classes_")
        and not _are_probabilities(values)
    ):
        score = "output"  # A regressor of several quantities.
    elif is_estimator(bundle.model) and classes == 2 and score == "logit":
        score = "log_odds"  # Its one margin is the only logit that it has.
    if target is None:
        index = int(values[:voters].argmax(dim=1).bincount().argmax())
    else:
        index = class_index(target, bundle, classes)
    names = class_names(bundle, classes)
    return Scorer(
        score,
        index,
        None if names is None else names[index],
        gives_probabilities=_are_probabilities(values),
        independent=ends_in_sigmoid(bundle.model)
        and bool(((values >= 0) & (values <= 1)).all())
        and not _are_probabilities(values),
        precision=_precision(values),
    )


def output_matrix(output: Any, rows: int) -> torch.Tensor:
    """The tensor ``(rows, classes)`` in a tensor, array, tuple, dictionary or hub output."""
    tensor = _as_tensor(_main_output(output))
    if tensor.ndim == 0 and rows == 1:  # A model that ends in squeeze().
        tensor = tensor[None]
    if rows == 1 and tensor.ndim == 1:
        tensor = tensor[None]
    if tensor.shape[:1] != (rows,) or sum(size > 1 for size in tensor.shape[1:]) > 1:
        raise ConceptLensError(
            f"For {rows} examples the model's output has shape {tuple(tensor.shape)}, which is "
            f"not one row of class scores each. {_GIVE_A_CALLABLE}"
        )
    return tensor.reshape(rows, -1)


def _main_output(output: Any) -> Any:
    if isinstance(output, tuple) and hasattr(output, "_asdict"):
        named = output._asdict()
        return next((named[key] for key in _OUTPUT_KEYS if key in named), output[0])
    if isinstance(output, Mapping):
        keys = [key for key in _OUTPUT_KEYS if key in output] or [
            key for key in output if getattr(output[key], "ndim", 0) > 0
        ]
        if not keys or (len(keys) > 1 and keys[0] not in _OUTPUT_KEYS):
            raise ConceptLensError(
                f"The model returns {', '.join(map(repr, output))}, and none is clearly its "
                f"logits. {_GIVE_A_CALLABLE}"
            )
        return output[keys[0]]
    if isinstance(output, tuple):
        return next((part for part in output if getattr(part, "ndim", 0) > 0), output)
    if isinstance(output, list) and output and getattr(output[0], "ndim", 0) > 1:
        return output[0]
    return getattr(output, "logits", output)


def _as_tensor(values: Any) -> torch.Tensor:
    if isinstance(values, torch.Tensor):
        return values
    try:
        if isinstance(values, list) and values and isinstance(values[0], torch.Tensor):
            return torch.stack(values)
        return torch.from_numpy(np.array(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConceptLensError(
            f"The model's output, a {type(values).__name__}, is not an array of numbers. If it "
            f"holds labels, give the estimator itself or its predict_proba. {_GIVE_A_CALLABLE}"
        ) from error


def _custom_scores(function: Callable[[Any], Any], output: Any, rows: int) -> torch.Tensor:
    values = _as_tensor(function(output))
    if values.numel() != rows or (values.ndim > 0 and len(values) != rows):
        raise ConceptLensError(
            f"For {rows} examples the score function returned shape {tuple(values.shape)}. "
            "Make it return one number an example."
        )
    return values.reshape(rows, 1)


def _are_probabilities(values: torch.Tensor) -> bool:
    tolerance = max(1e-5, 8 * _precision(values))
    sums_to_one = ((values.sum(dim=1) - 1).abs() < tolerance).all()
    return bool(sums_to_one and (values >= 0).all())


def _precision(values: torch.Tensor) -> float:
    return torch.finfo(values.dtype if values.is_floating_point() else torch.float64).eps
