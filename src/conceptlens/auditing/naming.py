"""An image-text model gives names to concepts, and finds examples for words."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

from conceptlens.core.batching import map_batches
from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.notes import note_assumption, note_doubt, with_notes
from conceptlens.core.seeding import generator
from conceptlens.core.text import listed
from conceptlens.edits.base import CloseUp
from conceptlens.inputs.types import Inputs
from conceptlens.network.network import Network
from conceptlens.readers.bundle import Model, ModelBundle
from conceptlens.readers.images import input_to_pixels, list_images, picture_to_input, read_image
from conceptlens.readers.two_towers import LABEL_TEMPLATE, ImageTextTowers

DEFAULT_NAMER = "hf:google/siglip-base-patch16-224"

# The best name is often wrong, so a reader gets a few.
_SUGGESTIONS = 3
# Small, to bound the memory of a model that is loaded beside the user's.
_BATCH = 8
# Each crop costs a pass of the namer, so this bounds the time of a search for words.
_MOST_CROPS = 600
# Crops are kept at this size, so that all suit memory. The default namer takes 224 pixels.
_LARGEST_CROP = 384
# With fewer crops, one chance likeness would decide a concept's direction.
_FEWEST_EXAMPLES = 5
# Both are judgements, in standard deviations of the built-in words' scores for the same image.
# A name is the best of many words, so it must stand out further than a word that was asked for.
_NAME_FITS = 2.5
_WORD_IS_SHOWN = 2.0
_NAME_HOLDS = _NAME_FITS / 2**0.5  # In half of the images, whose mean is that much noisier.
# The namer sees a concept in a square this much larger than it,
_MARGIN = 1.3
# taking it to span at least this share of the image, or a tiny mark would be enlarged to a blur.
_LEAST_EXTENT = 1 / 6
# Left, top, right and bottom: the whole image, its centre and its quarters.
_BOXES = [
    (0, 0, 1, 1),
    (0.25, 0.25, 0.75, 0.75),
    (0, 0, 0.5, 0.5),
    (0.5, 0, 1, 0.5),
    (0, 0.5, 0.5, 1),
    (0.5, 0.5, 1, 1),
]


class Namer:
    """Scores images against words. A word's embedding is taken less that of the empty caption."""

    def __init__(self, model: Model) -> None:
        self._network = Network(model)
        self.progress = True
        if not isinstance(self._network.towers, ImageTextTowers):
            raise ConceptLensError(
                f"{self._network.bundle.name} does not compare images with texts. "
                f"Give a model such as {DEFAULT_NAMER}."
            )
        self._towers = self._network.towers
        self._known: dict[str, np.ndarray] = {}

    def scores(self, pictures: np.ndarray, words: Sequence[str]) -> np.ndarray:
        """``(m, words)`` from embeddings, in standard deviations of the built-in words' scores."""
        usual = pictures @ self._words(_built_in()).T
        centred = pictures @ self._words(words).T - usual.mean(axis=1, keepdims=True)
        return np.asarray(centred / usual.std(axis=1, keepdims=True).clip(min=1e-12))

    def embedded(self, pictures: Sequence[Image.Image]) -> np.ndarray:
        def work(part: slice) -> torch.Tensor:
            pixels = torch.stack(
                [picture_to_input(self._network.bundle, each) for each in pictures[part]]
            )
            return self._towers.embed(0, self._network.prepare(pixels))

        return self._each("Reading images", len(pictures), work)

    def names(
        self, bundle: ModelBundle, close_up: CloseUp, words: Sequence[str]
    ) -> tuple[str, ...]:
        """The words that describe what an edit adds beyond its control, the best first.

        The best of many words stands out by chance, so each must also hold in both halves of the
        images.
        """
        count = len(close_up.with_it)
        boxes = [None] * count
        if close_up.masks is not None:
            boxes = [_around(mask) for mask in close_up.masks]
        crops = [
            Image.fromarray(input_to_pixels(bundle, torch.as_tensor(x))).crop(box)
            for side in (close_up.with_it, close_up.without)
            for x, box in zip(side, boxes, strict=True)
        ]
        with_it, without = np.split(self.embedded(crops), 2)
        parts = [slice(None), slice(0, None, 2), slice(1, None, 2)]
        means = np.array([(with_it - without)[part].mean(axis=0) for part in parts])
        whole, *halves = self.scores(means, words)
        holds = np.min(halves, axis=0) >= _NAME_HOLDS
        best = [k for k in np.argsort(-whole).tolist() if holds[k]][:_SUGGESTIONS]
        return tuple(words[k] for k in best) if best and whole[best[0]] >= _NAME_FITS else ()

    def _words(self, words: Sequence[str]) -> np.ndarray:
        new = [each for each in dict.fromkeys(["", *words]) if each not in self._known]
        if new:
            captions = [LABEL_TEMPLATE.format(each) for each in new]
            found = self._each(
                "Reading words", len(new), lambda part: self._towers.embed(1, captions[part])
            )
            self._known.update(zip(new, found, strict=True))
        vectors = np.array([self._known[each] for each in words]) - self._known[""]
        return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12))

    def _each(self, title: str, count: int, work: Any) -> np.ndarray:
        with self._network.running(), self._network.kernels():
            parts = map_batches(title, count, _BATCH, work, progress=self.progress)
        return torch.cat(parts).float().numpy(force=True)


_loaded = lru_cache(1)(Namer)


def _opened(model: Model, progress: bool) -> Namer:
    """The default one is kept for the next call."""
    namer = _loaded(model) if model == DEFAULT_NAMER else Namer(model)
    namer.progress = progress
    return namer


def open_namer(model: Model | None, *, progress: bool) -> Namer | None:
    """If the default one cannot be loaded, the work goes on without it."""
    try:
        return None if model is None else _opened(model, progress)
    except ConceptLensError as error:
        if model != DEFAULT_NAMER:
            raise
        note_doubt(f"The concepts have no names. {error}")
        return None


def checked_words(words: Sequence[str] | None) -> list[str]:
    """The user's words, each once; by default the built-in ones."""
    if words is None:
        words = _built_in()
    given = [words] if isinstance(words, str) else list(words)
    if not given or not all(isinstance(each, str) and each.strip() for each in given):
        raise ConceptLensError('Give some words, none of them empty, as in ["stripes", "grass"].')
    return list(dict.fromkeys(each.strip() for each in given))


@with_notes
def concepts_from_words(
    words: Sequence[str],
    pool: Inputs,
    *,
    count: int = 20,
    namer: Model = DEFAULT_NAMER,
    seed: int = 0,
    progress: bool = True,
) -> dict[str, list[Image.Image]]:
    """Find examples of each word among crops of your images, as the ``concepts`` of ``tcav``.

    A word that fewer than five crops show is left out, with a warning.

    Args:
        words: the concepts to look for, such as ``["stripes", "grass"]``.
        pool: a folder, or a list of images, paths, or tensors with values in [0, 1]. Up to 600
            crops are searched: whole images first, then their centres and quarters.
        count: the most examples to keep per word.
        namer: the image-text model that compares the crops with the words.

    Examples:
        One striped image gives six examples: itself, its centre and its four quarters.

        >>> striped = (torch.arange(96) // 6 % 2).float().expand(3, 96, 96)
        >>> found = cl.concepts_from_words(["stripes"], [striped])
        >>> {word: len(examples) for word, examples in found.items()}
        {'stripes': 6}
    """
    words = checked_words(words)
    count = check_count("count", count, least=_FEWEST_EXAMPLES)
    return examples_among(crops_of(pool, seed), words, namer, count=count, progress=progress)


def examples_among(
    crops: list[Image.Image],
    words: list[str],
    namer: Model,
    *,
    count: int = 20,
    progress: bool = True,
) -> dict[str, list[Image.Image]]:
    """For each word, the crops that show it best."""
    model = _opened(namer, progress)
    found = {}
    for word, scores in zip(words, model.scores(model.embedded(crops), words).T, strict=True):
        best = np.argsort(-scores)[: min(count, (scores >= _WORD_IS_SHOWN).sum())].tolist()
        if len(best) >= _FEWEST_EXAMPLES:
            found[word] = [crops[k] for k in best]
    absent = [f"“{word}”" for word in words if word not in found]
    if absent:
        said = (
            f"Absent from the images, and so not tested: {listed(absent, limit=10)}. Fewer than "
            f"{_FEWEST_EXAMPLES} of {len(crops):,} crops show it. Add images that do."
        )
        if not found:
            raise ConceptLensError(said)
        note_doubt(said)
    return found


def crops_of(pool: Any, seed: int) -> list[Image.Image]:
    """Whole images in a random order, then their centres and quarters, up to a limit."""
    sources: list[Any] = []
    pool = pool.dataset if isinstance(pool, DataLoader) else pool
    for item in [pool] if isinstance(pool, str | os.PathLike | Image.Image) else pool:
        each: Any = item[0] if isinstance(item, tuple) else item  # A dataset's items have labels.
        is_folder = isinstance(each, str | os.PathLike) and Path(each).is_dir()
        sources += list_images(each) if is_folder else [each]
    if not sources:
        raise ConceptLensError("The pool has no images. Give a folder or a list of them.")
    if len(sources) > _MOST_CROPS:
        note_assumption(
            f"A random {_MOST_CROPS} of the {len(sources):,} images were searched for words."
        )
    order = generator(seed, "pool").permutation(len(sources)).tolist()
    places = [(k, box) for box in _BOXES for k in order][:_MOST_CROPS]
    return [_cropped(sources[k], box) for k, box in places]


def words_for(kind: str) -> list[str]:
    """The built-in names that could describe a kind of concept. A colour is never “a fish”."""
    return _sections().get(kind) or _built_in()


def _built_in() -> list[str]:
    return [word for words in _sections().values() for word in words]


@lru_cache(1)
def _sections() -> dict[str, list[str]]:
    file = resources.files("conceptlens.auditing") / "vocabulary.txt"
    sections: dict[str, list[str]] = defaultdict(list)
    heading = ""
    for line in file.read_text("utf-8").splitlines():
        if line.startswith("#"):
            heading = line.removeprefix("# ")
        else:
            sections[heading].append(line)
    return sections


def _around(mask: np.ndarray) -> Any:
    """A square box around a mask, with a margin, within the image."""
    height, width = mask.shape
    rows, columns = np.nonzero(mask if mask.any() else ~mask)
    side = _MARGIN * max(np.ptp(rows), np.ptp(columns), _LEAST_EXTENT * min(height, width))

    def span(places: np.ndarray, size: int) -> tuple[int, int]:
        start = int(np.clip((places.min() + places.max() - side) / 2, 0, max(size - side, 0)))
        return start, min(int(start + side) + 1, size)

    top, bottom = span(rows, height)
    left, right = span(columns, width)
    return left, top, right, bottom


def _cropped(source: Any, box: Sequence[float]) -> Image.Image:
    if isinstance(source, str | os.PathLike):
        source = read_image(source)
    elif not isinstance(source, Image.Image):
        if np.ndim(source) != 3 or len(source) > 4:
            raise ConceptLensError(
                "The pool must be images, their paths, or arrays (channels, h, w)."
            )
        source = Image.fromarray(input_to_pixels(ModelBundle(model=None, name=""), source))
    corners = np.multiply(box, source.size * 2)
    crop: Image.Image = source.crop((*np.floor(corners[:2]), *np.ceil(corners[2:])))
    crop.thumbnail((_LARGEST_CROP, _LARGEST_CROP))
    return crop
