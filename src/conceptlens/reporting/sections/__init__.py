"""One module for each kind of result.

A module offers ``describe(result) -> Section`` for the page and ``draw(result, figure)`` for
Matplotlib. Its template in ``templates/`` has the module's name.
"""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from conceptlens.core.errors import ConceptLensError

# Classes go by name, so that a report loads only what its own results need.
_MODULES = {
    "conceptlens.directions.importance.basis_result.BasisDecomposition": "basis",
    "conceptlens.directions.causal.result.CausalEffect": "causal",
    "conceptlens.directions.completeness.result.Completeness": "completeness",
    "conceptlens.directions.completeness.result.ConceptSHAP": "completeness",
    "conceptlens.directions.concepts.Concepts": "concepts",
    "conceptlens.directions.importance.contrast_result.ModelContrast": "contrast",
    "conceptlens.directions.importance.integrated_result.IntegratedSensitivity": "integrated",
    "conceptlens.directions.importance.regression_result.RegressionConcepts": "regression",
    "conceptlens.directions.tcav.result.TCAVResult": "tcav",
    "conceptlens.discovery.counterfactual.result.Dissection": "dissection",
    "conceptlens.discovery.proposals_result.Proposals": "proposals",
    "conceptlens.discovery.result.Discovery": "discovery",
    "conceptlens.games.dividends.Interactions": "interactions",
    "conceptlens.games.index_result.InteractionIndex": "index",
    "conceptlens.interactions.comparison.BaselineComparison": "comparison",
    "conceptlens.interactions.study.result.Study": "study",
    "conceptlens.interactions.study.result.StudyComparison": "study",
    "conceptlens.interactions.explanation.Explanation": "explanation",
    "conceptlens.interactions.recurrence.Explanations": "recurrence",
    "conceptlens.interplay.labels.InteractionLabels": "labels",
    "conceptlens.interplay.measured.MeasuredConcepts": "measured",
    "conceptlens.plans.result.PlanExplanation": "plan",
    "conceptlens.trainable.bottleneck.results.BottleneckPrediction": "bottleneck",
    "conceptlens.trainable.bottleneck.results.InterventionCurve": "corrections",
    "conceptlens.trainable.leakage_result.Leakage": "leakage",
}


@dataclass(frozen=True)
class Section:
    """One result's part of a page.

    Attributes:
        title: the question that the result answers.
        content: the template's variables.
        settings: what produced the result; entries that are None are left out.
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
    for kind in type(result).__mro__:
        if name := _MODULES.get(f"{kind.__module__}.{kind.__qualname__}"):
            return importlib.import_module(f"{__name__}.{name}")
    remedy = "Give a result of conceptlens, such as that of explain, tcav or load."
    if isinstance(result, list | tuple):
        remedy = "Give each result as its own argument: report(*results)."
    raise ConceptLensError(f"Cannot show a value of type {type(result).__name__}. {remedy}")
