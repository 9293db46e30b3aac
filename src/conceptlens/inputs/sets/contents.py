"""What a folder, a table or a data set holds, once its labels are told from its inputs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from conceptlens.core.files import PathLike
from conceptlens.core.text import decoded


@dataclass(frozen=True)
class Contents:
    """Inputs in a form that ``Examples`` takes, with what the set says of them.

    Attributes:
        labels: one for each input. They are names wherever the set has names.
        class_names: the names in the set's own order, if it numbers its classes.
        origins: each input's file or row, where the inputs do not show that themselves.
        hidden: each input's values in the columns that were set aside, by the name asked for.
        rows_given: the length of the table, if some of its rows may have been left out.
        other_splits: those that lie beside the split that was read.
    """

    inputs: Any
    labels: Any
    class_names: tuple[str, ...] | None = None
    origins: Sequence[str | int] | None = None
    hidden: dict[str, Any] = field(default_factory=dict)
    rows_given: int | None = None
    other_splits: tuple[Path, ...] = ()


def relative_names(files: Sequence[PathLike], root: PathLike | None = None) -> list[str]:
    """Names that say nothing of where the files are kept.

    They start at ``root``, or by default at the working folder for relative paths. Files that lie
    elsewhere are named from the deepest folder that they share.
    """
    if root is None and not any(PurePath(file).is_absolute() for file in files):
        root = "."
    # Path.resolve would follow a linked image out of its class's folder.
    paths = [Path(os.path.abspath(file)) for file in files]  # noqa: PTH100
    start = None if root is None else Path(os.path.abspath(root))  # noqa: PTH100
    if start is None or not all(path.is_relative_to(start) for path in paths):
        start = Path(os.path.commonpath([path.parent for path in paths]))
    return [decoded(path.relative_to(start).as_posix()) for path in paths]
