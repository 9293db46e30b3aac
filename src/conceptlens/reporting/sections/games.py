"""Exact dividends, and the indices that follow from them."""

import numpy as np
import pandas as pd

from conceptlens.games.attribution.dividends import SALIENT_SHARE, Interactions
from conceptlens.games.attribution.indices import TITLES, InteractionIndex
from conceptlens.reporting.figures import Axis, Bars, Chart, Series, panels
from conceptlens.reporting.regions import REGION_ASSETS, region_key
from conceptlens.reporting.sections.base import Section

# How much is shown, chosen by eye so that a page and a figure stay readable.
_LISTED = 20
_DRAWN = 12
_CURVE_POINTS = 200
_MOST_DOTS = 31  # A curve with more points is a plain line.

_NEAR_THE_FLOOR = 100  # By judgement, a strength within this factor must be seen beside the floor.


def interactions(result: Interactions) -> Section:
    """How sparse the dividends are, and how strong at each order."""
    sparsity = _sparsity_chart(result)
    orders = order_chart(result)
    largest = _groups(result.to_frame(top=_LISTED))
    key = region_key(result.view, result.players, largest)
    return Section(
        title="Which players act together?",
        content={"sparsity": sparsity, "orders": orders, "largest": largest, "key": key},
        figure=panels(9, 3.6, sparsity.draw, orders.draw),
        settings={"Players": len(result.players), "Rounding in one value": result.rounding},
        assets=REGION_ASSETS if key else (),
    )


def interaction_index(result: InteractionIndex) -> Section:
    """An index's strongest groups."""
    largest = result.to_frame(top=_LISTED)
    names = [" AND ".join(group) for group in largest["players"][:_DRAWN]]
    title = f"{TITLES[result.kind]} index up to order {result.order}"
    x = "Estimated value" if result.estimated else "Value"
    key = region_key(result.view, result.players, _groups(largest))
    return Section(
        title="How is the score shared among players and groups?",
        content={"largest": _groups(largest), "key": key},
        figure=panels(9, 3.6, Bars(title, names, largest["value"][:_DRAWN], x=x).draw),
        settings={
            "Index": TITLES[result.kind],
            "Highest order": result.order,
            "Players": len(result.players),
            "Computed from": "fitted concepts" if result.estimated else "exact dividends",
        },
        assets=REGION_ASSETS if key else (),
    )


def order_chart(result: Interactions) -> Chart:
    """The mean |I(S)| at each order, above what rounding alone would give."""
    order, strength, floor = result.by_order()[["order", "strength", "floor"]].to_numpy().T
    # Reaching down to a distant floor on a logarithmic axis would flatten the curve.
    near_floor = np.any((strength > 0) & (strength < _NEAR_THE_FLOOR * floor))
    axis = Axis.logarithmic if near_floor else Axis.linear
    series = [
        Series("Strength", order, strength, "joined"),
        Series(f"Rounding floor (up to {floor[-1]:.1g})", order, floor, "dashed", "muted"),
    ]
    x = Axis.linear("Order (players in a group)", order, whole=True)
    return Chart("Strength by order", x, axis("Mean |dividend|", [strength, floor]), series)


def _sparsity_chart(result: Interactions) -> Chart:
    """|I(S)| against its rank (Liu et al., Figure 1b), with the first ranks spread out."""
    curve = result.sparsity_curve()
    ranks = np.unique(np.geomspace(1, len(curve), _CURVE_POINTS).round().astype(int))
    threshold = np.full(2, SALIENT_SHARE * curve[0])
    share = f"{SALIENT_SHARE:.0%} of the largest"
    series = [
        Series(
            "Dividends", ranks, curve[ranks - 1], "joined" if len(ranks) <= _MOST_DOTS else "line"
        ),
        Series(share, ranks[[0, -1]], threshold, "dashed", "muted"),
    ]
    x = Axis.logarithmic("Rank", ranks)
    y = Axis.linear("|dividend|", [0, curve[0]])
    return Chart("Sparsity", x, y, series)


def _groups(frame: pd.DataFrame) -> list[tuple[tuple[str, ...], str, float]]:
    return [(players, "and", value) for players, _, value in frame.itertuples(index=False) if value]
