"""Which pixels of an image are its subject: by the user's masks, or by a small pretrained model."""

import os
from abc import ABC, abstractmethod
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression

from conceptlens.core.arrays import to_numpy
from conceptlens.core.errors import ConceptLensError
from conceptlens.edits.pixels import resized
from conceptlens.inputs.examples import Examples
from conceptlens.network.network import Network
from conceptlens.readers.bundle import IMAGENET, ModelBundle
from conceptlens.readers.downloads import announce_hub_download, loading, quiet_transformers
from conceptlens.readers.images import input_to_pixels, list_images, picture_to_input, read_image

SEGMENTER = "facebook/dinov2-small"
# Under this many pixels a side, a patch of the segmenter would see next to nothing.
_SMALLEST_SIDE = 64

_PATCHES = 11  # Along a side. Each has 14 pixels; a finer grid costs more than it shows.
_SIDE = 14 * _PATCHES
_BATCH = 16
# The class token attends to the subject (Caron et al., 2021), though only to some of it. So a
# read-out of the patches learns from inner ones that get most attention, and from those on the rim
# that get least. Inner ones that get little are often the subject's body.
_SUBJECT_QUANTILE = 0.8
_BACKGROUND_QUANTILE = 0.4
# The read-out is held close to the difference of the two means, so that it takes in whole bodies.
_INVERSE_PENALTY = 1e-4
_IS_RIM = np.pad(np.zeros((_PATCHES - 2,) * 2, dtype=bool), 1, constant_values=True).ravel()
# The rim is a third of the patches. If it has this share of the most attended ones, as in images of
# textures, there is no subject.
_MOST_ON_THE_RIM = 0.5
_REMEDY = "To tell their subjects from their backgrounds, give masks= (--masks)."


class NoSubjects(ConceptLensError):
    """The images are not of a kind whose subjects can be found."""


class Subjects(ABC):
    """Finds the subjects of a set's images."""

    @abstractmethod
    def __call__(self, rows: np.ndarray, images: np.ndarray) -> np.ndarray:
        """Boolean ``(m, h, w)``, for the set's ``rows``, which are these ``images``."""


class FoundSubjects(Subjects):
    """Its read-out learns from a sample: some ``rows``, which are these ``images``."""

    def __init__(self, bundle: ModelBundle, rows: np.ndarray, images: np.ndarray) -> None:
        if min(images.shape[2:]) < _SMALLEST_SIDE:
            raise NoSubjects(f"The images are under {_SMALLEST_SIDE} pixels a side. {_REMEDY}")
        self._network = _segmenter()
        self._bundle = bundle
        self._log_odds: dict[int, np.ndarray] = {}
        patches, attention = self._read(images)
        ranks = attention.argsort(axis=1).argsort(axis=1) / attention.shape[1]
        is_attended = ranks >= _SUBJECT_QUANTILE
        if is_attended[:, _IS_RIM].sum() >= _MOST_ON_THE_RIM * is_attended.sum():
            raise NoSubjects(f"No subject stands out in the images. {_REMEDY}")
        is_subject = is_attended & ~_IS_RIM
        is_known = is_subject | ((ranks < _BACKGROUND_QUANTILE) & _IS_RIM)
        self._read_out = LogisticRegression(C=_INVERSE_PENALTY, class_weight="balanced")
        self._read_out.fit(patches[is_known], is_subject[is_known])
        self._keep(rows, patches)

    def __call__(self, rows: np.ndarray, images: np.ndarray) -> np.ndarray:
        new = [k for k, row in enumerate(rows.tolist()) if row not in self._log_odds]
        if new:
            self._keep(rows[new], self._read(images[new])[0])
        maps = np.array([self._log_odds[row] for row in rows.tolist()])
        return resized(maps, images.shape[2:]) > 0

    def _keep(self, rows: np.ndarray, patches: np.ndarray) -> None:
        log_odds = patches @ self._read_out.coef_[0] + self._read_out.intercept_[0]
        maps = log_odds.reshape(-1, _PATCHES, _PATCHES)
        self._log_odds.update(zip(rows.tolist(), maps, strict=True))

    def _read(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each patch's features ``(m, patches, d)``, and the class token's attention to it."""
        pixels = np.array([input_to_pixels(self._bundle, torch.from_numpy(x)) for x in images])
        small = resized(pixels.transpose(0, 3, 1, 2), (_SIDE, _SIDE)) / 255
        mean, deviation = np.array(IMAGENET, np.float32)[..., None, None]
        patches = []
        attention = []
        with self._network.running():
            for batch in torch.from_numpy((small - mean) / deviation).split(_BATCH):
                output = self._network(batch)
                patches.append(output.last_hidden_state[:, 1:])
                attention.append(output.attentions[-1][:, :, 0, 1:].mean(dim=1))
        return torch.cat(patches).numpy(), torch.cat(attention).numpy()


@lru_cache(1)
def _segmenter() -> Network:
    with quiet_transformers() as transformers, loading(SEGMENTER):
        announce_hub_download(SEGMENTER, None)
        options = {"attn_implementation": "eager", "output_attentions": True}
        model = transformers.AutoModel.from_pretrained(SEGMENTER, **options).float()
    return Network(ModelBundle(model=model, name=SEGMENTER, outputs="values"))


class GivenSubjects(Subjects):
    """A mask is not zero on the subject. It is resized and cropped as its image is."""

    def __init__(self, examples: Examples, masks: Any) -> None:
        self._examples = examples
        is_folder = isinstance(masks, str | os.PathLike)
        masks = masks.tolist() if isinstance(masks, pd.Series) else masks  # Not by its index.
        self._masks: Any = _files_for(examples, Path(str(masks))) if is_folder else masks
        if len(self._masks) != len(examples):
            raise ConceptLensError(
                f"There are {len(self._masks):,} masks for {len(examples):,} images. Give one for "
                "each, in the same order."
            )
        self._packed: dict[int, np.ndarray] = {}

    def __call__(self, rows: np.ndarray, images: np.ndarray) -> np.ndarray:
        height, width = images.shape[2:]
        for row in set(rows.tolist()) - self._packed.keys():
            self._packed[row] = np.packbits(resized(self._read(row), (height, width)) > 0.5)
        bits = np.array([self._packed[row] for row in rows.tolist()])
        return np.unpackbits(bits, axis=1, count=height * width).reshape(-1, height, width) > 0

    def _read(self, row: int) -> np.ndarray:
        mask = self._masks[row]
        if isinstance(mask, str | os.PathLike):
            mask = read_image(mask)
        if isinstance(mask, Image.Image):
            mask = np.atleast_3d(np.asarray(mask)).any(axis=2)
        values = np.squeeze(to_numpy(mask) if torch.is_tensor(mask) else np.asarray(mask))
        if values.ndim != 2:
            raise ConceptLensError(
                f"The mask of {self._examples.describe(row)} has the shape {values.shape}. Give "
                "masks of shape (h, w), or their files."
            )
        # Fractions are a segmenter's probabilities. Whole numbers may number several subjects.
        is_subject = values > (0.5 if values.dtype.kind == "f" else 0)
        if not self._examples.holds_pictures:
            return np.asarray(is_subject)
        bundle = self._examples.network.bundle
        processed, black, white = (
            picture_to_input(bundle, Image.fromarray(each).convert("RGB"))[0].float()
            for each in (is_subject, is_subject & False, is_subject | True)
        )
        return ((processed - black).abs() > (processed - white).abs()).numpy()


def _files_for(examples: Examples, folder: Path) -> list[Path]:
    """Each image's mask has its relative name, or the end of that, with any extension."""
    files = {
        file.relative_to(folder.expanduser()).with_suffix("").parts: file
        for file in list_images(folder)
    }
    found = []
    for origin in examples.origins:
        parts = PurePosixPath(str(origin)).with_suffix("").parts
        file = next((files[parts[k:]] for k in range(len(parts)) if parts[k:] in files), None)
        if file is None:
            raise ConceptLensError(
                f"{folder} has no mask for the image {origin}. Give each mask its image's name, in "
                "the same subfolder."
            )
        found.append(file)
    if len(set(found)) < len(found):
        raise ConceptLensError(
            f"Several images have the name of one mask in {folder}. Keep the masks in the same "
            "subfolders as the images."
        )
    return found
