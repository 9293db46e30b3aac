"""From what the user gave to the masker that fits it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from conceptlens.core.errors import ConceptLensError, check_choice
from conceptlens.inputs.players import (
    Channels,
    Clusters,
    Patches,
    Players,
    Superpixels,
    Windows,
)
from conceptlens.inputs.words import Phrases, Words
from conceptlens.interactions.masking.arguments import ArgumentsMasker
from conceptlens.interactions.masking.arrays import ArrayMasker
from conceptlens.interactions.masking.base import InnerPlayers, Masker
from conceptlens.interactions.masking.tables import RowMasker, is_cell
from conceptlens.interactions.masking.text import encoding_masker, text_masker
from conceptlens.interactions.references import opened
from conceptlens.network.network import Network
from conceptlens.readers.categories import fitted_columns
from conceptlens.readers.frames import as_table
from conceptlens.readers.images import is_image_file

_KINDS: dict[str, Any] = {
    "columns": lambda: None,
    "words": Words,
    "phrases": Phrases,
    "superpixels": Superpixels,
    "patches": Patches,
    "clusters": Clusters,
    "windows": Windows,
    "channels": Channels,
}


def choose_masker(
    x: Any, network: Network, *, players: Any, baseline: Any, reference: Any, seed: int
) -> Masker:
    """The masker for one sample ``x``."""
    bundle = network.bundle
    x, reference = as_table(x), opened(reference, bundle)
    if isinstance(players, InnerPlayers):
        return players._masker(network, x, baseline=baseline, reference=reference)
    if hasattr(players, "directions"):
        raise ConceptLensError(
            "To make concepts the players, give players=ConceptPlayers(concepts)."
        )
    if isinstance(players, str):
        players = _players_by_name(players)
    if isinstance(x, str) and bundle.tokenizer is None and is_image_file(Path(x[-200:])):
        x = Path(x)
    if isinstance(x, list) and x and all(isinstance(each, str) for each in x) and bundle.tokenizer:
        raise ConceptLensError("The input is a list of texts. Give one, or use explain_many.")
    if isinstance(x, str):
        return text_masker(x, network, players=players, baseline=baseline)
    if isinstance(x, Mapping) and "input_ids" in x:
        return encoding_masker(x, network, players=players, baseline=baseline)
    has_baseline = baseline is not None or reference is not None
    if network.estimator and has_baseline and not isinstance(players, Players):
        x = _as_named_row(x, bundle.model, reference)
    is_record = isinstance(x, Mapping) and all(map(is_cell, x.values()))
    if is_record or isinstance(x, pd.Series | pd.DataFrame):
        return RowMasker(x, bundle, players=players, baseline=baseline, reference=reference)
    several = isinstance(x, Mapping) or (isinstance(x, tuple) and not all(map(np.isscalar, x)))
    masker = ArgumentsMasker if several else ArrayMasker
    return masker(x, bundle, players=players, baseline=baseline, reference=reference, seed=seed)


def _as_named_row(x: Any, estimator: Any, reference: Any) -> Any:
    """An estimator's vector is a row: it has named columns, and may have missing values."""
    if not isinstance(x, np.ndarray | list) or np.ndim(x) != 1:
        return x
    columns = fitted_columns(estimator) or [*getattr(reference, "columns", ())]
    names = columns if len(columns) == len(x) else [f"x{k}" for k in range(len(x))]
    return pd.Series(x, index=names)


def _players_by_name(name: str) -> Any:
    """A kind with an optional size, such as ``superpixels:20`` or ``patches:3x4``."""
    kind, _, size = name.partition(":")
    check_choice("kind of players", kind, _KINDS)
    try:
        sides = tuple(int(side) for side in size.split("x")) if size else ()
        return _KINDS[kind](*([sides] if len(sides) == 2 else sides))
    except (TypeError, ValueError) as error:
        raise ConceptLensError(
            f"Cannot read the size in {name!r}. Write it as in superpixels:20 or patches:3x4."
        ) from error
