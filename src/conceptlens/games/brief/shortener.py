"""The policy that chose an explanation's concepts, run again with fewer places.

The head of a long list explains little, since its concepts cancel against those below them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np

from conceptlens.core.seeding import generator
from conceptlens.games.brief.shortlist import Shortlist, candidates_near
from conceptlens.games.choice.concepts import concepts_of, terms_of, with_stabilities
from conceptlens.games.choice.evidence import Evidence
from conceptlens.games.choice.policy import Others, choose
from conceptlens.games.choice.selection import Pool, Selection, Term
from conceptlens.games.choice.stability import stabilities
from conceptlens.games.terms import InteractiveConcept, expanded

# The fidelity that a brief explanation aims at. A convention, which the manual states.
ENOUGH = 0.9
# About as many as a reader takes in at a glance. A convention too.
BRIEF_CONCEPTS = 8
# The weights of a plain sum are known, so a brief one may not misstate them by more than this.
_MOST_DISTORTION = 0.1


@dataclass(frozen=True)
class Fit:
    """Concepts and the R² of their sum; for a refit, also the selection that they came from."""

    concepts: tuple[InteractiveConcept, ...]
    fidelity: float
    selection: Selection | None = field(default=None, compare=False)

    @property
    def has_others(self) -> bool:
        return any(each.kind == "others" for each in self.concepts)

    @property
    def has_interactions(self) -> bool:
        return any(len(each.indices) > 1 for each in expanded(self.concepts))


class Shortener(ABC):
    """Fits of every length up to that of the ``whole`` one. Players go by position in ``names``."""

    def __init__(self, whole: Fit, names: Sequence[str]) -> None:
        self.whole = whole
        self._names = names
        self._fits: dict[tuple[int, Others], Fit] = {}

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
        """Slightly different copies of that, one for each refit."""

    @abstractmethod
    def _noise(self, selection: Selection) -> float | None:
        """The variance of a sampled score over the number of masks; None if none is missing."""

    def fit(self, limit: int, *, others: Others = "never") -> Fit:
        """The policy's choice for ``limit`` places; the whole, if that has room."""
        if limit >= len(self.whole.concepts):
            return self.whole
        if (limit, others) not in self._fits:
            # The search is local, and does better from the next shorter list than from nothing.
            shorter = self.fit(limit - 1).selection if limit > 1 else None
            shortlist = self._shortlist.starting_from(shorter.terms if shorter else [])
            selection = choose(shortlist, limit, others=others)
            concepts = concepts_of(selection, self._names, limit, noise=self._noise(selection))
            self._fits[limit, others] = Fit(concepts, self.fidelity(concepts), selection)
        return self._fits[limit, others]

    def shortest(self, limit: int = BRIEF_CONCEPTS) -> Fit:
        """The fewest concepts, at most ``limit``, that reach ``ENOUGH``; else the best of them.

        "The others" is a last resort, since it stands for effects that the reader does not see.
        """
        best = self.fit(1)
        for length in range(2, min(limit, len(self.whole.concepts)) + 1):
            if best.fidelity >= ENOUGH:
                break
            best = _better(best, self.fit(length))
        is_enough = best.fidelity >= ENOUGH
        if is_enough and not self._is_distorted(best):
            return best
        # Whoever asks for a very short list of a model's interactions wants each place named.
        if limit < BRIEF_CONCEPTS and self.whole.has_interactions and not self.whole.has_others:
            return best
        length = min(len(best.concepts) + 1, limit) if is_enough else limit
        return best if length == 1 else _better(best, self.fit(length, others="if better"))

    def ladder(self) -> list[Fit]:
        """Ever longer and better fits, among them the ``shortest`` and, last, the whole."""
        shortest = self.shortest()
        fits = {}
        for limit in range(1, len(self.whole.concepts) + 1):
            has_others = shortest.has_others and limit > len(shortest.concepts)
            fit = self.fit(limit, others="if better" if has_others else "never")
            fits[len(fit.concepts)] = fit
        fits[len(shortest.concepts)] = shortest
        return [fits[length] for length in sorted(fits)]

    def with_stability(self, fits: Sequence[Fit]) -> list[Fit]:
        """Give each concept the share of disturbed refits, of the same length, that hold it."""
        candidates = self._shortlist.candidates

        @cache
        def disturbed(terms: frozenset[Term]) -> list[Pool]:
            return [each.pool(terms) for each in self._disturbed(generator(0, "refits"))]

        found = []
        for fit in fits:
            if all(each.stability is not None for each in fit.concepts):
                found.append(fit)
                continue
            selection = fit.selection or Selection(candidates, sorted(terms_of(fit.concepts)))
            pools = disturbed(frozenset(selection.pool.terms))
            shares = stabilities(selection, self._shortlist, pools, len(fit.concepts))
            found.append(replace(fit, concepts=with_stabilities(fit.concepts, shares)))
        return found

    @cached_property
    def _shortlist(self) -> Shortlist:
        candidates = candidates_near(self.whole.concepts, self.whole.fidelity, len(self._names))
        return Shortlist(self._evidence(), candidates, sorted(terms_of(self.whole.concepts)))

    def _is_distorted(self, fit: Fit) -> bool:
        """A few terms of a plain sum must reach its total, which can take them far from its own."""
        if self.whole.has_interactions:
            return False
        true = {each.indices: each.effect for each in expanded(self.whole.concepts)}
        return any(
            abs(each.effect - true[each.indices]) > _MOST_DISTORTION * abs(true[each.indices])
            for each in expanded(fit.concepts)
        )


def _better(first: Fit, second: Fit) -> Fit:
    return second if second.fidelity > first.fidelity else first
