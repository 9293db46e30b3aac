"""Models that the user builds in a Python file of their own."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from conceptlens.core.errors import ConceptLensError, suggest
from conceptlens.readers.paths import existing_file, first_line


def call_builder(path: str, function: str) -> Any:
    """Run the file, and return what its ``function`` returns when given no arguments."""
    file = existing_file(path, "model file").resolve()
    with _running(file):
        module = _import(file)
        if not hasattr(module, function):
            own = [
                name
                for name, value in vars(module).items()
                if callable(value) and getattr(value, "__module__", None) == module.__name__
            ]
            hint = suggest(function, own) if own else "Define one that returns the model."
            raise ConceptLensError(f"{path} has no function {function!r}. {hint}")
        builder = getattr(module, function)
        if isinstance(builder, torch.nn.Module) or not callable(builder):
            return builder
        try:
            inspect.signature(builder).bind()
        except TypeError as error:
            raise ConceptLensError(
                f"{function} in {path} needs arguments ({error}). "
                "Name a function that takes none and returns the model."
            ) from error
        model = builder()
    if model is None:
        raise ConceptLensError(f"{function} in {path} returned None. End it with: return model")
    return model


def _import(file: Path) -> ModuleType:
    # Its own name would let a file called random.py or model.py displace another module.
    spec = importlib.util.spec_from_file_location(f"_conceptlens_user_{file.stem}", file)
    if spec is None:
        raise ConceptLensError(f"{file} is not a Python file. Give file.py:function.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # From the source, since cached bytecode can miss an edit made within the same second.
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


@contextmanager
def _running(file: Path) -> Iterator[None]:
    """Run as a script would: siblings can be imported, and it sees none of our arguments."""
    folder = str(file.parent)
    arguments = sys.argv
    sys.path.insert(0, folder)
    sys.argv = [str(file)]
    try:
        with redirect_stdout(sys.stderr):
            yield
    except ConceptLensError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file)]
        place = f"{file}, line {lines[-1]}," if lines else str(file)
        raise ConceptLensError(
            f"{place} raised {type(error).__name__}: {first_line(error)}. Fix it so that the "
            "function runs on its own."
        ) from error
    finally:
        sys.argv = arguments
        sys.path.remove(folder)
        # The model may import a sibling as it runs. Last on the path, the folder hides nothing.
        if folder not in sys.path:
            sys.path.append(folder)
