"""``python -m benchmarks.table_speed [ROW ...]``: tables, beside shap and shapiq, on one thread.

Each side runs in a process of its own. The models and the rows are the same for both.
"""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import conceptlens as cl
from benchmarks.measure import Measurement, measure
from experiments.datasets import DEFAULT_FOLDER, adult

REFERENCE = 100
WIDE_ROWS = 100
PAIRED_BY_SHAPIQ = 2  # It takes so long that the rest is extrapolated.
MLP_ROWS = 100
EXACT_ROWS = 10  # On which the errors of the estimates are measured.
ONE_THREAD = {"n_jobs": 1, "verbose": -1, "random_state": 0}


def census() -> tuple[pd.DataFrame, pd.Series]:
    """Shuffled, and with codes for the categories, which shap's interventional values need."""
    threadpool_limits(1)
    table = adult(DEFAULT_FOLDER, with_gaps=True).sample(frac=1, random_state=0)
    income = table.pop("income").astype("category").cat.codes
    for name in table.select_dtypes(exclude="number"):
        table[name] = table[name].astype("category").cat.codes
    return table.astype(float), income


def boosted(side: str, rows: int) -> Callable[[], np.ndarray]:
    table, income = census()
    model = LGBMClassifier(**ONE_THREAD).fit(table, income)
    reference = table[-REFERENCE:]
    if side == "ours":
        return ours(model, table[:rows], reference)
    import shap

    def work() -> np.ndarray:
        explainer = shap.TreeExplainer(model, reference, feature_perturbation="interventional")
        return explainer.shap_values(table[:rows], check_additivity=False)

    return work


def ours(model, rows: pd.DataFrame, reference: pd.DataFrame, **options) -> Callable[[], np.ndarray]:
    explain_many = cl.explain_many  # Imported before the clock starts, as the other side is.

    def work() -> np.ndarray:
        many = explain_many(model, rows, reference=reference, target=1, progress=False, **options)
        many.summary()
        return np.array([each.shapley() for each in many])

    return work


def wide(side: str) -> Callable[[], None]:
    threadpool_limits(1)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 100))
    y = x @ rng.normal(size=100) + (x[:, :50] * x[:, 50:]) @ rng.normal(size=50)
    model = LGBMRegressor(n_estimators=500, max_depth=6, num_leaves=64, **ONE_THREAD).fit(x, y)
    explain_many = cl.explain_many
    from shapiq import TreeExplainer

    def work() -> None:
        if side == "ours":
            for each in explain_many(
                model, x[:WIDE_ROWS], reference=x[-REFERENCE:], progress=False
            ):
                each.index("SII")
        else:
            explainer = TreeExplainer(model, max_order=2, index="SII")
            for row in x[:PAIRED_BY_SHAPIQ]:
                explainer.explain(row)

    return work


def network(side: str) -> Callable[[], np.ndarray]:
    table, income = census()
    model = make_pipeline(StandardScaler(), MLPClassifier(max_iter=30, random_state=0))
    model.fit(table, income)
    reference = table[-REFERENCE:]
    if side == "ours":
        return ours(model, table[:MLP_ROWS], reference, score="probability")
    if side == "exact":
        return ours(model, table[:EXACT_ROWS], reference, score="probability", method="exact")
    import shap

    def chance(rows: pd.DataFrame) -> np.ndarray:
        return model.predict_proba(rows)[:, 1]

    explainer = shap.Explainer(chance, reference, seed=0)
    explainer(table[:1], silent=True)  # It compiles its kernels on first use.
    return lambda: explainer(table[:MLP_ROWS], silent=True).values


def line(own: Measurement, other: Measurement, agreement: str, factor: float = 1) -> str:
    seconds = factor * other.seconds
    times = f"{own.seconds:.3g} s | {seconds:.3g} s | {seconds / own.seconds:.1f}×"
    return f"{times} | {own.gigabytes:.2f} GB | {other.gigabytes:.2f} GB | {agreement}"


def beside_tree_shap(rows: int) -> str:
    own, other = (measure(partial(boosted, side, rows)) for side in ("ours", "shap"))
    return line(own, other, f"differ by {np.abs(own.result - other.result).max():.0e} at most")


def beside_shapiq() -> str:
    own, other = (measure(partial(wide, side)) for side in ("ours", "shapiq"))
    return line(own, other, "", factor=WIDE_ROWS / PAIRED_BY_SHAPIQ)


def beside_shap() -> str:
    own, other, exact = (measure(partial(network, side)) for side in ("ours", "shap", "exact"))
    errors = [np.sqrt(np.mean((x.result[:EXACT_ROWS] - exact.result) ** 2)) for x in (own, other)]
    return line(own, other, "errors of {:.1e} and {:.1e}".format(*errors))


ROWS = {
    "adult-1000": partial(beside_tree_shap, 1000),
    "adult-all": partial(beside_tree_shap, 32561),
    "wide-pairs": beside_shapiq,
    "mlp": beside_shap,
}

if __name__ == "__main__":
    print("| Row | conceptlens | Peer | Ratio | Peak memory | The peer's | Shapley values |")
    for name in sys.argv[1:] or ROWS:
        print(f"| {name} | {ROWS[name]()} |", flush=True)
