"""A model together with what it takes to feed it and to name its outputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from conceptlens.core.errors import check_choice, check_names
from conceptlens.core.files import PathLike

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image
    from transformers import PreTrainedTokenizerBase

OUTPUTS = ("logits", "probabilities", "multi_label_logits", "multi_label_probabilities", "values")
Normalisation = tuple[tuple[float, ...], tuple[float, ...]]
PLAIN_PIXELS: Normalisation = ((0.0,), (1.0,))
IMAGENET: Normalisation = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelBundle:
    """An unmodified model, with its preprocessing and the meaning of its outputs.

    Attributes:
        model: a PyTorch module, a scikit-learn estimator or a function of a batch.
        name: what reports call it.
        class_names: one name per output, where known.
        tokenizer: a Hugging Face tokenizer, for a text model.
        preprocess: from one RGB image to the model's input, of shape ``(channels, h, w)``.
        normalisation: the mean and standard deviation by which pixels in [0, 1] become the model's
            input, as two numbers or as two for each channel; ``(0, 1)`` leaves them as they are.
            Image files need this or ``preprocess``. Beside ``preprocess`` it only says what that
            does. Reports undo it to show what the model saw.
        outputs: what the outputs are: the ``"logits"`` or ``"probabilities"`` of classes that
            exclude each other, ``"multi_label_logits"``, ``"multi_label_probabilities"``, or
            regressed ``"values"``. By default it is read from the model, or else inferred.

    Examples:
        >>> bundle = cl.ModelBundle(
        ...     model=nn.Identity(), name="pets", class_names=("cat", "dog"), outputs="logits"
        ... )
        >>> e = cl.explain(bundle, torch.tensor([1.0, 3.0]), baseline="zero")
        >>> e.target_name, round(e.prediction, 2)  # the log-odds of "dog" are 3 − 1
        ('dog', 2.0)
    """

    model: Any
    name: str
    class_names: tuple[str, ...] | None = None
    tokenizer: PreTrainedTokenizerBase | None = None
    preprocess: Callable[[Image], torch.Tensor] | None = None
    normalisation: Normalisation | None = None
    outputs: str | None = None

    def __post_init__(self) -> None:
        check_names("class_names", self.class_names)
        if self.outputs is not None:
            check_choice("outputs", self.outputs, OUTPUTS)


class Estimator(Protocol):
    """A fitted model with scikit-learn's interface."""

    def predict(self, rows: Any, /) -> Any: ...


# A string or a path is a spec for load_model. Modules and pipelines are among the callables.
Model = ModelBundle | PathLike | Callable[..., Any] | Estimator
