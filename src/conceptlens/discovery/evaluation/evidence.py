"""Whether found concepts are more than accidents: their stability and selectivity."""

from collections.abc import Mapping

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.stats import mannwhitneyu

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import collecting
from conceptlens.core.seeding import generator
from conceptlens.discovery.methods import Method
from conceptlens.discovery.searched import SearchedLayer
from conceptlens.inputs.examples import Examples
from conceptlens.layers.axes import LayerTensor
from conceptlens.network.batches import in_order

_REFIT_SHARE = 0.7  # Enough inputs to find a concept again, and enough left out to lose a fluke.
_LEAST_AREA = 0.75  # Under the ROC curve, to suggest a name: halfway from chance to perfect.


def stability(
    layer: SearchedLayer, method: Method, rows: np.ndarray, directions: np.ndarray, count: int
) -> np.ndarray:
    """Each direction's mean cosine with its one-to-one match in refits; 0 where it has none."""
    if not method.refits:
        return np.full(len(directions), np.nan)
    random = generator(layer.seed, "refits")
    matched = np.zeros((method.refits, len(directions)))
    for cosines in matched:
        some = random.permutation(rows)[: int(np.ceil(_REFIT_SHARE * len(rows)))]
        try:
            with collecting({}):  # A refit's notes are not about the concepts that are shown.
                again = method(layer, some, count=count, seed=int(random.integers(2**31)))
        except ConceptLensError:  # This refit found nothing, so no concept has a match in it.
            continue
        lengths = np.linalg.norm(again.directions, axis=1).clip(min=np.finfo(np.float32).tiny)
        table = directions @ again.directions.T / lengths
        table = np.abs(table) if again.coding == "signed" else table
        pairs = linear_sum_assignment(table, maximize=True)
        cosines[pairs[0]] = table[pairs].clip(0, 1)
    return np.asarray(matched.mean(axis=0))


def _peaks(directions: np.ndarray, values: torch.Tensor, is_real: torch.Tensor) -> torch.Tensor:
    """The largest product of a real position with each direction: ``(m, p, d)`` to ``(m, k)``.

    Least-squares activations would not do: one concept for stripes takes a texture from another.
    """
    products = values @ values.new_tensor(directions).T
    return products.masked_fill(~is_real[..., None], -torch.inf).amax(dim=1)


def _area_under_curve(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """For each column, the chance that a positive exceeds a negative. Ties count half."""
    wins = mannwhitneyu(positives.astype(float), negatives, method="asymptotic").statistic
    return np.asarray(wins / (len(positives) * len(negatives)))


def contrasts(
    layer: SearchedLayer,
    rows: np.ndarray,
    directions: np.ndarray,
    random: Examples | None,
    sets: Mapping[str, Examples],
) -> tuple[np.ndarray, tuple[tuple[tuple[str, float], ...], ...]]:
    """Each concept's selectivity, and the sets on which it clearly fires more than on all else."""

    def peaks(seen: LayerTensor) -> torch.Tensor:
        return _peaks(directions, *seen.padded(directions.shape[1]).by_position(layer.pooling))

    def presence(examples: Examples) -> np.ndarray:
        return in_order(layer.reader.reduced(examples, peaks)).numpy()

    ordinary = []
    selectivity = np.full(len(directions), np.nan)
    if random is not None:
        ordinary.append(presence(layer.sample(random)[0]))
        own = _peaks(directions, layer.values, layer.is_real).numpy()[rows]
        selectivity = _area_under_curve(own, ordinary[0])
    activations = {name: presence(each) for name, each in sets.items()}
    areas = {}
    for name in sets:
        others = [each for other, each in activations.items() if other != name]
        areas[name] = _area_under_curve(activations[name], np.concatenate(others + ordinary))

    def of(k: int) -> tuple[tuple[str, float], ...]:
        pairs = [(name, float(area[k])) for name, area in areas.items() if area[k] >= _LEAST_AREA]
        return tuple(sorted(pairs, key=lambda pair: -pair[1]))

    return selectivity, tuple(map(of, range(len(directions))))
