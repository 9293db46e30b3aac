"""Whether the score follows a found concept more than it would a random direction.

Shapes: k concepts, n inputs, N pieces, d channels.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import betainc

from conceptlens.core.notes import note_doubt
from conceptlens.core.text import listed
from conceptlens.directions.checks import without_rounding
from conceptlens.directions.tcav.call import tcav
from conceptlens.directions.tcav.result import TCAVResult
from conceptlens.discovery.methods import Dictionary
from conceptlens.discovery.searched import SearchedLayer
from conceptlens.layers.reader import Gradients

# In a narrower layer a random direction often lies near the gradient, so a test has little power.
# To reach p = 0.05 takes a cosine of 0.34 among 32 channels, and of 0.67 among 8.
FEW_CHANNELS = 32
_EXCEPTIONS = 0.1  # The share of the pieces that may lack what "all" of them have; a judgement.
_MOST_PIECES = 2048  # Plenty for a quantile of each channel.
_ROUNDING_MARGIN = 4  # The precision below is only an estimate of the rounding error.
_TINY = np.finfo(float).tiny


def summed_gradients(layer: SearchedLayer, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How the score changes when every real position moves alike, ``(n, d)``.

    Also each gradient's length ``(n,)`` before it was summed.
    """

    def summed(values: torch.Tensor, some: np.ndarray) -> list[torch.Tensor]:
        slopes = layer.gradients(values, some)[1] * layer.is_real[some, :, None]
        return [slopes.sum(dim=1), slopes.double().norm(dim=(1, 2))]

    sums, lengths = layer.each_batch(summed, rows=rows)
    return sums.double().numpy(), lengths.numpy()


def tested_gradients(layer: SearchedLayer, rows: np.ndarray) -> np.ndarray:
    """The summed gradients, or zeros if they are rounding, of which a cosine would make much."""
    sums, lengths = summed_gradients(layer, rows)
    sizes = torch.zeros(len(layer.values), 1, dtype=torch.float64)
    sizes[rows, 0] = torch.from_numpy(lengths)
    gradients = Gradients({layer.name: sizes}, layer.scorer, np.zeros(0, dtype=bool), {}, {})
    if not without_rounding(layer.hooks, layer.examples, gradients, layer.values.flatten(1)).any():
        return np.zeros_like(sums)
    precision = max(
        torch.finfo(torch.float32).eps * layer.values.shape[1] ** 0.5,
        torch.finfo(layer.network.dtype or torch.float32).eps,
    )
    if np.linalg.norm(sums.mean(axis=0)) <= _ROUNDING_MARGIN * precision * lengths.mean():
        note_doubt(
            f"The gradients at {layer.name} cancel over positions and inputs, down to rounding, so "
            "no concept can be significant. Read the drops, or choose a later layer."
        )
        return np.zeros_like(sums)
    return sums


def against_random_directions(
    directions: np.ndarray, gradient: np.ndarray, live: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The effect and two-sided p-value of each direction's sensitivity, over ``live`` channels.

    Shuffling a cluster's members is no test: any cluster lies further from the rest than its
    shuffles do. The null here is a direction drawn uniformly in d channels, whose squared cosine
    with the mean gradient follows Beta(1/2, (d − 1)/2) and has mean 1/d.
    """
    directions, gradient = directions[:, live], gradient[live]
    width = int(live.sum())
    lengths = np.linalg.norm(directions, axis=1) * np.linalg.norm(gradient)
    cosines = (directions @ gradient / np.where(lengths > 0, lengths, 1)).clip(-1, 1)
    if width < 2:
        return cosines, np.ones(len(cosines))
    p_values = betainc((width - 1) / 2, 0.5, 1 - cosines**2)
    return cosines * width**0.5, p_values.clip(min=_TINY)


def without_shared_part(
    directions: np.ndarray, activations: np.ndarray, vectors: np.ndarray
) -> np.ndarray:
    """The directions ``(k, d)``, less what they carry of a part b that all pieces share.

    A factorisation has no constant term, so concepts that come and go carry b between them. On
    inputs of one class b is often just what the model reads, and would lend each its significance.
    A term uc holds b at most once, so c loses its projection on b, up to b/u at a typical u. A
    concept that is itself always on keeps that share of it.

    Args:
        activations: ``(k, N)``, never negative.
        vectors: ``(N, d)``.
    """
    some = vectors[:: 1 + len(vectors) // _MOST_PIECES]
    shared = np.clip(0, *np.quantile(some, [_EXCEPTIONS, 1 - _EXCEPTIONS], axis=0)).astype(float)
    if not shared.any():
        return directions
    activations = activations.astype(float)
    inverse_typical = activations.sum(axis=1) / np.square(activations).sum(axis=1).clip(min=_TINY)
    carried = np.clip(directions @ shared / (shared @ shared), 0, inverse_typical)
    steady = (np.quantile(activations, _EXCEPTIONS, axis=1) * inverse_typical).clip(max=1)
    return np.asarray(directions - np.outer(carried * (1 - steady), shared))


def joint_p_values(
    directions: np.ndarray,
    own: np.ndarray,
    gradient: np.ndarray,
    live: np.ndarray,
    names: Sequence[str],
    level: float,
) -> np.ndarray:
    """P-values ``(k,)`` that are small only if a direction and its own part pass with one sign."""
    effects, p_whole = against_random_directions(directions, gradient, live)
    own_effects, p_own = against_random_directions(own, gradient, live)
    p_values = np.where(effects * own_effects > 0, np.maximum(p_whole, p_own), 1.0)
    loses_most = own_effects * np.sign(effects) < abs(effects) / 2
    is_borrowed = (p_whole <= level) & (p_values > level) & loses_most
    if is_borrowed.any():
        quoted = [f"“{names[k]}”" for k in np.flatnonzero(is_borrowed).tolist()]
        note_doubt(
            f"The effect of {listed(quoted, limit=3)} "
            "comes mostly from something that all the inputs share, which the test leaves out. To "
            "find what that is, add inputs that lack it, such as those of other classes."
        )
    return p_values


def by_tcav(layer: SearchedLayer, rows: np.ndarray, found: Dictionary, random: Any) -> TCAVResult:
    """ACE's own test, on the inputs ``rows``: each cluster's members against random examples."""
    assert found.members is not None
    scorer = layer.scorer
    with warnings.catch_warnings(action="ignore"):  # They name the clusters before they are ranked.
        return tcav(
            layer.network.bundle,
            [layer.examples[row] for row in rows.tolist()],
            concepts={str(k): found.members(k) for k in range(len(found.directions))},
            random=[random[k] for k in range(len(random))],
            layers=[layer.name],
            target=scorer.about()["target"],
            score=scorer.name,
            seed=layer.seed,
            progress=layer.progress,
        )
