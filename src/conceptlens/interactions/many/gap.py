"""The gap between two groups' mean scores, split among the players."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.text import listed, unique_names
from conceptlens.interactions.many.overview import Overview, signed

_BASELINE = "the baseline"
_NAMED_SHARES = 3


def lined_up(groups: Any, names: Sequence[str], failed: Sequence[int] = ()) -> tuple[str, ...]:
    """The group of each explained input. ``failed`` are the positions of the others."""
    if np.ndim(values := np.asarray(groups, dtype=object)) != 1:
        raise ConceptLensError(
            'Give one group for each input, in a Series, an array or a list, as in table["sex"].'
        )
    given, by_position = len(names) + len(failed), None
    if len(values) in (given, len(names)):
        by_position = np.delete(values, list(failed)) if len(values) == given else values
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
    if (gaps := pd.isna(found)).any():
        raise ConceptLensError(
            f"“{names[int(gaps.argmax())]}” has no group. Fill it in, or leave that input out."
        )
    return two_groups(found)


def two_groups(groups: Any) -> tuple[str, ...]:
    """The groups as text, if there are just two."""
    found = tuple(map(str, groups))
    if len(kinds := [*dict.fromkeys(found)]) != 2:
        remedy = f"Compare one with the rest: groups == {kinds[0]!r}, or --gap NAME={kinds[0]}."
        raise ConceptLensError(
            f"A gap needs two groups, and the inputs have {len(kinds):,}: "
            f"{listed([f'“{kind}”' for kind in kinds])}. "
            + (remedy if len(kinds) > 2 else "Explain inputs of both.")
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
        self._subject, (scores, masked) = overview.subject, overview.ends.T
        self._groups = np.array(groups, dtype=object)
        means = pd.Series(scores).groupby(self._groups).mean().sort_values(kind="stable")
        self.lower, self.higher = means.index
        self.size = float(means.iloc[1] - means.iloc[0])
        whole = pd.DataFrame({"input": range(len(scores)), "player": "", "effect": scores})
        self._error = float(self._shares(whole)["standard_error"].item())
        effects = overview.effects
        if np.ptp(masked) > 1e-6 * np.abs(overview.ends).max():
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
        return (
            f"By “{column}”, {self._subject} is on average {signed(self.size)[1:]} higher for "
            f"“{self.higher}” than for “{self.lower}”{doubt}."
        ) + f" The largest shares of that gap go to {listed(shares)}." * bool(shares)

    def _shares(self, effects: pd.DataFrame) -> pd.DataFrame:
        """The difference of each player's means, with Welch's error. An absent word counts as 0."""
        share = variance = pd.Series(0.0, pd.Index(effects["player"].unique(), name="player"))
        for group, sign in ((self.higher, 1), (self.lower, -1)):
            members = self._groups == group
            rows, count = effects[members[effects["input"]]], int(members.sum())
            mean, square = (
                (values.groupby(rows["player"]).sum() / count).reindex(share.index, fill_value=0)
                for values in (rows["effect"], rows["effect"] ** 2)
            )
            share = share + sign * mean
            variance = variance + (square - mean**2).clip(lower=0) / (count - 1 or np.nan)
        return pd.DataFrame({"share": share, "standard_error": np.sqrt(variance)})


def _by_label(groups: pd.Series, names: Sequence[str]) -> np.ndarray | None:
    """Where the inputs are rows that the Series' index names, each just once."""
    labels = pd.Index([f"row {label}" for label in groups.index])
    places = labels.get_indexer(names) if labels.is_unique else np.array([-1])
    return None if (places < 0).any() else np.asarray(groups, dtype=object)[places]


def _is_in_doubt(groups: pd.Series, by_label: np.ndarray, by_position: np.ndarray) -> bool:
    """The index 0, 1, 2... may be the table's, or one that pandas made up for a list."""
    is_counted = groups.index.equals(pd.RangeIndex(len(groups)))
    return is_counted and not pd.Series(by_label).equals(pd.Series(by_position))
