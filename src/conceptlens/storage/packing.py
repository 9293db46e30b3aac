"""Format 2: a result of any size as three tensors, since safetensors limits its header."""

import json
import math

import numpy as np

from conceptlens.storage.codec import Arrays


def packed(tree: str, arrays: Arrays) -> Arrays:
    """The tree, each array's key, type and shape, and all their values end to end, as bytes."""
    layout = [(key, array.dtype.str, array.shape) for key, array in arrays.items()]
    parts = {
        "tree": tree.encode(),
        "layout": json.dumps(layout, separators=(",", ":")).encode(),
        "values": b"".join(array.reshape(-1).data for array in arrays.values()),
    }
    return {name: np.frombuffer(content, np.uint8) for name, content in parts.items()}


def unpacked(tensors: Arrays) -> tuple[str, Arrays]:
    """The inverse of ``packed``."""
    arrays: Arrays = {}
    start = 0
    for key, name, shape in json.loads(tensors["layout"].tobytes()):
        kind = np.dtype(name)
        if kind.kind not in "biuf" or min(shape, default=0) < 0:
            raise ValueError("an array has an impossible type or shape")
        end = start + math.prod(shape) * kind.itemsize
        # The copy is aligned for its type, which a slice of the bytes need not be.
        arrays[key] = tensors["values"][start:end].copy().view(kind).reshape(shape)
        start = end
    return tensors["tree"].tobytes().decode(), arrays
