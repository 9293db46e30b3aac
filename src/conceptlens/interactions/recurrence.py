"""Many explanations, and the concepts that recur among them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from conceptlens.core.result import Result
from conceptlens.core.text import by_cause
from conceptlens.games.dividends import SALIENT_SHARE
from conceptlens.games.terms import LONGEST_NAME, expanded
from conceptlens.inputs.views import TableView, TextView
from conceptlens.interactions.explanation import GOOD_FIDELITY, Explanation

CONSISTENT = 0.75

_COLUMNS = ["concept", "kind", "order", "target", "found", "possible"]
_COLUMNS += ["consistency", "effect", "strength", "favours", "when"]

# A concept's kind and its players in sorted order.
_Key = tuple[str, tuple[str, ...]]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Explanations(Result):
    """One explanation for each input; index it or loop over it like a list.

    Attributes:
        names: a unique name for each input.
        opposites: the two classes, if an effect on one is minus the effect on the other.
        failed: for each input that has no explanation, its position among those given, its name
            and the cause. Such an input is in no other field.
    """

    explanations: tuple[Explanation, ...]
    names: tuple[str, ...]
    opposites: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    failed: tuple[tuple[int, str, str], ...] = ()

    def __len__(self) -> int:
        return len(self.explanations)

    def __getitem__(self, position: int) -> Explanation:
        return self.explanations[position]

    def __iter__(self) -> Iterator[Explanation]:
        return iter(self.explanations)

    @property
    def versions(self) -> dict[str, str]:
        """Of the libraries that produced the result."""
        return self[0].versions

    def to_frame(self) -> pd.DataFrame:
        """One row for each concept and target, those that recur first, by their total strength.

        A concept is ``found`` in an input when it has at least 5% of the strongest effect there,
        and ``possible`` when the input has that target and all its players. ``effect`` is the mean
        where it was found, ``strength`` the mean size, ``consistency`` the share with the commoner
        sign, and ``favours`` what that sign speaks for, or ``mixed`` below 75% or if the
        mean disagrees. For tables, ``when`` gives the values that most often have that sign: a
        category, or ``high`` or ``low`` beside the baseline.
        """
        return self._frame.copy()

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

    def _finding(self) -> str:
        frame, inputs = self._frame, f"{len(self):,} input{'s' * (len(self) > 1)}"
        recurring = frame[frame["found"] > 1]
        if recurring.empty:
            finding = f"No concept recurs among {inputs}."
        else:
            first = recurring.iloc[0]
            sign = "its sign varies" if first.favours == "mixed" else f"favours “{first.favours}”"
            sign += f", most often with the value “{first.when}”" if first.when else ""
            finding = (
                f"The leading concept, “{first.concept}”, is in {first.found:,} of the "
                f"{first.possible:,} inputs that could have it, and {sign}. Among {inputs}, "
                f"{len(recurring):,} of {len(frame):,} concepts recur."
            )
        if poor := sum(not each.fidelity >= GOOD_FIDELITY for each in self):
            return (
                f"The explanation is poor for {poor:,} of {inputs}. Their fidelity is below "
                f"{GOOD_FIDELITY} (R²): try more concepts, a larger budget or fewer players. "
                + finding
            )
        return f"{finding} The lowest fidelity is {min(each.fidelity for each in self):.3f} (R²)."

    def _shown_frame(self) -> pd.DataFrame:
        unused = [] if self._frame["when"].any() else ["when"]
        return self._frame.drop(columns=["kind", "order", "strength", *unused])

    @cached_property
    def _frame(self) -> pd.DataFrame:
        effects: dict[tuple[str, _Key], list[float]] = defaultdict(list)
        states: dict[tuple[str, _Key], list[str]] = defaultdict(list)
        # The inputs with a given target that hold a name at least a given number of times.
        holders: dict[tuple[str, str, int], set[int]] = defaultdict(set)
        spelling: dict[_Key, tuple[str, ...]] = {}
        pooled = self.opposites if len({each.target for each in self}) > 1 else None
        for position, each in enumerate(self):
            target = pooled[1] if pooled else target_of(each)
            sign, names = -1 if pooled and each.target == 0 else 1, _common_names(each)
            active = Counter(name for k, name in enumerate(names) if k not in each.inert)
            for name, count in active.items():
                for times in range(1, count + 1):
                    holders[target, name, times].add(position)
            for key, effect in _salient(each, names, spelling).items():
                effects[target, key].append(sign * effect)
                states[target, key].append(_state(each, spelling[key]))
        rows = []
        for (target, key), values in effects.items():
            needs = [holders[target, name, times] for name, times in Counter(key[1]).items()]
            name = f" {key[0].upper()} ".join(spelling[key])
            counts = len(values), len(set.intersection(*needs))
            signs = self._signs(values, states[target, key], target)
            rows.append((name, key[0], len(key[1]), target, *counts, *signs))
        frame = pd.DataFrame(rows, columns=_COLUMNS)
        order = np.lexsort((-frame["found"] * frame["strength"], frame["found"] == 1))
        return frame.iloc[order].reset_index(drop=True)

    def _signs(self, values: list[float], states: list[str], target: str) -> tuple[Any, ...]:
        raising = float(np.mean(np.greater(values, 0)))
        consistency = max(raising, 1 - raising)
        if self[0].target is None or self[0].score == "output":
            sides = f"lower {target}", f"higher {target}"
        elif self.opposites:
            sides = self.opposites[self.opposites[0] == target], target
        else:
            sides = f"anything but {target}", target
        effect, raises = float(np.mean(values)), raising > 0.5
        favours, when = "mixed", ""
        if consistency >= CONSISTENT and (effect > 0) == raises:
            agreeing = compress(states, np.greater(values, 0) == raises)
            favours, when = sides[raises], Counter(agreeing).most_common(1)[0][0]
        return consistency, effect, float(np.mean(np.abs(values))), favours, when


def target_of(explanation: Explanation) -> str:
    """A short name for what an explanation is about."""
    if explanation.target is None:
        return "score"
    word = "output" if explanation.score == "output" else "class"
    name = explanation.target_name or f"{word} {explanation.target}"
    return name if explanation.against is None else f"{name} against {explanation.against}"


def _state(explanation: Explanation, players: tuple[str, ...]) -> str:
    """A row's values for some columns, each number as ``high`` or ``low``."""
    if not isinstance(view := explanation.view, TableView):
        return ""

    def state(k: int) -> str:
        try:
            return "high" if float(view.values[k]) > float(view.baselines[k]) else "low"
        except ValueError:
            return view.values[k]

    return "; ".join(state(explanation.players.index(name)) for name in players)


def _common_names(explanation: Explanation) -> list[str]:
    """The players' names without what only tells them apart within one text."""
    view, players = explanation.view, explanation.players
    if isinstance(view, TextView):
        return [view.text[start:end].casefold() for start, end in view.spans]
    bare = [re.sub(r" \(\d+\)$", "", name) if view is None else name for name in players]
    return [short if short in players else name for short, name in zip(bare, players, strict=True)]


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
