"""The patches and phrases among which concepts are sought, and which show what they look like."""

import itertools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from conceptlens.core.progress import track
from conceptlens.discovery.result import Firing
from conceptlens.discovery.searched import SearchedLayer, within_budget
from conceptlens.inputs.kinds import preview
from conceptlens.network.batches import leaves, map_leaves

Box = tuple[float, float, float, float]  # Top, left, bottom and right, as shares of an image.

CLOSEST = 8  # Previews of a concept: a row of the report.
_FIRINGS = 4  # Inputs on which a concept is mapped; they are larger.
_MOST_CELLS_A_SIDE = 14  # Finer maps are pooled, as their neighbouring cells are much alike.
_MOST_VALUES = 2**25  # In all the pieces' vectors: 128 MB.
_MOST_RUNS = 4000  # Of crops or phrases, each of which costs a pass up to the layer.
_FEWEST_PHRASES = 4  # Of one text, however many texts share those runs.
# Half of each side, overlapping by half, so that a small object lies whole in some crop.
_CROPS: list[Box] = [(y, x, y + 0.5, x + 0.5) for y in (0, 0.25, 0.5) for x in (0, 0.25, 0.5)]
# A cell is shown with its surroundings, which its unit also sees: this many cells across,
_SHOWN_CELLS = 2.5
# but within these shares of the image, so that the patch can be recognised and is still a part.
_SHOWN_SHARES = (0.25, 0.5)
_GREY = 117 / 255  # What ACE fills with.
_PHRASE_WORDS = 5  # Enough for "not at all a good", and few enough to say one thing.
_PHRASE_STRIDE = 3  # Any three words in a row then lie within one phrase.
_CLAUSE_END = re.compile(r"([,;:.!?]|--|—)[\"')”’]*$")


@dataclass(frozen=True)
class Pieces:
    """Patches or phrases.

    Attributes:
        vectors: float32 ``(N, d)``.
        owners: ``(N,)``, the input that each comes from.
        show: a piece's preview, from its number.
        spread: from an input and a value for each of its pieces, to a map and the input's words.
    """

    vectors: torch.Tensor
    owners: np.ndarray
    show: Callable[[int], bytes | str]
    spread: Callable[[int, np.ndarray], tuple[np.ndarray, tuple[str, ...]]] | None = None

    def closest(self, activations: np.ndarray) -> tuple[bytes | str, ...]:
        """Previews of those with the highest ``activations`` ``(N,)``, no two from one input."""
        return tuple(dict.fromkeys(map(self.show, self._best_of_inputs(activations)[:CLOSEST])))

    def firings(self, activations: np.ndarray, places: np.ndarray) -> tuple[Firing, ...]:
        """Maps of the most active inputs, numbered by their ``places`` as given."""
        if self.spread is None:
            return ()
        rows = self.owners[self._best_of_inputs(activations)[:_FIRINGS]].tolist()
        maps = [self.spread(row, activations[self.owners == row].clip(min=0)) for row in rows]
        peak = max((heat.max(initial=0) for heat, _ in maps), default=0) or 1
        return tuple(
            Firing(input=int(places[row]), heat=(heat / peak).astype(np.float32), words=words)
            for row, (heat, words) in zip(rows, maps, strict=True)
        )

    def _best_of_inputs(self, activations: np.ndarray) -> list[int]:
        order = np.argsort(-activations, kind="stable")[: int((activations > 0).sum())]
        firsts = np.unique(self.owners[order], return_index=True)[1]
        return list(map(int, order[np.sort(firsts)]))


def pieces_of(layer: SearchedLayer, rows: np.ndarray) -> Pieces:
    """The pieces of these inputs, or of as many of the first as time and memory allow."""
    if layer.kind == "text":
        return _phrases(layer, rows)
    if layer.kind != "pictures":
        return _parts(layer, rows)
    has_map = layer.activation.values.ndim == 4 and layer.values.shape[1] > 1
    return _cells(layer, rows) if has_map else _crops(layer, rows)


def picture(layer: SearchedLayer, row: int) -> torch.Tensor:
    """An input ``(channels, h, w)``, as the model sees it, on the CPU."""
    return leaves(layer.examples[int(row)])[0].cpu()


def grey_of(layer: SearchedLayer, whole: torch.Tensor) -> torch.Tensor:
    """ACE's filling, in the units of the image ``whole``."""
    known = layer.network.bundle.normalisation
    if known and len(known[0]) in (1, len(whole)):
        mean, deviation = (torch.tensor(part)[:, None, None] for part in known)
        return ((_GREY - mean) / deviation).to(whole)
    ends = whole.min().clamp(max=0).float(), whole.max().clamp(min=1).float()
    return torch.lerp(*ends, _GREY).to(whole)


def patch_vectors(
    layer: SearchedLayer, rows: np.ndarray, kind: str, cut: Callable[[int], list[torch.Tensor]]
) -> tuple[torch.Tensor, np.ndarray]:
    """The vectors and owners of the patches ``cut(row)``, each stretched to its input's place."""
    known = layer.cache.setdefault(kind, {})
    new = [row for row in rows.tolist() if row not in known]
    with track(f"Reading {kind}", len(new), enabled=layer.progress) as advance:
        for row in new:
            example = layer.examples[row]
            stretched = [in_place(patch, example) for patch in cut(row)]
            known[row] = layer.vectors(stretched, name="the patches")
            advance(1)
    return torch.cat([known[row] for row in rows]), rows.repeat([len(known[row]) for row in rows])


def in_place(patch: torch.Tensor, example: object) -> object:
    """The example, with the patch stretched over its image."""
    whole = leaves(example)[0]
    values = functional.interpolate(patch[None].float(), whole.shape[1:], mode="bicubic")[0]
    values = values.clamp(float(patch.min()), float(patch.max())).to(whole)
    return map_leaves(lambda leaf: values if leaf is whole else leaf, example)


def phrase_spans(words: list[str]) -> list[tuple[int, int]]:
    """Overlapping runs of up to five words, none of which crosses the end of a clause."""
    ends = [k + 1 for k, word in enumerate(words) if _CLAUSE_END.search(word)]
    spans = []
    for start, stop in itertools.pairwise(sorted({0, *ends, len(words)})):
        if not re.search(r"\w", words[stop - 1]):  # Punctuation on its own.
            stop -= 1
        last = max(start, stop - _PHRASE_WORDS)
        firsts = [*range(start, last, _PHRASE_STRIDE), last]
        spans += [(first, min(first + _PHRASE_WORDS, stop)) for first in firsts if stop > first]
    return spans or [(0, len(words))]


def _cells(layer: SearchedLayer, rows: np.ndarray) -> Pieces:
    """A feature map's positions already describe patches, so nothing is run again."""
    activation = layer.activation
    maps = activation.values.movedim(activation.channel_axis, 1)
    height, width = (min(side, _MOST_CELLS_A_SIDE) for side in maps.shape[2:])
    rows = within_budget(rows, _MOST_VALUES, height * width * maps.shape[1])
    cells = [functional.adaptive_avg_pool2d(maps[row], (height, width)) for row in rows]
    owners = rows.repeat(height * width)

    def around(cell: int, cells: int) -> tuple[float, float]:
        size = float(np.clip(_SHOWN_CELLS / cells, *_SHOWN_SHARES)) if cells > 1 else 1
        start = min(max((cell + 0.5) / cells - size / 2, 0), 1 - size)
        return start, start + size

    def show(piece: int) -> bytes | str:
        y, x = divmod(piece % (height * width), width)
        top, bottom = around(y, height)
        left, right = around(x, width)
        return _shown(layer, owners[piece], (top, left, bottom, right))

    vectors = torch.cat([each.flatten(1).T for each in cells]).float()
    return Pieces(vectors, owners, show, lambda _, values: (values.reshape(height, width), ()))


def _crops(layer: SearchedLayer, rows: np.ndarray) -> Pieces:
    def cut(row: int) -> list[torch.Tensor]:
        return list(map(partial(_cut, picture(layer, row)), _CROPS))

    vectors, owners = patch_vectors(layer, rows[: _MOST_RUNS // len(_CROPS)], "crops", cut)

    def show(piece: int) -> bytes | str:
        return _shown(layer, owners[piece], _CROPS[piece % len(_CROPS)])

    def spread(row: int, values: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
        covers = np.eye(4, 3) + np.eye(4, 3, -1)  # A crop covers two of a side's four quarters.
        covers /= covers.sum(axis=1, keepdims=True)
        return covers @ values.reshape(3, 3) @ covers.T, ()

    return Pieces(vectors, owners, show, spread)


def _phrases(layer: SearchedLayer, rows: np.ndarray) -> Pieces:
    """Phrases run alone, since in its sentence a deep token speaks for the whole sentence."""
    words = {row: _text(layer, row).split() for row in rows.tolist()}
    limit = max(_FEWEST_PHRASES, _MOST_RUNS // len(layer.values))
    spans = {row: _evenly(phrase_spans(each), limit) for row, each in words.items()}
    texts = [" ".join(words[row][a:b]).rstrip(",;:") for row in words for a, b in spans[row]]
    known = layer.cache.setdefault("phrases", {})
    new = sorted(set(texts) - known.keys(), key=lambda text: (len(text), text))
    if new:
        vectors = layer.vectors(new, name="the phrases", progress=layer.progress)
        known.update(zip(new, vectors, strict=True))

    def spread(row: int, values: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
        places = np.arange(len(words[row]))
        covers = np.array([(places >= a) & (places < b) for a, b in spans[row]])
        return values @ covers / covers.sum(axis=0).clip(min=1), tuple(words[row])

    owners = rows.repeat([len(spans[row]) for row in rows])
    return Pieces(torch.stack([known[text] for text in texts]), owners, texts.__getitem__, spread)


def _parts(layer: SearchedLayer, rows: np.ndarray) -> Pieces:
    rows = within_budget(rows, _MOST_VALUES, layer.values[0].numel())
    is_real = layer.is_real[rows]
    owners = rows.repeat(is_real.sum(dim=1).numpy())
    vectors = layer.values[rows][is_real].float()
    return Pieces(vectors, owners, lambda piece: layer.examples.preview(int(owners[piece])))


def _text(layer: SearchedLayer, row: int) -> str:
    example, tokenizer = layer.examples[row], layer.network.bundle.tokenizer
    if isinstance(example, str) or tokenizer is None:
        return str(example)
    return str(tokenizer.decode(example["input_ids"], skip_special_tokens=True))


def _evenly(spans: list[tuple[int, int]], limit: int) -> list[tuple[int, int]]:
    count = min(limit, len(spans))
    return [spans[k * len(spans) // count] for k in range(count)]


def _cut(whole: torch.Tensor, box: Box) -> torch.Tensor:
    top, left, bottom, right = box
    height, width = whole.shape[1:]
    rows = slice(int(top * height), math.ceil(bottom * height))
    return whole[:, rows, int(left * width) : math.ceil(right * width)]


def _shown(layer: SearchedLayer, row: int, box: Box) -> bytes | str:
    return preview(layer.network, _cut(picture(layer, row), box))
