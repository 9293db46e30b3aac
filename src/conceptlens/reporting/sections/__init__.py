"""How each kind of result is shown.

A function with the kind's stored name turns it into a ``Section``. Its template in ``templates/``
has that name too.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.result import Result
from conceptlens.storage.kinds import kind_of

# Each module is imported only for its own kinds, since some load large libraries.
_KINDS = {
    "auditing": ("audit", "check", "repair"),
    "concepts": ("concepts", "tcav", "measured_concepts", "completeness"),
    "contrast": ("model_contrast",),
    "discovery": ("discovery", "proposals", "dissection"),
    "prediction": ("explanation",),
    "explanations": ("baseline_comparison", "interaction_labels"),
    "games": ("interactions", "interaction_index"),
    "importance": (
        "integrated_sensitivity",
        "regression_concepts",
        "basis_decomposition",
        "causal_effect",
    ),
    "many": ("explanations",),
    "plans": ("plan_explanation",),
    "study": ("study",),
    "trainable": ("bottleneck_prediction", "intervention_curve", "leakage"),
}
_SHOWN_AS = {"concept_shap": "completeness", "study_comparison": "study"}


@dataclass(frozen=True)
class Section:
    """One result's part of a page, and its figure.

    Attributes:
        title: the question that the result answers.
        content: the template's variables.
        figure: draws on an empty Matplotlib figure.
        settings: what produced the result, besides the fields that ``page.py`` reads from any.
            Entries that are None are left out.
        assets: the style sheets and scripts in ``assets/`` that the template needs.
        warns: whether the summary opens with a reason not to trust the result.
    """

    title: str
    content: dict[str, Any]
    figure: Callable[[Any], None]
    settings: dict[str, object] = field(default_factory=dict)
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


def describer(result: object) -> Callable[[Any], Section]:
    """The function that shows ``result``."""
    for kind in map(kind_of, type(result).__mro__ if isinstance(result, Result) else ()):
        name = _SHOWN_AS.get(str(kind), str(kind))
        if module := next((each for each in _KINDS if name in _KINDS[each]), None):
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    remedy = "Give a result of conceptlens, such as that of explain, tcav or load."
    if isinstance(result, list | tuple):
        remedy = "Give each result as its own argument: report(*results)."
    raise ConceptLensError(f"Cannot show a value of type {type(result).__name__}. {remedy}")
