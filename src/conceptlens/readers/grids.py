"""A table as rows of delimited text, and what one cell stands for: a number or a gap."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from conceptlens.core.errors import ConceptLensError
from conceptlens.readers.text import read_text

MAX_CELLS = 100_000_000  # 800 MB as float64.

# The layout is judged from the top of a file, so that a large one is parsed only once. The
# shares below are judgements of how people save tables, and not measurements.
_SAMPLE_ROWS = 200
_SAMPLE_LINES = 10 * _SAMPLE_ROWS  # Blank lines, and line ends within cells, are no rows.
_SAMPLE_COLUMNS = 50
MOST_USUAL_TITLES = 10  # More lines than this that do not split are taken for rows.
# A separator is right if it splits this share of the rows alike.
_REGULAR_SHARE = 0.5
# Failing that, this share will do for any but the comma, which prose is full of.
_IRREGULAR_SHARE = 0.2
# Spaces split any sentence, so they must split all but a title or two alike,
_REGULAR_SHARE_FOR_SPACES = 0.99
# and this share of the cells must be numbers.
_NUMERIC_SHARE_FOR_SPACES = 0.5
_SEPARATORS = "\t;|,"  # In order of preference: the later ones are likelier within a cell.
MISSING = frozenset(
    {"", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"}
)
# Among words these may be categories. Among numbers they can only be gaps.
NO_NUMBER = MISSING | {"-", "--", "–", "—", ".", "None", "none", "na", "n.a.", "Null", "NAN"}

_SPACING = " '’\u00a0\u202f\u2009"


def _number_pattern(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}{_SPACING}][0-9]{{3}})+"
    body = rf"(?:{whole})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+"
    return re.compile(rf"[-+−]?(?:(?:{body})(?:[eE][-+]?[0-9]+)?|[iI]nf(?:inity)?)")


_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_TO_PLAIN = {
    decimal: str.maketrans({"−": "-", decimal: "."} | dict.fromkeys(group + _SPACING))
    for decimal, group in (".,", ",.")
}


class Row(NamedTuple):
    """Cells, and the lines ``start:stop`` that hold them, counted from 0."""

    cells: list[str]
    start: int
    stop: int

    def stripped(self) -> "Row":
        return self._replace(cells=[cell.strip() for cell in self.cells])


@dataclass(frozen=True)
class Grid:
    """Delimited UTF-8 text. It stays whole, as its cells would take many times the memory."""

    file: Path
    content: bytes
    separator: str = ","
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL
    is_sheet: bool = False

    def rows(self) -> Iterator[Row]:
        """The rows that are not blank."""
        reader = csv.reader(
            _lines(self.content),
            delimiter=self.separator,
            quoting=self.quoting,
            skipinitialspace=True,
            strict=True,
        )
        start = 0
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield Row(cells, start, reader.line_num)
                start = reader.line_num
        except csv.Error as error:
            raise ConceptLensError(
                f"{self.place(start)} has a quotation mark that does not enclose a whole cell, or "
                f"a cell that is too long ({error}). Close the quotation, and double any quotation "
                "mark within it."
            ) from error

    @cached_property
    def head(self) -> list[Row]:
        """The first rows, without the spaces around cells. They decide the layout."""
        return [row.stripped() for row in islice(self.rows(), _SAMPLE_ROWS)]

    def place(self, start: int) -> str:
        """Where the row that begins at line ``start`` is, for messages."""
        if not self.is_sheet:
            return f"Line {start + 1:,} of {self.file}"
        above = sum(1 for _ in csv.reader(islice(_lines(self.content), start)))
        return f"Row {above + 1:,} of {self.file}"


def is_number(cell: str) -> bool:
    """Whether ``cell`` is a number with either decimal mark."""
    return bool(_NUMBER["."].fullmatch(cell) or _NUMBER[","].fullmatch(cell))


def decimal_marks(cells: Sequence[str]) -> list[str]:
    """The decimal marks with which every cell is a number or a gap."""
    filled = [cell for cell in cells if cell not in NO_NUMBER]
    return [mark for mark, number in _NUMBER.items() if all(map(number.fullmatch, filled))]


def plain_number(cell: str, mark: str) -> str:
    """A number written with the decimal ``mark``, or a gap, as ``float`` takes it."""
    return "nan" if cell in NO_NUMBER else cell.translate(_TO_PLAIN[mark])


def check_cells(cells: int, file: Path) -> None:
    """Refuse a table that is too large to hold."""
    if cells > MAX_CELLS:
        raise ConceptLensError(
            f"{file} has more than {MAX_CELLS:,} cells. Give a sample of its rows."
        )


def read_delimited(file: Path) -> Grid:
    """A text file, with the separator that gives it the most regular rows."""
    content = read_text(file).encode()
    if re.match(rb"\s*(\{|\[[{\n]|<\?xml|<!|<html|<table)", content):
        raise ConceptLensError(f"{file} contains JSON or markup. Save the table as CSV or Parquet.")
    declared = re.match(rb'"?sep=([,;|:\t ])"?\n', content)
    if declared:  # Excel's own hint.
        separator = declared[1].decode()
        content = content[declared.end() - 1 :]
    else:
        separator = _separator(content, file)
    if separator == " ":
        content = re.sub(rb"(?m)^ +| +$", b"", content)
    # In C4.5's format, which the Adult data uses, | starts a comment and a full stop ends a row.
    if content.startswith(b"|") and separator == "," and content.rstrip().endswith(b"."):
        content = re.sub(rb"(?m)\. *$", b"", content)
    literal = separator == "\t" and b'"' in content and _quotes_are_text(content)
    grid = Grid(file, content, separator, csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL)
    # Two bounds that need no parsing. Line ends within cells inflate one, separators the other.
    lines = content.count(b"\n")
    width = max((len(row.cells) for row in grid.head), default=0)
    check_cells(min(lines * width, lines + content.count(separator.encode())), file)
    return grid


def _lines(content: bytes) -> Iterator[str]:
    return map(bytes.decode, io.BytesIO(content))


def _quotes_are_text(content: bytes) -> bool:
    """Many TSV files never quote. Read as if they did, a sentence would swallow the next rows."""
    tabs = {line.count("\t") for line in _lines(content) if line.strip()}
    if len(tabs) > 1:
        return False
    try:
        rows = csv.reader(_lines(content), delimiter="\t", skipinitialspace=True, strict=True)
        return any(len(row) - 1 not in tabs or "\n" in "".join(row) for row in rows if any(row))
    except csv.Error:
        return True


def _separator(content: bytes, file: Path) -> str:
    """Titles, decimal commas or sentences mislead the sniffers of csv, DuckDB and CleverCSV."""
    lines = list(islice((line.strip(" \n") + "\n" for line in _lines(content)), _SAMPLE_LINES))
    scores = {separator: _regularity(lines, separator) for separator in _SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    if scores[best][0] >= _REGULAR_SHARE:
        return best
    regular, numeric = _regularity(lines, " ")
    if regular > _REGULAR_SHARE_FOR_SPACES and numeric >= _NUMERIC_SHARE_FOR_SPACES:
        return " "
    if scores[best][0] > _IRREGULAR_SHARE and best != ",":
        return best
    return "\t" if file.suffix.lower() in (".tsv", ".tab") else ","


def _regularity(lines: list[str], separator: str) -> tuple[float, float]:
    """The share of rows that split into the usual width, and of their cells that are numbers."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        rows = list(islice((row for row in reader if "".join(row).strip()), _SAMPLE_ROWS))
    except csv.Error:
        rows = [line.split(separator) for line in lines[:_SAMPLE_ROWS]]
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths:
        return 0, 0
    width = max(widths, key=lambda each: (widths[each], each))
    cells = [cell.strip() for row in rows if len(row) == width for cell in row[:_SAMPLE_COLUMNS]]
    # Titles do not split. They count for less than the irregular rows that a wrong separator gives.
    titles = next(index for index, row in enumerate(rows) if len(row) > 1)
    share = widths[width] / (len(rows) - min(titles, MOST_USUAL_TITLES) / 2)
    return share, sum(map(is_number, cells)) / len(cells)
