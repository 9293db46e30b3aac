"""An image with a text, for a model with two towers. The players are regions, and then words."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.text import unique_names
from conceptlens.inputs.decoding import is_image_and_text
from conceptlens.inputs.kinds.arrays.image import ImageMasker, Superpixels
from conceptlens.inputs.kinds.base import Kind, Masking
from conceptlens.inputs.kinds.text import StringMasker
from conceptlens.inputs.masking.words import Division
from conceptlens.inputs.views import ImageTextView
from conceptlens.network.batches import Batch
from conceptlens.network.network import Network
from conceptlens.readers.two_towers import ImageTextTowers

# Each region doubles the passes of the image tower, which take most of the time.
_REGIONS = 8
_SAMPLED_MASKS = 1024  # A judgement: a quarter of the usual budget, as two networks must run.


class ImageTextMasker(Kind):
    """``players`` and ``baseline`` may be dictionaries with the keys of ``x``.

    Given plainly they concern the image, apart from the players that only a text has.
    """

    alternatives = ImageMasker.alternatives
    budget = _SAMPLED_MASKS

    def __init__(self, x: Any, network: Network, masking: Masking) -> None:
        if not is_image_and_text(x, network) or not isinstance(x["text"], str):
            raise ConceptLensError(ImageTextTowers.usage)
        image = Path(x["image"]) if isinstance(x["image"], str) else x["image"]
        players = _by_side(masking.players)
        baselines = _by_side(masking.baseline)
        regions = Superpixels(_REGIONS) if players.get("image") is None else players["image"]
        self._image = ImageMasker(
            image, network, replace(masking, players=regions, baseline=baselines.get("image"))
        )
        self._text = StringMasker(
            x["text"], network, Masking(players=players.get("text"), baseline=baselines.get("text"))
        )
        self.players = unique_names([*self._image.players, *self._text.players])
        self.inert = np.concatenate([self._image.inert, self._text.inert])
        self.baseline = f"{self._image.baseline}; for words, {self._text.baseline}"
        self.found_anew = self._image.found_anew
        self.first_tower = len(self._image.players)

    @classmethod
    def takes(cls, x: Any, network: Network, masking: Masking) -> bool:
        """Anything but the model's own arguments, so that half a pair gets a clear refusal."""
        are_arguments = isinstance(x, Mapping | tuple) and not is_image_and_text(x, network)
        return isinstance(network.towers, ImageTextTowers) and not are_arguments

    @classmethod
    def preview(cls, x: Any, network: Network) -> bytes | str:
        return ImageMasker.preview(x["image"], network) if isinstance(x, Mapping) else str(x)

    def __call__(self, coalitions: np.ndarray) -> Batch:
        regions, words = np.hsplit(coalitions, [len(self._image.players)])
        return {"image": self._image(regions), "text": self._text(words)}

    def unmasked(self) -> Self:
        image = self._image.unmasked()
        if image is self._image:
            return self
        whole = copy.copy(self)
        whole._image = image
        return whole

    def view(self) -> ImageTextView:
        return ImageTextView(self._image.view(), self._text.view())


def _by_side(option: Any) -> Mapping[str, Any]:
    if isinstance(option, Mapping) and option.keys() <= set(ImageTextTowers.sides):
        return option
    return {"text" if isinstance(option, Division) else "image": option}
