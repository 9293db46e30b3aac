"""ImageNet's classes by the WordNet ids that name its folders, such as ``n01440764``."""

import re
from collections.abc import Sequence

from conceptlens.core.errors import import_extra

_ID = re.compile(r"n\d{8}")


def is_wordnet_id(label: object) -> bool:
    return isinstance(label, str) and _ID.fullmatch(label) is not None


def wordnet_outputs(
    ids: Sequence[str], count: int, names: Sequence[str] | None
) -> list[int] | None:
    """The output of each id among ``count``, or None unless every one has its own.

    Names alone would not do for ImageNet-1k, in which a bird and a machine are both "crane".
    """
    data = import_extra("timm.data", extra="hub", purpose="Reading WordNet ids")
    imagenet = data.ImageNetInfo("imagenet-1k")
    order = imagenet.label_names()
    descriptions = imagenet.label_descriptions()
    first = count - len(order)  # Models from TensorFlow have a background class in front.
    if first in (0, 1) and set(ids) <= set(order):
        # Libraries word a few classes differently, so most of the names must agree, not all.
        pairs = zip(descriptions, (names or descriptions)[-len(order) :], strict=True)
        if sum(bool(_synonyms(a) & _synonyms(b)) for a, b in pairs) > len(order) / 2:
            return [first + order.index(each) for each in ids]
    outputs = []
    for each in ids:
        try:
            wanted = _synonyms(imagenet.label_name_to_description(each))
        except KeyError:
            return None
        found = [index for index, name in enumerate(names or ()) if wanted & _synonyms(name)]
        if len(found) != 1:
            return None
        outputs += found
    return outputs


def _synonyms(name: str) -> set[str]:
    return {part.strip().casefold().replace("_", " ") for part in name.split(",")}
