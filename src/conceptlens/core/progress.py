"""Progress with time remaining, on standard error."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from conceptlens.core.text import printable

Advance = Callable[[int], object]

# By judgement: work that ends sooner shows no bar, and a log gets no more than four lines a minute.
_SECONDS_BEFORE_A_BAR = 0.5
_SECONDS_BETWEEN_LINES = 15

_WATCHED = {"delay": _SECONDS_BEFORE_A_BAR, "dynamic_ncols": True, "leave": False}
# A log keeps its last line, since erasing it would leave spaces before whatever follows.
_LOGGED = {"delay": _SECONDS_BETWEEN_LINES, "mininterval": _SECONDS_BETWEEN_LINES, "position": 0}


class _Bar(tqdm):
    # tqdm's own lock would fix how the program starts processes, and its monitor is a thread.
    _lock = threading.RLock()
    monitor_interval = 0


@contextmanager
def track(description: str, total: int | None, *, enabled: bool) -> Iterator[Advance]:
    """Yield ``advance(steps)``. Short work shows nothing; a log gets a line now and then."""
    line = "{desc}: {n:,} " + (f"of {total:,}, {{remaining}} left\n" if total else "done\n")
    is_watched = "ipykernel" in sys.modules or sys.stderr.isatty()
    pace = _WATCHED if is_watched else _LOGGED | {"bar_format": line}
    name = printable(description)
    with _Bar(desc=name, total=total, disable=not enabled, miniters=1, **pace) as bar:
        yield bar.update


def announce(text: str) -> None:
    """Say one line on standard error, such as what some work will cost."""
    print(printable(text), file=sys.stderr, flush=True)
