"""Directions from a factorisation A ≈ UW of the pieces' activations ``(N, d)``."""

import warnings

import numpy as np
from sklearn.cluster import KMeans
from sklearn.decomposition import NMF, PCA
from sklearn.exceptions import ConvergenceWarning

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.seeding import generator, random_state
from conceptlens.discovery.methods import Dictionary
from conceptlens.discovery.pieces import pieces_of
from conceptlens.discovery.searched import SearchedLayer

DUPLICATE_COSINE = 0.95  # Directions this alike count as one, as in the code of Yeh et al.
_MOST_PIECES = 8192  # It bounds the time of a fit, and is still hundreds for each concept.
_STARTS = 3  # Of k-means, which can settle badly from one.
_NMF_ITERATIONS = 300  # It bounds the time. Stability shows whether the fit has settled.
_RANK_TOLERANCE = 1e-5  # Well above the rounding of float32 activations.
_PURPOSE = "factorisation"


def nmf(layer: SearchedLayer, rows: np.ndarray, *, count: int, seed: int) -> Dictionary:
    """Non-negative U and W, as in CRAFT (Fel et al., 2023)."""
    vectors, count = _sample(layer, rows, count, seed)
    if vectors.min() < 0:
        raise ConceptLensError(
            f"NMF needs activations that are never negative, and those of {layer.name!r} go "
            f"down to {vectors.min():.3g}. Choose a layer after a ReLU, use the method "
            '"signed_nmf", or leave the method out.'
        )
    return Dictionary(_components(vectors, count, seed))


def signed_nmf(layer: SearchedLayer, rows: np.ndarray, *, count: int, seed: int) -> Dictionary:
    """NMF of the positive and negative parts side by side: [A⁺ A⁻] ≈ U[P Q], so A ≈ U(P − Q)."""
    vectors, count = _sample(layer, rows, count, seed)
    halves = _components(np.hstack([vectors, -vectors]).clip(min=0), count, seed)
    return Dictionary(np.subtract(*np.hsplit(halves, 2)))


def pca(layer: SearchedLayer, rows: np.ndarray, *, count: int, seed: int) -> Dictionary:
    """Principal components, each turned so that its largest activations are positive."""
    vectors, count = _sample(layer, rows, count, seed)
    model = PCA(count, random_state=random_state(seed, _PURPOSE)).fit(vectors)
    skews = ((vectors @ model.components_.T).astype(np.float64) ** 3).sum(axis=0)
    return Dictionary(model.components_ * np.where(skews < 0, -1, 1)[:, None], coding="signed")


def kmeans(layer: SearchedLayer, rows: np.ndarray, *, count: int, seed: int) -> Dictionary:
    """The centres of clusters. A position belongs to one concept alone."""
    vectors, count = _sample(layer, rows, count, seed)
    return Dictionary(clusters(vectors, count, seed).cluster_centers_, coding="nearest")


def clusters(
    vectors: np.ndarray, count: int, seed: int, *, starts: int = _STARTS, purpose: str = _PURPOSE
) -> KMeans:
    """k-means, fitted. Clusters may be empty if there are few distinct vectors."""
    state = random_state(seed, purpose)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return KMeans(min(count, len(vectors)), n_init=starts, random_state=state).fit(vectors)


def _components(vectors: np.ndarray, count: int, seed: int) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # Stability is measured instead.
        model = NMF(
            count,
            init="nndsvd",
            max_iter=_NMF_ITERATIONS,
            random_state=random_state(seed, _PURPOSE),
        )
        return np.asarray(model.fit(vectors / vectors.max()).components_)


def _sample(
    layer: SearchedLayer, rows: np.ndarray, count: int, seed: int
) -> tuple[np.ndarray, int]:
    """Some pieces, and ``count`` lowered to their rank, beyond which a direction is arbitrary."""
    vectors = pieces_of(layer, rows).vectors.numpy()
    vectors = vectors[generator(seed, "pieces").permutation(len(vectors))[:_MOST_PIECES]]
    if (vectors == vectors[0]).all():
        raise ConceptLensError(
            f"The layer {layer.name!r} gives the same values for every piece of the inputs. "
            "Give more varied inputs, or choose another layer."
        )
    sketch = vectors @ generator(seed, "rank").normal(size=(vectors.shape[1], 2 * count))
    return vectors, min(count, int(np.linalg.matrix_rank(sketch, rtol=_RANK_TOLERANCE)))
