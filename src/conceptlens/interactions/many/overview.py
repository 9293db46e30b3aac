"""The overview of many explanations: each player's Shapley values across the inputs."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from conceptlens.inputs.views import TableView, TextView
from conceptlens.interactions.single.explanation import Explanation

# A convention: an effect has a direction if three times as many inputs agree as disagree.
CONSISTENT = 0.75
# Stored results are recognised by this note, so its text must not change.
MISALIGNED = (
    "Regions and clusters are found anew in each input, so one number names different parts, "
    "and its recurrence means nothing. Use players= Patches or Regions."
)

# A column has a trend if one threshold on its values explains most of the variance of its effects.
_TREND = 0.5
# A column with more values than this, and than half its rows, names the rows and has no categories
# to compare. A judgement.
_FEW_VALUES = 5
# An importance this small beside the largest is the rounding of Shapley values in double precision.
_NEGLIGIBLE = 1e-9
# From here on, three significant digits would be written with an exponent.
_LEAST_WHOLE_NUMBER = 999.5

# Which way a player acts, and the sizes of effect that bear it out.
_Reading = tuple[str, str]


class Overview:
    """Explanations on one scale. With two classes, all are turned towards the second.

    Attributes:
        signs: −1 for each input that was turned, and otherwise 1.
        targets: for each input, what its effects are on after that.
        subject: what they are all on, or None if the targets differ.
    """

    def __init__(self, explanations: Sequence[Explanation], opposites: Sequence[str] | None):
        self.explanations = explanations
        self._opposites = opposites
        pooled = opposites if len({each.target for each in explanations}) > 1 else None
        self.signs = np.array([-1 if pooled and each.target == 0 else 1 for each in explanations])
        self.targets = [pooled[1] if pooled else target_of(each) for each in explanations]
        unturned = explanations[int(self.signs.argmax())]
        self.subject = unturned.subject if len(set(self.targets)) == 1 else None

    def sides(self, target: str) -> tuple[str, str]:
        """What a negative and a positive effect on ``target`` speak for."""
        first = self.explanations[0]
        if first.target is None or first.score == "output":
            return f"lower {target}", f"higher {target}"
        if self._opposites:
            one, other = self._opposites
            return (other if target == one else one), target
        return f"anything but {target}", target

    @cached_property
    def ends(self) -> np.ndarray:
        """``(inputs, 2)``: the scores of the full and the fully masked inputs."""
        ends = np.array([(each.prediction, each.intercept) for each in self.explanations])
        turned = 1 - ends if self.explanations[0].score == "probability" else -ends
        return np.where(self.signs[:, None] < 0, turned, ends)

    @cached_property
    def effects(self) -> pd.DataFrame:
        """A row for each ``input`` and ``player``: its Shapley value, ``effect``, and for tables
        its ``value`` and ``baseline`` as text and its ``number``. A word's repeats are summed."""
        rows = []
        for position, each in enumerate(self.explanations):
            view = each.view
            effects = self.signs[position] * each.shapley()
            for k, name in enumerate(common_names(each)):
                cell = ("", "", np.nan)
                if isinstance(view, TableView):
                    baseline = "" if view.is_averaged else view.baselines[k]
                    cell = view.values[k], baseline, view._number(k)
                rows.append((position, name, effects[k], *cell))
        cells = dict.fromkeys(["value", "baseline", "number"], "first")
        frame = pd.DataFrame(rows, columns=["input", "player", "effect", *cells])
        grouped = frame.groupby(["input", "player"], sort=False, as_index=False)
        return grouped.agg({"effect": "sum", **cells})

    @cached_property
    def importance(self) -> pd.Series:
        """Each player's mean absolute Shapley value, largest first. It is 0 where it is absent."""
        totals = self.effects["effect"].abs().groupby(self.effects["player"], sort=False).sum()
        totals[totals <= _NEGLIGIBLE * totals.max()] = 0
        return totals.sort_values(ascending=False, kind="stable") / len(self.explanations)

    def of(self, player: str) -> pd.DataFrame:
        """One player's rows of ``effects``."""
        return self.effects[self.effects["player"] == player]

    def reading(self, player: str, *, with_sizes: bool = True) -> str:
        """Which way a player acts, as a clause. Values come with any fixed baseline."""
        reading, sizes = self._direction(player)
        baselines = self.of(player)["baseline"].unique()
        baseline = baselines[0] if len(baselines) == 1 else "differs by row"
        if baseline:
            reading += f" (baseline {baseline})"
        if with_sizes and sizes:
            reading += f": {sizes}"
        return reading

    def _direction(self, player: str) -> _Reading:
        rows = self.of(player)
        if not self.importance[player]:
            return "it has no effect on these inputs", ""
        if self.subject is None:
            return _by_sign(rows["effect"], ("another target", "the input's own target"))
        lower, higher = (f"“{side}”" for side in self.sides(self.targets[0]))
        values = rows["value"].unique()
        if len(values) == 1:
            subject = f"the value “{values[0]}”" if values[0] else "it"
            return _by_sign(rows["effect"], (lower, higher), subject)
        if (rows["number"].notna() | (rows["value"] == "missing")).all():
            return _by_threshold(rows, (lower, higher))
        return _by_category(rows, (lower, higher))


def target_of(explanation: Explanation) -> str:
    """A short name for what an explanation is about."""
    if explanation.target is None:
        return "score"
    word = "output" if explanation.score == "output" else "class"
    name = explanation.target_name or f"{word} {explanation.target}"
    return name if explanation.against is None else f"{name} against {explanation.against}"


def common_names(explanation: Explanation) -> list[str]:
    """The players' names without what only tells them apart within one text."""
    view = explanation.view
    players = explanation.players
    if isinstance(view, TextView):
        return [view.text[start:end].casefold() for start, end in view.spans]
    bare = [re.sub(r" \(\d+\)$", "", name) if view is None else name for name in players]
    return [short if short in players else name for short, name in zip(bare, players, strict=True)]


def signed(value: float) -> str:
    """An effect in a sentence."""
    return f"{value:+,.0f}" if abs(value) >= _LEAST_WHOLE_NUMBER else f"{value:+z.3g}"


def _by_sign(effects: pd.Series, sides: tuple[str, str], subject: str = "it") -> _Reading:
    raises = bool(effects.mean() > 0)
    agreeing = int((effects > 0 if raises else effects < 0).sum())
    if agreeing < CONSISTENT * np.count_nonzero(effects):
        return f"{subject} goes either way", _span(effects)
    return (
        f"{subject} favours {sides[raises]} in {agreeing:,} of {len(effects):,}",
        f"{signed(effects.mean())} on average",
    )


def _by_threshold(rows: pd.DataFrame, sides: tuple[str, str]) -> _Reading:
    """The split that best separates the effects, as one node of a regression tree would find it.

    A correlation would miss a column that is mostly zero, and acts only through its largest values.
    """
    known = rows.dropna(subset="number").sort_values("number")
    effects = known["effect"].to_numpy()
    below = np.arange(1, len(known))
    above = len(known) - below
    sums = np.cumsum(effects - effects.mean())[:-1]
    explained = sums**2 * len(known) / (below * above)
    explained[~(np.diff(known["number"]) > 0)] = 0  # No threshold parts equal values.
    if explained.max(initial=0) <= _TREND * len(rows) * rows["effect"].var(ddof=0):
        return "there is no one direction", _span(rows["effect"])
    cut = int(explained.argmax()) + 1
    low = effects[:cut].mean()
    high = effects[cut:].mean()
    return (
        f"high values favour {sides[bool(high > low)]}",
        f"on average {signed(high)} from {known['value'].iloc[cut]} up, {signed(low)} below",
    )


def _by_category(rows: pd.DataFrame, sides: tuple[str, str]) -> _Reading:
    """The two categories that pull most, so that a rare one does not speak for the column."""
    groups = rows.groupby("value")["effect"]
    means = groups.mean()
    pulls = (means - rows["effect"].mean()) * groups.size()
    if len(means) > max(len(rows) / 2, _FEW_VALUES) or pulls.max() <= 0:
        return "no value stands out", _span(rows["effect"])
    top = pulls.idxmax()
    bottom = pulls.idxmin()
    sizes = f"on average {signed(means[top])} and {signed(means[bottom])}"
    if means[top] > 0 > means[bottom]:
        return f"“{top}” favours {sides[1]} and “{bottom}” favours {sides[0]}", sizes
    if abs(means[bottom]) > abs(means[top]):
        sizes = f"on average {signed(means[bottom])} and {signed(means[top])}"
        return f"“{bottom}” favours {sides[0]} more than “{top}” does", sizes
    return f"“{top}” favours {sides[1]} more than “{bottom}” does", sizes


def _span(effects: pd.Series) -> str:
    return f"effects run from {signed(effects.min())} to {signed(effects.max())}"
