"""The finding of a TCAV result, in a few sentences that its notes do not contradict."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from conceptlens.core.text import listed

if TYPE_CHECKING:
    from conceptlens.directions.tcav.result import TCAVResult

_NAMED = 3


def headline(result: TCAVResult) -> str:
    """It leads with a concept that the inputs show, at a trusted layer where it is significant."""
    doubts, effects = result._doubts, result.effects
    trusted = result.significant & (doubts == "")
    strengths = np.where(trusted, np.abs(effects), 0)
    holds = (trusted & result._holds_alone).any(axis=1)
    ranked = [k for k in np.lexsort((-strengths.max(axis=1), ~holds)) if trusted[k].any()]
    # Of the layers that agree with the strongest, one with unsaturated TCAV scores comes first.
    signs = np.sign(np.take_along_axis(effects, strengths.argmax(axis=1)[:, None], axis=1))
    agrees = trusted & (np.sign(effects) == signs)
    plainest = np.broadcast_to(result._saturation, effects.shape)
    quoted = np.lexsort((-strengths, plainest, ~agrees))[:, 0]

    def named(rows: list[int]) -> str:
        places = [(result.names[k], effects[k, quoted[k]], result.layers[quoted[k]]) for k in rows]
        return listed([f"“{name}” ({e:+.1f} at {at})" for name, e, at in places], limit=_NAMED)

    present = [k for k in ranked if result.present is None or result.present[k]]
    absent = [k for k in ranked if k not in present]
    doubted = [k for k in np.flatnonzero(result.significant.any(axis=1)) if k not in ranked]
    if present:
        row, *others = present
        sentences = [_finding(result, row, quoted[row], holds=holds[row])]
        if against := np.flatnonzero(trusted[row] & ~agrees[row]).tolist():
            sentences += [f"The sign is reversed at {listed([result.layers[k] for k in against])}."]
        if not holds[row]:
            sentences += ["It is not significant with the other concepts held fixed."]
        if firm := [k for k in others if holds[k]]:
            sentences += [f"Also significant: {named(firm)}."]
        if frail := [k for k in others if not holds[k]]:
            sentences += [f"Significant, but not with the others held fixed: {named(frail)}."]
        if len(result.names) > 1 and not (others or absent or doubted):
            sentences += ["No other concept is significant."]
    elif absent:
        shown = "that the inputs show" if result.sizes else "that stands out in the inputs"
        kind = "trustworthy" if doubted else "significant"
        sentences = [f"No concept {shown} has a {kind} effect on {result.subject}."]
    elif doubted:
        sentences = [f"No effect on {result.subject} is both significant and trustworthy."]
    else:
        which = f"“{result.names[0]}” has no" if len(result.names) == 1 else "No concept has a"
        return f"{which} significant effect on {result.subject}. {_could_hide(result)}"
    if absent:
        how = "hardly show them" if result.sizes else "show them no more than random examples do"
        sentences += [f"The score would respond to these, but the inputs {how}: {named(absent)}."]
    if doubted:
        columns = result.significant.argmax(axis=1)
        reasons = [
            f"“{result.names[k]}” at {result.layers[columns[k]]} ({doubts[k, columns[k]]})"
            for k in doubted
        ]
        sentences += [f"Significant but doubtful: {listed(reasons, limit=_NAMED)}."]
    return " ".join(sentences)


def _could_hide(result: TCAVResult) -> str:
    """What a test that found nothing leaves open."""
    caution = "That is no proof of no effect"
    if result._has_too_few_shuffles:
        return f"{caution}: with so few shuffles, a lone effect of any size would be missed."
    largest = np.abs(result.effect_intervals).max()
    if not largest > 0:  # No gradient, or a stored result with no intervals.
        return f"{caution}."
    return f"{caution}: the 95% intervals reach {largest:.1f} standard deviations from chance."


def _finding(result: TCAVResult, row: int, column: int, *, holds: bool) -> str:
    effect = result.effects[row, column]
    verbs = ("lowers", "raises") if holds else ("goes with a fall in", "goes with a rise in")
    low, high = sorted(np.sign(effect) * result.effect_intervals[row, column])
    interval = "" if np.isnan(low) else f"95% interval {low:.1f} to {high:.1f}, "
    return (
        f"“{result.names[row]}” {verbs[int(effect > 0)]} {result.subject}: its "
        f"effect at {result.layers[column]} is {abs(effect):.1f} standard deviations from chance "
        f"({interval}q = {result.q_values[row, column]:.2g})."
    )
