"""The colours and formats that pages and figures share."""

import math
import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

_HEAT_LEVELS = 5  # The style sheet has this many shades of each sign.
_LEAST_WHOLE = 999.5  # From here, three significant digits would need an exponent.
_MOST_WHOLE = 1e12  # From here, an exponent is easier to read than all the digits.

# Blue and vermilion are from Okabe and Ito's palette, which colour-blind readers can tell apart.
PALETTE = {
    "positive": "#0072b2",
    "negative": "#d55e00",
    "ink": "#1b2430",
    "muted": "#5a6573",
    "line": "#dde2e8",
}


def css_variables() -> str:
    """The palette, for the style sheets."""
    return ":root{" + "".join(f"--{name}:{colour};" for name, colour in PALETTE.items()) + "}\n"


def tone(value: float) -> str:
    """The palette's name for the sign of ``value``."""
    return "negative" if value < 0 else "positive"


def number(value: float, decimals: int | None = None, *, signed: bool = False) -> str:
    """``value`` with a true minus sign, to ``decimals`` places or else three significant digits."""
    if math.isnan(value):
        return "n/a"
    if decimals is None:
        whole = isinstance(value, Integral) or _LEAST_WHOLE <= abs(value) < _MOST_WHOLE
        form = ",.0f" if whole else ".3g"
    else:
        form = f",.{decimals}f"
    text = f"{value:z{form}}".replace("-", "−")
    return f"+{text}" if signed and value > 0 and text.strip("0.") else text


def decimals_for(scale: float) -> int:
    """The decimal places that show three digits of a number as large as ``scale``."""
    if not 0 < scale < math.inf:
        return 2
    return min(max(2 - math.floor(math.log10(scale)), 0), 20)


def percent(share: float) -> str:
    """A share of a length, as an SVG coordinate."""
    return f"{100 * share:.2f}%"


def abridged(names: Sequence[str]) -> list[str]:
    """Say a common word only once: ``region 0, region 3`` is ``region 0, 3``."""
    word = f"{names[0].partition(' ')[0]} "
    if all(re.fullmatch(rf"{re.escape(word)}[\d–]+", name) for name in names):
        return [names[0], *(name.removeprefix(word) for name in names[1:])]
    return list(names)


def heat_classes(values: np.ndarray, shape: tuple[int, ...] = (-1,)) -> list[Any]:
    """The classes that colour signed values on one scale, in nested lists of ``shape``."""
    levels = np.rint(_HEAT_LEVELS * values / (np.abs(values).max() or 1)).astype(int)
    names = [f"heat{abs(k)} {tone(k)}" for k in levels]
    return list(np.reshape(names, shape).tolist())
