"""Reading the manual's pages and docstrings, and running the programs in them."""

import doctest
import functools
import shlex
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import torch
from markdown_it import MarkdownIt

import conceptlens as cl
from tests.public import commands

ROOT = Path(__file__).parents[1]
# docs/api.md tells the reader that the docstrings' examples assume these.
IMPORTS = {"cl": cl, "np": np, "pd": pd, "torch": torch, "nn": torch.nn}
FLAGS = {
    name: {"--help", *(flag for p in command.params for flag in p.opts + p.secondary_opts)}
    for name, command in commands().items()
}


def text_of(page):
    return page.read_text(encoding="utf-8")


@functools.cache
def tokens(page, kind):
    blocks = MarkdownIt().enable("table").parse(text_of(page))
    return [t for block in blocks for t in (block, *(block.children or ())) if t.type == kind]


def snippets(page):
    return [fence for fence in tokens(page, "fence") if fence.info == "python"]


def run_in_order(programs, name):
    """Run a page's programs, each with the variables of those before it."""
    variables = {"__name__": "snippet"}
    with torch.random.fork_rng(devices=[]), matplotlib.rc_context():
        torch.manual_seed(0)
        for program in programs:
            exec(compile(program, name, "exec"), variables)


def example_in(docstring, name):
    return doctest.DocTestParser().get_doctest(docstring, dict(IMPORTS), name, None, 0)


def prints_what_it_says(example):
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return not runner.run(example).failed


def unknown_words(line):
    """The command or the flags in a line of shell that conceptlens does not have."""
    _, command, *words = shlex.split(line, comments=True)
    if command in ("--help", "--version"):
        return set()
    if command not in FLAGS:
        return {command}
    return {word for word in words if word.startswith("--")} - FLAGS[command]
