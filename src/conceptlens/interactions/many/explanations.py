"""Many explanations, and the concepts that recur among them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import Note
from conceptlens.core.result import Result, table_lines
from conceptlens.core.text import by_cause, printable
from conceptlens.games.attribution.dividends import SALIENT_SHARE
from conceptlens.games.terms import LONGEST_NAME, expanded
from conceptlens.inputs.views import TableView
from conceptlens.interactions.many.gap import Gap, lined_up
from conceptlens.interactions.many.overview import CONSISTENT, MISALIGNED, Overview, common_names
from conceptlens.interactions.single.explanation import Explanation
from conceptlens.interactions.single.wording import GOOD_FIDELITY

_NAMED_PLAYERS, _SHOWN_PLAYERS, _SHOWN_INTERACTIONS = 3, 15, 5
_POOR_SHARE = 0.1
_COLUMNS = ["concept", "kind", "order", "target", "found", "possible"]
_COLUMNS += ["consistency", "effect", "strength", "favours", "when", "example"]

# A concept's kind and its players in sorted order.
_Key = tuple[str, tuple[str, ...]]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Explanations(Result):
    """One explanation for each input; index it or loop over it like a list.

    Attributes:
        names: a unique name for each input.
        opposites: the names of the two classes, if an effect on one is minus that on the other.
        failed: for each input that has no explanation, its position among those given, its name
            and the cause. Such an input is in no other field.
        groups: each input's group, if ``explain_many`` was given them. The summary and the report
            then show the ``gap`` between the groups.
        grouped_by: the name of the column that the groups came from.
    """

    explanations: tuple[Explanation, ...]
    names: tuple[str, ...]
    opposites: tuple[str, ...] | None = None
    notes: tuple[Note, ...] = ()
    failed: tuple[tuple[int, str, str], ...] = ()
    groups: tuple[str, ...] = ()
    grouped_by: str = "group"

    def __len__(self) -> int:
        return len(self.explanations)

    def __getitem__(self, position: int) -> Explanation:
        return self.explanations[position]

    def __iter__(self) -> Iterator[Explanation]:
        return iter(self.explanations)

    @property
    def versions(self) -> dict[str, str]:
        """The versions of the libraries that produced the result."""
        return self[0].versions

    def to_frame(self) -> pd.DataFrame:
        """One row per concept and target. Recurring concepts come first, by their total strength.

        - ``found``: the number of inputs in which it has at least 5% of the strongest effect.
        - ``possible``: the number of inputs that have that target and all its players.
        - ``effect`` and ``strength``: its mean effect and mean absolute effect where it was found.
        - ``consistency``: the share of those inputs in which it has its more common sign.
        - ``favours``: the outcome that this sign favours. It is ``mixed`` if ``consistency`` is
          below 75%, or if the mean effect has the other sign.
        - ``when``: for tables, the values that most often have that sign: a category, or ``high``
          or ``low`` compared with the baseline.
        - ``example``: such values from the row of median effect, each with its baseline. If the
          sign is mixed, the values with the largest total effect, and what they favour.
        """
        return self._frame.copy()

    def gap(self, groups: npt.ArrayLike) -> pd.DataFrame:
        """Split the gap between two groups' mean scores among the players, largest share first.

        A ``player``'s ``share`` is its mean Shapley value in the ``higher`` group minus that in
        the ``lower``, so the shares sum to the gap. ``fraction`` is the share divided by the gap,
        and ``standard_error`` is the share's standard error over the inputs.

        Args:
            groups: one of two values for each input, such as a column that the model never sees.
                A Series whose index names the explained rows is matched by label, and may have
                other rows too.
        """
        if not self._is_aligned:
            raise ConceptLensError(MISALIGNED)
        return Gap(self._overview, self._lined_up(groups)).frame

    def summary(self) -> str:
        if not self.failed:
            return self._finding()
        causes = by_cause(
            (name, cause.split(". ")[0].rstrip(".")) for _, name, cause in self.failed
        )
        return (
            f"{self._finding()} This leaves out {len(self.failed):,} of the "
            f"{len(self) + len(self.failed):,} inputs given. {'. '.join(causes[:3])}."
        )

    def _lined_up(self, groups: npt.ArrayLike) -> tuple[str, ...]:
        return lined_up(groups, self.names, [position for position, _, _ in self.failed])

    def _finding(self) -> str:
        poor = sum(not each.fidelity >= GOOD_FIDELITY for each in self)
        fit = f"The lowest fidelity is {min(each.fidelity for each in self):.3f} (R²)."
        if poor:
            fit = (
                f"The concepts are a poor fit for {poor:,} of {self._count}. Their fidelity is "
                f"below {GOOD_FIDELITY} (R²): try more concepts, a larger budget or fewer players."
            )
        findings = ["The inputs' players do not match, so they cannot be summarised together."]
        if self._is_aligned:
            gap = [self._gap.summary(self.grouped_by)] if self._gap else []
            most, *readings = self._most_important()
            findings = [most, *gap, *readings, self._strongest_interaction()]
        return " ".join([fit, *findings] if self._warns else [*findings, fit])

    def _most_important(self) -> list[str]:
        overview = self._overview
        players = overview.importance.index[overview.importance > 0][:_NAMED_PLAYERS]
        subject = overview.subject or "the score of each input's own target"
        if players.empty:
            return [f"Over {self._count}, no player changes {subject}."]
        *others, last = (f"“{name}”" for name in players)
        names = f"{', '.join(others)} and {last}" if others else last
        readings = [
            f"For “{name}”, {overview.reading(name, with_sizes=False)}." for name in players
        ]
        if overview.subject is None:
            readings = ["The targets differ: give target= to see what favours one of them."]
        return [f"Over {self._count}, {subject} depends most on {names}.", *readings]

    def _strongest_interaction(self) -> str:
        recurring = self._interactions[self._interactions["found"] > 1]
        if recurring.empty:
            return "No interaction recurs."
        first = recurring.iloc[0]
        at = f" at values such as {first.example}" if first.example else ""
        sign = "its sign varies" if first.favours == "mixed" else f"favours “{first.favours}”{at}"
        return (
            f"The strongest interaction, “{first.concept}”, is in {first.found:,} of the "
            f"{first.possible:,} inputs that could have it, and {sign}."
        )

    def _shown_frame(self) -> pd.DataFrame:
        """The leading players by importance."""
        leading = self._overview.importance.head(_SHOWN_PLAYERS if self._is_aligned else 0)
        frame = leading.rename("importance").reset_index()
        return frame.assign(reading=[*map(self._overview.reading, leading.index)])

    def _table_lines(self, *, width: int | None) -> list[str]:
        more = []
        if self._is_aligned and (rest := len(self._overview.importance) - _SHOWN_PLAYERS) > 0:
            more.append(f"There are {rest:,} less important players.")
        if gap := self._gap:
            shares = gap.frame.drop(columns=["higher", "lower"]).head(_SHOWN_PLAYERS)
            more.append(printable(f"Shares of the gap, “{gap.higher}” minus “{gap.lower}”:"))
            more += table_lines(shares, width=width)
        if len(strongest := self._interactions.head(_SHOWN_INTERACTIONS)):
            columns = ["concept", *["target"] * (self._overview.subject is None), "found"]
            columns += ["possible", "strength", "favours", *["example"] * any(strongest["example"])]
            more += ["The strongest interactions:", *table_lines(strongest[columns], width=width)]
        return [*super()._table_lines(width=width), *more]

    @property
    def _count(self) -> str:
        return f"{len(self):,} input{'s' * (len(self) > 1)}"

    @property
    def _warns(self) -> bool:
        """Shapley values do not rest on the fit, so a few poor ones do not spoil the overview."""
        return sum(not each.fidelity >= GOOD_FIDELITY for each in self) > _POOR_SHARE * len(self)

    @property
    def _is_aligned(self) -> bool:
        return MISALIGNED not in self.notes

    @property
    def _interactions(self) -> pd.DataFrame:
        return self._frame[self._frame["order"] > 1]

    @cached_property
    def _overview(self) -> Overview:
        return Overview(self.explanations, self.opposites)

    @cached_property
    def _gap(self) -> Gap | None:
        return Gap(self._overview, self.groups) if self.groups else None

    @cached_property
    def _frame(self) -> pd.DataFrame:
        effects: dict[tuple[str, _Key], list[float]] = defaultdict(list)
        cells: dict[tuple[str, _Key], list[tuple[str, str]]] = defaultdict(list)
        # The inputs with a given target that hold a name at least a given number of times.
        holders: dict[tuple[str, str, int], set[int]] = defaultdict(set)
        spelling: dict[_Key, tuple[str, ...]] = {}
        for position, each in enumerate(self):
            target, sign = self._overview.targets[position], self._overview.signs[position]
            names = common_names(each)
            if not self._is_aligned:  # One number names different parts, which must not be pooled.
                names = [f"{name} of {self.names[position]}" for name in names]
            active = Counter(name for k, name in enumerate(names) if k not in each.inert)
            for name, count in active.items():
                for times in range(1, count + 1):
                    holders[target, name, times].add(position)
            for key, effect in _salient(each, names, spelling).items():
                effects[target, key].append(sign * effect)
                cells[target, key].append(_cells(each, spelling[key]))
        rows = []
        for (target, key), values in effects.items():
            needs = [holders[target, name, times] for name, times in Counter(key[1]).items()]
            name = f" {key[0].upper()} ".join(spelling[key])
            counts = len(values), len(set.intersection(*needs))
            signs = self._signs(values, cells[target, key], target)
            rows.append((name, key[0], len(key[1]), target, *counts, *signs))
        frame = pd.DataFrame(rows, columns=_COLUMNS)
        order = np.lexsort((-frame["found"] * frame["strength"], frame["found"] == 1))
        return frame.iloc[order].reset_index(drop=True)

    def _signs(
        self, values: list[float], cells: list[tuple[str, str]], target: str
    ) -> tuple[Any, ...]:
        raising = float(np.mean(np.greater(values, 0)))
        consistency = max(raising, 1 - raising)
        effect, raises = float(np.mean(values)), raising > 0.5
        sides, cases = self._overview.sides(target), list(zip(values, cells, strict=True))
        favours, when, example = "mixed", "", ""
        if consistency >= CONSISTENT and (effect > 0) == raises:
            agreeing = [*compress(cases, np.greater(values, 0) == raises)]
            when = Counter(state for _, (state, _) in agreeing).most_common(1)[0][0]
            favours, example = sides[raises], _median_case(agreeing, when)[1]
        elif cells[0][0]:
            # In a table the sign follows the values, so show those that pull most in all.
            pulls: dict[str, float] = defaultdict(float)
            for value, (state, _) in cases:
                pulls[state] += value
            value, worded = _median_case(cases, max(pulls, key=lambda state: abs(pulls[state])))
            example = f"{worded}, which favours {sides[int(value > 0)]}"
        return consistency, effect, float(np.mean(np.abs(values))), favours, when, example


def _median_case(cases: list[tuple[float, tuple[str, str]]], state: str) -> tuple[float, str]:
    """Among the rows in one state, the median effect and that row's values."""
    alike = sorted((effect, worded) for effect, (each, worded) in cases if each == state)
    return alike[len(alike) // 2]


def _cells(explanation: Explanation, players: tuple[str, ...]) -> tuple[str, str]:
    """A row's values for some columns: as ``high`` or ``low``, and beside their baselines."""
    if not isinstance(view := explanation.view, TableView):
        return "", ""
    places = [*map(explanation.players.index, players)]
    return "; ".join(map(view._state, places)), "; ".join(map(view.worded, places, players))


def _salient(
    explanation: Explanation, names: list[str], spelling: dict[_Key, tuple[str, ...]]
) -> dict[_Key, float]:
    """A word that is a concept twice in one text counts once, with its mean effect."""
    concepts = [
        each for each in expanded(explanation.concepts) if len(each.indices) <= LONGEST_NAME
    ]
    least = SALIENT_SHARE * max((abs(each.effect) for each in concepts), default=0)
    found: dict[_Key, list[float]] = defaultdict(list)
    for each in concepts:
        if abs(each.effect) >= least:
            players = tuple(names[k] for k in each.indices)
            if each.kind == "or":  # "bad OR bad (2)" is the word "bad", wherever it stands.
                players = tuple(dict.fromkeys(players))
            key = each.kind if len(players) > 1 else "and", tuple(sorted(players))
            spelling.setdefault(key, players)
            found[key].append(each.effect)
    return {key: float(np.mean(effects)) for key, effects in found.items()}
