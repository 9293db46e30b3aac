"""The significance level, which every call that reports p-values takes as ``level``."""

from numbers import Real

from conceptlens.core.errors import ConceptLensError

DEFAULT_LEVEL = 0.05  # The usual convention.


def check_level(level: object) -> float:
    """Return ``level`` as a float, refusing anything but a number between 0 and 1."""
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise ConceptLensError(f"level is {level!r}. Give a number between 0 and 1, such as 0.05.")
    return float(level)
