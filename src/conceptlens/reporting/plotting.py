"""Matplotlib figures, made without pyplot and so without a backend or global state."""

import io

from matplotlib.figure import Figure

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.result import Result
from conceptlens.reporting.sections import describer, showing


class _ShownFigure(Figure):
    """A notebook shows a plain Figure only once pyplot has set up its inline backend."""

    def show(self, warn: bool = True) -> None:
        raise ConceptLensError(
            "This figure has no window. Keep it with .savefig(path), or end a notebook's cell "
            "with it."
        )

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def plot(result: Result) -> Figure:
    """The main figure of a result. Keep it with ``.savefig(path)``; a notebook shows it.

    Examples:
        >>> figure = cl.plot(cl.harsanyi([0.0, 1, 2, 8]))
        >>> [axes.get_title(loc="left") for axes in figure.axes]
        ['Sparsity', 'Strength by order']
        >>> figure.savefig("dividends.png")
    """
    describe = describer(result)
    figure = _ShownFigure(layout="constrained")
    with showing(result):
        describe(result).figure(figure)
    return figure
