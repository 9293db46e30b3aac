"""Words that mean much the same, by a small pretrained model of sentences."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_doubt
from conceptlens.edits.terms import Text, sides_of, words_of
from conceptlens.readers.models import load_model

ENGLISH = "hf:sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "hf:sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

# All words' embeddings lean one way, and function words most of all, so the mean of the texts'
# common words is taken off. One pair of common words in a hundred is then this alike by chance.
_LEAST_COSINE = 0.3
_COMMON = 300
# A theme is close to a class's name if it leans that way by this many standard deviations of the
# common words, which is the conventional number.
_CLOSE_TO_A_NAME = 2
# The English model knows nine in ten running words of English whole, and far fewer of any other
# language.
_KNOWN_IN_ENGLISH = 2 / 3
_SAMPLED_TEXTS = 300  # That show the language and the common words.


class Themes:
    """Loads its model only when there are words to compare. Without one, each stands alone."""

    def __init__(self, texts: Sequence[Text], class_names: Sequence[object]) -> None:
        sample = texts[:: 1 + len(texts) // _SAMPLED_TEXTS]
        words = (word for text in sample for side in sides_of(text) for word, _ in words_of(side))
        self._words = Counter(filter(str.isalpha, words))
        self._names = [each for each in class_names if isinstance(each, str) and each[:1].isalpha()]

    def of(self, phrases: list[str]) -> list[list[int]]:
        """The positions of each theme's phrases, by average linkage, in the order given."""
        if len(phrases) < 2 or self._model is None:
            return [[k] for k in range(len(phrases))]
        # The tiny shift keeps a direction for a lone common word, which is its own mean.
        centred = self._vectors(phrases) - self._common.mean(axis=0) + 1e-9
        tree = linkage(centred, "average", "cosine")
        themes = fcluster(tree.clip(min=0), 1 - _LEAST_COSINE, "distance")
        return [np.flatnonzero(themes == each).tolist() for each in dict.fromkeys(themes)]

    def is_close(self, phrases: list[str], name: object) -> bool:
        """Whether the phrases lean towards this class's name, and away from the others'."""
        if name not in self._names or len(self._names) < 2 or self._model is None:
            return False
        direction = self._name_vectors[self._names.index(name)] - self._name_vectors.mean(axis=0)
        usual = self._common @ direction
        lean = (self._vectors(phrases) @ direction).mean() - usual.mean()
        return bool(lean > _CLOSE_TO_A_NAME * usual.std())

    @cached_property
    def _common(self) -> np.ndarray:
        return self._vectors([word for word, _ in self._words.most_common(_COMMON)] or [""])

    @cached_property
    def _name_vectors(self) -> np.ndarray:
        return self._vectors([each.replace("_", " ") for each in self._names])

    def _vectors(self, phrases: list[str]) -> np.ndarray:
        assert self._model is not None
        lowered = [each.casefold() for each in phrases]
        options = {"normalize_embeddings": True, "show_progress_bar": False}
        return np.asarray(self._model.encode(lowered, **options), dtype=float)

    @cached_property
    def _model(self) -> Any:
        try:
            model = _loaded(ENGLISH)
            known = model.tokenizer.get_vocab()
            counts = self._words.items()
            english = sum(count for word, count in counts if word.isascii() and word in known)
            is_english = english >= _KNOWN_IN_ENGLISH * self._words.total()
            return model if is_english else _loaded(MULTILINGUAL)
        except ConceptLensError as error:
            note_doubt(
                "Not tested: themes of related words. A shortcut that is spread over many words "
                f"may be missed. {error}"
            )
            return None


@lru_cache(2)
def _loaded(name: str) -> Any:
    return load_model(name).model
