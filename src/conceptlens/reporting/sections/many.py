"""Many predictions at once."""

import pandas as pd

from conceptlens.games.terms import LONGEST_NAME
from conceptlens.inputs.views import TableView
from conceptlens.interactions.explanation import GOOD_FIDELITY, Explanation
from conceptlens.interactions.recurrence import Explanations, target_of
from conceptlens.reporting.figures import Bars, label, panels
from conceptlens.reporting.sections import Section

_DRAWN = 15
_LISTED_CONCEPTS = 50
_LISTED_INPUTS = 200


def explanations(result: Explanations) -> Section:
    """Many predictions, by the concepts that recur among them."""
    frame = result.to_frame()
    listed = frame.head(_LISTED_CONCEPTS)
    inputs = [
        {
            "label": name,
            "target": target_of(each),
            "fidelity": each.fidelity,
            "poor": not each.fidelity >= GOOD_FIDELITY,
            "concepts": _strongest(each),
        }
        for name, each in zip(result.names, result, strict=True)
    ]
    bars = _leading(frame.head(_DRAWN))
    return Section(
        title="Which concepts recur?",
        content={
            "rows": list(listed.itertuples()),
            "concepts": len(frame),
            "targets": list(frame["target"].unique()),
            "scale": max(listed["effect"].abs(), default=0.0),
            "inputs": sorted(inputs, key=lambda each: not each["poor"])[:_LISTED_INPUTS],
        },
        figure=panels(9, max(1.2 + 0.3 * len(bars.names), 3), bars.draw),
        settings={
            "Model": result[0].model,
            "Inputs": len(result),
            "Score": result[0].score.replace("_", "-"),
            "Baseline": "; ".join(dict.fromkeys(each.baseline for each in result)),
            "Method": " and ".join(sorted({each.method for each in result})),
            "Model evaluations": sum(each.evaluations for each in result),
            "Seed": str(result[0].seed),
        },
        assets=("many.css",),
        warns=any(each["poor"] for each in inputs),
    )


def _leading(shown: pd.DataFrame) -> Bars:
    targets = list(shown["target"].unique())
    names = [
        label(str(row.concept), longest=24)
        + f" → {label(str(row.target), longest=12)}" * (len(targets) > 1)
        + f" ({row.found}/{row.possible})"
        for row in shown.itertuples()
    ]
    x = f"Mean effect on {targets[0] if len(targets) == 1 else 'the target'}"
    return Bars("The leading concepts (found/possible)", names, shown["effect"], x=x)


def _strongest(result: Explanation) -> list[tuple[list[str], str, float]]:
    """The players, kind and effect of three concepts. A column is named with its value."""
    names = result.players
    if isinstance(view := result.view, TableView):
        names = tuple(f"{name} = {value}" for name, value in zip(names, view.values, strict=True))
    readable = [each for each in result.concepts if len(each.indices) <= LONGEST_NAME]
    return [([names[k] for k in each.indices], each.kind, each.effect) for each in readable[:3]]
