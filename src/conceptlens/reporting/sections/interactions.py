"""Exact dividends: how sparse they are, and how strong at each order."""

import numpy as np

from conceptlens.games.dividends import SALIENT_SHARE, Interactions
from conceptlens.reporting.charts import Axis, Chart, Series
from conceptlens.reporting.figures import Canvas, draw_chart
from conceptlens.reporting.sections import Section

_LISTED = 20
_CURVE_POINTS = 200


def describe(result: Interactions) -> Section:
    largest = result.to_frame(top=_LISTED)
    return Section(
        title="Which players act together?",
        content={
            "sparsity": sparsity_chart(result),
            "orders": order_chart(result),
            "largest": [
                (row.players, "and", row.dividend) for row in largest.itertuples() if row.dividend
            ],
            "scale": largest["dividend"].abs().max(),
        },
        settings={"Players": len(result.players), "Rounding in one value": result.rounding},
    )


def draw(result: Interactions, canvas: Canvas) -> None:
    left, right = canvas.panels(9, 3.6, 1, 2)
    draw_chart(left, sparsity_chart(result), title="Sparsity")
    draw_chart(right, order_chart(result), title="Strength by order")


def sparsity_chart(result: Interactions) -> Chart:
    """|I(S)| against its rank (Liu et al., Figure 1b), with the first ranks spread out."""
    curve = result.sparsity_curve()
    ranks = np.unique(np.geomspace(1, len(curve), _CURVE_POINTS).round().astype(int))
    threshold = np.full(2, SALIENT_SHARE * curve[0])
    return Chart(
        Axis.logarithmic("Rank", ranks),
        Axis.linear("|dividend|", [0, curve[0]]),
        (
            Series("Dividends", ranks, curve[ranks - 1], "joined" if len(ranks) < 32 else "line"),
            Series(
                f"{SALIENT_SHARE:.0%} of the largest", ranks[[0, -1]], threshold, "dashed", "muted"
            ),
        ),
    )


def order_chart(result: Interactions) -> Chart:
    """The mean |I(S)| at each order, above what rounding alone would give."""
    order, strength, floor = result.by_order()[["order", "strength", "floor"]].to_numpy().T
    # Reaching down to a distant floor on a logarithmic axis would flatten the curve.
    near_floor = np.any((strength > 0) & (strength < 100 * floor))
    axis = Axis.logarithmic if near_floor else Axis.linear
    return Chart(
        Axis.linear("Order (players in a group)", order, whole=True),
        axis("Mean |dividend|", [strength, floor]),
        (
            Series("Strength", order, strength, "joined"),
            Series(f"Rounding floor (up to {floor[-1]:.1g})", order, floor, "dashed", "muted"),
        ),
    )
