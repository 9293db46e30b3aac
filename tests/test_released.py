"""What commit 09fb258 released: its names, arguments, defaults, attributes and flags.

``released.json`` was written by ``surface()`` at that commit, and is never written again.
"""

import dataclasses
import inspect
import json
from pathlib import Path

import pytest

import conceptlens as cl
from conceptlens.storage import kinds
from tests.public import commands, public_objects

RECORD = Path(__file__).with_name("released.json")


def parameters(function):
    """Each as ``name=default``, with ``*`` before those that go by keyword alone."""
    written = []
    for each in inspect.signature(function).parameters.values():
        default = "callable" if inspect.isfunction(each.default) else repr(each.default)
        written.append(
            "*" * (each.kind not in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD))
            + each.name
            + ("" if each.default is each.empty else f"={default}")
        )
    return written


def flag(option):
    names = "/".join(option.opts + option.secondary_opts)
    form = f"{names}{' ...' * option.multiple}"
    return f"*{form}" + ("" if option.required else f"={option.default!r}")


def surface():
    objects = {each.__name__: each for each in map(kinds.class_of, kinds._CLASSES)}
    calls, attributes = {}, {"conceptlens": sorted(cl.__all__)}
    for name, each in (objects | public_objects()).items():
        if each is not cl.ConceptLensError:
            calls[name] = parameters(each)
        if inspect.isclass(each):
            own = [base for base in each.__mro__ if base.__module__.startswith("conceptlens")]
            members = {key for base in own for key in vars(base)}
            members = {key for key in members if key[0] != "_" or key in SPECIAL}
            fields = dataclasses.fields(each) if dataclasses.is_dataclass(each) else ()
            attributes[name] = sorted(members | {field.name for field in fields})
            methods = {key: getattr(each, key) for key in sorted(members)}
            calls |= {
                f"{name}.{key}": parameters(method)
                for key, method in methods.items()
                if inspect.isfunction(method)
            }
    for name, command in commands().items():
        calls[f"conceptlens {name}"] = [flag(option) for option in command.params]
    return {"calls": calls, "attributes": attributes}


SPECIAL = ("__len__", "__getitem__", "__iter__", "__call__")


@pytest.fixture(scope="module")
def both():
    return json.loads(RECORD.read_text(encoding="utf-8")), surface()


def test_every_released_name_and_attribute_is_there(both):
    released, now = (each["attributes"] for each in both)
    lost = {name: set(some) - set(now.get(name, ())) for name, some in released.items()}
    assert {name: some for name, some in lost.items() if some} == {}


def test_every_released_call_and_flag_takes_what_it_took(both):
    released, now = (each["calls"] for each in both)
    for name, before in released.items():
        positional = [each for each in before if each[0] != "*"]
        assert now[name][: len(positional)] == positional, name
        # What was required may gain a default.
        taken = {*now[name], *(each.partition("=")[0] for each in now[name])}
        assert set(before) - taken == set(), name
        assert [each for each in now[name] if each not in before and "=" not in each] == [], name
