"""``conceptlens report``."""

from pathlib import Path

import typer

import conceptlens as cl
from conceptlens.cli.folder import (
    REPORT_FILE,
    RESULT_FILE,
    is_same_file,
    output_folder,
    result_file,
)
from conceptlens.cli.options import Run
from conceptlens.cli.output import show


def report(
    result: Path = typer.Argument(
        metavar="RESULT", help="A result file, or a command's output folder."
    ),
    out: Path | None = Run.out,
    as_json: bool = Run.as_json,
) -> None:
    """Make the report of a saved result again."""
    file = result_file(result)
    is_in_place = out is not None and is_same_file(file, out / RESULT_FILE)
    names = [REPORT_FILE] if is_in_place else [RESULT_FILE, REPORT_FILE]
    with output_folder("report", out, names, inputs=[file]) as folder:
        loaded = cl.load(file)
        if is_in_place:
            folder.keep_report(loaded)
        else:
            folder.keep({RESULT_FILE: loaded})
    show(loaded, folder.path, as_json=as_json)
