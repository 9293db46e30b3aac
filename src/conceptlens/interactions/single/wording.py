"""An explanation in sentences, and how far each of its concepts can be trusted."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import pandas as pd
from scipy.special import expit

from conceptlens.core.text import listed
from conceptlens.games.attribution.dividends import Interactions
from conceptlens.games.brief.shortener import ENOUGH
from conceptlens.games.sampled.estimate import Sampling
from conceptlens.games.terms import LONGEST_NAME, InteractiveConcept
from conceptlens.inputs.masking.players import MASKED
from conceptlens.inputs.views import ImageTextView, ImageView, TableView, TextView, View

# These decide only how a result is worded, never what it holds. All are judgements.
# Below this R², over a fifth of the score's variance is missed, and an explanation is called poor.
GOOD_FIDELITY = 0.8
# A concept is firm unless most refits replace it.
FIRM = 0.5
# From these log-odds up, a probability of 73%, the model has clearly given its answer.
_SURE_LOG_ODDS = 1.0
# A fully masked input that keeps this share of such log-odds gives much the same answer,
_SAME_ANSWER_SHARE = 0.8
# and so does one within this many standard deviations, over masks, of the input's score.
_SAME_ANSWER_DEVIATIONS = 0.25
# For a cosine, an OR of this share of the players already only says that blank inputs are alike.
_NEARLY_ALL = 0.85
# The allowance for rounding grows with the order up to this one. A wider concept is fitted to many
# masks, and would otherwise be doubted at any size.
_HIGHEST_ROUNDED_ORDER = 4

# What a line of text holds. The players that are spelt out with their values or roles:
_SHOWN_VALUES = 4
# the players that are only named:
LISTED_PLAYERS = 8
# the long players that are quoted in one cell of the table:
_QUOTED_PLAYERS = 2
# the characters of each such quotation:
_EXCERPT_LENGTH = 50
# and the characters of a concept's name in the headline, past which its players are counted,
_LONGEST_HEADLINE = 100
# unless they are this few, and a count would say less than even a long name.
_ALWAYS_NAMED_PLAYERS = 3


class Explained(Protocol):
    """What is put into words. See ``Explanation`` for the fields."""

    @property
    def concepts(self) -> tuple[InteractiveConcept, ...]: ...
    @property
    def players(self) -> tuple[str, ...]: ...
    @property
    def inert(self) -> tuple[int, ...]: ...
    @property
    def score(self) -> str: ...
    @property
    def against(self) -> str | None: ...
    @property
    def intercept(self) -> float: ...
    @property
    def prediction(self) -> float: ...
    @property
    def fidelity(self) -> float: ...
    @property
    def rounding(self) -> float: ...
    @property
    def active_interactions(self) -> Interactions | None: ...
    @property
    def sampling(self) -> Sampling | None: ...
    @property
    def view(self) -> View | None: ...
    @property
    def subject(self) -> str: ...

    def to_frame(self) -> pd.DataFrame: ...


def summary(whole: Explained, brief: Explained, grounds: Sequence[str] = ()) -> str:
    """What the ``brief`` of an explanation says, after any reason to distrust it.

    ``grounds`` come from the masks themselves, so they lead however well the concepts fit.
    """
    if not whole.concepts:
        constant = f"No player changes {whole.subject}, which stays at {whole.prediction:.3g}."
        return " ".join([*grounds, constant]) + _unmaskable(whole)
    masks = "masked inputs" if whole.sampling is None else "unseen masks"
    fit = f"With {counted(brief)}, fidelity to the model on {masks} is {brief.fidelity:.3f} (R²)"
    if len(brief.concepts) < len(whole.concepts):
        fit += f", and with all {len(whole.concepts)} it is {whole.fidelity:.3f}"
    cautions = _how_sampled(brief) + _unmaskable(whole)
    if grounds:
        return f"{' '.join(grounds)} {_ends(whole, judges_baseline=False)} {fit}.{cautions}"
    finding = f"{_strongest(brief)} {_ends(whole)}"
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
    view = result.view
    if isinstance(view, TableView):
        frame["value"] = [_cells(view.values, each) for each in result.concepts]
        frame["baseline"] = [_cells(view.baselines, each) for each in result.concepts]
    if isinstance(view, TextView) and view.unit:
        frame["text"] = [_quoted(view, each) for each in result.concepts]
    doubts = [doubt(result, each) for each in result.concepts]
    if any(doubts):
        frame["caution"] = doubts
    return frame


def _cells(texts: tuple[str, ...], concept: InteractiveConcept) -> str:
    if concept.kind == "others":
        return ""
    return _first_few([texts[k] for k in concept.indices], _SHOWN_VALUES, "; ")


def _quoted(view: TextView, concept: InteractiveConcept) -> str:
    return _first_few([excerpt(view, k) for k in concept.indices], _QUOTED_PLAYERS, " | ")


def _first_few(texts: list[str], limit: int, separator: str) -> str:
    return separator.join(texts if len(texts) <= limit else [*texts[:limit], "…"])


def excerpt(view: TextView, player: int) -> str:
    """The start of a long player."""
    text = " ".join(view.text[slice(*view.spans[player])].split())
    return text if len(text) <= _EXCERPT_LENGTH else f"{text[: _EXCERPT_LENGTH - 1].rstrip()}…"


def doubt(result: Explained, concept: InteractiveConcept) -> str:
    """Why a concept should not be relied on, or nothing."""
    # An effect of order s is a difference of 2^s scores, each with its own rounding.
    order = 1 if concept.kind == "others" else min(len(concept.indices), _HIGHEST_ROUNDED_ORDER)
    if abs(concept.effect) < result.rounding * 2 ** (order / 2):
        return "rounding"
    return "not firm" if concept.stability is not None and concept.stability < FIRM else ""


def has_masked_rest(result: Explained) -> bool:
    """Whether a part of the image belongs to no player, and so is masked in every score."""
    view = result.view.image if isinstance(result.view, ImageTextView) else result.view
    return isinstance(view, ImageView) and MASKED in view.regions


def _has_extreme_baseline(result: Explained) -> bool:
    """Whether the fully masked input already scores much as the real one does."""
    real = result.prediction
    masked = result.intercept
    if result.score == "log_odds" and min(real, masked) > _SURE_LOG_ODDS:
        return masked >= _SAME_ANSWER_SHARE * real
    known = result.sampling or result.active_interactions
    if known is None:
        return False
    return abs(real - masked) < _SAME_ANSWER_DEVIATIONS * float(np.std(known.values))


def counted(result: Explained) -> str:
    """For example ``3 concepts``, or ``7 concepts and 20 other single players``."""
    summed = sum(len(each.shares) for each in result.concepts)
    named = sum(not each.shares for each in result.concepts)
    words = "1 concept" if named == 1 else f"{named} concepts"
    return f"{words} and {summed} other single players" if summed else words


def _strongest(result: Explained) -> str:
    # "The others" is no finding, and a weak concept of very many players only meets an end.
    named = [each for each in result.concepts if each.kind != "others"] or result.concepts
    strongest = min(named, key=lambda each: _is_filler(result, each))
    name = f"“{strongest.name}”"
    order = len(strongest.indices)
    if len(name) > _LONGEST_HEADLINE and order > _ALWAYS_NAMED_PLAYERS:
        name = f"an {strongest.kind.upper()} of {order} players"
    view = result.view
    where = ""
    if isinstance(view, TableView) and order <= _SHOWN_VALUES:
        where = f", where {listed([*map(view.worded, strongest.indices, strongest.players)])}"
    change = f"{'raises' if strongest.effect > 0 else 'lowers'} {result.subject}"
    return f"The strongest concept, {name}, {change} by {abs(strongest.effect):.3g}{where}."


def _is_filler(result: Explained, concept: InteractiveConcept) -> bool:
    is_wide = result.sampling is not None and len(concept.indices) > LONGEST_NAME
    undoes_blanks = result.score == "cosine" and concept.kind == "or"
    least = _NEARLY_ALL if result.score == "cosine" else 1
    return (is_wide or undoes_blanks) and len(concept.indices) >= least * (
        len(result.players) - len(result.inert)
    )


def _ends(result: Explained, *, judges_baseline: bool = True) -> str:
    here = f"{result.prediction:.3g}"
    if result.score == "log_odds" and result.against is None:
        chance = f"{expit(result.prediction):.3f}"
        here += f" (probability {'above 0.999' if chance == '1.000' else chance})"
    masked = f"{result.intercept:.3g}"
    if has_masked_rest(result):
        ends = f"The score is {here} with only the chosen cells shown, and {masked} with none."
    elif result.view is None:  # Nothing shows whether the players cover the whole input.
        ends = f"The score is {here} with every player present, and {masked} with none."
    else:
        ends = f"The score is {here} for this input, and {masked} with all of it masked."
    if judges_baseline and _has_extreme_baseline(result):
        ends += (
            " So the baseline alone gives much the same answer, and the concepts mostly cancel "
            "each other: try another baseline."
        )
    return ends


def _unmaskable(result: Explained) -> str:
    if not result.inert:
        return ""
    names = listed([f"“{result.players[k]}”" for k in result.inert], limit=LISTED_PLAYERS)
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
