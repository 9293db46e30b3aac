"""The result of ``explain_many``."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy.typing as npt
import pandas as pd

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import Note
from conceptlens.core.result import Result, table_lines
from conceptlens.core.text import by_cause, printable
from conceptlens.interactions.many.gap import Gap, lined_up
from conceptlens.interactions.many.overview import MISALIGNED, Overview, common_names
from conceptlens.interactions.many.recurrence import counted_inputs, recurring_concepts
from conceptlens.interactions.single.explanation import Explanation
from conceptlens.interactions.single.wording import GOOD_FIDELITY

# The summary names as many players as one sentence holds,
_NAMED_PLAYERS = 3
# and as many causes of failure.
_NAMED_CAUSES = 3
# The printed tables together fit one screen. The report and the frames have the rest.
_SHOWN_PLAYERS = 15
_SHOWN_INTERACTIONS = 5
# A judgement: if more of the fits than this are poor, the summary says so before its findings.
_POOR_SHARE = 0.1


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

        Rows whose concepts are fitted only when asked for give their dividends instead. A tree
        model's are counted in at most 1,000 rows.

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
            f"{len(self) + len(self.failed):,} inputs given. {'. '.join(causes[:_NAMED_CAUSES])}."
        )

    def _lined_up(self, groups: npt.ArrayLike) -> tuple[str, ...]:
        return lined_up(groups, self.names, [position for position, _, _ in self.failed])

    def _finding(self) -> str:
        poor = self._poor_fits
        fit = self._how_made()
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

    def _how_made(self) -> str:
        if self._fidelities:
            return f"The lowest fidelity is {min(self._fidelities):.3f} (R²)."
        if self[0].method == "sampled":
            return "The effects are estimated from sampled masks."
        counted = len(counted_inputs(self.explanations))
        sample = f" Interactions were counted in {counted:,} random rows." * (counted < len(self))
        return f"The effects are exact.{sample}"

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
        unshown = len(self._overview.importance) - _SHOWN_PLAYERS if self._is_aligned else 0
        if unshown > 0:
            more.append(f"There are {unshown:,} less important players.")
        gap = self._gap
        if gap:
            shares = gap.frame.drop(columns=["higher", "lower"]).head(_SHOWN_PLAYERS)
            more.append(printable(f"Shares of the gap, “{gap.higher}” minus “{gap.lower}”:"))
            more += table_lines(shares, width=width)
        strongest = self._interactions.head(_SHOWN_INTERACTIONS)
        if len(strongest):
            columns = ["concept", "target", "found", "possible", "strength", "favours", "example"]
            if self._overview.subject is not None:  # The summary names the one target.
                columns.remove("target")
            if not any(strongest["example"]):
                columns.remove("example")
            more += ["The strongest interactions:", *table_lines(strongest[columns], width=width)]
        return [*super()._table_lines(width=width), *more]

    @property
    def _count(self) -> str:
        return "1 input" if len(self) == 1 else f"{len(self):,} inputs"

    @property
    def _fidelities(self) -> list[float]:
        """Of the inputs whose concepts the overview rests on."""
        return [each.fidelity for each in self if each.game is None]

    @property
    def _poor_fits(self) -> int:
        return sum(not each >= GOOD_FIDELITY for each in self._fidelities)

    @property
    def _warns(self) -> bool:
        """Shapley values do not rest on the fit, so a few poor ones do not spoil the overview."""
        return self._poor_fits > _POOR_SHARE * len(self)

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
        players = [common_names(each) for each in self]
        if not self._is_aligned:  # One number names different parts, which must not be pooled.
            players = [
                [f"{player} of {name}" for player in some]
                for some, name in zip(players, self.names, strict=True)
            ]
        return recurring_concepts(self._overview, players)
