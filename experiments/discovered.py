"""What the experiments on discovery share."""

import pandas as pd

import conceptlens as cl
from experiments.frame import MissingData, Setup


def pretrained(spec: str, **options) -> cl.ModelBundle:
    """A hub model, whose absence is like that of a data set."""
    try:
        return cl.load_model(spec, **options)
    except cl.ConceptLensError as error:
        raise MissingData(str(error)) from error


def other_methods(setup: Setup) -> tuple[str, ...]:
    """The methods beside which the default is measured."""
    return () if setup.preset == "smoke" else ("ace", "pca", "kmeans")


def merits(found: cl.Discovery) -> dict[str, float]:
    """Figures by which methods compare, all but stability from held-out inputs.

    ``deleted`` and ``kept`` are the mean shares of inputs that keep their class as the first one to
    five concepts are deleted, or kept alone.
    """
    assert found.curves is not None and found.completeness is not None
    return {
        "concepts": len(found.names),
        "significant": int((found.q_values <= 0.05).sum()),
        "completeness": found.completeness,
        "stability": float(found.stability.mean()),
        "deleted": float(found.curves.delete["top"][1:6].mean()),
        "kept": float(found.curves.keep["top"][1:6].mean()),
    }


def keep(setup: Setup, default: cl.Discovery, rows: dict[str, dict[str, float]]) -> None:
    """Write the default method's result, and the table of all methods."""
    cl.save(default, setup.path("result.conceptlens"))
    pd.DataFrame(rows).T.to_csv(setup.path("methods.csv"), index_label="method")
