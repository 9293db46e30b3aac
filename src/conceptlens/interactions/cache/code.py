"""What a function, a class or a module is made of, for its key.

The user's own code is followed to every variable that it names. An installed package is known by
its source files, its public numbers and flags, and any function of the user's that was patched
into it. Its other variables are mostly caches and registries.
"""

import dis
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_INSTALLED = {"site-packages", "dist-packages"}


def is_own(module: object) -> bool:
    """Whether the module of this name is neither Python's nor an installed package's."""
    return _is_own_package(str(module).partition(".")[0])


def function_parts(function: FunctionType) -> list[Any]:
    original = vars(function).get("_torchdynamo_orig_callable")  # From torch.compile.
    if original:
        return [original]
    closure = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # A variable that has no value yet.
            closure.append(cell.cell_contents)
    parts = [function.__code__, function.__defaults__, function.__kwdefaults__, closure]
    if not _is_own_function(function):
        return [*parts, sys.modules.get(function.__globals__["__name__"])]
    return [*parts, vars(function), *_named_by(function.__code__, function.__globals__)]


def class_parts(kind: type) -> list[Any]:
    parts = [kind.__qualname__, kind.__bases__]
    if is_own(kind.__module__):
        return [*parts, _defined(vars(kind))]
    return [*parts, sys.modules.get(kind.__module__), _settable(vars(kind))]


def module_parts(module: ModuleType) -> list[Any]:
    name = module.__name__
    if is_own(name):
        return [_defined(vars(module))]
    return [name, _package_digest(name.partition(".")[0]), _settable(vars(module))]


def _is_own_function(value: object) -> bool:
    # Its __module__ may be that of a function that it wraps.
    return type(value) is FunctionType and is_own(value.__globals__.get("__name__"))


def _defined(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Without Python's own records, such as the file's path."""
    return {
        name: value
        for name, value in sorted(namespace.items())
        if not name.startswith("__") or isinstance(value, FunctionType)
    }


def _settable(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """What a user may have set in an installed class or module.

    A name outside ``__all__`` may be an alias that another package added as it was imported, which
    would tie the key to what else the process has loaded.
    """
    public = namespace.get("__all__") or [name for name in list(namespace) if name[:1] != "_"]
    return {
        name: value
        for name, value in list(namespace.items())
        if _is_own_function(value) or (type(value) in (bool, int, float) and name in public)
    }


def _named_by(code: CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
    """The globals that ``code`` reads, and the modules that it imports as it runs."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for place, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in namespace:
            yield step.argval, namespace[step.argval]
        elif step.opname == "IMPORT_NAME":
            is_relative = steps[place - 2].argval > 0  # The import's level is loaded there.
            name = (namespace.get("__package__") or "") if is_relative else step.argval
            package = name.partition(".")[0]
            # Importing it here would run it. Until the model does, only its files can be read.
            if is_own(package):
                yield _source_digest(_places(package)), sys.modules.get(package)
            else:
                yield _package_digest(package)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _named_by(constant, namespace)


@cache
def _is_own_package(package: str) -> bool:
    return not _is_installed(package) and not _is_standard(package)


def _is_installed(package: str) -> bool:
    """This library counts even when it runs from its source tree."""
    if package == "__main__":
        return False
    return package == "conceptlens" or any(_INSTALLED & set(p.parts) for p in _places(package))


def _is_standard(package: str) -> bool:
    """A user's file may hide a module of the standard library, so its place counts too."""
    if package not in sys.stdlib_module_names:
        return False
    return all(place.is_relative_to(_STANDARD_LIBRARY) for place in _places(package))


@cache
def _package_digest(package: str) -> str:
    """Of an installed package's source, which can change under one version."""
    return _source_digest(_places(package)) if _is_installed(package) else package


def _places(package: str) -> list[Path]:
    """The folders of a top-level package, or the file of a module."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    file = [spec.origin] if spec.has_location and spec.origin else []
    return [Path(each) for each in spec.submodule_search_locations or file]


def _source_digest(places: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for place in places:
        for file in sorted(place.rglob("*.py")) if place.is_dir() else [place]:
            with suppress(OSError):
                digest.update(file.read_bytes())
    return digest.hexdigest()
