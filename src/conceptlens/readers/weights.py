"""Weights files: written, and read without running any code that they hold."""

import json
import os
import pickle
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch

from conceptlens.core.errors import ConceptLensError, suggest
from conceptlens.core.files import PathLike, shareable
from conceptlens.core.notes import note_assumption
from conceptlens.core.text import listed
from conceptlens.readers.downloads import quiet_transformers
from conceptlens.readers.inspection import is_huggingface, unwrapped
from conceptlens.readers.paths import existing_file, first_line

Weights = dict[str, torch.Tensor]
_M = TypeVar("_M", bound=torch.nn.Module)

# Of several sets that fit a model, the one under the earliest of these keys is loaded.
_USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "weights")
# These packages pickle plain values, such as a path or a best score, as calls.
_DATA_PACKAGES = ("argparse.", "collections.", "datetime.", "numpy.", "pathlib.", "types.")
# What ``save_weights`` records beside the tensors, as JSON.
_CLASSES_KEY = "conceptlens.class_names"
_TRANSFORM_KEY = "conceptlens.transform_input"
_LFS_POINTER = b"version https://git-lfs"
_HOW_TO_SAVE = "Save the weights alone, with torch.save(model.state_dict(), path)."


def load_weights(module: torch.nn.Module, path: PathLike) -> None:
    """Copy a file's weights into ``module``, which stays as it was unless all of them fit."""
    module = unwrapped(module)
    _assign(module, _weights_for(module, path), path)


def build_with_weights(build: Callable[[int], _M], classes: int, path: PathLike) -> _M:
    """``build(classes)`` with a file's weights, rebuilt if they were tuned to other classes."""
    module = build(classes)
    weights = _weights_for(module, path)
    tuned = tuned_classes(module, classes, weights)
    if tuned != classes:
        module = build(tuned)
    _assign(module, weights, path)
    return module


def tuned_classes(module: torch.nn.Module, classes: int, weights: Weights) -> int:
    """The number of classes in ``weights``, which suit a ``module`` of ``classes`` but for that."""
    tuned = {
        len(weights[name])
        for name, tensor in module.state_dict().items()
        if name in weights and tensor.shape[:1] == (classes,) and weights[name].ndim
    } - {classes}
    return tuned.pop() if len(tuned) == 1 else classes


def read_checkpoint(path: PathLike) -> dict[str, Weights]:
    """Each set of named tensors in ``FILE`` or ``FILE:KEY``, by its dotted place in the file."""
    file, key = _file_and_key(path)
    try:
        sets = dict(_named_tensors(_unpack(file), ""))
        if not sets:
            raise pickle.UnpicklingError
    except pickle.UnpicklingError as error:
        raise ConceptLensError(
            f"{file} contains something other than named tensors, such as a whole pickled model, "
            f"and loading that could run code. {_HOW_TO_SAVE}"
        ) from error
    except Exception as error:  # Both formats raise many types on damaged data.
        raise ConceptLensError(
            f"{file} is damaged or is not a weights file ({first_line(error)}). {_HOW_TO_SAVE}"
        ) from error
    chosen = {
        place: {name: each for name, each in tensors.items() if key in _prefixes(place + name, "")}
        for place, tensors in sets.items()
    }
    if not any(chosen.values()):
        known = {place[:-1] or name.split(".")[0] for place in sets for name in sets[place]}
        raise ConceptLensError(f"{file} has no weights under {key!r}. {suggest(key, known)}")
    return chosen


def has_tensor(path: PathLike, *words: str) -> bool:
    """Whether each of ``words`` is part of some tensor's name in the file."""
    names = [name.lower() for each in read_checkpoint(path).values() for name in each]
    return all(any(word in name for name in names) for word in words)


def recorded_classes(path: PathLike) -> tuple[str, ...] | None:
    """The names of the classes, if ``save_weights`` put them in the file."""
    names = _recorded(path, _CLASSES_KEY)
    return None if names is None else tuple(names)


def recorded_transform_input(path: PathLike) -> bool | None:
    """That setting of GoogLeNet and Inception, if ``save_weights`` put it in the file."""
    return _recorded(path, _TRANSFORM_KEY)


def _recorded(path: PathLike, key: str) -> Any:
    file, _ = _file_and_key(path)
    if not _is_safetensors(file):
        return None
    with safetensors.safe_open(file, "pt") as opened:
        text = (opened.metadata() or {}).get(key)
    return None if text is None else json.loads(text)


def check_savable(module: torch.nn.Module) -> None:
    """Refuse a module whose state ``save_weights`` could not write."""
    state = module.state_dict()
    others = [name for name, value in state.items() if not _is_dense(value)]
    if others:
        raise ConceptLensError(
            f"A weights file holds only plain tensors, and the model's state has "
            f"{listed(others, limit=3)}. Call cl.repair in Python, and save its model yourself."
        )


def save_weights(module: torch.nn.Module, file: Path, class_names: Sequence[str] | None) -> None:
    """Write the module's state as safetensors, with the settings that tensors do not show."""
    # Tied weights are written twice, so that a strict load_state_dict finds every key.
    weights = {name: each.cpu().contiguous().clone() for name, each in module.state_dict().items()}
    metadata = {"format": "pt"}
    if class_names is not None:
        metadata[_CLASSES_KEY] = json.dumps([*map(str, class_names)])
    transform_input = getattr(unwrapped(module), "transform_input", None)
    if isinstance(transform_input, bool):
        metadata[_TRANSFORM_KEY] = json.dumps(transform_input)
    try:
        safetensors.torch.save_file(weights, file, metadata)
    except safetensors.SafetensorError as error:  # How the library reports a full disk.
        raise OSError(str(error)) from error


def _is_dense(value: object) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return value.layout == torch.strided and not (value.is_quantized or value.is_meta)


def _file_and_key(path: PathLike) -> tuple[Path, str]:
    name, _, key = os.fspath(path).rpartition(":")
    if not os.path.isfile(Path(name).expanduser()):  # noqa: PTH113 (Path's can raise)
        name = os.fspath(path)
        key = ""
    return existing_file(name, "weights file"), key


def _is_safetensors(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(9)[8:] == b"{"  # Eight bytes of length, then JSON.


class _Skipped:
    """Is unpickled in place of a class that PyTorch does not trust, so that none is imported."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _NeverCalled(_Skipped):
    def __init__(self, *arguments: object) -> None:
        raise pickle.UnpicklingError


def _unpack(file: Path) -> object:
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError("it is a Git LFS pointer: run git lfs pull")
    if _is_safetensors(file):
        return safetensors.torch.load_file(file)
    find = torch.serialization.get_unsafe_globals_in_checkpoint
    is_zip = zipfile.is_zipfile(file)
    names = find(file) if is_zip else ["argparse.Namespace"]
    with torch.serialization.safe_globals(
        [(_Skipped if name.startswith(_DATA_PACKAGES) else _NeverCalled, name) for name in names]
    ):
        # Mapped, so that a look at the names does not read the tensors.
        return torch.load(file, map_location="cpu", weights_only=True, mmap=is_zip)


def _named_tensors(content: object, place: str) -> Iterator[tuple[str, Weights]]:
    tensors = {}
    for name, value in content.items() if isinstance(content, Mapping) else ():
        if isinstance(name, str) and (torch.is_tensor(value) or name.endswith("_extra_state")):
            tensors[name] = value
        elif isinstance(name, str):
            yield from _named_tensors(value, f"{place}{name}.")
    if tensors:
        yield place, tensors


def _prefixes(name: str, end: str) -> list[str]:
    """For ``a.b.c``: the empty string, then ``a`` and ``a.b``, each followed by ``end``."""
    return ["", *(each + end for each in accumulate(name.split(".")[:-1], "{}.{}".format))]


def _weights_for(module: torch.nn.Module, path: PathLike) -> Weights:
    """The set that has most of the module's names, less what a wrapper put before them."""
    sets = read_checkpoint(path)
    own = {_plain(name): name for name in module.state_dict()}
    hits = Counter(
        (place, prefix)
        for place, tensors in sets.items()
        for name in map(_plain, tensors)
        for prefix in _prefixes(name, ".")
        if name.removeprefix(prefix) in own
    ) or Counter({(place, ""): len(tensors) for place, tensors in sets.items()})
    best = {"".join(each)[:-1]: each for each in hits if hits[each] == max(hits.values())}
    first, *others = sorted(best, key=_rank)
    if others:
        choice = f"Choose one by adding its key to the file's name, as in FILE:{others[0]}."
        found = f"{shareable(path)} contains several sets of weights ({listed([first, *others])})"
        if _rank(first) == _rank(others[0]):
            raise ConceptLensError(f"{found}. {choice}")
        note_assumption(f"{found}, and {first} was loaded. {choice}")
    place, prefix = best[first]
    beside = [name for name in sets[place] if not _plain(name).startswith(prefix)]
    if beside:
        note_assumption(
            f"{first} was loaded from {shareable(path)}, without {listed(beside, limit=3)}."
        )
    weights = {}
    for name, tensor in sets[place].items():
        if _plain(name).startswith(prefix):
            short = _plain(name).removeprefix(prefix)
            weights[own.get(short, short)] = tensor
    return weights


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "")


def _rank(key: str) -> list[int]:
    usual = takewhile(_USUAL_KEYS.__contains__, key.split("."))
    return [*map(_USUAL_KEYS.index, usual), len(_USUAL_KEYS)]


def _assign(module: torch.nn.Module, weights: Weights, path: PathLike) -> None:
    own = module.state_dict(keep_vars=True)
    differing = [
        f"{name} ({tuple(weights[name].shape)} in the file, {tuple(tensor.shape)} in the model)"
        for name, tensor in own.items()
        if name in weights and _is_sized(tensor) and tensor.shape != weights[name].shape
    ]
    if not differing and is_huggingface(module) and weights.keys() - own.keys():
        weights = _converted(module, weights)
    # safetensors stores tied tensors once, and old files have no count of batches.
    filled = {id(own[name]) for name in own.keys() & weights.keys()}
    faults = {
        "it lacks": [
            name
            for name, tensor in own.items()
            if id(tensor) not in filled and not name.endswith("num_batches_tracked")
        ],
        "the model has no": [name for name in weights if name not in own],
        "shapes differ for": differing,
    }
    found = [f"{fault} {listed(names, limit=3)}" for fault, names in faults.items() if names]
    if found:
        raise ConceptLensError(
            f"The weights in {path} do not fit the model: {'; '.join(found)}. "
            "Give the architecture that they were saved from."
        )
    own.update(weights)  # The module's own dictionary has its layers' versions, which some read.
    module.load_state_dict(own)


def _converted(model: Any, weights: Weights) -> Weights:
    """``save_pretrained`` writes other names than the model's, which transformers translates."""
    options = {"dtype": model.dtype, "ignore_mismatched_sizes": True, "output_loading_info": True}
    with quiet_transformers():
        twin, report = model.from_pretrained(
            None, config=model.config, state_dict=dict(weights), **options
        )
    fresh = fresh_weights(report)
    converted = {name: each for name, each in twin.state_dict().items() if name not in fresh}
    return converted | dict.fromkeys(report["unexpected_keys"], torch.empty(0))


def fresh_weights(report: Mapping[str, Any]) -> set[str]:
    """The tensors that transformers filled with random numbers, from its loading report."""
    mismatched = (key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])
    return {*report["missing_keys"], *mismatched}


def _is_sized(value: object) -> bool:
    return torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value)
