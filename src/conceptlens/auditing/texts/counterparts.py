"""English words of gender, nationality and religion, each with its counterparts."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from importlib import resources


@dataclass(frozen=True)
class Identity:
    """The words for one gender, nationality or religion.

    Attributes:
        counterparts: for each other one of its ``family``, what its words become.
    """

    family: str
    words: tuple[str, ...]
    counterparts: tuple[dict[str, str], ...]


@cache
def identities() -> list[Identity]:
    file = resources.files("conceptlens.auditing.texts") / "counterparts.txt"
    families = defaultdict(list)
    for line in file.read_text("utf-8").splitlines():
        if not line.startswith("#"):
            family, *words = line.split()
            families[family].append(words)
    return [
        Identity(family, tuple(dict.fromkeys(words)), _tables(words, rows))
        for family, rows in families.items()
        for words in rows
    ]


def _tables(words: list[str], rows: list[list[str]]) -> tuple[dict[str, str], ...]:
    """Where a word stands twice, its first counterpart counts."""
    others = [row for row in rows if row is not words]
    return tuple(dict(zip(words[::-1], other[::-1], strict=True)) for other in others)
