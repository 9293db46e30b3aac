"""A first look at many inputs, so that every fault is named before the long work."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import Notes, collecting, note_doubt
from conceptlens.core.progress import track
from conceptlens.core.text import by_cause
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.kinds.arrays.base import ArrayMasker
from conceptlens.inputs.kinds.arrays.image import ImageMasker, Patches
from conceptlens.inputs.kinds.base import Masker
from conceptlens.interactions.many.overview import MISALIGNED
from conceptlens.interactions.single.options import Options
from conceptlens.network.network import Network

# A judgement of what a laptop can hold in memory, and copy once to save it.
MOST_RESULT_BYTES = 4 * 10**9

# A message names this many causes, which is enough to start mending the inputs.
_NAMED_FAULTS = 3
# Maskers are kept for this many input values. With their baselines that is 32 MB in float32.
_VALUES_IN_MEMORY = 2**22
# An image's view has a byte for each value, one for its baseline, and about one for its region.
_BYTES_FOR_A_VALUE = 3
_BYTES_FOR_A_SCORE = np.dtype(np.float64).itemsize
# The size of the whole result is judged from this many inputs, so that one large one cannot decide.
_INPUTS_TO_JUDGE_SIZE = 20


class NotedMasker(NamedTuple):
    """An input's masker, and what was noted in making it, which belongs in its explanation."""

    masker: Masker
    notes: Notes


def noted_masker(options: Options, network: Network, x: Any) -> NotedMasker:
    """The masker of one of many inputs."""
    notes: Notes = {}
    with collecting(notes):
        return NotedMasker(options.masker(network, x), notes)


class Preflight:
    """Builds each input's masker once.

    Attributes:
        options: the one that was asked, but with a grid for images, which all of them share.
        maskers: by position, as many as suit memory. The others must be built again.
        cost: the most masked inputs that will be scored.
    """

    def __init__(
        self,
        options: Options,
        labels: Sequence[str],
        examples: Examples,
        *,
        progress: bool,
    ) -> None:
        self.options = options
        self.cost = 0
        self.maskers: dict[int, NotedMasker] = {}
        self._values = 0
        self._bytes = 0
        self._largest = 0
        faults: list[tuple[str, str]] = []
        with track("Reading the inputs", len(labels), enabled=progress) as advance:
            for position, label in enumerate(labels):
                try:
                    self._add(position, self._masker(examples.network, examples.given(position)))
                except ConceptLensError as error:
                    faults.append((label, str(error)))
                _check_size(self._bytes, position + 1, len(labels))
                advance(1)
        if faults:
            raise ConceptLensError(
                f"Cannot explain {len(faults):,} of {len(labels):,} inputs. "
                + " ".join(by_cause(faults)[:_NAMED_FAULTS])
            )

    def groups(self, rows: list[int]) -> list[list[int]]:
        """``rows`` in groups whose maskers suit memory together."""
        size = max(1, _VALUES_IN_MEMORY // max(self._largest, 1))
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def _masker(self, network: Network, x: Any) -> NotedMasker:
        masker, notes = noted_masker(self.options, network, x)
        if self.options.players is None and masker.found_anew and isinstance(masker, ImageMasker):
            self.options = replace(self.options, players=Patches())
            return noted_masker(self.options, network, x)
        return NotedMasker(masker, notes)

    def _add(self, position: int, noted: NotedMasker) -> None:
        masker = noted.masker
        first = self.maskers.get(0)
        cost = self.options.cost(masker)
        values = masker.kept.size if isinstance(masker, ArrayMasker) else 0
        if masker.found_anew and first and not masker.has_players_of(first.masker):
            note_doubt(MISALIGNED)
        # A result keeps a view of the input, and each score with its mask if that was sampled.
        flags = 0 if self.options.is_exact(masker) else len(masker.players)
        kept = cost * (_BYTES_FOR_A_SCORE + flags)
        if self.options.takes_walks(masker):
            kept = cost * masker.inputs_a_mask * (_BYTES_FOR_A_SCORE + 1)
        self._bytes += _BYTES_FOR_A_VALUE * values + kept
        self.cost += cost
        self._values += values
        self._largest = max(self._largest, values)
        if self._values <= _VALUES_IN_MEMORY or not position:
            self.maskers[position] = noted


def _check_size(size: int, seen: int, total: int) -> None:
    """Once a few inputs tell the size of all, so that the rest need not be read."""
    expected = size * total // seen
    if expected > MOST_RESULT_BYTES and seen >= min(total, _INPUTS_TO_JUDGE_SIZE):
        raise ConceptLensError(
            f"The explanations of {total:,} inputs would take about {expected / 1e9:.1f} GB, and "
            f"the limit is {MOST_RESULT_BYTES // 10**9} GB. "
            f"Give at most {total * MOST_RESULT_BYTES // expected:,} at a time."
        )
