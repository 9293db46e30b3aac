"""The programs in the released manual still run, or the changelog has their upgrade step.

``manual.json`` holds the manual at 07e327b: its pages' Python blocks, its docstrings' examples,
its example scripts and its command lines. It is never edited to make a test pass. A program that
today's manual still shows, letter for letter, is run by the tests of today's manual.
"""

import ast
import inspect
import json
from pathlib import Path

import pytest

import conceptlens as cl
from tests.manual import (
    ROOT,
    example_in,
    prints_what_it_says,
    run_in_order,
    snippets,
    text_of,
    unknown_words,
)
from tests.public import public_objects

RELEASED = json.loads(text_of(Path(__file__).with_name("manual.json")))
# For a program that was broken: (its old code, the new code, words of the step in the changelog).
UPGRADES = {}


def upgraded(name, program):
    for old, new, _ in UPGRADES.get(name, ()):
        program = program.replace(old, new)
    return program


def steps_of(example):
    return [(step.source, step.want) for step in example.examples]


def changed_pages():
    """The released pages' programs, where today's page has others."""
    for page, released in RELEASED["pages"].items():
        programs = [upgraded(page, program) for program in released]
        todays = snippets(ROOT / page) if (ROOT / page).exists() else []
        if programs != [each.content for each in todays]:
            yield pytest.param(page, programs, id=page)


def changed_examples():
    """The released docstrings' examples, where today's docstring has another."""
    for name, docstring in RELEASED["docstrings"].items():
        released = example_in(upgraded(name, docstring), name)
        todays = example_in(inspect.getdoc(public_objects().get(name)) or "", name)
        if steps_of(released) != steps_of(todays):
            yield pytest.param(released, id=name)


def test_every_upgrade_is_in_the_changelog():
    changelog = " ".join(text_of(ROOT / "CHANGELOG.md").split())
    steps = [step for upgrades in UPGRADES.values() for _, _, step in upgrades]
    assert [step for step in steps if step not in changelog] == []


@pytest.mark.parametrize(("page", "programs"), list(changed_pages()))
def test_a_page_runs(page, programs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_in_order(programs, page)


@pytest.mark.parametrize("example", list(changed_examples()))
def test_a_docstrings_example_prints_what_it_did(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert prints_what_it_says(example)


@pytest.mark.parametrize("script", RELEASED["examples"])
def test_an_example_scripts_calls_are_accepted(script):
    """Running them takes minutes and downloads, which tests/test_examples.py spends on today's."""
    tree = ast.parse(upgraded(script, RELEASED["examples"][script]))
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    ours = [
        call
        for call in calls
        if isinstance(call.func, ast.Attribute) and getattr(call.func.value, "id", None) == "cl"
    ]
    assert ours
    for call in ours:
        keywords = {each.arg: None for each in call.keywords if each.arg is not None}
        inspect.signature(getattr(cl, call.func.attr)).bind_partial(*call.args, **keywords)


def test_the_command_lines_are_accepted():
    lines = [upgraded("commands", line) for line in RELEASED["commands"]]
    assert [line for line in lines if unknown_words(line)] == []
