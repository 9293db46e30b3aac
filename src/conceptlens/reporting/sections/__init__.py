"""One module for each kind of result, under the kind's stored name.

A module offers ``describe(result) -> Section`` for the page and ``draw(result, canvas)`` for
Matplotlib. Its template in ``templates/`` has the module's name.
"""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.result import Result
from conceptlens.storage.kinds import kind_of

_SHOWN_AS = {"concept_shap": "completeness", "study_comparison": "study"}


@dataclass(frozen=True)
class Section:
    """One result's part of a page.

    Attributes:
        title: the question that the result answers.
        content: the template's variables.
        settings: what produced the result, besides its model, subject and seed. Entries that are
            None are left out.
        assets: the style sheets and scripts in ``assets/`` that the template needs.
        warns: whether the summary opens with a reason not to trust the result.
    """

    title: str
    content: dict[str, Any]
    settings: dict[str, object]
    assets: tuple[str, ...] = ()
    warns: bool = False


@contextmanager
def showing(result: object) -> Iterator[None]:
    """Name the cause when a result cannot be shown: a stranger's file may hold any nonsense."""
    try:
        yield
    except Exception as error:
        raise ConceptLensError(
            f"Cannot show this {type(result).__name__}, whose fields do not fit together "
            f"({error!r:.200}). If it was edited, repeat the run that made it. If not, this is a "
            "fault in conceptlens: please report it."
        ) from error


def module_for(result: object) -> ModuleType:
    """The module that shows ``result``."""
    for kind in map(kind_of, type(result).__mro__):
        if kind and isinstance(result, Result):
            return importlib.import_module(f"{__name__}.{_SHOWN_AS.get(kind, kind)}")
    remedy = "Give a result of conceptlens, such as that of explain, tcav or load."
    if isinstance(result, list | tuple):
        remedy = "Give each result as its own argument: report(*results)."
    raise ConceptLensError(f"Cannot show a value of type {type(result).__name__}. {remedy}")
