"""The conceptlens command. Commands import the library when they run, so that help is instant."""

import glob
import os
import re
import sys
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated

import typer

from conceptlens.cli.auditing import audit, check, repair
from conceptlens.cli.causal import causal
from conceptlens.cli.demo import demo
from conceptlens.cli.discover import discover
from conceptlens.cli.explain import explain
from conceptlens.cli.layers import layers
from conceptlens.cli.report import report
from conceptlens.cli.study import study
from conceptlens.cli.tcav import tcav
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.text import printable
from conceptlens.core.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (demo, audit, repair, check, explain, tcav, causal, discover, study, layers, report):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"conceptlens {__version__}")
        raise typer.Exit


@app.callback()
def _conceptlens(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Find out which concepts a neural network uses."""


def _with_paths_expanded(arguments: list[str]) -> Iterator[str]:
    """Windows' shells leave ``~`` and ``*`` to the program. Click would also expand texts."""
    command = typer.main.get_group(app).commands.get("".join(arguments[:1]))
    literal = {
        flag
        for option in (command.params if command else ())
        if option.metavar and not re.search("FILE|DIR|PATH|MODEL|RESULT", option.metavar)
        for flag in option.opts
    }
    for before, argument in pairwise(["", *arguments]):
        if literal & {before, argument.partition("=")[0]}:
            yield argument
        else:
            path = os.path.expandvars(os.path.expanduser(argument))  # noqa: PTH111
            yield from glob.glob(path, recursive=True) or [path]  # noqa: PTH207


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A user's mistake exits with status 2 and no traceback."""
    if arguments is None and os.name == "nt":
        arguments = list(_with_paths_expanded(sys.argv[1:]))
    try:
        app(arguments, prog_name="conceptlens", windows_expand_args=False)
    except (ConceptLensError, OSError) as error:
        message = " ".join(str(error).splitlines())
        if isinstance(error, OSError):
            message += ". Check the path, its permissions and the free space."
        print(f"Error: {printable(message)}", file=sys.stderr)
        raise SystemExit(2) from None
