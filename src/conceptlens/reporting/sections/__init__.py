"""How each kind of result is shown.

A function with the kind's stored name turns it into a ``Section``. Its template in ``templates/``
has that name too.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.result import Result
from conceptlens.reporting.sections.base import Section
from conceptlens.storage.kinds import kind_of

# Each module is imported only for its own kinds, since some load large libraries.
_KINDS = {
    "auditing": ("audit", "check", "repair"),
    "concepts": ("concepts", "tcav", "measured_concepts", "completeness"),
    "contrast": ("model_contrast",),
    "discovery": ("discovery", "proposals", "dissection"),
    "prediction": ("explanation",),
    "explanations": ("baseline_comparison", "counterfactuals", "interaction_labels"),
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
        for module, names in _KINDS.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    remedy = "Give a result of conceptlens, such as that of explain, tcav or load."
    if isinstance(result, list | tuple):
        remedy = "Give each result as its own argument: report(*results)."
    raise ConceptLensError(f"Cannot show a value of type {type(result).__name__}. {remedy}")
