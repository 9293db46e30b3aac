"""Shorter explanations of a game, each refitted to the scores that a longer one came from.

The head of a long list explains little, since its concepts cancel against those below them.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, islice

import numpy as np

from conceptlens.core.seeding import generator
from conceptlens.games.attribution.dividends import Interactions
from conceptlens.games.choice.additive import singles_first
from conceptlens.games.choice.evidence import NEGLIGIBLE, WORTHWHILE, Evidence
from conceptlens.games.choice.policy import vetted, within_limit
from conceptlens.games.choice.selection import (
    Pool,
    Selection,
    Term,
    neighbours,
    players_in,
    singles_of,
    term_of,
)
from conceptlens.games.choice.table import Table, tabulate_concepts
from conceptlens.games.sampled.estimate import Sampling
from conceptlens.games.sampled.masks import Masks
from conceptlens.games.terms import (
    LONGEST_NAME,
    InteractiveConcept,
    concept_sum,
    expanded,
    r_squared,
)
from conceptlens.games.transform import subset_sums

ENOUGH = 0.9
BRIEF_CONCEPTS = 8

_REFITS = 10
_NOISE = 0.05
# A few concepts that fit this well are the game itself, and nothing like them is needed.
_EXACT = 0.9999
_MOST_DISTORTION = 0.1


@dataclass(frozen=True)
class Fit:
    """Concepts, and the R² of their sum."""

    concepts: tuple[InteractiveConcept, ...]
    fidelity: float


class _Among(Evidence):
    """Other evidence, of which only some terms may be chosen, each at the same price."""

    def __init__(self, evidence: Evidence, terms: set[Term], price: float) -> None:
        self.target, self.players = evidence.target, evidence.players
        self.variance, self.floor = evidence.variance, evidence.floor
        self.base = singles_of(players_in(terms))
        self._evidence, self._price = evidence, price * evidence.variance
        self._candidates = evidence.pool({*terms, *self.base})
        self._start: list[Term] = []

    def pool(self, terms: Iterable[Term]) -> Pool:
        return self._evidence.pool(terms)

    def residual(self, fit: Selection) -> np.ndarray:
        return self._evidence.residual(fit)

    def chance(self, error: float) -> float:
        return self._evidence.chance(error)

    def price(self, error: float) -> float:
        return self._price

    def search(self, limit: int, *, beyond: bool = False) -> Selection:
        selection = Selection(self._beyond) if beyond else Selection(self._candidates, self._start)
        selection.improve(limit=limit, penalty=self._price)
        return selection

    def growing(self) -> Iterator[Selection]:
        """The best 1, 2, ... terms that hold no false interaction."""
        groups = [each for each in self._candidates.terms if not each.is_single]
        self._start = []
        for limit in count(1):
            if (selection := vetted(self.search(limit), self, limit)) is None:
                selection = Selection(self._candidates.without(groups))
                selection.improve(limit=limit, penalty=self._price)
            self._start = selection.terms
            yield selection

    @cached_property
    def _beyond(self) -> Pool:
        return self._candidates.beyond(self.base)


class Shortener(ABC):
    """Fits of every length up to that of the ``whole`` one. Players go by position in ``names``."""

    def __init__(self, whole: Fit, names: Sequence[str]) -> None:
        self.whole, self._names = whole, names
        self._interactions = [each for each in expanded(whole.concepts) if len(each.indices) > 1]

    @abstractmethod
    def fidelity(self, concepts: Sequence[InteractiveConcept]) -> float:
        """The R² of any concepts, on the masks that tested the whole."""

    @abstractmethod
    def additive_fidelity(self) -> float:
        """The R² of the best sum of single players."""

    @abstractmethod
    def _evidence(self) -> Evidence:
        """What is known of the game."""

    @abstractmethod
    def _disturbed(self, rng: np.random.Generator) -> Iterator[Evidence]:
        """``_REFITS`` slightly different copies of that."""

    def _errors(self, selection: Selection) -> Sequence[float | None]:
        return [None] * len(selection.terms)

    def shortest(self, limit: int = BRIEF_CONCEPTS) -> Fit:
        """The fewest concepts, at most ``limit``, that reach ``ENOUGH``; else the best of them.

        "The others" is a last resort, since it stands for effects that the reader does not see.
        """
        fits = []
        for fit in islice(self._refits(), limit):
            fits.append(fit)
            if fit.fidelity >= ENOUGH:
                break
        best = max(fits, key=lambda fit: fit.fidelity)
        if best.fidelity >= ENOUGH and not self._is_distorted(best):
            return best
        if limit < BRIEF_CONCEPTS and self._interactions and not _has_others(self.whole):
            return best
        length = min(len(best.concepts) + 1, limit) if best.fidelity >= ENOUGH else limit
        folded = self._folded(length)
        return folded if folded is not None and folded.fidelity > best.fidelity else best

    def ladder(self) -> list[Fit]:
        """Ever longer and better fits, among them the ``shortest`` and, last, the whole."""
        shortest = self.shortest()
        fits = {len(fit.concepts): fit for fit in self._refits()}
        if _has_others(shortest):
            for length in range(len(shortest.concepts) + 1, len(self.whole.concepts)):
                rivals = [fit for fit in (fits.get(length), self._folded(length)) if fit]
                rivals = [fit for fit in rivals if len(fit.concepts) == length]
                if rivals:
                    fits[length] = max(rivals, key=lambda fit: fit.fidelity)
        fits[len(shortest.concepts)] = shortest
        return [fits[length] for length in sorted(fits)]

    def with_stability(self, fits: Sequence[Fit]) -> list[Fit]:
        """Give each concept the share of disturbed refits, of the same length, that hold it."""
        held = [Counter[Term]() for _ in fits]
        longest = max((len(fit.concepts) for fit in fits if not _has_others(fit)), default=0)
        for among in map(self._among, self._disturbed(generator(0, "refits"))):
            plain = list(islice(among.growing(), longest))
            for counter, fit in zip(held, fits, strict=True):
                length = len(fit.concepts)
                found = singles_first(among, length) if _has_others(fit) else plain[length - 1]
                counter.update(found.expressed() if found else ())

        def judged(concept: InteractiveConcept, counter: Counter[Term]) -> InteractiveConcept:
            if concept.stability is not None or concept.kind == "others":
                return concept
            return replace(concept, stability=counter[term_of(concept)] / _REFITS)

        return [
            replace(fit, concepts=tuple(judged(each, counter) for each in fit.concepts))
            for fit, counter in zip(fits, held, strict=True)
        ]

    @cached_property
    def _candidates(self) -> set[Term]:
        """Only what resembles a concept of the whole, or a sum could pass for an interaction."""
        own = {term_of(each) for each in expanded(self.whole.concepts)}
        if self.whole.fidelity >= _EXACT and 2 * len(own) <= 1 << len(self._names):
            return own
        short = [each for each in self._interactions if len(each.indices) <= LONGEST_NAME]
        unused = ~players_in(term_of(c) for c in self.whole.concepts if c.kind != "others")
        near = neighbours(map(term_of, short), len(self._names))
        return own | {each for each in near if not each.bitmask & unused}

    def _among(self, evidence: Evidence) -> _Among:
        price = NEGLIGIBLE if self.whole.fidelity >= _EXACT else WORTHWHILE / 2
        return _Among(evidence, self._candidates, price)

    @cached_property
    def _undisturbed(self) -> _Among:
        return self._among(self._evidence())

    def _refits(self) -> Iterator[Fit]:
        """With at most 1, 2, ... concepts. The last is the whole."""
        selections = islice(self._undisturbed.growing(), len(self.whole.concepts) - 1)
        yield from (self._fit(each, len(each.terms)) for each in selections)
        yield self.whole

    def _fit(self, selection: Selection, limit: int) -> Fit:
        found = zip(selection.terms, selection.weights, self._errors(selection), strict=True)
        concepts = within_limit(
            (
                replace(each.concept(weight, self._names), standard_error=error)
                for each, weight, error in found
            ),
            limit,
        )
        return Fit(concepts, self.fidelity(concepts))

    def _is_distorted(self, fit: Fit) -> bool:
        """A few terms of a plain sum must reach its total, which can take them far from its own."""
        if self._interactions:
            return False
        true = {each.indices: each.effect for each in expanded(self.whole.concepts)}
        return any(
            abs(each.effect - true[each.indices]) > _MOST_DISTORTION * abs(true[each.indices])
            for each in expanded(fit.concepts)
        )

    def _folded(self, limit: int) -> Fit | None:
        """Every single player and the interactions that have a place, the weakest as the others."""
        if limit >= len(self.whole.concepts):
            return self.whole
        selection = singles_first(self._undisturbed, limit) if limit > 1 else None
        return None if selection is None else self._fit(selection, limit)


class TableShortener(Shortener):
    """From all 2ⁿ values."""

    def __init__(self, whole: Fit, interactions: Interactions) -> None:
        self._dividends, self._values = interactions.dividends, interactions.values
        super().__init__(whole, interactions.players)

    def fidelity(self, concepts: Sequence[InteractiveConcept]) -> float:
        fitted = self._values[0] + tabulate_concepts(concepts, len(self._names))
        return r_squared(self._values, fitted)

    def additive_fidelity(self) -> float:
        """Over all masks the players are independent, and each slope is a Banzhaf value."""
        halves = (self._values.reshape(-1, 2, 1 << k) for k in range(len(self._names)))
        slopes = np.array([np.diff(each.mean(axis=(0, 2)))[0] for each in halves])
        return float(slopes @ slopes / 4 / self._values.var())

    def _evidence(self) -> Evidence:
        return Table(self._values - self._values[0], noise=0)

    def _disturbed(self, rng: np.random.Generator) -> Iterator[Evidence]:
        """Noise εₖ on each player multiplies I(S) by ∏(1 + εₖ) (Liu et al., Theorem 3).

        Each draw is used with both signs, so that so few favour no player.
        """
        draws = rng.normal(0, _NOISE, (_REFITS // 2, len(self._names)))
        for noises in (*draws, *-draws):
            scale = np.ones(1)
            for noise in noises:
                scale = np.concatenate([scale, scale * (1 + noise)])
            values = subset_sums(self._dividends * scale)
            yield Table(values - values[0], noise=0)


class SampleShortener(Shortener):
    """From sampled masks. ``active`` are the columns of the sample that belong to ``names``."""

    def __init__(
        self, whole: Fit, names: Sequence[str], sampling: Sampling, active: np.ndarray
    ) -> None:
        self._masks, self._values = sampling.coalitions[:, active], sampling.values
        self._fitted = np.flatnonzero(~sampling.held_out)[2:]
        self._tested = np.flatnonzero(sampling.held_out)
        if sampling.uniform_tests:
            self._tested = self._tested[: sampling.uniform_tests]
        else:  # Uniform masks keep half the players, give or take two standard deviations.
            excess = np.abs(self._masks[self._tested].sum(axis=1) - len(names) / 2)
            self._tested = self._tested[excess <= max(len(names) ** 0.5, excess.min())]
        if np.ptp(self._values[self._tested]) == 0:
            self._tested = np.append([0, 1], np.flatnonzero(sampling.held_out))
        super().__init__(whole, names)

    def fidelity(self, concepts: Sequence[InteractiveConcept]) -> float:
        fitted = concept_sum(self._values[1], concepts, self._masks[self._tested])
        return r_squared(self._values[self._tested], fitted)

    def additive_fidelity(self) -> float:
        design = np.column_stack([np.ones(len(self._masks)), self._masks])
        slopes = np.linalg.lstsq(design[self._fitted], self._values[self._fitted])[0]
        return r_squared(self._values[self._tested], design[self._tested] @ slopes)

    def _evidence(self) -> Evidence:
        return self._masks_at(self._fitted)

    def _disturbed(self, rng: np.random.Generator) -> Iterator[Evidence]:
        """Each copy lacks a third of the sample."""
        for _ in range(_REFITS):
            yield self._masks_at(rng.permutation(self._fitted)[len(self._fitted) // 3 :])

    def _masks_at(self, rows: np.ndarray) -> Masks:
        full, empty = self._values[:2]
        return Masks(self._masks[rows], self._values[rows] - empty, full - empty)

    def _errors(self, selection: Selection) -> Sequence[float | None]:
        return list(np.sqrt(selection.error * selection.variances() / len(self._fitted)).tolist())


def _has_others(fit: Fit) -> bool:
    return any(each.kind == "others" for each in fit.concepts)
