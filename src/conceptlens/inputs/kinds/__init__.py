"""The kinds of input. An example is of the first in ``KINDS`` that takes it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from conceptlens.core.errors import ConceptLensError, check_choice
from conceptlens.inputs.kinds.arguments import ArgumentsMasker
from conceptlens.inputs.kinds.arrays import ARRAY_KINDS
from conceptlens.inputs.kinds.arrays.cloud import Clusters
from conceptlens.inputs.kinds.arrays.image import Patches, Superpixels
from conceptlens.inputs.kinds.arrays.series import Channels, Windows
from conceptlens.inputs.kinds.average import AveragedRow
from conceptlens.inputs.kinds.base import InnerPlayers, Kind, Masker, Masking, paid_budget
from conceptlens.inputs.kinds.image_text import ImageTextMasker
from conceptlens.inputs.kinds.row import RowMasker
from conceptlens.inputs.kinds.spans import SpansMasker
from conceptlens.inputs.kinds.text import StringMasker, TextMasker, TokenMasker
from conceptlens.inputs.masking.words import Phrases, Sentences, Words
from conceptlens.inputs.sets import sources
from conceptlens.network.network import Network

KINDS: tuple[type[Kind], ...] = (
    ImageTextMasker,
    SpansMasker,
    TextMasker,
    StringMasker,
    TokenMasker,
    AveragedRow,
    RowMasker,
    ArgumentsMasker,
    *ARRAY_KINDS,
)
_PLAYERS_BY_NAME: dict[str, Callable[..., object]] = {
    "columns": lambda: None,
    "words": Words,
    "phrases": Phrases,
    "sentences": Sentences,
    "superpixels": Superpixels,
    "patches": Patches,
    "clusters": Clusters,
    "windows": Windows,
    "channels": Channels,
}
_LONGEST_PREVIEW = 200  # In characters: a sentence or two.


def kind_of(x: Any, network: Network, masking: Masking | None = None) -> type[Kind]:
    """The kind of one example, without its label."""
    return next(kind for kind in KINDS if kind.takes(x, network, masking or Masking()))


def masker_of(x: Any, network: Network, masking: Masking) -> Masker:
    """The masker of one example, as the user gave it."""
    x = sources.one_example(network, x)
    players = masking.players
    reference = sources.as_frame(network, masking.reference)
    if isinstance(players, InnerPlayers):
        return players._masker(network, x, baseline=masking.baseline, reference=reference)
    if hasattr(players, "directions"):
        raise ConceptLensError(
            "To make concepts the players, give players=ConceptPlayers(concepts)."
        )
    players = _players_by_name(players) if isinstance(players, str) else players
    masking = replace(masking, players=players, reference=reference)
    masker = kind_of(x, network, masking)(x, network, masking)
    if network.is_served and not isinstance(masker, SpansMasker | StringMasker):
        raise ConceptLensError("A served model reads text. Give chat messages, or a text.")
    if network.is_served or masker.is_paid:
        masker.is_paid = True
        masker.budget = paid_budget(len(masker.players))
    return masker


def preview(network: Network, example: Any) -> bytes | str:
    """A JPEG thumbnail of a decoded image or series, or a line of text for anything else."""
    shown = kind_of(example, network).preview(example, network)
    if isinstance(shown, bytes):
        return shown
    line = " ".join(shown.split())
    return line if len(line) <= _LONGEST_PREVIEW else f"{line[:_LONGEST_PREVIEW]}…"


def _players_by_name(name: str) -> object:
    """A kind with an optional size, such as ``superpixels:20`` or ``patches:3x4``."""
    kind, _, size = name.partition(":")
    check_choice("kind of players", kind, _PLAYERS_BY_NAME)
    if kind == "sentences" and size.isalpha():
        return Sentences(size)
    try:
        sides = tuple(int(side) for side in size.split("x")) if size else ()
        if len(sides) == 2:
            return _PLAYERS_BY_NAME[kind](sides)
        return _PLAYERS_BY_NAME[kind](*sides)
    except (TypeError, ValueError) as error:
        raise ConceptLensError(
            f"Cannot read the size in {name!r}. Write it as in superpixels:20 or patches:3x4."
        ) from error
