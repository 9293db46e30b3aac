"""The one rule for what a set holds: images, texts, rows or something else."""

from collections.abc import Mapping
from typing import Any, Literal

import pandas as pd
import torch

from conceptlens.inputs.decoding import is_pair
from conceptlens.network.batches import leaves
from conceptlens.network.network import Network
from conceptlens.readers.images import MOST_COLOURS
from conceptlens.readers.inspection import input_channels

# "tokens" are texts that the user has tokenized. "image first" is a tuple or a dictionary of the
# model's arguments, of which the first is an image.
SetKind = Literal[
    "image", "image first", "image, channels last", "text", "pair", "tokens", "row", "other"
]


def kind_of_set(network: Network, example: Any) -> SetKind:
    """The kind of a set, from one of its decoded examples."""
    if isinstance(example, str):
        return "text"
    if is_pair(example):
        return "pair"
    if isinstance(example, Mapping) and "input_ids" in example and network.takes_text:
        return "tokens"
    if isinstance(example, pd.Series) or (torch.is_tensor(example) and example.ndim == 1):
        return "row"
    first = leaves(example)[0]
    if not torch.is_tensor(first) or first.ndim != 3:
        return "other"
    if len(first) > MOST_COLOURS and len(first) != input_channels(network.module):
        return "image, channels last" if first.shape[-1] <= MOST_COLOURS else "other"
    return "image" if first is example else "image first"
