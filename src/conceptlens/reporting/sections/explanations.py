"""Many predictions, by the concepts that recur among them."""

from conceptlens.inputs.views import TableView
from conceptlens.interactions.explanation import GOOD_FIDELITY, Explanation
from conceptlens.interactions.recurrence import Explanations, target_of
from conceptlens.reporting.figures import Canvas, draw_bars, label
from conceptlens.reporting.sections import Section
from conceptlens.reporting.sections.explanation import readable_concepts
from conceptlens.reporting.style import decimals_for

_LISTED_CONCEPTS = 50
_LISTED_INPUTS = 200
_DRAWN = 15


def describe(result: Explanations) -> Section:
    frame = result.to_frame()
    listed = frame.head(_LISTED_CONCEPTS)
    scale = max(listed["effect"].abs(), default=0.0)
    inputs = [
        {
            "label": label,
            "target": target_of(each),
            "fidelity": each.fidelity,
            "poor": not each.fidelity >= GOOD_FIDELITY,
            "concepts": _strongest(each),
        }
        for label, each in zip(result.names, result, strict=True)
    ]
    return Section(
        title="Which concepts recur?",
        content={
            "rows": list(listed.itertuples()),
            "concepts": len(frame),
            "targets": list(frame["target"].unique()),
            "scale": scale,
            "decimals": decimals_for(scale),
            "inputs": sorted(inputs, key=lambda each: not each["poor"])[:_LISTED_INPUTS],
        },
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


def draw(result: Explanations, canvas: Canvas) -> None:
    shown = result.to_frame().head(_DRAWN)
    axes = canvas.panels(9, max(1.2 + 0.3 * len(shown), 3))
    targets = list(shown["target"].unique())
    names = [
        label(str(row.concept), most=24)
        + f" → {label(str(row.target), most=12)}" * (len(targets) > 1)
        + f" ({row.found}/{row.possible})"
        for row in shown.itertuples()
    ]
    x = f"Mean effect on {targets[0] if len(targets) == 1 else 'the target'}"
    draw_bars(axes, names, shown["effect"], title="The leading concepts (found/possible)", x=x)


def _strongest(explanation: Explanation) -> list[tuple[list[str], str, float]]:
    """The players, kind and effect of three concepts. A column is named with its value."""
    names = explanation.players
    if isinstance(view := explanation.view, TableView):
        names = tuple(f"{name} = {value}" for name, value in zip(names, view.values, strict=True))
    return [
        ([names[k] for k in each.indices], each.kind, each.effect)
        for each in readable_concepts(explanation)[:3]
    ]
