"""Tables as people save them. An ambiguous file is refused, with the line in question."""

import json
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

import pandas as pd

from conceptlens.core.errors import ConceptLensError, import_extra, suggest
from conceptlens.core.files import PathLike
from conceptlens.core.text import listed, unique_names
from conceptlens.readers.columns import typed_frame
from conceptlens.readers.grids import Grid, check_cells, read_delimited
from conceptlens.readers.headers import fold, names_in, split_header
from conceptlens.readers.paths import existing_file, first_line
from conceptlens.readers.text import read_text
from conceptlens.readers.workbooks import read_sheets

# These judge whether the spare column of a file without a header holds labels. They are
# conventions: labels have few values, and a short file shows too little to count them.
_MOST_CLASSES = 20
_FEWEST_ROWS_TO_COUNT_VALUES = 10


def read_table(
    path: PathLike, *, columns: Iterable[object] | None = None, model: object = None
) -> pd.DataFrame:
    """A CSV, TSV, xlsx, Parquet or JSON Lines file, with typed columns and rows numbered from 0.

    Args:
        path: the file. Its content decides the format, except that JSON Lines end in ``.jsonl``.
        columns: the names that the model expects, if known. They pick out the header and the
            sheet, and name the columns of a file without a header, where one more column at the
            end becomes ``label``. Without them such columns are ``column 1``, ``column 2``...
        model: the model that will take the rows. A fitted estimator supplies ``columns``, and the
            spelling of its categories.
    """
    file = existing_file(path, "table")
    expected = [*map(str, () if columns is None else columns)]
    if model is None:
        return _read(file, expected)
    # Not at the top, since it loads PyTorch.
    from conceptlens.readers.categories import fitted_columns, with_fitted_categories

    expected = [*map(str, fitted_columns(model) or ())] if columns is None else expected
    return with_fitted_categories(_read(file, expected), model, respell=True)


def is_table_file(path: PathLike) -> bool:
    """Whether a file's name marks it as a table, where it could also be a list of sentences."""
    return Path(path).suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl")


def align_columns(frame: pd.DataFrame, expected: Iterable[Hashable]) -> pd.DataFrame:
    """The ``expected`` columns of ``frame``, in that order and spelling. Others are dropped.

    Case is ignored, and spaces, hyphens and underscores count as alike.
    """
    wanted = list(expected)
    unnamed = list(frame.columns) == _column_names([""] * frame.shape[1], "the table")
    if unnamed and not set(wanted) & set(frame.columns):
        frame = _named_by_position(frame, [str(name) for name in wanted], "The table")
    exact: dict[Hashable, list[int]] = {}
    loose: dict[str, list[int]] = {}
    claimed = set(wanted)
    for position, name in enumerate(frame.columns):
        exact.setdefault(name, []).append(position)
        if name not in claimed:
            loose.setdefault(fold(name), []).append(position)
    matches = [exact.get(name) or loose.pop(fold(name), []) for name in wanted]
    missing = [name for name, found in zip(wanted, matches, strict=True) if not found]
    if missing:
        spare = [frame.columns[position] for found in loose.values() for position in found]
        hint = suggest(missing[0], spare) if spare else ""
        raise ConceptLensError(
            f"The table has no column {listed([repr(str(name)) for name in missing], limit=8)}, "
            f"which the model needs. Add it or rename another. {hint}".strip()
        )
    for name, found in zip(wanted, matches, strict=True):
        if len(found) > 1:
            raise ConceptLensError(
                f"Several columns could be {str(name)!r}: {list(frame.columns[found])}. "
                "Remove or rename all but one."
            )
    return frame.iloc[:, [found[0] for found in matches]].set_axis(wanted, axis="columns")


def _read(file: Path, expected: Sequence[str]) -> pd.DataFrame:
    if file.suffix.lower() == ".jsonl":
        return _read_json_lines(file)
    with file.open("rb") as stream:
        signature = stream.read(4)
    if signature == b"PAR1":
        return _read_parquet(file)
    if signature == b"\xd0\xcf\x11\xe0":
        raise ConceptLensError(
            f"{file} is an old or password-protected Excel file. Save it as plain xlsx or CSV."
        )
    grid = _choose_sheet(file, expected) if signature == b"PK\x03\x04" else read_delimited(file)
    if not grid.head:
        raise ConceptLensError(f"The table {file} is empty. Save it again with its rows.")
    header, body = split_header(grid, expected)
    frame = typed_frame(body, _column_names(header or [""] * len(body.head[0]), file))
    if header is not None:
        return _without_margins(frame, header)
    # A separator that ends each line leaves an empty column.
    for last in reversed(range(max(len(expected), 1), frame.shape[1])):
        if any(row[last] for row in body.head) or frame.iloc[:, last].notna().any():
            break
        frame = frame.iloc[:, :last]
    return _named_by_position(frame, expected, str(file)) if expected else frame


def _read_parquet(file: Path) -> pd.DataFrame:
    parquet = import_extra("pyarrow.parquet", extra="tables", purpose="Reading a Parquet file")
    try:
        metadata = parquet.read_metadata(file)
        check_cells(metadata.num_rows * metadata.num_columns, file)
        frame = pd.read_parquet(file)
    except ConceptLensError:
        raise
    except Exception as error:  # Arrow, and pandas on its own metadata, fail in many ways.
        raise ConceptLensError(
            f"{file} is a damaged Parquet file ({first_line(error)}). Save or download it again."
        ) from error
    if frame.empty:
        raise ConceptLensError(f"The table {file} is empty. Save it again with its rows.")
    named = [name for name in frame.index.names if name is not None and name not in frame]
    return (frame.reset_index(named) if named else frame).reset_index(drop=True)


def _read_json_lines(file: Path) -> pd.DataFrame:
    rows = []
    for number, line in enumerate(read_text(file).split("\n"), 1):
        try:
            if line.strip():
                rows.append({**json.loads(line)})
        except (ValueError, TypeError) as error:
            raise ConceptLensError(
                f"Line {number} of {file} is not a JSON object. Give one on each line."
            ) from error
    if not rows:
        raise ConceptLensError(f"The table {file} is empty. Save it again with its rows.")
    return pd.DataFrame(rows)


def _choose_sheet(file: Path, expected: Sequence[str]) -> Grid:
    sheets = read_sheets(file)
    # A cover sheet or a page of notes has no two rows that are two cells wide.
    tables = {
        title: grid
        for title, grid in sheets.items()
        if sum(sum(map(bool, row.cells)) > 1 for row in grid.head) > 1
    } or sheets
    fitting = {
        title: grid
        for title, grid in tables.items()
        if any(names_in(row.cells, expected) for row in grid.head)
    } or tables
    if len(fitting) > 1:
        raise ConceptLensError(
            f"{file} has tables on several sheets: {', '.join(map(repr, fitting))}. "
            "Save the one that you want in a file of its own."
        )
    return next(iter(fitting.values()), Grid(file, b""))


def _column_names(header: Sequence[str], source: object) -> list[str]:
    names = [name or f"column {position}" for position, name in enumerate(header, 1)]
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise ConceptLensError(
            f"The header of {source} has {repeated[0]!r} more than once. "
            "Give each column its own name."
        )
    return names


def _without_margins(frame: pd.DataFrame, header: Sequence[str]) -> pd.DataFrame:
    """Drop unnamed columns that are empty, and the row numbers that pandas and R write first."""
    unnamed = [name for name, given in zip(frame.columns, header, strict=True) if not given]
    margins = [name for name in unnamed if frame[name].isna().all()]
    first = frame.iloc[:, 0]
    if not header[0] and first.dtype.kind == "i" and first.is_unique:
        margins.append(frame.columns[0])
    return frame.drop(columns=margins)


def _named_by_position(frame: pd.DataFrame, names: Sequence[str], source: str) -> pd.DataFrame:
    spare = frame.shape[1] - len(names)
    if spare == 0:
        return frame.set_axis(list(names), axis=1)
    if spare == 1 and _ends_with_label(frame):
        label = unique_names([*names, "label"])[-1]
        return frame.set_axis([*names, label], axis=1)
    raise ConceptLensError(
        f"{source} has no header, and has {frame.shape[1]} columns where the model takes "
        f"{len(names)}. Add a first line that names the columns."
    )


def _ends_with_label(frame: pd.DataFrame) -> bool:
    """Whether the spare column is the last, as a label or a row number may also come first."""
    first = frame.iloc[:, 0]
    last = frame.iloc[:, -1]
    if first.dtype.kind == "i" and len(first) > 2 and (first.diff()[1:] == 1).all():
        return False
    if first.dtype.kind in "if" and last.dtype.kind not in "if":
        return len(first) < _FEWEST_ROWS_TO_COUNT_VALUES or first.nunique() > last.nunique()
    return bool(last.nunique() <= _MOST_CLASSES and first.nunique() > 2 * last.nunique())
