"""Weights files, read without running any code that they hold."""

import pickle
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import safetensors.torch
import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.files import PathLike
from conceptlens.core.text import listed
from conceptlens.readers.paths import existing_file, first_line

Weights = dict[str, torch.Tensor]
_M = TypeVar("_M", bound=torch.nn.Module)

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "weights")
_HOW_TO_SAVE = "Save the weights alone, with torch.save(model.state_dict(), path)."


def read_weights(path: PathLike) -> Weights:
    """The tensors of a safetensors or PyTorch file by name, out of any training checkpoint."""
    file = existing_file(path, "weights file")
    content = _unpack(file)
    while isinstance(content, Mapping):
        inner = next((key for key in _WRAPPER_KEYS if isinstance(content.get(key), Mapping)), None)
        if inner is None:
            break
        content = content[inner]
    if isinstance(content, Mapping) and _holds_weights(content):
        return dict(content)
    parts = content if isinstance(content, Mapping) else {}
    candidates = [key for key, part in parts.items() if _holds_weights(part)]
    if len(candidates) == 1:
        return dict(parts[candidates[0]])
    found = f"several sets of weights ({_some(candidates)})" if candidates else "no named tensors"
    raise ConceptLensError(f"{file} holds {found}. {_HOW_TO_SAVE}")


def load_weights(module: torch.nn.Module, path: PathLike) -> None:
    """Copy a file's weights into ``module``, which stays as it was unless all of them fit."""
    _assign(module, read_weights(path), path)


def build_with_weights(build: Callable[[int], _M], classes: int, path: PathLike) -> _M:
    """``build(classes)`` with a file's weights, rebuilt if they were tuned to other classes."""
    module = build(classes)
    own = module.state_dict()
    weights = _renamed(read_weights(path), own)
    tuned = {
        len(weights[name])
        for name, tensor in own.items()
        if name in weights and tensor.shape[:1] == (classes,) and weights[name].ndim
    } - {classes}
    if len(tuned) == 1:
        module = build(tuned.pop())
    _assign(module, weights, path)
    return module


def _unpack(file: Path) -> object:
    with file.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise ConceptLensError(f"{file} is a Git LFS pointer, not weights. Run: git lfs pull")
    try:
        if start[8:9] == b"{":  # A safetensors file opens with eight bytes of length, then JSON.
            return safetensors.torch.load_file(file)
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                    raise pickle.UnpicklingError("a TorchScript program")
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ConceptLensError(
            f"{file} holds something other than tensors, such as a whole pickled model, and "
            f"loading that could run code. {_HOW_TO_SAVE}"
        ) from error
    except Exception as error:  # Both formats raise many types on damaged data.
        raise ConceptLensError(
            f"{file} is damaged or is not a weights file ({first_line(error)}). {_HOW_TO_SAVE}"
        ) from error


def _holds_weights(content: object) -> bool:
    if not isinstance(content, Mapping) or not content:
        return False
    return all(
        isinstance(name, str) and (torch.is_tensor(value) or name.endswith("_extra_state"))
        for name, value in content.items()
    )


def _renamed(weights: Weights, own: Weights) -> Weights:
    """Drop what DataParallel, torch.compile or a Lightning module put before the names."""
    if own.keys() <= weights.keys():
        return weights
    weights = {name.replace("_orig_mod.", ""): tensor for name, tensor in weights.items()}
    stripped = weights
    while not stripped.keys() & own.keys():
        if len({name.partition(".")[0] for name in stripped}) > 1 or "" in stripped:
            return weights
        stripped = {name.partition(".")[2]: tensor for name, tensor in stripped.items()}
    return stripped


def _assign(module: torch.nn.Module, weights: Weights, path: PathLike) -> None:
    own = module.state_dict(keep_vars=True)
    weights = _renamed(weights, own)
    # safetensors stores tied tensors once, and old files have no count of batches.
    filled = {id(own[name]) for name in own.keys() & weights.keys()}
    faults = {
        "it lacks": [
            name
            for name, tensor in own.items()
            if id(tensor) not in filled and not name.endswith("num_batches_tracked")
        ],
        "the model has no": [name for name in weights if name not in own],
        "shapes differ for": [
            f"{name} ({tuple(weights[name].shape)} in the file, {tuple(tensor.shape)} in the model)"
            for name, tensor in own.items()
            if name in weights and _is_sized(tensor) and tensor.shape != weights[name].shape
        ],
    }
    if found := [f"{fault} {_some(names)}" for fault, names in faults.items() if names]:
        raise ConceptLensError(
            f"The weights in {path} do not fit the model: {'; '.join(found)}. "
            "Give the architecture that they were saved from."
        )
    module.load_state_dict(weights, strict=False)


def _is_sized(value: object) -> bool:
    return torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value)


def _some(names: Sequence[object]) -> str:
    return listed([*map(str, names)], most=3)
