"""Keys for stored scores: digests of code and state that are equal from one process to the next.

A pickle would not do. It holds the addresses of tensors, and only the name of a function or class
that can be imported. So pickling's own protocol takes objects apart, and code is read as well.
"""

import copyreg
import hashlib
import io
import weakref
import zipfile
from collections.abc import Iterable
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.hooks import RemovableHandle

from conceptlens.interactions.cache.code import class_parts, function_parts, is_own, module_parts

_PLAIN = (str, int, float, complex, bool, type(None))
# A generation config of transformers keeps its own hash(), which differs in every process.
_SALTED = "_original_object_hash"
_PICKLE_PROTOCOL = 4  # Fixed, so that an object is taken apart alike whatever Python's default.


def key_of(*parts: object, skipped: Iterable[object] = ()) -> str:
    """A key from all that ``parts`` hold or call, however deep, apart from the ``skipped``."""
    digest = hashlib.sha256()
    # Each object is held on to, so that no later one can take its address.
    seen = {id(each): (-1, each) for each in skipped}
    waiting: list[Any] = [parts]
    while waiting:
        value = waiting.pop()
        if type(value) in _PLAIN:
            digest.update(f"{value!a},".encode())
        elif id(value) in seen:
            digest.update(b"object %d," % seen[id(value)][0])
        else:
            # Whether equal constants are one object is an accident of how they were made.
            if not isinstance(value, bytes | tuple | frozenset | np.dtype | np.generic):
                seen[id(value)] = len(seen), value
            held = _parts(value)
            digest.update(f"{type(value).__name__!a} of {len(held)},".encode())
            waiting += reversed(held)
    return digest.hexdigest()


def _parts(value: Any) -> list[Any]:
    if type(value) in (list, tuple):
        return list(value)
    if type(value) in (set, frozenset):
        return sorted(value, key=ascii)
    if type(value) in (dict, MappingProxyType):
        return [item for item in value.items() if not _is_salted(item[0])]
    if type(value) in (bytes, bytearray, memoryview):
        return [_digest(bytes(value))]
    match value:
        case np.dtype():
            return [str(value)]
        case np.ndarray():
            return [type(value), value.dtype, value.shape, *_elements(np.asarray(value))]
        case torch.Tensor():
            return [type(value), *_tensor_parts(value)]
        case pd.DataFrame():
            return _frame_parts(value)
        case torch.jit.ScriptModule() | torch.jit.ScriptFunction():
            return _script_parts(value)
        case torch.nn.Module():
            return [type(value), _module_state(value)]
        case RemovableHandle():  # Its number counts the hooks of the whole process.
            return []
        case type():
            return class_parts(value)
        case ModuleType():
            return module_parts(value)
        case FunctionType():
            return function_parts(value)
        case CodeType():
            names = value.co_names, value.co_varnames
            return [value.co_code, value.co_consts, value.co_exceptiontable, *names]
        case MethodType():
            return [value.__func__, value.__self__]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case weakref.ref():
            return [value()]
    return [type(value), *_pickled_parts(value)]


def _is_salted(name: object) -> bool:
    return isinstance(name, str) and name == _SALTED


def _elements(array: np.ndarray) -> list[Any]:
    if array.dtype.names:  # The padding between fields holds whatever was in memory.
        return [array[name] for name in array.dtype.names]
    if array.dtype.hasobject:
        return list(array.ravel())
    return [_digest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)]


def _tensor_parts(tensor: torch.Tensor) -> list[Any]:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return []
    if hasattr(tensor, "__tensor_flatten__"):  # A wrapper of other tensors, as in quantisation.
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    values = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach()
    if values.layout != torch.strided:
        sparse = values.to_sparse_coo().coalesce()
        return [tuple(tensor.shape), sparse.indices(), sparse.values()]
    flat = values.cpu().resolve_conj().contiguous().reshape(-1)
    return [str(tensor.dtype), tuple(tensor.shape), _digest(flat.view(torch.uint8).numpy().data)]


def _digest(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


def _frame_parts(frame: pd.DataFrame) -> list[Any]:
    """Without its blocks, whose layout depends on how the frame was made."""
    kinds = [(str(kind), [*getattr(kind, "categories", ())]) for kind in frame.dtypes]
    is_uniform = len({name for name, _ in kinds}) == 1
    values = [frame.to_numpy()] if is_uniform else [each.to_numpy() for _, each in frame.items()]
    return [list(frame.columns), frame.index.to_numpy(), kinds, frame.attrs, *values]


def _script_parts(scripted: Any) -> list[Any]:
    """TorchScript shows its code, constants and attributes only in the archive that it saves."""
    saved = io.BytesIO()
    torch.jit.save(scripted, saved)
    with zipfile.ZipFile(saved) as archive:
        names = [n for n in archive.namelist() if not n.endswith(("debug_pkl", "serialization_id"))]
        return [_digest(archive.read(name)) for name in sorted(names)]


def _module_state(module: torch.nn.Module) -> dict[str, Any]:
    state = dict(vars(module))
    # Lightning's trainer and the compiler's records are no part of what the module computes.
    left_out = {"_trainer", "_compiled_call_impl", "dynamo_ctx"}
    if isinstance(module, torch.fx.GraphModule):  # Its forward is made from its graph.
        left_out |= {"_graph", "meta", "_lineno_map", "range_constraints"}
    for name in left_out:
        state.pop(name, None)
    for name in vars(torch.nn.Module()):
        if "_hooks" in name and name in state:  # Their keys count the hooks of the whole process.
            state[name] = list(state[name].values())
    return dict(sorted(state.items()))


def _pickled_parts(value: Any) -> list[Any]:
    attributes = getattr(value, "__dict__", None)
    reduce = copyreg.dispatch_table.get(type(value))
    try:
        recipe = reduce(value) if reduce else value.__reduce_ex__(_PICKLE_PROTOCOL)
    except Exception:  # A lock or a connection. Each library raises a type of its own.
        return [attributes]
    if isinstance(recipe, str):
        return [recipe, attributes]
    # The maker, its arguments and the state; then iterators over a list's and a dictionary's items.
    parts = [*recipe[:3], *(list(items or ()) for items in recipe[3:5])]
    # A user's own way of pickling may leave out just what cannot be pickled, such as a function.
    return [*parts, attributes] if is_own(type(value).__module__) else parts
