"""A fit that gives every single player its effect, and interactions only for what that leaves."""

import numpy as np

from conceptlens.games.choice.evidence import SLIGHT, Evidence
from conceptlens.games.choice.selection import (
    Selection,
    Term,
    free_fit,
    players_in,
    singles_of,
    term,
)

# In a nearly additive model an interaction must reach this share of the strongest player's
# effect, and this multiple of the worst error that remains. Else it is noise, or a slight bend.
_BESIDE_PLAYERS, _BESIDE_ERROR = 0.2, 2.0
# A narrow one may instead reach that share of its own players' effects, if it also explains this
# share of the error that remains, and this multiple of what chance would.
_OF_ERROR, _BESIDE_CHANCE, _NARROW = 0.25, 3.0, 4
# There, a term for the ends alone must explain this share of the variance.
_FOR_THE_ENDS = 0.03
# So few players have hardly more masks than concepts, and their exact account is short.
_FEW_PLAYERS = 4


def singles_first(evidence: Evidence, limit: int) -> Selection | None:
    """Any number of single players and the interactions that have a place; None if none matters."""
    found = evidence.search(limit, beyond=True)
    groups = found.terms
    is_slight = found.pool.energy < SLIGHT * evidence.variance
    is_exact = is_plain(evidence, _fit(evidence, that_matter(evidence, groups)))
    if is_slight and not is_exact:
        groups = _clear(evidence, groups)
    terms = that_matter(evidence, groups)
    if not terms:
        return None
    # These two are constants between the ends, and take up what is peculiar to the ends.
    ends = [term(players_in(terms), is_or) for is_or in (False, True)]
    pool = evidence.pool({*found.pool.terms, *terms, *ends})
    selection, share = Selection(pool, terms), _FOR_THE_ENDS if is_slight else SLIGHT
    least = evidence.floor if is_exact else share * evidence.variance
    for _ in ends:
        rivals = (Selection(pool, [*selection.terms, each]) for each in ends)
        other = min(rivals, key=lambda rival: rival.error)
        if other.error < selection.error - least:
            selection = other
    while weakest := _without_place(selection, limit):
        groups = [each for each in selection.terms if not each.is_single and each != weakest]
        terms = [each for each in selection.terms if each.is_single]
        selection = Selection(pool, [*terms, *groups])
    return selection


def is_plain(evidence: Evidence, fit: Selection) -> bool:
    """Whether a few terms give every value. Enough of them would fit even noise."""
    interactions = sum(not each.is_single for each in fit.terms)
    if evidence.players <= _FEW_PLAYERS:
        return fit.error <= evidence.floor
    is_exact = np.ptp(evidence.residual(fit)) <= 2e-6 * np.ptp(evidence.target)
    return bool(is_exact) and interactions < players_in(fit.terms).bit_count()


def _fit(evidence: Evidence, terms: list[Term]) -> Selection:
    return free_fit(evidence.pool({*evidence.base, *terms}), terms)


def _clear(evidence: Evidence, groups: list[Term]) -> list[Term]:
    """The interactions that stand out from a nearly additive model."""
    additive = _fit(evidence, evidence.base)
    slopes = dict(zip(additive.terms, np.abs(additive.weights), strict=True))
    while groups:
        fit = _fit(evidence, [*evidence.base, *groups])
        residual = evidence.residual(fit)
        worst = np.abs(residual - residual.mean()).max()
        least = max(_BESIDE_ERROR * worst, _BESIDE_PLAYERS * max(slopes.values()))
        large = max(_OF_ERROR * fit.error, _BESIDE_CHANCE * evidence.chance(fit.error))
        clear = []
        for each, effect, loss in zip(fit.terms, np.abs(fit.weights), fit.losses(), strict=True):
            own = max(slopes.get(player, 0) for player in singles_of(each.bitmask))
            is_firm = loss >= large and effect >= _BESIDE_PLAYERS * own
            if not each.is_single and (effect >= least or (is_firm and _is_narrow(each))):
                clear.append(each)
        if len(clear) == len(groups):
            break
        groups = clear
    return groups


def _is_narrow(group: Term) -> bool:
    return group.bitmask.bit_count() <= _NARROW


def that_matter(evidence: Evidence, groups: list[Term]) -> list[Term]:
    """The interactions, each in its shorter spelling, and the players that beat chance."""
    narrow = (each for each in groups if each.bitmask.bit_count() == 2)
    singles = sorted({*evidence.base, *singles_of(players_in(narrow))})
    fit = _fit(evidence, [*singles, *groups])
    masks = len(evidence.target)
    noise = fit.error * masks / max(masks - len(fit.terms) - 1, 1)
    least = max(evidence.chance(noise), evidence.floor)
    weights = dict(zip(fit.terms, fit.weights, strict=True))
    variances = dict(zip(fit.terms, fit.variances(), strict=True))

    def count(players: list[Term], shift: float) -> int:
        return sum((weights[each] + shift) ** 2 > least * variances[each] for each in players)

    spelt = []
    for each in (each for each in fit.terms if not each.is_single):
        # An AND of two is a + b − (a OR b), and the reverse.
        players = singles_of(each.bitmask)
        is_pair = len(players) == 2 and all(player in weights for player in players)
        if is_pair and count(players, weights[each]) < count(players, 0):
            weights |= {player: weights[player] + weights[each] for player in players}
            spelt.append(Term(each.bitmask, not each.is_or))
        else:
            spelt.append(each)
    # The weakest go first, since each that goes makes the effects of the rest more certain.
    for share in (0.1, 0.3, 1):
        fit = _fit(evidence, [*singles, *spelt])
        losses = zip(fit.terms, fit.losses(), strict=True)
        singles = [each for each, loss in losses if each.is_single and loss > share * least]
    return [*singles, *spelt]


def _without_place(selection: Selection, limit: int) -> Term | None:
    """An interaction to drop. Beyond half the places, none may push out a stronger player."""
    terms = selection.terms
    if len(terms) <= limit:
        return None
    is_group = np.array([not each.is_single for each in terms])
    listed = np.argsort(-np.abs(selection.weights), kind="stable")[: limit - 1]
    if is_group.sum() <= max(is_group[listed].sum(), (limit - 1) // 2):
        return None
    return terms[int(np.where(is_group, selection.losses(), np.inf).argmin())]
