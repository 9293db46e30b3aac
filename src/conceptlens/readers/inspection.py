"""What a model object says of itself, found without importing its library."""

import copy
import inspect
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch

from conceptlens.readers.bundle import Normalisation

ESTIMATOR_METHODS = ("predict_proba", "predict_log_proba", "decision_function", "predict")


def comes_from(model: object, library: str) -> bool:
    """Whether the model's class, or one of its ancestors, is defined in ``library``."""
    return any(kind.__module__.partition(".")[0] == library for kind in type(model).__mro__)


def is_huggingface(model: object) -> bool:
    """Whether this is itself a network of transformers."""
    if not isinstance(model, torch.nn.Module) or comes_from(model, "sentence_transformers"):
        return False
    return comes_from(model, "transformers") and hasattr(model, "config")


def is_timm(model: object) -> bool:
    """Whether this is itself a network of timm, with its record."""
    return comes_from(model, "timm") and bool(getattr(model, "pretrained_cfg", None))


def normalisation_of(mean: Any, deviation: Any) -> Normalisation:
    """A transform's numbers, lists or tensors in the form of ``ModelBundle.normalisation``."""

    def floats(part: Any) -> tuple[float, ...]:
        return tuple(torch.as_tensor(part, dtype=torch.float64).reshape(-1).tolist())

    return floats(mean), floats(deviation)


def input_channels(model: object) -> int | None:
    """The channels that the first 2-D convolution takes, if there is one."""
    layers = model.modules() if isinstance(model, torch.nn.Module) else ()
    return next((layer.in_channels for layer in layers if isinstance(layer, torch.nn.Conv2d)), None)


def first_with_weights(model: object, *, named: str = "") -> torch.nn.Module | None:
    """The first layer that has weights of its own, which tells what the model takes."""
    layers = model.modules() if isinstance(model, torch.nn.Module) else ()
    if named:  # This passes over a transformer's class token.
        return next((layer for layer in layers if getattr(layer, named, None) is not None), None)
    return next((layer for layer in layers if list(layer.parameters(recurse=False))), None)


def takes_ids(model: object) -> bool:
    """Whether the model's first weights are an embedding, so that it takes integers."""
    return isinstance(first_with_weights(model), torch.nn.Embedding | torch.nn.EmbeddingBag)


def unwrapped(model: Any, *, adapters: bool = False) -> Any:
    """The model inside ``torch.compile`` and the parallel wrappers, which compute what it does.

    With ``adapters``, also the one that has the metadata, though it is the wrapper that must be
    called: inside PEFT's wrapper, or a LightningModule that does nothing but call it.
    """
    parallel = torch.nn.DataParallel.forward, torch.nn.parallel.DistributedDataParallel.forward
    if getattr(type(model), "forward", None) in parallel:
        return unwrapped(model.module, adapters=adapters)
    if isinstance(model, torch.nn.Module) and "_orig_mod" in model._modules:
        return unwrapped(model._orig_mod, adapters=adapters)
    if adapters and comes_from(model, "peft") and hasattr(model, "get_base_model"):
        return unwrapped(model.get_base_model(), adapters=True)
    name = lightning_network(model) if adapters else None
    if name and _only_calls(model, name):
        return unwrapped(model._modules[name], adapters=True)
    return model


def owner_of(model: Any) -> torch.nn.Module | None:
    """The module that ``model`` is, or is a method of, such as its ``forward``."""
    owner = getattr(model, "__self__", model)
    return owner if isinstance(owner, torch.nn.Module) else None


def lightning_network(model: Any) -> str | None:
    """The name of the one timm or Hugging Face network in a LightningModule, if there is one."""
    if not any(kind.__name__ == "LightningModule" for kind in type(model).__mro__):
        return None
    parts = {name: unwrapped(part, adapters=True) for name, part in model.named_children()}
    names = [name for name, part in parts.items() if is_timm(part) or is_huggingface(part)]
    return names[0] if len(names) == 1 else None


def _only_calls(wrapper: Any, name: str) -> bool:
    """Whether ``forward`` hands inputs to the part ``name`` and returns its output, untouched.

    It is run on a copy, with objects on which any arithmetic fails in place of tensors.
    """
    given = object()
    output = SimpleNamespace(logits=object())

    def part(*arguments: object, **options: object) -> object:
        return output if given in (*arguments, *options.values()) else None

    stand_in = copy.copy(wrapper)
    vars(stand_in).update(training=False, _modules={**wrapper._modules, name: part})
    parameters = inspect.signature(wrapper.forward).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_POSITIONAL]
    with suppress(Exception):
        returned = type(wrapper).forward(stand_in, **dict.fromkeys(needed or ["input_ids"], given))
        return returned is output or returned is output.logits
    return False


def estimator_of(model: Any) -> Any:
    """The object with scikit-learn's interface that ``model`` is, or is a method of; else None."""
    if getattr(model, "__name__", None) in ESTIMATOR_METHODS:
        model = getattr(model, "__self__", None)
    is_estimator = any(hasattr(model, method) for method in ESTIMATOR_METHODS)
    return model if is_estimator and not isinstance(model, torch.nn.Module) else None


def last_step(estimator: Any) -> Any:
    """The estimator at the end of any search and pipeline."""
    estimator = getattr(estimator, "best_estimator_", estimator)
    return last_step(estimator[-1]) if hasattr(estimator, "steps") else estimator
