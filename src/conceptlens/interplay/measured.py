"""A TCAV result together with further measures of its concepts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from conceptlens.core.result import Result, ScoreResult

if TYPE_CHECKING:
    import pandas as pd

    from conceptlens.directions.tcav.result import TCAVResult
    from conceptlens.interactions.explanation import Explanation

_SHOWN = (
    *("concept", "layer", "score", "effect", "q_value", "accuracy"),
    *("ics", "basis_share", "completeness", "shap", "interaction", "interaction_effect"),
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MeasuredConcepts(ScoreResult):
    """What ``conceptlens tcav --measure`` found.

    Attributes:
        tcav: the test, whose CAVs were measured.
        measures: each measure's own result, as in ``measures["ics"]["layer3"]``. A layer at which
            a measure failed is left out, and the notes say why.
    """

    tcav: TCAVResult
    measures: dict[str, dict[str, Any]]

    @property
    def _parts(self) -> tuple[Result, ...]:
        """The results within, which a report shows after the table."""
        return (self.tcav, *(each for found in self.measures.values() for each in found.values()))

    def to_frame(self) -> pd.DataFrame:
        """TCAV's row for each concept and layer, with each measure's columns after its own."""
        import pandas as pd

        frame = self.tcav.to_frame()
        for measure, found in self.measures.items():
            tables = [
                pd.DataFrame({"concept": self.tcav.names, "layer": layer, **_columns(measure, r)})
                for layer, r in found.items()
            ]
            if tables:
                frame = frame.merge(pd.concat(tables), how="left", on=["concept", "layer"])
        return frame

    def summary(self) -> str:
        return self.tcav.summary()

    def _shown_frame(self) -> pd.DataFrame:
        return self.to_frame().filter(_SHOWN)


def _columns(measure: str, result: Any) -> dict[str, Any]:
    if measure == "ics":
        return {"ics": result.values}
    if measure == "basis":
        return {
            "basis_weight": result.weights,
            "basis_share": result.shares,
            "basis_linear": result.linear,
        }
    if measure == "completeness":
        return {"completeness": result.score}
    if measure == "shap":
        return {"shap": result.values}
    return _strongest_groups(result)


def _strongest_groups(result: Explanation) -> dict[str, Any]:
    """For each concept, the strongest group that it forms with others."""
    groups = [
        next(
            (each for each in result.concepts if k in each.indices and len(each.indices) > 1), None
        )
        for k in range(len(result.players))
    ]
    return {
        "interaction": [each.name if each else "" for each in groups],
        "interaction_effect": [each.effect if each else 0.0 for each in groups],
    }
