"""``conceptlens report``."""

from pathlib import Path

import typer

import conceptlens as cl
from conceptlens.cli.options import Run
from conceptlens.cli.output import RESULT_FILE, keep, output_folder, result_file, show


def report(
    result: Path = typer.Argument(
        metavar="RESULT", help="A result file, or a command's output folder."
    ),
    out: Path | None = Run.out,
    as_json: bool = Run.as_json,
) -> None:
    """Make the report of a saved result again."""
    file = result_file(result)
    with output_folder("report", out) as folder:
        keep({RESULT_FILE: (loaded := cl.load(file))}, folder)
    show(loaded, folder, as_json=as_json)
