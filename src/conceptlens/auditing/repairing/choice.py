"""Which refit to keep, by cross-validation on real inputs."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from conceptlens.auditing.repairing.last_layer import Weights
from conceptlens.auditing.repairing.real_inputs import is_worse
from conceptlens.auditing.repairing.refit import (
    Recipe,
    Refitter,
    calibrating_factor,
    cross_entropy,
)
from conceptlens.core.progress import track

# A quarter is held out at a time: most are left to fit, and each class has two to test.
FOLDS = 4
# Further folds are held out in turn, until a fall of five points would stand out from chance.
_ENOUGH_HELD_OUT = 500
# Validation would set the ridge too low on inputs that hold the shortcut, so this one serves there.
_RIDGE = 0.3
# Elsewhere these are tried. Under a weaker one, a fit takes thousands of steps to converge.
_RIDGES = 10 * _RIDGE / 10.0 ** np.arange(5)
# The ridge pulls towards this share of the old weights, since they lean on the shortcut.
_KEPT = 0.5
# An input counts exp(−this × its probability), as in AFR (Qiu et al., 2023).
_AFR_SHARPNESS = 3.0
# A smaller cell is weighted as if it had this many inputs, or one input would decide the fit.
_SMALLEST_CELL = 5
# A model is unsure of its right answers by chance within this many standard errors.
_STANDARD_ERRORS = 3
# A strong penalty also makes a model unsure, but leaves it over this share of a refit's errors.
_FEWER_ERRORS = 0.5


@dataclass(frozen=True)
class Refit:
    """The way to refit, and what can be said of it on the inputs themselves.

    Attributes:
        folds: each input's fold.
        siblings: the same recipe without each of the first few folds.
        plain: if the old model seems to have been trained on the inputs, refits that repair nothing
            and know nothing of its weights, to stand for it.
    """

    recipe: Recipe
    folds: np.ndarray
    siblings: list[Weights]
    plain: list[Weights] | None

    @property
    def is_tested(self) -> np.ndarray:
        return self.folds < len(self.siblings)

    def on_all(self, refitter: Refitter, rows: np.ndarray) -> Weights:
        """The fit to all the inputs. It has a pull of its own, so it takes the siblings' scale."""
        final = refitter.fitted(self.recipe, np.ones(len(rows), dtype=bool))
        seen = rows[self.folds != 0]
        wanted, own = (
            np.ptp(each.logits(seen), axis=1).mean() for each in (self.siblings[0], final)
        )
        return final.scaled(wanted / max(own, 1e-12))


def out_of_fold(refits: list[Weights], folds: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The logits of the inputs in the first folds, each by the refit that never saw it."""
    logits = np.zeros((len(rows), len(refits[0].for_each_class().bias)))
    for fold, weights in enumerate(refits):
        logits[folds == fold] = weights.logits(rows[folds == fold])
    return logits[folds < len(refits)]


class Chooser:
    """``cells`` numbers each class's groups, where real inputs contradict the shortcut."""

    def __init__(
        self, refitter: Refitter, rows: np.ndarray, folds: np.ndarray, cells: np.ndarray | None
    ) -> None:
        self._refitter = refitter
        self._rows = rows
        self._folds = folds
        self._classes = refitter.classes
        self._has_cells = cells is not None
        self._even = np.ones(len(rows))
        self._balanced = self._even if cells is None else _balancing(cells)
        # Weights make the inputs count as fewer (Kish's effective size).
        effective = self._balanced.sum() ** 2 / np.square(self._balanced).sum()
        self._count = min(FOLDS, math.ceil(FOLDS * _ENOUGH_HELD_OUT / effective))
        self._is_tested = folds < self._count

    def best(
        self, old: Weights, *, has_edits: bool, deletes: bool, has_groups: bool, progress: bool
    ) -> Refit:
        """The edits are fitted unless real inputs clearly fare better without them."""
        with track("Refitting the last layer", None, enabled=progress) as self._advance:
            plain_recipe = self._tuned(Recipe(self._even, False, _RIDGE, kept=0))
            plain = self._siblings(plain_recipe)
            knows_inputs = self._was_trained_on(old, plain)
            # The old weights would carry the held-out labels into the refits that are tested.
            kept = 0 if knows_inputs else _KEPT
            weightings = [self._balanced, self._by_loss(plain)]
            if self._has_cells and not (deletes or has_groups):
                # Which images hold a concept is an estimate. The loss tells who is really rare.
                weightings.reverse()
            recipes = [
                Recipe(weights, uses_edits, _RIDGE, kept)
                for uses_edits, is_possible in ((True, has_edits), (False, self._has_cells))
                if is_possible
                for weights in weightings
            ]
            if self._has_cells or deletes:
                recipes = [self._tuned(each) for each in recipes]
            tried = {each: self._siblings(each) for each in recipes}
            recipe = self._chosen(tried)

        siblings = tried[recipe]
        return Refit(
            recipe=replace(recipe, kept=_KEPT),
            folds=self._folds,
            siblings=self._calibrated(siblings),
            plain=self._calibrated(plain) if knows_inputs else None,
        )

    def _chosen(self, tried: dict[Recipe, list[Weights]]) -> Recipe:
        """A later recipe must beat an earlier one by a standard error."""
        shares = self._balanced[self._is_tested] / self._balanced[self._is_tested].sum()
        right = {recipe: self._is_right(refits) for recipe, refits in tried.items()}
        best, *others = tried
        for recipe in others:
            gains = shares * (right[recipe].astype(float) - right[best])
            if gains.sum() > np.linalg.norm(gains):
                best = recipe
        return best

    def _tuned(self, recipe: Recipe) -> Recipe:
        """Weaken the ridge for as long as that lowers the calibrated loss of one fold."""
        is_validation = self._folds == 1
        classes = self._classes[is_validation]
        best = recipe
        least = np.inf
        for ridge in _RIDGES.tolist():
            tried = replace(recipe, ridge=ridge)
            weights = self._fitted(tried, ~is_validation)
            logits = self._refitter.logits(weights, tried, is_validation)
            logits *= calibrating_factor(logits, classes)
            # Not the recipe's own weights: those by loss would favour a fit that says nothing.
            loss = cross_entropy(logits, classes, self._balanced[is_validation])
            if loss >= least:
                break
            best = tried
            least = loss
        return best

    def _was_trained_on(self, old: Weights, plain: list[Weights]) -> bool:
        """On its training inputs a model is right more often than it expects, or a refit is."""
        classes = self._classes[self._is_tested]
        logits = old.logits(self._rows[self._is_tested])
        # The slope of each input's log-likelihood in a factor on the logits.
        slopes = logits[np.arange(len(classes)), classes]
        slopes = slopes - (softmax(logits, axis=1) * logits).sum(axis=1)
        is_unsure = slopes.mean() > _STANDARD_ERRORS * slopes.std() / math.sqrt(len(slopes))
        right = logits.argmax(axis=1) == classes
        refit_right = self._is_right(plain)
        errs_less = (~right).sum() <= _FEWER_ERRORS * (~refit_right).sum()
        return bool(is_unsure and errs_less) and is_worse(right, refit_right)

    def _by_loss(self, plain: list[Weights]) -> np.ndarray:
        """Inputs that a plain refit gets wrong are likely to contradict the shortcut."""
        logits = self._calibrated(plain)[0].logits(self._rows)
        logits[self._is_tested] = self._logits(self._calibrated(plain))
        chances = softmax(logits, axis=1)[np.arange(len(logits)), self._classes]
        balanced = self._balanced if self._has_cells else _balancing(self._classes)
        return np.asarray(np.exp(-_AFR_SHARPNESS * chances) * balanced)

    def _fitted(self, recipe: Recipe, among: np.ndarray) -> Weights:
        self._advance(1)
        return self._refitter.fitted(recipe, among)

    def _siblings(self, recipe: Recipe) -> list[Weights]:
        return [self._fitted(recipe, self._folds != fold) for fold in range(self._count)]

    def _logits(self, refits: list[Weights]) -> np.ndarray:
        return out_of_fold(refits, self._folds, self._rows)

    def _is_right(self, refits: list[Weights]) -> np.ndarray:
        return np.asarray(self._logits(refits).argmax(axis=1) == self._classes[self._is_tested])

    def _calibrated(self, refits: list[Weights]) -> list[Weights]:
        factor = calibrating_factor(self._logits(refits), self._classes[self._is_tested])
        return [each.scaled(factor) for each in refits]


def _balancing(cells: np.ndarray) -> np.ndarray:
    """Weights by which every cell counts alike."""
    _, members, sizes = np.unique(cells, return_inverse=True, return_counts=True)
    return np.asarray(1 / sizes.clip(min=_SMALLEST_CELL)[members])
