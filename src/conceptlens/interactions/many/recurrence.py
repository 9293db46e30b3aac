"""The concepts that recur among many explanations, and which way each of them acts."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from conceptlens.core.seeding import generator
from conceptlens.games.attribution.dividends import SALIENT_SHARE
from conceptlens.games.terms import LONGEST_NAME, InteractiveConcept, expanded
from conceptlens.games.trees.game import TreeGame, salient_dividends
from conceptlens.inputs.views import TableView
from conceptlens.interactions.many.overview import CONSISTENT, Overview
from conceptlens.interactions.single.explanation import Explanation

# A tree model's dividends are counted in a sample of its rows. A share of this many has a standard
# error under 2%. A large model gets fewer, to keep the summary to seconds.
_MOST_COUNTED = 1000
_FEWEST_COUNTED = 20


class _Key(NamedTuple):
    """What makes concepts of different inputs the same one. The ``players`` are sorted."""

    kind: str
    players: tuple[str, ...]


class _Occurrence(NamedTuple):
    """A concept in one input.

    Attributes:
        state: for a table's row, each of the concept's columns as a category, ``high`` or ``low``.
        row: that row, with the ``places`` of those columns.
    """

    effect: float
    state: str = ""
    row: Explanation | None = None
    places: Sequence[int] = ()

    @property
    def values(self) -> str:
        if self.row is None or not isinstance(self.row.view, TableView):
            return ""
        return "; ".join(self.row.view.worded(k, self.row.players[k]) for k in self.places)


class _Direction(NamedTuple):
    """See ``Explanations.to_frame`` for the fields."""

    consistency: float
    effect: float
    strength: float
    favours: str
    when: str
    example: str


_COLUMNS = ["concept", "kind", "order", "target", "found", "possible", *_Direction._fields]


def counted_inputs(explanations: Sequence[Explanation]) -> list[int]:
    """The positions of those whose concepts are counted: all, unless a tree model has very many."""
    game = explanations[0].game
    count = len(explanations)
    if isinstance(game, TreeGame):
        count = np.clip(game.leaves.rows_at_once, _FEWEST_COUNTED, _MOST_COUNTED)
    return sorted(generator(0, "counted rows").permutation(len(explanations))[:count].tolist())


def recurring_concepts(overview: Overview, players: Sequence[list[str]]) -> pd.DataFrame:
    """The table of ``Explanations.to_frame``. Equal names in ``players`` are the same player."""
    occurrences: dict[tuple[str, _Key], list[_Occurrence]] = defaultdict(list)
    # The inputs with a given target that hold a name at least a given number of times.
    holders: dict[tuple[str, str, int], set[int]] = defaultdict(set)
    spelling: dict[_Key, tuple[str, ...]] = {}
    for position, concepts in _concepts_of(overview.explanations).items():
        each, names = overview.explanations[position], players[position]
        target = overview.targets[position]
        active = Counter(name for k, name in enumerate(names) if k not in each.inert)
        for name, count in active.items():
            for times in range(1, count + 1):
                holders[target, name, times].add(position)
        states = (
            [*map(each.view._state, range(len(names)))] if isinstance(each.view, TableView) else []
        )
        for key, effect in _salient(concepts, names, spelling).items():
            turned = overview.signs[position] * effect
            occurrences[target, key].append(_occurrence(each, states, spelling[key], turned))
    rows = []
    for (target, key), found in occurrences.items():
        needs = [holders[target, name, times] for name, times in Counter(key.players).items()]
        possible = set.intersection(*needs)
        name = f" {key.kind.upper()} ".join(spelling[key])
        direction = _direction(found, overview.sides(target))
        rows.append(
            (name, key.kind, len(key.players), target, len(found), len(possible), *direction)
        )
    frame = pd.DataFrame(rows, columns=_COLUMNS)
    order = np.lexsort((-frame["found"] * frame["strength"], frame["found"] == 1))
    return frame.iloc[order].reset_index(drop=True)


def _concepts_of(explanations: Sequence[Explanation]) -> dict[int, list[InteractiveConcept]]:
    """By position. A row whose concepts have not been fitted gives its dividends, as ANDs."""
    counted = {k: explanations[k] for k in counted_inputs(explanations)}
    trees = {k: each.game for k, each in counted.items() if isinstance(each.game, TreeGame)}
    of_trees = dict(zip(trees, salient_dividends([*trees.values()]), strict=True))
    found = {}
    for position, each in counted.items():
        if each.game is None:
            found[position] = expanded(each.concepts)
            continue
        dividends = of_trees[position] if position in trees else each.game.dividends()
        places = range(len(each.players)) if position in trees else each._active
        found[position] = [
            InteractiveConcept._of((places[k] for k in group if k >= 0), "and", value, each.players)
            for group, value in zip(dividends.groups.tolist(), dividends.values, strict=True)
        ]
    return found


def _salient(
    concepts: list[InteractiveConcept], names: list[str], spelling: dict[_Key, tuple[str, ...]]
) -> dict[_Key, float]:
    """A word that is a concept twice in one text counts once, with its mean effect."""
    concepts = [each for each in concepts if len(each.indices) <= LONGEST_NAME and each.effect]
    least = SALIENT_SHARE * max((abs(each.effect) for each in concepts), default=0)
    found: dict[_Key, list[float]] = defaultdict(list)
    for each in concepts:
        if abs(each.effect) >= least:
            players = tuple(names[k] for k in each.indices)
            if each.kind == "or":  # "bad OR bad (2)" is the word "bad", wherever it stands.
                players = tuple(dict.fromkeys(players))
            key = _Key(each.kind if len(players) > 1 else "and", tuple(sorted(players)))
            spelling.setdefault(key, players)
            found[key].append(each.effect)
    return {key: sum(effects) / len(effects) for key, effects in found.items()}


def _occurrence(
    explanation: Explanation, states: list[str], players: tuple[str, ...], effect: float
) -> _Occurrence:
    if not states:
        return _Occurrence(effect)
    places = [explanation.players.index(name) for name in players]
    return _Occurrence(effect, "; ".join([states[k] for k in places]), explanation, places)


def _direction(found: list[_Occurrence], sides: tuple[str, str]) -> _Direction:
    """``sides`` are what a negative and a positive effect speak for."""
    lower, higher = sides
    effects = np.array([each.effect for each in found])
    share_raising = float(np.mean(effects > 0))
    mostly_raises = share_raising > 0.5
    mixed = _Direction(
        consistency=max(share_raising, 1 - share_raising),
        effect=float(effects.mean()),
        strength=float(np.abs(effects).mean()),
        favours="mixed",
        when="",
        example="",
    )
    if mixed.consistency >= CONSISTENT and (mixed.effect > 0) == mostly_raises:
        agreeing = [each for each in found if (each.effect > 0) == mostly_raises]
        state, _ = Counter(each.state for each in agreeing).most_common(1)[0]
        return mixed._replace(
            favours=higher if mostly_raises else lower,
            when=state,
            example=_median(agreeing, state).values,
        )
    if not found[0].state:
        return mixed
    # In a table the sign follows the values, so show those that pull most in all.
    pulls: dict[str, float] = defaultdict(float)
    for each in found:
        pulls[each.state] += each.effect
    typical = _median(found, max(pulls, key=lambda state: abs(pulls[state])))
    side = higher if typical.effect > 0 else lower
    return mixed._replace(example=f"{typical.values}, which favours {side}")


def _median(found: list[_Occurrence], state: str) -> _Occurrence:
    """Among the rows in one state, that of median effect."""
    alike = sorted((each for each in found if each.state == state), key=lambda each: each.effect)
    return alike[len(alike) // 2]
