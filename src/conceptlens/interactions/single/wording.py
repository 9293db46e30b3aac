"""An explanation in sentences, and how far each of its concepts can be trusted."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd
from scipy.special import expit

from conceptlens.core.text import listed
from conceptlens.games.attribution.dividends import Interactions
from conceptlens.games.choice.brief import ENOUGH
from conceptlens.games.sampled.estimate import Sampling
from conceptlens.games.terms import LONGEST_NAME, InteractiveConcept
from conceptlens.inputs.masking.players import MASKED
from conceptlens.inputs.views import ImageTextView, ImageView, TableView, TextView, View

GOOD_FIDELITY = 0.8
FIRM = 0.5

_SHOWN_VALUES = 4
_LONGEST_HEADLINE = 100
_AS_EXTREME = 0.8
_SURE_LOG_ODDS = 1.0
_SMALL_GAP = 0.25
_EXCERPT = 50
_NEARLY_ALL = 0.85


@dataclass(frozen=True, match_args=False)  # So that its fields need only be readable.
class Explained(Protocol):
    """What is put into words. See ``Explanation`` for the fields."""

    concepts: tuple[InteractiveConcept, ...]
    players: tuple[str, ...]
    inert: tuple[int, ...]
    score: str
    against: str | None
    intercept: float
    prediction: float
    fidelity: float
    rounding: float
    active_interactions: Interactions | None
    sampling: Sampling | None
    view: View | None

    @property
    def subject(self) -> str: ...

    def to_frame(self) -> pd.DataFrame: ...


def summary(whole: Explained, brief: Explained) -> str:
    """What the ``brief`` of an explanation says, after any reason to distrust it."""
    if not whole.concepts:
        constant = f"No player changes {whole.subject}, which stays at {whole.prediction:.3g}."
        return constant + _unmaskable(whole)
    masks = "masked inputs" if whole.sampling is None else "unseen masks"
    fit = f"With {counted(brief)}, fidelity to the model on {masks} is {brief.fidelity:.3f} (R²)"
    if len(brief.concepts) < len(whole.concepts):
        fit += f", and with all {len(whole.concepts)} it is {whole.fidelity:.3f}"
    finding = f"{_strongest(brief)} {_ends(whole)}"
    cautions = _how_sampled(brief) + _unmaskable(whole)
    if brief.fidelity >= ENOUGH:
        return f"{finding} {fit}.{cautions}"
    if whole.fidelity >= GOOD_FIDELITY:
        return f"No short explanation fits. {fit}. {finding}{cautions}"
    remedy = "more concepts" if whole.sampling is None else "more concepts, a larger budget"
    return (
        f"This explanation is poor. {fit}, so much is missing: try {remedy} or fewer, larger "
        f"players. {finding}{cautions}"
    )


def table(result: Explained) -> pd.DataFrame:
    """The concepts as a person reads them, with a column's value beside its baseline."""
    frame = result.to_frame().drop(columns=["kind", "order", "stability"], errors="ignore")
    if isinstance(view := result.view, TableView):
        for column, texts in (("value", view.values), ("baseline", view.baselines)):
            frame[column] = [
                "; ".join(texts[k] for k in each.indices[:_SHOWN_VALUES])
                + "; …" * (len(each.indices) > _SHOWN_VALUES)
                if each.kind != "others"
                else ""
                for each in result.concepts
            ]
    if isinstance(view, TextView) and view.unit:
        frame["text"] = [
            " | ".join(excerpt(view, k) for k in each.indices[:2])
            + " | …" * (len(each.indices) > 2)
            for each in result.concepts
        ]
    if any(doubts := [doubt(result, each) for each in result.concepts]):
        frame["caution"] = doubts
    return frame


def excerpt(view: TextView, player: int) -> str:
    """The start of a long player."""
    text = " ".join(view.text[slice(*view.spans[player])].split())
    return text if len(text) <= _EXCERPT else f"{text[: _EXCERPT - 1].rstrip()}…"


def verdict(concept: InteractiveConcept) -> str:
    """What a concept of sources or sentences says of them, in a sentence with no full stop."""
    *first, last = concept.players
    helps = concept.effect > 0
    if concept.kind == "others" or len(first) >= _SHOWN_VALUES:
        said = f"{concept.name}: {'for' if helps else 'against'} the answer"
    elif not first:
        said = f"{last} {'supports the answer by itself' if helps else 'counts against the answer'}"
    elif concept.kind == "and":
        said = f"{', '.join(first)} and {last} "
        said += "are needed together" if helps else "add less together than apart"
    else:
        said = f"{'either' if len(first) == 1 else 'any of'} {', '.join(first)} or {last} "
        said += "suffices" if helps else "counts against the answer"
    return said[0].upper() + said[1:]


def doubt(result: Explained, concept: InteractiveConcept) -> str:
    """Why a concept should not be relied on, or nothing."""
    # An effect of order s is a difference of 2^s scores, each with its own rounding.
    order = 1 if concept.kind == "others" else min(len(concept.indices), 4)
    if abs(concept.effect) < result.rounding * 2 ** (order / 2):
        return "rounding"
    return "not firm" if concept.stability is not None and concept.stability < FIRM else ""


def has_masked_rest(result: Explained) -> bool:
    """Whether a part of the image belongs to no player, and so is masked in every score."""
    view = result.view.image if isinstance(result.view, ImageTextView) else result.view
    return isinstance(view, ImageView) and MASKED in view.regions


def _has_extreme_baseline(result: Explained) -> bool:
    """Whether the fully masked input already scores much as the real one does."""
    real, masked = result.prediction, result.intercept
    if result.score == "log_odds" and min(real, masked) > _SURE_LOG_ODDS:
        return masked >= _AS_EXTREME * real
    known = result.sampling or result.active_interactions
    return known is not None and abs(real - masked) < _SMALL_GAP * float(np.std(known.values))


def counted(result: Explained) -> str:
    """For example ``3 concepts``, or ``7 concepts and 20 other single players``."""
    summed = sum(len(each.shares) for each in result.concepts)
    named = len(result.concepts) - bool(summed)
    words = "1 concept" if named == 1 else f"{named} concepts"
    return f"{words} and {summed} other single players" if summed else words


def _strongest(result: Explained) -> str:
    # "The others" is no finding, and a weak concept of very many players only meets an end.
    named = [each for each in result.concepts if each.kind != "others"] or result.concepts
    strongest = min(named, key=lambda each: _is_filler(result, each))
    name, where = f"“{strongest.name}”", ""
    if len(name) > _LONGEST_HEADLINE and len(strongest.indices) > 3:
        name = f"an {strongest.kind.upper()} of {len(strongest.indices)} players"
    if isinstance(view := result.view, TableView) and len(strongest.indices) <= _SHOWN_VALUES:
        where = f", where {listed([*map(view.worded, strongest.indices, strongest.players)])}"
    change = f"{'raises' if strongest.effect > 0 else 'lowers'} {result.subject}"
    if isinstance(view, TextView) and view.unit and len(strongest.indices) <= _SHOWN_VALUES:
        return f"{verdict(strongest)}. That {change} by {abs(strongest.effect):.3g}."
    return f"The strongest concept, {name}, {change} by {abs(strongest.effect):.3g}{where}."


def _is_filler(result: Explained, concept: InteractiveConcept) -> bool:
    is_wide = result.sampling is not None and len(concept.indices) > LONGEST_NAME
    # An OR of every source only says that the model answers differently with none at all.
    is_in_units = isinstance(result.view, TextView) and bool(result.view.unit)
    is_any = result.score == "cosine" or (is_in_units and len(concept.indices) > _SHOWN_VALUES)
    undoes_blanks = is_any and concept.kind == "or"
    least = _NEARLY_ALL if result.score == "cosine" else 1
    return (is_wide or undoes_blanks) and len(concept.indices) >= least * (
        len(result.players) - len(result.inert)
    )


def _ends(result: Explained) -> str:
    here = f"{result.prediction:.3g}"
    if result.score == "log_odds" and result.against is None:
        chance = f"{expit(result.prediction):.3f}"
        here += f" (probability {'above 0.999' if chance == '1.000' else chance})"
    if has_masked_rest(result):
        full, empty = "with only the chosen cells shown", "with none"
    elif result.view is None:  # Nothing shows whether the players cover the whole input.
        full, empty = "with every player present", "with none"
    else:
        full, empty = "for this input", "with all of it masked"
    ends = f"The score is {here} {full}, and {result.intercept:.3g} {empty}."
    if _has_extreme_baseline(result):
        ends += (
            " So the baseline alone gives much the same answer, and the concepts mostly cancel "
            "each other: try another baseline."
        )
    return ends


def _unmaskable(result: Explained) -> str:
    if not result.inert:
        return ""
    names = listed([f"“{result.players[k]}”" for k in result.inert], limit=8)
    return (
        f" A player that equals its baseline shows no effect, even if the model uses it: {names}."
    )


def _how_sampled(result: Explained) -> str:
    if result.sampling is None:
        return ""
    return (
        f" Masks were sampled: {len(result.sampling.values):,} of 2^{len(result.players)}. "
        "When little is masked, the concepts miss the model's score by about "
        f"{result.sampling.local_error:.2g}."
    )
