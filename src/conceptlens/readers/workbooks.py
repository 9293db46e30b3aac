"""The sheets of an xlsx file, rewritten as delimited text so that one reader serves both.

``pandas.read_excel`` would take errors and uncomputed formulas for missing values.
"""

import csv
import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from conceptlens.core.errors import ConceptLensError, import_extra
from conceptlens.readers.grids import Grid, check_cells
from conceptlens.readers.paths import first_line, refuse_other_format
from conceptlens.readers.text import MAX_TEXT_BYTES, normalised

_LIKE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


def read_sheets(file: Path) -> dict[str, Grid]:
    """The visible sheets of a workbook that hold anything, by title."""
    openpyxl = import_extra("openpyxl", extra="tables", purpose="Reading an xlsx file")
    try:
        with file.open("rb") as stream, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They concern styles, which are not read.
            if sum(part.file_size for part in zipfile.ZipFile(stream).filelist) > MAX_TEXT_BYTES:
                raise ConceptLensError(
                    f"{file} unpacks to more than {MAX_TEXT_BYTES / 1e6:,.0f} MB. "
                    "Save the table as CSV or Parquet."
                )

            @cache
            def book(*, results: bool) -> Any:
                """openpyxl gives either formulas or their results, each in a pass of its own."""
                return openpyxl.load_workbook(stream, read_only=True, data_only=results)

            grids = {}
            for sheet in book(results=False).worksheets:
                if sheet.sheet_state == "visible":
                    rows, formulas = _read(sheet, file)
                    if formulas:
                        _fill_in(rows, formulas, book(results=True)[sheet.title], file)
                    grids[sheet.title] = _as_grid(rows, file)
    except ConceptLensError:
        raise
    except Exception as error:  # The archive and the XML within it fail in many ways.
        refuse_other_format(file)
        raise ConceptLensError(
            f"{file} is damaged or is not an xlsx workbook ({first_line(error)}). "
            "Save the table as xlsx or CSV."
        ) from error
    return {title: grid for title, grid in grids.items() if grid.head}


def _rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # Some writers record a wrong size, which would cut rows off.
    return sheet.rows


def _read(sheet: Any, file: Path) -> tuple[list[list[str]], dict[tuple[int, int], str]]:
    """The cells as text, and the name of each cell that holds a formula, by position."""
    rows: list[list[str]] = []
    formulas = {}
    width = 0
    for row in _rows(sheet):
        for column, cell in enumerate(row):
            if cell.data_type == "f":
                formulas[len(rows), column] = cell.coordinate
        cells = [_text(cell.value) for cell in row]
        while cells and not cells[-1]:  # Styles alone can stretch a row to the sheet's edge.
            cells.pop()
        rows.append(cells)
        if cells:
            width = max(width, len(cells))
            check_cells(width * len(rows), file)
    return rows, formulas


def _fill_in(
    rows: list[list[str]], formulas: dict[tuple[int, int], str], results: Any, file: Path
) -> None:
    for index, row in enumerate(_rows(results)):
        for column, cell in enumerate(row):
            if (index, column) not in formulas:
                continue
            if cell.value is None and cell.data_type == "n":
                raise ConceptLensError(
                    f"Cell {formulas[index, column]} of {file} contains a formula that was never "
                    "computed. Open the workbook in a spreadsheet program and save it."
                )
            rows[index][column] = _text(cell.value)


def _text(value: object) -> str:
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, float) and _LIKE_THOUSANDS.fullmatch(str(value)):
        return f"{value}0"  # Only a number that was typed as text has two readings.
    return "" if value is None else normalised(str(value))


def _as_grid(rows: list[list[str]], file: Path) -> Grid:
    width = max(map(len, rows), default=0)
    text = io.StringIO()
    padded = (row and row + [""] * (width - len(row)) for row in rows)
    csv.writer(text, lineterminator="\n").writerows(padded)
    return Grid(file, text.getvalue().encode(), is_sheet=True)
