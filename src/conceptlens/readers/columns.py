"""From a table's rows of data to typed columns.

pandas parses the columns of plain numbers. The others come as text, and each distinct cell is
looked at once.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from conceptlens.core.errors import ConceptLensError
from conceptlens.readers.grids import MISSING, NO_NUMBER, decimal_marks, is_number, plain_number
from conceptlens.readers.headers import Body

_PANDAS = tuple(map(int, pd.__version__.split(".")[:2]))
# Words in a column are taken for slips, and refused, beside this many distinct numbers. Both are
# judgements: a word in a single cell is likelier to be a slip than one that recurs.
_NUMBERS_BESIDE_A_LONE_WORD = 4
_NUMBERS_FOR_EACH_WORD = 50


def typed_frame(body: Body, names: Sequence[str]) -> pd.DataFrame:
    """Give each column its type: numbers, truth values or text, with NaN for what is missing."""
    marks = [decimal_marks(cells) for cells in zip(*body.head, strict=True)]
    mark = "," if _proven(marks) == {","} else "."
    numbers = _plain_numbers(body, [k for k, fitting in enumerate(marks) if mark in fitting], mark)
    texts: dict[int, _Column] = {}

    def read_as_text(positions: list[int]) -> None:
        for k, cells in body.parse(positions, dtype=object, na_filter=False).items():
            texts[k] = _Column(names[k], cells.to_numpy(), body)
            marks[k] = texts[k].marks

    read_as_text([k for k in range(len(names)) if k not in numbers])
    # pandas took 1.234 for a fraction, or 1,234. That stands only if the whole file agrees.
    if _file_mark(_proven(marks), body) != mark:
        read_as_text([k for k in numbers if len(marks[k]) > 1 and numbers[k].dtype.kind == "f"])
    proven = _proven(marks)
    columns = numbers | {k: column.typed(proven) for k, column in texts.items()}
    return pd.DataFrame({name: columns[k] for k, name in enumerate(names)}, copy=False)


def _plain_numbers(body: Body, positions: list[int], mark: str) -> dict[int, pd.Series]:
    parsed = body.parse(
        positions,
        decimal=mark,
        keep_default_na=False,
        na_values=NO_NUMBER,
        **({} if _PANDAS >= (3, 1) else {"float_precision": "round_trip"}),  # Now the default.
    )
    # Beyond int64, pandas may have rounded identifiers to floats.
    return {
        k: column
        for k, column in parsed.items()
        if column.dtype.kind == "i" or (column.dtype.kind == "f" and column.abs().max() < 2**63)
    }


def _proven(marks: Iterable[list[str]]) -> set[str]:
    """The decimal marks of the columns that allow only one."""
    return {fitting[0] for fitting in marks if len(fitting) == 1}


def _file_mark(proven: set[str], body: Body, *, has_commas: bool = False) -> str | None:
    """The decimal mark of a column such as 1.234 or 1,234, if the rest of the file decides it."""
    if len(proven) == 1:
        return next(iter(proven))
    return None if proven or has_commas or body.grid.separator == ";" else "."


class _Column:
    def __init__(self, name: str, cells: np.ndarray, body: Body) -> None:
        self.name = name
        self.body = body
        codes, spaced = pd.factorize(cells)
        merged, self.distinct = pd.factorize(np.array([*map(str.strip, spaced)], dtype=object))
        self.codes = merged[codes]
        self.filled = [cell for cell in self.distinct if cell not in NO_NUMBER]
        self.marks = decimal_marks(self.filled)

    def typed(self, proven: set[str]) -> pd.Series:
        if self.marks and (self.filled or MISSING.issuperset(self.distinct)):
            values = self._numbers(self._decimal_mark(proven))
        else:
            self._check_is_text()
            values = self._words()
        return pd.Series(pd.Series(values).array.take(self.codes))

    def _decimal_mark(self, proven: set[str]) -> str:
        doubtful = next((cell for cell in self.filled if "." in cell or "," in cell), None)
        if len(self.marks) == 1 or doubtful is None:
            return self.marks[0]
        mark = _file_mark(proven, self.body, has_commas=any("," in c for c in self.filled))
        if mark:
            return mark
        raise ConceptLensError(
            f"{self._locate(doubtful)}, where the mark could be a decimal mark or a thousands "
            "separator. Save the numbers without thousands separators, in a comma-separated file "
            "with decimal points."
        )

    def _numbers(self, mark: str) -> np.ndarray:
        plain = [plain_number(cell, mark) for cell in self.distinct]
        try:
            return np.array([int(cell) for cell in plain], dtype=np.int64)
        except OverflowError:  # Identifiers, which floats would round.
            return self.distinct
        except ValueError:
            return np.array([float(cell) for cell in plain])

    def _words(self) -> np.ndarray:
        truths = all(cell.lower() in ("true", "false") or cell in MISSING for cell in self.distinct)
        read = [cell.lower() == "true" for cell in self.distinct] if truths else self.distinct
        values = [
            np.nan if cell in MISSING else value
            for cell, value in zip(self.distinct, read, strict=True)
        ]
        complete = MISSING.isdisjoint(self.distinct)
        return np.array(values, dtype=bool if truths and complete else object)

    def _check_is_text(self) -> None:
        """One slip would turn a column of numbers into categories. Codes such as 3+ may stay."""
        strays = [cell for cell in self.filled if not is_number(cell)]
        numbers = len(self.filled) - len(strays)
        if numbers and not strays:
            cell = next(cell for cell in self.filled if "." not in decimal_marks([cell]))
            raise ConceptLensError(
                f"{self._locate(cell)}, but other rows have a decimal point. Use one decimal mark."
            )
        lone = len(strays) == 1 and len(self._rows(strays[0])) == 1
        needed = _NUMBERS_BESIDE_A_LONE_WORD if lone else _NUMBERS_FOR_EACH_WORD * len(strays)
        if strays and numbers >= needed:
            raise ConceptLensError(
                f"{self._locate(strays[0])}, where the other rows have numbers. "
                "Correct it, or leave the cell empty if the value is missing."
            )

    def _rows(self, cell: str) -> np.ndarray:
        return np.flatnonzero(self.codes == np.argmax(self.distinct == cell))

    def _locate(self, cell: str) -> str:
        return f"{self.body.place(int(self._rows(cell)[0]))} has {cell!r} in column {self.name!r}"
