"""A fit that gives every single player its effect, and interactions only for what that leaves."""

import numpy as np

from conceptlens.games.choice.evidence import SLIGHT_ERROR, Evidence
from conceptlens.games.choice.selection import Selection, Term, players_in, singles_of, term
from conceptlens.games.choice.spelling import respelt

# A slight bend of a sum gives every group of players a small interaction, which is no noise and
# so passes any test of significance. A real one must reach this share of the players' effects.
_LEAST_SHARE_OF_PLAYERS = 0.2
# It must also be this many times the worst error that remains, which one noisy mask could give.
_LEAST_MULTIPLE_OF_ERROR = 2.0
# A term of so few players fires often enough to be judged by its gain instead.
_LONGEST_NARROW = 4
# A bend spreads over many terms, so none of them gains this share of the error that remains.
_LEAST_SHARE_OF_ERROR = 0.25
# ``chance`` allows for the number of players, and there are far more groups than players.
_LEAST_MULTIPLE_OF_CHANCE = 3.0
# A bend is greatest at the ends, so there a term for the ends must explain this share.
_LEAST_GAIN_OF_ENDS = 0.03
# So few players have at most 15 terms, and their exact account is short whatever it holds.
_FEW_PLAYERS = 4
# The residuals of an exact fit span this share of the scores' range: some 16 roundings of float32.
_ROUNDING_SPAN = 2e-6
# Players go in steps, weakest first, since each that goes makes the rest more certain.
_PRUNING_STEPS = (0.1, 0.3, 1.0)


def singles_first(evidence: Evidence, limit: int) -> Selection | None:
    """Any number of single players and the interactions that have a place; None if none matters."""
    found = evidence.search(limit, beyond_singles=True)
    terms = _with_significant_singles(evidence, found.terms)
    is_sparse = _is_sparse_and_exact(evidence, terms)
    if found.terms and evidence.is_nearly_additive and not is_sparse:
        terms = _with_significant_singles(evidence, _standing_out(evidence, found.terms))
    if not terms:
        return None

    if is_sparse:
        least_gain = evidence.floor
    elif evidence.is_nearly_additive:
        least_gain = _LEAST_GAIN_OF_ENDS * evidence.variance
    else:
        least_gain = SLIGHT_ERROR * evidence.variance
    # These two are constants between the ends, and take up what is peculiar to the ends.
    ends = [term(players_in(terms), is_or) for is_or in (False, True)]
    selection = Selection(evidence.pool({*found.pool.terms, *terms, *ends}), terms)
    return _within_places(_with_ends(selection, ends, least_gain), limit)


def _with_significant_singles(evidence: Evidence, interactions: list[Term]) -> list[Term]:
    """The players that beat chance, and the interactions, each in its shorter spelling."""
    pairs = [each for each in interactions if each.order == 2]
    singles = sorted({*evidence.singles, *singles_of(players_in(pairs))})
    fit = evidence.free_fit([*singles, *interactions])
    masks = len(evidence.target)
    noise = fit.error * masks / max(masks - len(fit.terms) - 1, 1)
    least_gain = evidence.least_gain_of_player(noise)

    interactions = [each for each in respelt(fit, least_gain) if not each.is_single]
    for share in _PRUNING_STEPS:
        if fit.terms != [*singles, *interactions]:
            fit = evidence.free_fit([*singles, *interactions])
        losses = zip(fit.terms, fit.losses(), strict=True)
        singles = [each for each, loss in losses if each.is_single and loss > share * least_gain]
    return [*singles, *interactions]


def _is_sparse_and_exact(evidence: Evidence, terms: list[Term]) -> bool:
    """Whether a few terms give every value. Enough of them would fit even noise."""
    fit = evidence.free_fit(terms)
    if evidence.players <= _FEW_PLAYERS:
        return fit.error <= evidence.floor
    interactions = sum(not each.is_single for each in fit.terms)
    if interactions >= players_in(fit.terms).bit_count():
        return False
    return bool(np.ptp(evidence.residual(fit)) <= _ROUNDING_SPAN * np.ptp(evidence.target))


def _standing_out(evidence: Evidence, interactions: list[Term]) -> list[Term]:
    """The interactions of a nearly additive model that are neither noise nor a slight bend."""
    additive = evidence.free_fit(evidence.singles)
    slopes = dict(zip(additive.terms, np.abs(additive.weights), strict=True))
    while interactions:
        fit = evidence.free_fit([*evidence.singles, *interactions])
        residual = evidence.residual(fit)
        least_effect = max(
            _LEAST_MULTIPLE_OF_ERROR * np.abs(residual - residual.mean()).max(),
            _LEAST_SHARE_OF_PLAYERS * max(slopes.values()),
        )
        least_gain = max(
            _LEAST_SHARE_OF_ERROR * fit.error,
            _LEAST_MULTIPLE_OF_CHANCE * evidence.least_gain_of_player(fit.error),
        )
        kept = []
        for each, effect, gain in zip(fit.terms, np.abs(fit.weights), fit.losses(), strict=True):
            if each.is_single:
                continue
            own_slope = max(slopes.get(player, 0) for player in singles_of(each.bitmask))
            is_firm = gain >= least_gain and effect >= _LEAST_SHARE_OF_PLAYERS * own_slope
            if effect >= least_effect or (is_firm and each.order <= _LONGEST_NARROW):
                kept.append(each)
        if len(kept) == len(interactions):
            break
        interactions = kept
    return interactions


def _with_ends(selection: Selection, ends: list[Term], least_gain: float) -> Selection:
    """Add the better of the terms for the ends, then the other, if each gains enough."""
    for _ in ends:
        rivals = [Selection(selection.pool, [*selection.terms, each]) for each in ends]
        best = min(rivals, key=lambda rival: rival.error)
        if best.error >= selection.error - least_gain:
            break
        selection = best
    return selection


def _within_places(selection: Selection, limit: int) -> Selection:
    """Drop the weakest interactions. Past half the places, none may oust a stronger player."""
    places = limit - 1  # The last one is for the others.
    while len(selection.terms) > limit:
        is_interaction = np.array([not each.is_single for each in selection.terms])
        strongest = np.argsort(-np.abs(selection.weights), kind="stable")[:places]
        if is_interaction.sum() <= max(is_interaction[strongest].sum(), places // 2):
            break
        terms = selection.terms
        del terms[int(np.where(is_interaction, selection.losses(), np.inf).argmin())]
        selection = Selection(selection.pool, terms)
    return selection
