"""The gap between two groups' mean scores, split among the players."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.text import listed, unique_names
from conceptlens.interactions.many.overview import Overview, signed

_BASELINE = "the baseline"
# As many as one sentence holds; the table has the rest.
_NAMED_SHARES = 3
# Fully masked scores that differ by less than this share of the largest score differ only by the
# rounding of single precision, whose epsilon is about a tenth of it.
_ROUNDING = 1e-6


def lined_up(groups: Any, names: Sequence[str], failed: Sequence[int] = ()) -> tuple[str, ...]:
    """The group of each explained input. ``failed`` are the positions of the others."""
    values = np.asarray(groups, dtype=object)
    if values.ndim != 1:
        raise ConceptLensError(
            'Give one group for each input, in a Series, an array or a list, as in table["sex"].'
        )
    given = len(names) + len(failed)
    by_position = None
    if len(values) == given:
        by_position = np.delete(values, list(failed))
    elif len(values) == len(names):
        by_position = values
    found = _by_label(groups, names) if isinstance(groups, pd.Series) else None
    if found is None:
        found = by_position
    elif by_position is not None and _is_in_doubt(groups, found, by_position):
        raise ConceptLensError(
            "The rows were explained in a different order from the index of groups, so it is "
            "unclear whether to match them by label or by position. Give groups.loc[rows.index], "
            "or a list."
        )
    if found is None:
        raise ConceptLensError(
            f"There are {len(values):,} groups for {given:,} inputs. Give one for each, in their "
            "order, or a Series with the table's index."
        )
    is_missing = pd.isna(found)
    if is_missing.any():
        name = names[int(is_missing.argmax())]
        raise ConceptLensError(f"“{name}” has no group. Fill it in, or leave that input out.")
    return _two_groups(found)


def _two_groups(groups: Any) -> tuple[str, ...]:
    """The groups as text, if there are just two."""
    found = tuple(map(str, groups))
    kinds = list(dict.fromkeys(found))
    if len(kinds) != 2:
        remedy = "Explain inputs of both."
        if len(kinds) > 2:
            first = kinds[0]
            remedy = f"Compare one with the rest: groups == {first!r}, or --gap NAME={first}."
        names = listed([f"“{kind}”" for kind in kinds])
        raise ConceptLensError(
            f"A gap needs two groups, and the inputs have {len(kinds):,}: {names}. {remedy}"
        )
    return found


class Gap:
    """A score is the masked score plus its Shapley values, and so is a difference of mean scores.

    Attributes:
        lower, higher: the two groups, by their mean score.
        size: the higher mean less the lower.
        frame: see ``Explanations.gap``.
    """

    def __init__(self, overview: Overview, groups: Sequence[str]) -> None:
        if overview.subject is None:
            raise ConceptLensError(
                "The inputs were explained for different targets, so their scores cannot be "
                "compared. Explain them again with one target= (--target)."
            )
        self._subject = overview.subject
        scores, masked = overview.ends.T
        self._groups = np.array(groups, dtype=object)
        means = pd.Series(scores).groupby(self._groups).mean().sort_values(kind="stable")
        self.lower, self.higher = means.index
        self.size = float(means.iloc[1] - means.iloc[0])
        whole = pd.DataFrame({"input": range(len(scores)), "player": "", "effect": scores})
        self._error = float(self._shares(whole)["standard_error"].item())
        effects = overview.effects
        if np.ptp(masked) > _ROUNDING * np.abs(overview.ends).max():
            # Texts of different lengths, or rows under Tau, differ even when fully masked.
            name = unique_names([*overview.importance.index, _BASELINE])[-1]
            effects = pd.concat([effects, whole.assign(player=name, effect=masked)])
        frame = self._shares(effects).sort_values("share", key=abs, ascending=False, kind="stable")
        frame.insert(1, "fraction", frame["share"] / (self.size or np.nan))
        self.frame = frame.reset_index().assign(higher=self.higher, lower=self.lower)

    def summary(self, column: str) -> str:
        """The gap and its largest shares, in two sentences."""
        leading = self.frame[self.frame["share"] != 0].head(_NAMED_SHARES)
        shares = [f"“{row.player}” ({signed(row.share)})" for row in leading.itertuples()]
        doubt = f" (standard error {self._error:.2g})" if np.isfinite(self._error) else ""
        size = signed(self.size).removeprefix("+")
        finding = (
            f"By “{column}”, {self._subject} is on average {size} higher for "
            f"“{self.higher}” than for “{self.lower}”{doubt}."
        )
        if shares:
            finding += f" The largest shares of that gap go to {listed(shares)}."
        return finding

    def _shares(self, effects: pd.DataFrame) -> pd.DataFrame:
        """The difference of each player's means, with Welch's error. An absent word counts as 0."""
        higher, higher_variance = _mean_effects(effects, self._groups == self.higher)
        lower, lower_variance = _mean_effects(effects, self._groups == self.lower)
        error = np.sqrt(higher_variance + lower_variance)
        return pd.DataFrame({"share": higher - lower, "standard_error": error})


def _mean_effects(effects: pd.DataFrame, members: np.ndarray) -> tuple[pd.Series, pd.Series]:
    """Each player's mean effect over the inputs that are ``members``, and that mean's variance."""
    players = pd.Index(effects["player"].unique(), name="player")
    rows = effects[members[effects["input"]]]
    count = int(members.sum())

    def mean_of(values: pd.Series) -> pd.Series:
        return values.groupby(rows["player"]).sum().reindex(players, fill_value=0) / count

    mean = mean_of(rows["effect"])
    spread = (mean_of(rows["effect"] ** 2) - mean**2).clip(lower=0)
    return mean, spread / (count - 1 if count > 1 else np.nan)


def _by_label(groups: pd.Series, names: Sequence[str]) -> np.ndarray | None:
    """Where the inputs are rows that the Series' index names, each just once."""
    labels = pd.Index([f"row {label}" for label in groups.index])
    places = labels.get_indexer(names) if labels.is_unique else np.array([-1])
    return None if (places < 0).any() else np.asarray(groups, dtype=object)[places]


def _is_in_doubt(groups: pd.Series, by_label: np.ndarray, by_position: np.ndarray) -> bool:
    """The index 0, 1, 2... may be the table's, or one that pandas made up for a list."""
    is_counted = groups.index.equals(pd.RangeIndex(len(groups)))
    return is_counted and not pd.Series(by_label).equals(pd.Series(by_position))
