"""Write ``docs/api.md`` from the source: run ``python docs/generate_api.py``."""

import dataclasses
import inspect
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from textwrap import indent
from typing import Any

import typer

import conceptlens as cl
from conceptlens.cli import app
from conceptlens.core.result import Result, ScoreResult
from conceptlens.storage import kinds

PAGE = Path(__file__).with_name("api.md")

# A name belongs to the topic with the longest matching start of its module.
_TOPICS = {
    "Auditing": ["auditing"],
    "Interactive concepts": ["interactions", "inputs"],
    "Dividends": ["games"],
    "Studies by order": ["interactions.study"],
    "Theory": ["theory"],
    "Human concepts": ["directions"],
    "Discovering concepts": ["discovery"],
    "Interplay": ["interplay"],
    "Trainable models": ["trainable"],
    "Plans": ["plans"],
    "Synthetic data": ["synthetic"],
    "Models, results and reports": ["readers", "storage", "reporting", "core"],
}
_BASES = (Result, ScoreResult)
_UNLISTED = {"extra_repr"}  # PyTorch calls it.
_FEWEST_SHARING_A_FLAG = 4
_WIDTH = 100

_OPENING = """\
# API reference

<!-- Written by docs/generate_api.py. Edit the docstrings, then run it. -->

Everything public, as `import conceptlens as cl` gives it. Names in brackets are types that you get
from a result and do not import. The [guide](guide.md) says which call to use.

| Topic | Functions | Classes |
|---|---|---|
{index}

These options mean the same everywhere, so the entries do not repeat them.

| Option | Meaning |
|---|---|
| `model` | The model itself, or a [spec](models.md) such as `"hf:NAME"` |
| `tokenizer` | For a text model that brings none of its own |
| `seed` | Fixes every random step. Global generators are left alone |
| `batch_size` | Inputs in a batch. `None` suits the device and the input |
| `progress` | Whether long work shows its progress on standard error |"""


def public_objects() -> dict[str, Any]:
    """Every function and class that can be imported, by its name under ``cl``."""
    found = {name: getattr(cl, name) for name in cl.__all__}
    found |= {f"theory.{name}": getattr(cl.theory, name) for name in cl.theory.__all__}
    return {name: each for name, each in found.items() if callable(each)}


def commands() -> dict[str, Any]:
    """The parsed form of every command, by name."""
    return dict(typer.main.get_command(app).commands)


_EXPORTED = public_objects()
_REACHED = {each.__name__: each for each in (*_BASES, *map(kinds.class_of, kinds._CLASSES))}
_OBJECTS = _REACHED | _EXPORTED


def page() -> str:
    """The whole reference, as Markdown."""
    index, body = [], []
    for topic in _TOPICS:
        names = [name for name, each in _OBJECTS.items() if _topic(each) == topic]
        names.sort(key=lambda name: (name not in _EXPORTED, name))
        classes = [name for name in names if inspect.isclass(_OBJECTS[name])]
        functions = [name for name in names if name not in classes]
        listed = [_link(name) if name in _EXPORTED else f"({_link(name)})" for name in classes]
        index.append(f"| {topic} | {', '.join(map(_link, functions))} | {', '.join(listed)} |")
        body.append(f"## {topic}")
        body += [part for name in functions for part in _function(name)]
        body += [part for name in classes for part in _class(name)]
    links = (f"[`{name}`](#conceptlens-{name})" for name in commands())
    index.append(f"| [Commands](#commands) | {', '.join(links)} | |")
    parts = [_OPENING.format(index="\n".join(index)), *body, *_commands()]
    return "\n\n".join(filter(None, parts)) + "\n"


def _topic(each: Any) -> str:
    module = each.__module__.removeprefix("conceptlens.")
    starts = {start: topic for topic, some in _TOPICS.items() for start in some}
    return starts[max(filter(module.startswith, starts), key=len)]


def _heading(name: str) -> str:
    """Anchors ignore case, so ``Study`` needs a word that ``study`` lacks."""
    return f"class `{name}`" if inspect.isclass(_OBJECTS[name]) else f"`{name}`"


def _link(name: str) -> str:
    anchor = re.sub(r"[`.]", "", _heading(name)).replace(" ", "-").lower()
    return f"[`{name}`](#{anchor})"


def _linked_types(annotation: Any) -> str:
    words = re.findall(r"\w+", str(annotation))
    if "View" in words:
        words = [name for name in _OBJECTS if name.endswith("View")]
    classes = [name for name in dict.fromkeys(words) if inspect.isclass(_OBJECTS.get(name))]
    return ", ".join(map(_link, classes))


def _function(name: str) -> Iterator[str]:
    function = _OBJECTS[name]
    yield f"### {_heading(name)}"
    yield _call(name, function)
    yield from _docstring(function, {})
    if returned := _linked_types(inspect.signature(function).return_annotation):
        yield f"Returns {returned}."


def _class(name: str) -> Iterator[str]:
    cls = _OBJECTS[name]
    yield f"### {_heading(name)}"
    is_built = name in _EXPORTED and _is_built_by_users(cls)
    if is_built:
        yield _call(name, cls)
    base = next((each for each in cls.__mro__[1:] if each in _BASES), None)
    fields = {key: value for key, value in _fields(cls).items() if key not in _fields(base)}
    # A base with no entry of its own lends its attributes and methods to this one.
    own = [each for each in cls.__mro__ if each.__module__.startswith("conceptlens.")]
    own = [each for each in own if each is cls or each not in _BASES]
    yield from (part for part in _docstring(cls, fields) if not part.startswith("- "))
    lists = [part for each in own for part in _docstring(each, fields) if part.startswith("- ")]
    yield "\n".join([*lists, *_members(own)])
    described = re.findall(r"`(\w+)`", " ".join(re.findall(r"(?m)^- .*?:", "\n".join(lists))))
    others = [_field(key, fields) for key in fields if key not in described and not is_built]
    closing = [f"{'Other fields' if lists else 'Fields'}: {', '.join(others)}."] if others else []
    closing += [f"Inherits from {_link(base.__name__)}."] if base else []
    yield " ".join(closing)


def _is_built_by_users(cls: type) -> bool:
    returned = (cl.InteractiveConcept, cl.PastedScenes, cl.Report, cl.ShapeScenes)
    return cls is cl.Concepts or not issubclass(cls, (Result, Exception, *returned))


def _fields(cls: type | None) -> dict[str, Any]:
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return {field.name: field.type for field in fields}


def _field(name: str, fields: dict[str, Any]) -> str:
    types = _linked_types(fields.get(name))
    return f"`{name}` ({types})" if types else f"`{name}`"


def _members(classes: list[type]) -> Iterator[str]:
    """An undocumented ``summary`` is left to the base class."""
    seen = set(_UNLISTED)
    for cls in classes:
        for name, member in vars(cls).items():
            if name.startswith("_") or name in seen or name in _fields(cls):
                continue
            seen.add(name)
            if inspect.isfunction(member):
                name += f"({', '.join(_parameters(member))})"
            elif not isinstance(member, property | cached_property):
                continue
            if name != "summary()" or member.__doc__:
                parts = list(_docstring(member, {}))
                text = " ".join(" ".join(part.split()) for part in parts if part[:2] != "- ")
                yield f"- **`{name}`**: {text}"
                yield from (indent(part, "  ") for part in parts if part[:2] == "- ")


def _parameters(function: Any) -> Iterator[str]:
    starred = False
    for name, each in inspect.signature(function).parameters.items():
        if each.kind is each.KEYWORD_ONLY and not starred:
            starred = True
            yield "*"
        if each.kind is each.VAR_POSITIONAL:
            starred = True
            yield f"*{name}"
        elif each.kind is each.VAR_KEYWORD:
            yield f"**{name}"
        elif name != "self":
            yield name if each.default is each.empty else f"{name}={_default(each.default)}"


def _default(value: Any) -> str:
    if dataclasses.is_dataclass(value) and value == type(value)():
        return f"{type(value).__name__}()"
    if callable(value):
        return "..."
    text = re.sub(r"0\.\d{12,}", lambda m: str(Fraction(m[0]).limit_denominator(255)), repr(value))
    return text.replace("'", '"')


def _call(name: str, function: Any) -> str:
    opening = f"cl.{name}("
    lines = [opening]
    for parameter in _parameters(function):
        if len(lines[-1]) + len(parameter) + 1 > _WIDTH - 12:
            lines.append("    ")
        lines[-1] += f"{parameter}, "
    text = "\n".join(line.rstrip() for line in lines).removesuffix(",")
    return f"```text\n{text})\n```"


def _docstring(each: Any, fields: dict[str, Any]) -> Iterator[str]:
    """Paragraphs as they are, and a section such as ``Args:`` as a list."""
    for block in inspect.cleandoc(each.__doc__ or "").split("\n\n"):
        title, _, rest = block.partition("\n")
        if title in ("Args:", "Attributes:"):
            entries = (" ".join(entry.split()) for entry in re.split(r"\n(?= {4}\S)", rest))
            yield "\n".join(
                f"- {', '.join(_field(name, fields) for name in names.split(', '))}: {_prose(text)}"
                for names, text in (entry.split(": ", 1) for entry in entries)
            )
        elif title == "Returns:":
            yield "Returns: " + _prose(" ".join(rest.split()))
        else:
            yield block if block.startswith("    ") else _prose(block)


def _prose(text: str) -> str:
    """Markdown would take a formula's ``*``, ``_`` and ``<`` for markup."""
    parts = re.split(r"``(.*?)``", text, flags=re.DOTALL)
    parts[::2] = [re.sub(r"([*<]|(?<!\w)_|_(?!\w))", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts)


def _commands() -> Iterator[str]:
    rows = {name: dict(map(_flag, each.params)) for name, each in commands().items()}
    counts = Counter(row for some in rows.values() for row in some.items())
    shared = {flag: text for (flag, text), n in counts.items() if n >= _FEWEST_SHARING_A_FLAG}
    yield "## Commands"
    yield (
        "`conceptlens --version` prints the version, and each command takes `--help`. "
        "These arguments are shared:"
    )
    yield _table(shared.items())
    for name, command in commands().items():
        common = [flag for flag, text in rows[name].items() if shared.get(flag) == text]
        yield f"### `conceptlens {name}`"
        yield command.help
        yield _table(row for row in rows[name].items() if row[0] not in common)
        yield "Shared: " + ", ".join(f"`{flag.split()[0]}`" for flag in common) + "."


def _flag(parameter: Any) -> tuple[str, str]:
    if parameter.param_type_name == "argument":
        return parameter.metavar or parameter.name.upper(), parameter.help
    flag, text = " / ".join(parameter.opts + parameter.secondary_opts), parameter.help
    if parameter.required:
        text += " Required."
    elif not parameter.is_flag and parameter.default is not None:
        text += f" Default: {parameter.default}."
    elif parameter.default is True:
        text += " On by default."
    return f"{flag} {parameter.metavar or ''}".strip(), text


def _table(rows: Iterable[tuple[str, str]]) -> str:
    lines = [f"| `{flag}` | {text} |" for flag, text in rows]
    return "\n".join(["| Argument | Meaning |", "|---|---|", *lines]) if lines else ""


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
