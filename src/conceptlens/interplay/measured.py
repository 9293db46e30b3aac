"""The table of importance measures, and a TCAV result together with some of them.

A measure is a public function ``f(model, examples, *, concepts, seed, batch_size)`` with an entry
in ``MEASURES``. It also gets the test's ``target``, ``score`` and ``reference`` if it takes those.
``measure_concepts`` and the report read this table. So does the command's help, which is why it
imports nothing heavy.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from conceptlens.core.result import Result, ScoreResult

if TYPE_CHECKING:
    import pandas as pd

    from conceptlens.directions.tcav.result import TCAVResult
    from conceptlens.games.terms import InteractiveConcept
    from conceptlens.interactions.single.explanation import Explanation


class Column(NamedTuple):
    """One with a ``meaning`` is explained in a report, and one with a ``title`` is drawn.

    Attributes:
        read: from the measure's result, one value, or one for each concept.
    """

    read: Callable[[Any], object]
    title: str = ""
    meaning: str = ""


@dataclass(frozen=True)
class Measure:
    """The public ``function`` with fixed ``options``, and the ``columns`` that it adds.

    Attributes:
        on: the test's inputs, a labelled set, or the one input with the median score.
    """

    function: str
    columns: Mapping[str, Column]
    on: Literal["inputs", "labelled", "median"] = "inputs"
    options: Mapping[str, object] = field(default_factory=dict)


def _strongest_groups(result: Explanation) -> list[InteractiveConcept | None]:
    """For each concept, the strongest group that it forms with others."""
    groups = [each for each in result.concepts if len(each.indices) > 1 and not each.shares]
    players = range(len(result.players))
    return [next((each for each in groups if k in each.indices), None) for k in players]


MEASURES = {
    "ics": Measure(
        "integrated_sensitivity",
        {"ics": Column(attrgetter("values"), "ICS", "how much of the score the concept carries")},
    ),
    "basis": Measure(
        "basis_decomposition",
        {
            "basis_weight": Column(attrgetter("weights")),
            "basis_share": Column(
                attrgetter("shares"), "Basis share", "its share of the class’s weight vector"
            ),
            "basis_linear": Column(attrgetter("linear")),
        },
        options={"approximate": True},
    ),
    "completeness": Measure(
        "completeness",
        {
            "completeness": Column(
                attrgetter("score"),
                "Completeness",
                "how much of the model’s accuracy all the concepts recover together",
            )
        },
        on="labelled",
    ),
    "shap": Measure(
        "concept_shap",
        {"shap": Column(attrgetter("values"), "ConceptSHAP", "its share of that completeness")},
        on="labelled",
    ),
    "interactions": Measure(
        "concept_interactions",
        {
            "interaction": Column(
                lambda result: [each.name if each else "" for each in _strongest_groups(result)],
                meaning="the strongest group of concepts that includes it, for one input",
            ),
            "interaction_effect": Column(
                lambda result: [each.effect if each else 0.0 for each in _strongest_groups(result)],
                "Strongest group",
            ),
        },
        on="median",
    ),
}


def measures_on(examples: str) -> list[str]:
    """The names of the measures that run on these examples."""
    return [name for name, measure in MEASURES.items() if measure.on == examples]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MeasuredConcepts(ScoreResult):
    """A TCAV result with importance measures, from ``measure_concepts``.

    Attributes:
        tcav: the test, whose CAVs were measured.
        measures: each measure's own result, as in ``measures["ics"]["layer3"]``. A layer at which
            a measure failed is left out, and the notes say why.
        failures: for each measure that failed at every layer, the last cause.
    """

    tcav: TCAVResult
    measures: dict[str, dict[str, Any]]
    failures: tuple[str, ...] = ()

    @property
    def _parts(self) -> tuple[Result, ...]:
        """The results within, which a report shows after the table."""
        return (self.tcav, *(each for found in self.measures.values() for each in found.values()))

    @property
    def _columns(self) -> dict[str, Column]:
        """Those of the measures that were found at some layer."""
        found = [measure for name, measure in MEASURES.items() if self.measures.get(name)]
        return {name: column for measure in found for name, column in measure.columns.items()}

    def to_frame(self) -> pd.DataFrame:
        """TCAV's row for each concept and layer, with each measure's columns after its own."""
        import pandas as pd

        frame = self.tcav.to_frame()
        for measure, found in self.measures.items():
            tables = [
                pd.DataFrame({"concept": self.tcav.names, "layer": layer}).assign(
                    **{name: each.read(result) for name, each in MEASURES[measure].columns.items()}
                )
                for layer, result in found.items()
            ]
            if tables:
                frame = frame.merge(pd.concat(tables), how="left", on=["concept", "layer"])
        return frame

    def summary(self) -> str:
        return self.tcav.summary()

    def _shown_frame(self) -> pd.DataFrame:
        shown = [name for name, each in self._columns.items() if each.title or each.meaning]
        return self.to_frame()[
            ["concept", "layer", "score", "effect", "q_value", "accuracy", *shown]
        ]
