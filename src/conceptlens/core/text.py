"""Users' text, made safe to show."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

# Controls, lone surrogates, and marks that reorder the text around them to disguise a name.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
_LAYOUT = re.compile("(\r?\n|\t)")
_ESCAPED_BYTES = re.compile("[\udc80-\udcff]+")
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han put no spaces between words.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U0003ffff]"
)


def printable(text: object) -> str:
    """``text`` on one line, with control characters spelt out so that no terminal obeys them."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def printable_lines(text: str) -> str:
    """As ``printable``, but line ends and tabs stay."""
    parts = _LAYOUT.split(text)
    parts[::2] = map(printable, parts[::2])
    return "".join(parts)


def decoded(text: str) -> str:
    """A file's name or an argument, whose bytes the locale may not have understood, as UTF-8."""
    return _ESCAPED_BYTES.sub(
        lambda run: run[0].encode("utf-8", "surrogateescape").decode("utf-8", "replace"), text
    )


def listed(names: Sequence[str], *, limit: int = 4) -> str:
    """For example ``a, b and 3 more``."""
    more = len(names) - limit
    return ", ".join(names[:limit]) + (f" and {more:,} more" if more > 0 else "")


def by_cause(faults: Iterable[tuple[str, str]]) -> list[str]:
    """From pairs of a name and a cause, a line for each cause: ``“a”, “b”: cause``."""
    names: dict[str, list[str]] = {}
    for name, cause in faults:
        names.setdefault(cause, []).append(f"“{name}”")
    return [f"{listed(some, limit=3)}: {cause}" for cause, some in names.items()]


def unique_names(names: Iterable[object]) -> tuple[str, ...]:
    """Number the repeats: ``the, cat, the`` becomes ``the, cat, the (2)``."""
    given = [decoded(str(name)) for name in names]
    taken = set(given)
    unique: dict[str, None] = {}
    repeats: dict[str, int] = {}
    for name in given:
        candidate = name
        while candidate in unique or (candidate != name and candidate in taken):
            repeats[name] = repeats.get(name, 1) + 1
            candidate = f"{name} ({repeats[name]})"
        unique[candidate] = None
    return tuple(unique)


def is_unspaced(character: str) -> bool:
    """Whether it belongs to a script that puts no spaces between words."""
    return _UNSPACED.match(character) is not None


def is_spaced_letter(character: str) -> bool:
    """Whether it is a letter, a digit or an accent, in a script that puts spaces between words."""
    return unicodedata.category(character)[0] in "LNM" and not is_unspaced(character)
