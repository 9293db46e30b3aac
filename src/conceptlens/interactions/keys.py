"""Keys for stored scores, which are equal from one process to the next."""

import hashlib
import pickle
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from types import CodeType, FunctionType, ModuleType
from typing import Any

import joblib
import numpy as np
import pandas as pd
import torch

from conceptlens.core.version import __version__
from conceptlens.network.network import Network
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.inspection import comes_from, estimator_of

_FITTERS = ("sklearn", "xgboost", "lightgbm", "catboost")


def key_of(*parts: object) -> str:
    """One key from the parts' text."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def has_weights(bundle: ModelBundle) -> bool:
    """Whether the model's state can be read, so that its games can be kept between runs."""
    return isinstance(bundle.model, torch.nn.Module) or estimator_of(bundle.model) is bundle.model


def model_key(network: Network) -> tuple[str, bool]:
    """A key for a model with its bundle, and whether that covers its weights.

    A function is known by its name alone, so that giving it a longer timeout loses no scores.
    """
    model, tokenizer, state = network.bundle.model, network.bundle.tokenizer, None
    is_fitted = any(comes_from(estimator_of(model), library) for library in _FITTERS)
    if is_fitted or (network.module is not None and network.module.state_dict()):
        with suppress(pickle.PicklingError, TypeError):  # As for a pipeline with a lambda.
            state = state_of(network)
    name = getattr(model, "__qualname__", type(model).__qualname__)
    code = model.__code__ if name.endswith("<lambda>") else None
    words: list[tuple[str, int]] = sorted(getattr(tokenizer, "get_vocab", dict)().items())
    template = getattr(tokenizer, "chat_template", None)
    bundle = vars(replace(network.bundle, model=None, tokenizer=None, preprocess=None))
    parts = __version__, state, name, code, ascii(words), template, bundle
    return whole_key(parts, network), state is not None


def whole_key(value: object, network: Network) -> str:
    """A key from all that ``value`` holds, however deep, apart from what ``model_key`` covers."""
    digest, bundle = hashlib.sha256(), network.bundle
    for piece in _pieces(value, (network, bundle, bundle.model, bundle.tokenizer)):
        digest.update(b"%d " % len(piece) + piece)
    return digest.hexdigest()


def _pieces(value: Any, skipped: tuple[object, ...]) -> Iterator[bytes]:
    """A pickle would not do: it holds tensors' addresses, and only the names of functions."""
    if isinstance(value, str | bytes | int | float | type | ModuleType | np.dtype | None):
        yield ascii(value).encode()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield from (f"{value.dtype}{value.shape}".encode(), value.tobytes())
    elif not any(value is each for each in skipped):
        parts = _parts(value)
        yield f"{type(value).__qualname__} {len(parts)}".encode()
        for part in parts:
            yield from _pieces(part, (*skipped, value))


def _parts(value: Any) -> list[Any]:
    match value:
        case list() | tuple():
            return list(value)
        case set() | frozenset():
            return sorted(value, key=ascii)
        case Mapping():
            return list(value.items())
        case np.ndarray():
            return [value.shape, *value.ravel()]
        case torch.Tensor():
            flat = value.detach().cpu().to_dense().contiguous().reshape(-1)
            return [str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy()]
        case pd.DataFrame():
            kinds = [(str(kind), [*getattr(kind, "categories", ())]) for kind in value.dtypes]
            return [list(value.columns), kinds, value.attrs, value.to_numpy(dtype=object)]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case FunctionType():
            held = [cell.cell_contents for cell in value.__closure__ or ()]
            return [
                value.__qualname__,
                value.__code__,
                value.__defaults__,
                value.__kwdefaults__,
                held,
            ]
    try:
        recipe = value.__reduce_ex__(4)
    except (TypeError, RuntimeError, pickle.PicklingError):  # A lock or a connection.
        return []
    if isinstance(recipe, str):
        return [recipe]
    maker, *parts = recipe
    return [
        getattr(maker, "__qualname__", ""),
        *(list(p) if isinstance(p, Iterator) else p for p in parts),
    ]


def state_of(network: Network) -> str:
    """A digest of a module's weights and settings, or of an estimator."""
    if network.module is None:
        return str(joblib.hash(network.bundle.model, hash_name="sha1"))
    digest = hashlib.sha256()
    for name, part in network.module.named_modules():
        settings = {key: value for key, value in vars(part).items() if _is_setting(key, value)}
        digest.update(ascii((name, type(part).__qualname__, sorted(settings.items()))).encode())
        own = [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]
        for key, tensor in own:
            digest.update(f"{key}{tensor.dtype}{tuple(tensor.shape)}".encode())
            flat = tensor.detach().cpu().contiguous().reshape(-1)
            digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _is_setting(key: str, value: Any) -> bool:
    if isinstance(value, tuple):
        return all(_is_setting(key, item) for item in value)
    return key != "training" and isinstance(value, int | float | str)
