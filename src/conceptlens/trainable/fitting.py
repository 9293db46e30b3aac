"""What the functions that fit a module share."""

import math
from numbers import Real

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.inputs.examples import Examples
from conceptlens.network.batches import Batch, join, pick


def batches_at(examples: Examples, rows: torch.Tensor | np.ndarray) -> list[Batch]:
    """The examples at ``rows``, in order: one batch, unless their shapes differ.

    Call it inside ``train``, which seeds a dataset's random transforms anew for every draw.
    """
    singles = (examples.batches(slice(row, row + 1))[0] for row in rows.tolist())
    return join([pick(single, 0) for single in singles])


def check_positive(option: str, value: object) -> None:
    """Refuse anything but a finite number above zero."""
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise ConceptLensError(f"{option} is {value!r}. Give a positive number.")
