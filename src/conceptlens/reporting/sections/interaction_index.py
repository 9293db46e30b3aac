"""An interaction index: its strongest groups."""

from conceptlens.games.index_result import InteractionIndex
from conceptlens.games.indices import TITLES
from conceptlens.reporting.figures import Canvas, draw_bars
from conceptlens.reporting.sections import Section

_LISTED = 20
_DRAWN = 12


def describe(result: InteractionIndex) -> Section:
    largest = result.to_frame(top=_LISTED)
    return Section(
        title="How is the score shared among players and groups?",
        content={
            "largest": [
                (row.players, "and", row.value) for row in largest.itertuples() if row.value
            ],
            "scale": largest["value"].abs().max(),
        },
        settings={
            "Index": TITLES[result.kind],
            "Highest order": result.order,
            "Players": len(result.players),
            "Computed from": "fitted concepts" if result.estimated else "exact dividends",
        },
    )


def draw(result: InteractionIndex, canvas: Canvas) -> None:
    largest = result.to_frame(top=_DRAWN)
    names = [" AND ".join(group) for group in largest["players"]]
    title = f"{TITLES[result.kind]} index up to order {result.order}"
    x = "Estimated value" if result.estimated else "Value"
    draw_bars(canvas.panels(9, 3.6), names, list(largest["value"]), title=title, x=x)
