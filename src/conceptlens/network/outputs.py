"""Finding the numbers in whatever a model returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from conceptlens.core.errors import ConceptLensError

# A tensor, an array, a tuple, a dictionary, or an object of the model's own.
Output = Any
ScoreFunction = Callable[[Output], torch.Tensor | np.ndarray | Sequence[float]]

_OUTPUT_KEYS = ("logits", "logit", "out", "output", "outputs", "scores", "prediction", "probs")
_GIVE_A_CALLABLE = "Give score= a function from the model's output to one number per example."
_ENDINGS = ("sigmoid", "softmax", "log_softmax")


def output_matrix(output: Output, rows: int) -> torch.Tensor:
    """The tensor ``(rows, outputs)`` in a tensor, array, tuple, dictionary or hub output."""
    tensor = main_tensor(output)
    if rows == 1 and tensor.ndim < 2:  # A model that ends in squeeze().
        tensor = tensor.reshape(1, -1)
    if tensor.shape[:1] != (rows,) or sum(size > 1 for size in tensor.shape[1:]) > 1:
        raise ConceptLensError(
            f"For {rows} examples the model's output has shape {tuple(tensor.shape)}, which is not "
            f"one row of class outputs per example. {_GIVE_A_CALLABLE}"
        )
    return tensor.reshape(rows, -1)


def custom_scores(function: ScoreFunction, output: Output, rows: int) -> torch.Tensor:
    """What the user's score function makes of an output, as ``(rows, 1)``."""
    values = _as_tensor(function(output))
    if values.numel() != rows or (values.ndim > 0 and len(values) != rows):
        raise ConceptLensError(
            f"For {rows} examples the score function returned shape {tuple(values.shape)}. Make it "
            "return one number per example."
        )
    return values.reshape(rows, 1)


def precision_of(values: torch.Tensor) -> float:
    """The machine epsilon of a tensor's type."""
    return torch.finfo(values.dtype if values.is_floating_point() else torch.float64).eps


def main_tensor(output: Output) -> torch.Tensor:
    """The part of an output that holds its scores."""
    if isinstance(output, tuple) and hasattr(output, "_asdict"):
        named = output._asdict()
        output = next((named[key] for key in _OUTPUT_KEYS if key in named), output[0])
    elif isinstance(output, Mapping):
        keys = [key for key in _OUTPUT_KEYS if key in output] or [
            key for key in output if getattr(output[key], "ndim", 0) > 0
        ]
        if not keys or (len(keys) > 1 and keys[0] not in _OUTPUT_KEYS):
            raise ConceptLensError(
                f"The model returns {', '.join(map(repr, output))}, and none is clearly its "
                f"logits. {_GIVE_A_CALLABLE}"
            )
        output = output[keys[0]]
    elif isinstance(output, tuple):
        output = next((part for part in output if getattr(part, "ndim", 0) > 0), output)
    elif isinstance(output, list) and output and getattr(output[0], "ndim", 0) > 1:
        output = output[0]
    return _as_tensor(getattr(output, "logits", output))


class EndingWatch(TorchFunctionMode):
    """Sees whether a pass ends in a sigmoid or a softmax, be that a layer or a function."""

    def __init__(self) -> None:
        super().__init__()
        self._last: dict[str, torch.Tensor] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").partition(".")[0].strip("_")
        if name in _ENDINGS:
            self._last[name] = result
        return result

    def ending_of(self, output: Output) -> str:
        """``"sigmoid"``, ``"softmax"`` or ``"log_softmax"`` if that gave the output; else empty."""
        try:
            given = main_tensor(output).flatten()
        except ConceptLensError:
            return ""
        gave = (k for k, last in self._last.items() if torch.equal(last.flatten().to(given), given))
        return next(gave, "")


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
            "contains labels, give the estimator itself or its predict_proba, or for replies in "
            f"text their class_names= (--class-names). {_GIVE_A_CALLABLE}"
        ) from error
