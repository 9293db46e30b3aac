"""What a model object says of itself, found without importing its library."""

from typing import Any

import torch

ESTIMATOR_METHODS = ("predict_proba", "predict_log_proba", "decision_function", "predict")


def comes_from(model: object, library: str) -> bool:
    """Whether the model's class, or one of its ancestors, is defined in ``library``."""
    return any(kind.__module__.partition(".")[0] == library for kind in type(model).__mro__)


def normalisation_of(mean: Any, deviation: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """A transform's numbers, lists or tensors in the form of ``ModelBundle.normalisation``."""

    def floats(part: Any) -> tuple[float, ...]:
        return tuple(torch.as_tensor(part, dtype=torch.float64).reshape(-1).tolist())

    return floats(mean), floats(deviation)


def input_channels(model: Any) -> int | None:
    """The channels that the first 2-D convolution takes, if there is one."""
    layers = model.modules() if isinstance(model, torch.nn.Module) else ()
    return next((layer.in_channels for layer in layers if isinstance(layer, torch.nn.Conv2d)), None)


def first_with_weights(model: Any) -> torch.nn.Module | None:
    """The first layer that has weights of its own, which tells what the model takes."""
    layers = model.modules() if isinstance(model, torch.nn.Module) else ()
    return next((layer for layer in layers if list(layer.parameters(recurse=False))), None)


def takes_ids(model: Any) -> bool:
    """Whether the model's first weights are an embedding, so that it takes integers."""
    return isinstance(first_with_weights(model), torch.nn.Embedding | torch.nn.EmbeddingBag)


def ends_in_sigmoid(model: Any) -> bool:
    """Whether the model's last layer is a sigmoid."""
    is_module = isinstance(model, torch.nn.Module)
    return is_module and isinstance([*model.modules()][-1], torch.nn.Sigmoid)


def unwrapped(model: Any, *, adapters: bool = False) -> Any:
    """The model inside ``torch.compile`` and the parallel wrappers, which compute what it does.

    With ``adapters``, also the one inside PEFT's wrapper: it has the metadata, but a prompt
    adapter acts only when the wrapper is called.
    """
    parallel = torch.nn.DataParallel.forward, torch.nn.parallel.DistributedDataParallel.forward
    if getattr(type(model), "forward", None) in parallel:
        return unwrapped(model.module, adapters=adapters)
    if isinstance(model, torch.nn.Module) and "_orig_mod" in model._modules:
        return unwrapped(model._orig_mod, adapters=adapters)
    if adapters and comes_from(model, "peft") and hasattr(model, "get_base_model"):
        return unwrapped(model.get_base_model(), adapters=True)
    return model


def estimator_of(model: Any) -> Any:
    """The object with scikit-learn's interface that ``model`` is, or is a method of; else None."""
    if getattr(model, "__name__", None) in ESTIMATOR_METHODS:
        model = getattr(model, "__self__", None)
    is_estimator = any(hasattr(model, method) for method in ESTIMATOR_METHODS)
    return model if is_estimator and not isinstance(model, torch.nn.Module) else None
