"""Where a grid's titles end, whether a header follows, and which rows are data."""

import io
import re
import unicodedata
import warnings
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, islice
from typing import Any

import pandas as pd

from conceptlens.core.errors import ConceptLensError
from conceptlens.readers.grids import MOST_USUAL_TITLES, NO_NUMBER, Grid, Row, is_number

# These are judgements of how people save tables, and not measurements.
_MOST_TITLES = 50  # It leaves most of the sampled rows to show the data.
# A column with this share of numbers is numeric, so that a slip does not hide its header.
_NUMERIC_SHARE = 0.8
# A row of whole numbers is unlikely to count up across this many columns, unless it is a header.
_LONG_COUNT = 8


@dataclass(frozen=True)
class Body:
    """A grid's rows of data alone.

    pandas would pad a short row and pass over a stray quotation mark, so it is given only rows
    that the ``csv`` module has found whole.
    """

    grid: Grid
    content: bytes
    starts: Sequence[int]
    head: list[list[str]]

    def parse(self, positions: list[int], **options: Any) -> pd.DataFrame:
        """The columns at ``positions``, read with these options of ``pandas.read_csv``."""
        if not positions:
            return pd.DataFrame()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # The caller checks the types.
            return pd.read_csv(
                io.BytesIO(self.content),
                sep=self.grid.separator,
                quoting=self.grid.quoting,
                skipinitialspace=True,
                skip_blank_lines=False,
                header=None,
                usecols=positions,
                **options,
            )

    def place(self, row: int) -> str:
        return self.grid.place(self.starts[row])


def fold(name: object) -> str:
    """A column's name without its case, and with spaces, hyphens and underscores made alike."""
    text = unicodedata.normalize("NFKC", str(name)).casefold().strip()
    return re.sub(r"[\s_-]+", " ", text)


def names_in(row: Sequence[str], expected: Sequence[str]) -> bool:
    """Whether ``row`` holds at least half of the expected names. Numbers could be data."""
    wanted = {fold(name) for name in expected if not is_number(name)}
    return bool(wanted) and 2 * len(wanted & set(map(fold, row))) >= len(wanted)


def split_header(grid: Grid, expected: Sequence[str]) -> tuple[list[str] | None, Body]:
    """The header, if there is one, and the data, all of one width."""
    width = _width([row.cells for row in grid.head])
    titles = _count_titles(grid.head, width)
    top = grid.head[titles]
    if names_in(top.cells, expected) or _looks_like_header(grid, titles):
        _check_width(grid, top, width)
        return top.cells[:width], _body(grid, _below_header(grid, titles), width)
    _check_titles_are_not_data(grid, titles, width)
    return None, _body(grid, islice(grid.rows(), titles, None), width)


def _below_header(grid: Grid, titles: int) -> Iterator[Row]:
    header, *below = grid.head[titles:]
    # A rule under the header, or a row of units that has none to give.
    is_ruled = len(header.cells) > 1 and below and not "".join(below[0].cells).strip("-–—=")
    header_rows = 2 if is_ruled else 1
    for row in islice(grid.rows(), titles + header_rows, None):
        # A header repeats where files were joined.
        if row.cells[0].strip() != header.cells[0] or row.stripped().cells != header.cells:
            yield row


def _body(grid: Grid, rows: Iterator[Row], width: int) -> Body:
    is_data = bytearray(grid.content.count(b"\n") + 1)
    starts = array("q")
    head: list[list[str]] = []
    previous = last = None
    for row in rows:
        if len(row.cells) != width:
            _check_width(grid, row, width)
        is_data[row.start : row.stop] = b"\1" * (row.stop - row.start)
        starts.append(row.start)
        if len(head) < len(grid.head):
            head.append(row.stripped().cells[:width])
        previous = last
        last = row
    if last is None:
        raise ConceptLensError(f"{grid.file} has a header but no rows. Add the data below it.")
    if previous and width > 1:
        _check_ending(grid, starts[0], previous, last.stripped())
    content = io.BytesIO()
    content.writelines(compress(io.BytesIO(grid.content), is_data))
    return Body(grid, content.getvalue(), starts, head)


def _filled(row: Sequence[str]) -> list[str]:
    return [cell for cell in row if cell]


def _width(rows: Sequence[Sequence[str]]) -> int:
    """The usual length of a row, less a separator that ends some lines and not others."""
    lengths = Counter(map(len, rows))
    if len(lengths) > 1 and len(rows[-1]) > 1 and lengths[1] <= MOST_USUAL_TITLES:
        del lengths[1]  # In a short table, titles can outnumber the rows.
    width = max(lengths, key=lambda length: (lengths[length], length))
    if width - 1 in lengths and not any(row[width - 1] for row in rows if len(row) >= width):
        return width - 1
    return width


def _count_titles(head: Sequence[Row], width: int) -> int:
    rows = head[: _MOST_TITLES + 1]
    used = max(len(_filled(row.cells[:width])) for row in rows)
    for index, (cells, _, stop) in enumerate(rows[:-1]):
        filled = _filled(cells)
        gap = rows[index + 1].start > stop
        # A title is one cell among many, a row that is half empty, or a comment of another width.
        lone = len(filled) == 1 < used and (bool(cells[0]) or used > 2)
        sparse = 2 * len(filled) <= used and (gap or len(cells) < width)
        odd = len(cells) != width and len(filled) != used and (gap or cells[0].startswith("#"))
        if is_number(filled[0]) or not (lone or sparse or odd):
            return index
    return len(rows) - 1


def _looks_like_header(grid: Grid, titles: int) -> bool:
    top, *body = (row.cells for row in grid.head[titles:])
    columns = [
        [row[index] for row in body if row != top and len(row) > index] for index in range(len(top))
    ]
    above_numbers = {
        index: cell
        for index, (cell, column) in enumerate(zip(top, columns, strict=True))
        if cell not in NO_NUMBER and _mostly_numbers(column)
    }
    if not all(map(is_number, above_numbers.values())):
        return True
    if not above_numbers:
        repeats = (cell in column for cell, column in zip(top, columns, strict=True) if cell)
        return not any(repeats) and not any(map(is_number, top))
    if not _counts_up(list(above_numbers.values())):
        return False
    below = [cell for index in above_numbers for cell in columns[index] if cell not in NO_NUMBER]
    if len(above_numbers) >= _LONG_COUNT or not all(cell.lstrip("-").isdecimal() for cell in below):
        return True
    raise ConceptLensError(
        f"{grid.place(grid.head[titles].start)} may be a header of numbers or the first row of "
        "data. Give the columns names that are words."
    )


def _mostly_numbers(column: Sequence[str]) -> bool:
    filled = [cell for cell in column if cell not in NO_NUMBER]
    return bool(filled) and sum(map(is_number, filled)) >= _NUMERIC_SHARE * len(filled)


def _counts_up(cells: Sequence[str]) -> bool:
    """Whether these are 0, 1, 2, as pandas names unnamed columns, or successive years."""
    if len(cells) < 2 or not re.fullmatch(r"0|(19|20)\d\d", cells[0]):
        return False
    return list(cells) == [str(int(cells[0]) + step) for step in range(len(cells))]


def _check_titles_are_not_data(grid: Grid, titles: int, width: int) -> None:
    """With no header below it, a title could be a sparse row, or the name of a single column."""
    for cells, start, _ in grid.head[:titles]:
        if len(cells) >= width and not cells[0].startswith("#"):
            raise ConceptLensError(
                f"{grid.place(start)} may be a title or a row with missing values. "
                "Remove the title, or add a header that names the columns."
            )
    body = grid.head[titles:]
    if titles and grid.separator == "," and all(is_number(",".join(row.cells)) for row in body):
        raise ConceptLensError(
            f"{grid.place(body[0].start)} may be two columns or one number with a decimal comma. "
            "Use decimal points, and name each column in the header."
        )


def _check_ending(grid: Grid, body_start: int, previous: Row, last: Row) -> None:
    first, *others = _filled(last.cells)
    total = re.fullmatch(r"(grand )?totals?:?|sum:?", first, re.IGNORECASE)
    note = not others and last.start > previous.stop
    if not (total or note) or is_number(first):
        return
    above = (row.cells for row in grid.rows() if body_start <= row.start < last.start)
    if not any(first in map(str.strip, cells) for cells in above):
        raise ConceptLensError(
            f"{grid.place(last.start)} looks like a total or a note ({first[:40]!r}). "
            "Remove it, or move it up if it is data."
        )


def _check_width(grid: Grid, row: Row, width: int) -> None:
    count = len(row.cells)
    if count < width or any(map(str.strip, row.cells[width:])):
        cells = "1 cell" if count == 1 else f"{count} cells"
        raise ConceptLensError(
            f"{grid.place(row.start)} has {cells} "
            f"({grid.separator.join(row.cells)[:40]!r}) where most rows have {width}. Complete or "
            f"remove it, and put quotation marks around any cell that contains {grid.separator!r}."
        )
