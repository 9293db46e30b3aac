"""Inputs from which a refit would learn the wrong thing, and then score well on its own test."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import connected_components

from conceptlens.auditing.images.labelled import are_pixels, rows_for_units
from conceptlens.auditing.labelled import FEWEST_IN_A_CLASS, Labelled
from conceptlens.auditing.repairing.last_layer import LastLayer, Weights
from conceptlens.auditing.repairing.real_inputs import ALLOWED_FALL, is_worse
from conceptlens.auditing.repairing.refit import cross_entropy
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.text import listed
from conceptlens.inputs.checks.scaling import usual_normalisations
from conceptlens.readers.bundle import PLAIN_PIXELS, Normalisation
from conceptlens.readers.images import normalisation_remedy

# Another order of the classes must fit better by this many standard errors: 1% on one side.
_STANDARD_ERRORS = 2.33
# With known units, a refit may also adapt a model to harder inputs, but not teach it the task.
_MOST_TAUGHT = 0.2
# Other units are plausible if they lower the old model's cross-entropy by this many nats. A ratio
# would not do, since more contrast makes a sound model surer still of what it already has right.
_BETTER_FIT = 0.02
# Training stops widening the logits long before this, but inputs 255 times too large exceed it.
_WIDEST_LOGITS = 100


def check_every_class(data: Labelled) -> None:
    """Refuse unless each of the model's classes has inputs.

    A class's inputs are decided against every other row of the layer. Any change to a row, short
    of mixing the old rows, raises its logit somewhere, and only inputs show that none lie there.
    """
    absent = np.setdiff1d(np.arange(data.task.count), data.classes).tolist()
    if not absent:
        return
    names = data.network.bundle.class_names or ()
    named = [repr(names[k]) if len(names) == data.task.count else str(k) for k in absent]
    raise ConceptLensError(
        f"There are no inputs of {len(absent):,} of the model's {data.task.count:,} classes "
        f"({listed(named, limit=8)}), and a repair could ruin those unseen. Add at least "
        f"{FEWEST_IN_A_CLASS} inputs of each. If you use only the classes that you gave, keep only "
        "their rows of the model's last layer, and audit and repair that model."
    )


def check_order(data: Labelled, logits: np.ndarray) -> None:
    """Refuse labels that fit the outputs better in another order.

    The order is the one with the largest sum of the classes' mean logits. A bias towards one
    class, as from a shortcut or from rare classes, adds the same to every order.
    """
    own = [logits[data.classes == k] for k in range(data.task.count)]
    means = np.array([each.mean(axis=0) for each in own])
    _, best = linear_sum_assignment(means, maximize=True)
    _, cycles = connected_components(np.eye(len(best), dtype=bool)[best], directed=False)
    moves = []
    for cycle in np.unique(cycles[best != np.arange(len(best))]):
        members = np.flatnonzero(cycles == cycle).tolist()
        gains = [own[k][:, best[k]] - own[k][:, k] for k in members]
        error = sum(each.var(ddof=1) / len(each) for each in gains) ** 0.5
        if sum(each.mean() for each in gains) > _STANDARD_ERRORS * error:
            moves += [f"{data.label_of(k)!r} at output {best[k]}" for k in members]
    if moves:
        raise ConceptLensError(
            f"The labels fit the model better in another order, with {listed(moves, limit=6)}, "
            "and a repair would teach it the wrong one. Correct the labels, or name the outputs "
            "in their true order with class_names= (--class-names)."
        )


def check_taught(
    old: np.ndarray, old_aided: np.ndarray, new: np.ndarray, *, known_units: bool
) -> None:
    """Refuse if the refit mends many errors that the removed concepts did not cause.

    Args:
        old: whether the old model is right on each held-out input, and ``new`` the refit.
        old_aided: the same as it is or, by estimate, once the concepts suit the label.
    """
    limit = _MOST_TAUGHT if known_units else ALLOWED_FALL
    if new.mean() - old_aided.mean() > limit and is_worse(new, old_aided):
        remedy = "Check its weights, the labels and the preprocessing."
        if not known_units:
            remedy += (
                " If those are right, state its normalisation, which for pixels in [0, 1] is "
                f"{normalisation_remedy(PLAIN_PIXELS)}."
            )
        raise ConceptLensError(
            f"The model is right on {old.mean():.0%} of these inputs, and the concept "
            "does not explain its errors. A repair would fit it to inputs that are unlike its "
            f"own, and could ruin it in use. {remedy}"
        )


def check_units(data: Labelled, last: LastLayer, rows: np.ndarray, new: Weights) -> None:
    """Refuse if the model seems made for the pixels in other units, where the repair does harm.

    A model can be right on pixels that it expects normalised, though its features differ.
    """
    chosen = rows_for_units(data)
    classes = data.classes[chosen]
    images = data.take(chosen)
    old = last.weights
    given = old.logits(rows[chosen])
    loss = cross_entropy(given, classes)
    if not are_pixels(images) or (loss < _BETTER_FIT and not _is_overdriven(given)):
        return
    own = _accuracy(given, classes)
    promised = _accuracy(new.logits(rows[chosen]), classes)
    white = 1 if images.max() <= 1 else 255
    pixels = images / white
    as_given = ((0.0,), (1 / white,))
    for normalisation in _normalisations(pixels):
        mean, deviation = (np.array(part, np.float32)[:, None, None] for part in normalisation)
        features = last.runner((pixels - mean) / deviation).features
        other = old.logits(features)
        if _is_overdriven(other):
            continue
        before = _accuracy(other, classes)
        after = _accuracy(new.logits(features), classes)
        fits_better = cross_entropy(other, classes) < loss - _BETTER_FIT
        is_plausible = fits_better or (_is_overdriven(given) and before > own - ALLOWED_FALL)
        # These units only resemble the true ones, so half of the allowance is kept in hand.
        if is_plausible and min(before, promised) - after > ALLOWED_FALL / 2:
            raise ConceptLensError(
                f"The model got pixels in [0, {white}], but seems made for other units. In those "
                f"the repair would take accuracy from {before:.0%} to {after:.0%}. Preprocess the "
                f"images as in training, perhaps with {normalisation_remedy(normalisation)}. If "
                f"they are right as they are, say so with {normalisation_remedy(as_given)}."
            )


def _is_overdriven(logits: np.ndarray) -> bool:
    return bool(np.median(np.ptp(logits, axis=1)) > _WIDEST_LOGITS)


def _accuracy(logits: np.ndarray, classes: np.ndarray) -> float:
    return float((logits.argmax(axis=1) == classes).mean())


def _normalisations(images: np.ndarray) -> list[Normalisation]:
    """The usual ones, and two steps of centring with no change of scale.

    The usual ones all change the scale, and miss a model that was trained on shifted pixels.
    """
    usual = usual_normalisations([*torch.from_numpy(images)])
    centring = [((round(share * float(images.mean()), 3),), (1.0,)) for share in (0.5, 1)]
    return [*usual, *centring]
