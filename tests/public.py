"""The public surface, for the tests that cover all of it."""

import typer

import conceptlens as cl
from conceptlens.cli import app


def public_objects():
    """Every function and class that can be imported, by its name under ``cl``."""
    found = {name: getattr(cl, name) for name in cl.__all__}
    found |= {f"theory.{name}": getattr(cl.theory, name) for name in cl.theory.__all__}
    return {name: each for name, each in found.items() if callable(each)}


def commands():
    """The parsed form of every command, by name."""
    return dict(typer.main.get_command(app).commands)
