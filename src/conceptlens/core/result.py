"""What all results have in common."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import wraps
from html import escape
from typing import TYPE_CHECKING

from conceptlens.core.notes import Note, by_kind
from conceptlens.core.text import printable
from conceptlens.core.version import versions

if TYPE_CHECKING:
    import pandas as pd

LOG_WIDTH = 160  # Where no terminal gives one. Wide, so that few cells are folded.
_SHOWN_ROWS = 30  # With the finding and the notes, about one screen of a terminal.
_SMALLEST_FIXED_POINT = 1e-3  # Three decimals would show no digit of a smaller number.
_NOTEBOOK_ROWS = 15  # A notebook's rows are about twice as tall.
# No colour is set for text or background, so that they suit a light theme and a dark one.
_DOUBT_STYLE = "border-left: 3px solid #e69f00; padding-left: 8px"
_QUIET_STYLE = "opacity: 0.7; font-size: 0.9em"


class Result(ABC):
    """Base of the frozen dataclasses that the library returns.

    Printing one shows its finding, its table and its ``notes``, and so does a notebook. ``save``,
    ``plot`` and ``report`` take any of them. ``versions`` names the libraries that made it.
    """

    def __init_subclass__(cls) -> None:
        # A summary quotes names from users' files, and is often printed as it is.
        summary = vars(cls).get("summary")
        if summary:
            cls.summary = wraps(summary)(lambda self: printable(summary(self)))  # type: ignore[method-assign]

    @abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """The result as a table."""

    @abstractmethod
    def summary(self) -> str:
        """The finding, in plain sentences."""

    def _shown_frame(self) -> pd.DataFrame:
        """The part of the table that a person reads first."""
        return self.to_frame()

    def _lines(self, *, width: int | None) -> list[str]:
        """The finding, the start of the table, each doubt, and the assumptions on one line."""
        doubts, assumptions = by_kind(self)
        lines = [self.summary(), *self._table_lines(width=width)]
        lines += [f"Warning: {printable(doubt)}" for doubt in doubts]
        if assumptions:
            lines.append(f"Note: {printable(' '.join(assumptions))}")
        return lines

    def _table_lines(self, *, width: int | None) -> list[str]:
        frame = self._shown_frame()
        lines = table_lines(frame.iloc[:_SHOWN_ROWS], width=width)
        if len(frame) > _SHOWN_ROWS:
            lines.append(f"There are {len(frame) - _SHOWN_ROWS:,} more rows.")
        return lines

    def __repr__(self) -> str:
        return f"{type(self).__name__}: " + "\n".join(self._lines(width=LOG_WIDTH)).rstrip()

    def _repr_html_(self) -> str:
        doubts, assumptions = by_kind(self)
        parts = [f"<p>{_html(self.summary())}</p>"]
        for doubt in doubts:
            parts.append(f'<p style="{_DOUBT_STYLE}"><b>Warning:</b> {_html(doubt)}</p>')
        frame = self._shown_frame()
        if not frame.empty:
            cells = frame.iloc[:_NOTEBOOK_ROWS].map(_cell).rename(columns=printable)
            parts.append(cells.to_html(index=False, border=0))
        if len(frame) > _NOTEBOOK_ROWS:
            parts.append(f"<p>There are {len(frame) - _NOTEBOOK_ROWS:,} more rows.</p>")
        if assumptions:
            parts.append(f'<p style="{_QUIET_STYLE}">Note: {_html(" ".join(assumptions))}</p>')
        parts.append("<p>cl.report(result) shows it in full, and cl.plot(result) draws it.</p>")
        # The classes keep MathJax from reading dollar signs as formulas.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ScoreResult(Result):
    """A result about one score of one model: the scalar output that is being explained.

    Attributes:
        model: the model's name.
        target: the index of the class, or None if the score is not about a class.
        target_name: the label of that class, if it has one.
        score: the kind of score, such as ``"logit"``. ``"output"`` means the model's output
            unchanged, and ``"custom"`` a function that you gave.
        notes: strings, each of the ``kind`` ``"assumption"`` or ``"doubt"``.
        versions: the versions of conceptlens and of the libraries that can change a number.
    """

    model: str
    target: int | None
    target_name: str | None
    score: str
    seed: int
    notes: tuple[Note, ...] = ()
    versions: dict[str, str] = field(default_factory=versions)

    @property
    def subject(self) -> str:
        """What was explained, such as ``the logit of “zebra”``."""
        return describe_score(self.score, self.target, self.target_name)


def describe_score(score: str, target: int | None, target_name: str | None) -> str:
    """What a result is about, such as ``the log-odds of “zebra”``."""
    if target is None:
        names = {"custom": "the score", "output": "the model's output"}
        return names.get(score, f"the {score.replace('_', '-')}")
    if score == "output":
        return f"the output “{target_name}”" if target_name else f"output {target}"
    name = f"“{target_name}”" if target_name else f"class {target}"
    return f"the {score.replace('_', '-')} of {name}"


def table_lines(frame: pd.DataFrame, *, width: int | None) -> list[str]:
    """The rows under their headings, folded to ``width`` or else to the terminal's."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    if frame.empty:
        return []
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for column, kind in frame.dtypes.items():
        heading = Text(printable(column))
        table.add_column(
            heading, justify="right" if kind.kind in "iuf" else "left", overflow="fold"
        )
    for row in frame.itertuples(index=False):
        table.add_row(*(Text(_cell(value)) for value in row))
    console = Console(width=width, force_terminal=False, force_jupyter=False, color_system=None)
    with console.capture() as captured:
        console.print(table)
    return [line.rstrip() for line in captured.get().splitlines()]


def _html(text: str) -> str:
    return escape(printable(text))


def _cell(value: object) -> str:
    if isinstance(value, float):
        if math.isnan(value):
            return ""
        return f"{value:.3g}" if 0 < abs(value) < _SMALLEST_FIXED_POINT else f"{value:z.3f}"
    return "" if value is None else printable(value)
