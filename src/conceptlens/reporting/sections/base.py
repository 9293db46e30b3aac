"""What the function for each kind of result returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Section:
    """One result's part of a page, and its figure.

    Attributes:
        title: the question that the result answers.
        content: the template's variables.
        figure: draws on an empty Matplotlib figure.
        settings: what produced the result, besides the fields that ``page.py`` reads from any.
            Entries that are None are left out.
        assets: the style sheets and scripts in ``assets/`` that the template needs.
        warns: whether the summary opens with a reason not to trust the result.
    """

    title: str
    content: dict[str, Any]
    figure: Callable[[Any], None]
    settings: dict[str, object] = field(default_factory=dict)
    assets: tuple[str, ...] = ()
    warns: bool = False
