"""The finding of a TCAV result, in a few sentences that its notes do not contradict."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conceptlens.core.text import listed
from conceptlens.directions.standard_errors import MOST_NAMED


@dataclass(frozen=True, eq=False, kw_only=True)
class Headline:
    """What may be said of C concepts at L layers. Arrays are ``(C, L)`` unless stated.

    Attributes:
        subject: the score that was explained, in words.
        intervals: ``(C, L, 2)``, on the effects.
        doubts: why an effect should not be trusted, or an empty string.
        holds_alone: false where holding the other concepts fixed leaves nothing significant.
        saturation: ``(L,)``, 0 at the layers whose TCAV scores are not saturated.
        present: ``(C,)``, whether the inputs show the concept. None if that is not known.
        has_examples: whether the concepts were given by examples, rather than as directions.
    """

    names: tuple[str, ...]
    layers: tuple[str, ...]
    subject: str
    effects: np.ndarray
    intervals: np.ndarray
    q_values: np.ndarray
    significant: np.ndarray
    doubts: np.ndarray
    holds_alone: np.ndarray
    saturation: np.ndarray
    present: np.ndarray | None
    has_examples: bool
    has_too_few_shuffles: bool

    def text(self) -> str:
        """It leads with a concept that the inputs show, significant at a trusted layer."""
        ranked = self._ranked()
        present = [row for row in ranked if self.present is None or self.present[row]]
        absent = [row for row in ranked if row not in present]
        significant = np.flatnonzero(self.significant.any(axis=1)).tolist()
        doubted = [row for row in significant if row not in ranked]
        if present:
            sentences = self._of_leading(present[0]) + self._of_others(present[1:])
            if len(self.names) > 1 and len(significant) == 1:
                sentences.append("No other concept is significant.")
        elif absent:
            shown = "that the inputs show" if self.has_examples else "that stands out in the inputs"
            kind = "trustworthy" if doubted else "significant"
            sentences = [f"No concept {shown} has a {kind} effect on {self.subject}."]
        elif doubted:
            sentences = [f"No effect on {self.subject} is both significant and trustworthy."]
        else:
            which = f"“{self.names[0]}” has no" if len(self.names) == 1 else "No concept has a"
            sentences = [f"{which} significant effect on {self.subject}.", self._could_hide()]
        if absent:
            sentences.append(self._of_absent(absent))
        if doubted:
            sentences.append(self._of_doubted(doubted))
        return " ".join(sentences)

    @cached_property
    def _trusted(self) -> np.ndarray:
        return np.asarray(self.significant & (self.doubts == ""))

    @cached_property
    def _strengths(self) -> np.ndarray:
        return np.where(self._trusted, np.abs(self.effects), 0)

    @cached_property
    def _holds(self) -> np.ndarray:
        """``(C,)``: whether some trusted effect survives holding the other concepts fixed."""
        return np.asarray((self._trusted & self.holds_alone).any(axis=1))

    def _ranked(self) -> list[int]:
        """The concepts with a trusted effect: first those that hold alone, and then by strength."""
        order = np.lexsort((-self._strengths.max(axis=1), ~self._holds))
        return [row for row in order.tolist() if self._trusted[row].any()]

    def _agreeing(self, row: int) -> np.ndarray:
        """``(L,)``: the trusted layers whose effect has the sign of the strongest."""
        signs = np.sign(self.effects[row])
        strongest = self._strengths[row].argmax()
        return np.asarray(self._trusted[row] & (signs == signs[strongest]))

    def _quoted_layer(self, row: int) -> int:
        """Of the layers that agree, one with unsaturated TCAV scores comes first."""
        return int(np.lexsort((-self._strengths[row], self.saturation, ~self._agreeing(row)))[0])

    def _named(self, rows: list[int]) -> str:
        entries = []
        for row in rows:
            column = self._quoted_layer(row)
            effect = self.effects[row, column]
            entries.append(f"“{self.names[row]}” ({effect:+.1f} at {self.layers[column]})")
        return listed(entries, limit=MOST_NAMED)

    def _of_leading(self, row: int) -> list[str]:
        column = self._quoted_layer(row)
        effect = self.effects[row, column]
        if self._holds[row]:
            verb = "raises" if effect > 0 else "lowers"
        else:
            verb = "goes with a rise in" if effect > 0 else "goes with a fall in"
        low, high = sorted(np.sign(effect) * self.intervals[row, column])
        interval = "" if np.isnan(low) else f"95% interval {low:.1f} to {high:.1f}, "
        sentences = [
            f"“{self.names[row]}” {verb} {self.subject}: its effect at {self.layers[column]} is "
            f"{abs(effect):.1f} standard deviations from chance "
            f"({interval}q = {self.q_values[row, column]:.2g})."
        ]
        opposed = [
            self.layers[k] for k in np.flatnonzero(self._trusted[row] & ~self._agreeing(row))
        ]
        if opposed:
            sentences.append(f"The sign is reversed at {listed(opposed)}.")
        if not self._holds[row]:
            sentences.append("It is not significant with the other concepts held fixed.")
        return sentences

    def _of_others(self, rows: list[int]) -> list[str]:
        holding = [row for row in rows if self._holds[row]]
        others = [row for row in rows if not self._holds[row]]
        sentences = []
        if holding:
            sentences.append(f"Also significant: {self._named(holding)}.")
        if others:
            named = self._named(others)
            sentences.append(f"Significant, but not with the others held fixed: {named}.")
        return sentences

    def _of_absent(self, rows: list[int]) -> str:
        how = "show them no more than random examples do"
        if self.has_examples:
            how = "hardly show them"
        return f"The score would respond to these, but the inputs {how}: {self._named(rows)}."

    def _of_doubted(self, rows: list[int]) -> str:
        reasons = []
        for row in rows:
            column = self.significant[row].argmax()
            doubt = self.doubts[row, column]
            reasons.append(f"“{self.names[row]}” at {self.layers[column]} ({doubt})")
        return f"Significant but doubtful: {listed(reasons, limit=MOST_NAMED)}."

    def _could_hide(self) -> str:
        """What a test that found nothing leaves open."""
        caution = "That is no proof of no effect"
        if self.has_too_few_shuffles:
            return f"{caution}: with so few shuffles, a lone effect of any size would be missed."
        largest = np.abs(self.intervals).max()
        if not largest > 0:  # No gradient, or a stored result with no intervals.
            return f"{caution}."
        return f"{caution}: the 95% intervals reach {largest:.1f} standard deviations from chance."
