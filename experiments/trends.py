"""The criteria for the claims that Liu et al. make about a study."""

from typing import Any

import numpy as np
import pandas as pd

from experiments.frame import Claim

SALIENT = 0.05
SPARSE = 0.1
# For twelve orders, chance reaches this rank correlation in one direction about one time in twenty.
CORRELATION = 0.5
STRAIGHT = 0.9
STEEPER = 0.2


def claims_about(frame: pd.DataFrame, curve: np.ndarray) -> list[Claim]:
    """A claim for each metric of a study's ``frame``, and one for the final sparsity ``curve``."""
    is_final = frame["checkpoint"] == "final"
    final, always, earlier = (
        rows.groupby("order").mean(numeric_only=True)
        for rows in (frame[is_final], frame, frame[~is_final])
    )
    return [
        exponential("variance", final["variance"]),
        trend("stability", final["stability"], "falls", "in the final model"),
        trend("consistency", always["consistency"], "falls", "averaged over all checkpoints"),
        trend("instability", always["instability"], "rises", "averaged over all checkpoints"),
        trend("similarity", earlier["similarity"], "falls", "averaged over earlier checkpoints"),
        trend("adversarial", final["adversarial"], "rises", "in the final model"),
        sparse("sparsity", curve),
    ]


def trend(name: str, by_order: pd.Series, direction: str, scope: str) -> Claim:
    """Whether a metric ``"rises"`` or ``"falls"`` with the order. Undefined orders are left out."""
    values, sign = by_order.dropna(), {"rises": 1, "falls": -1}[direction]
    if len(values) < 3:
        return Claim(name, "fewer than three orders have a value", None)
    third = len(values) // 3
    low, high = values.iloc[:third].mean(), values.iloc[-third:].mean()
    rho = values.rank().corr(values.index.to_series().rank()) if values.nunique() > 1 else 0.0
    return Claim(
        name,
        {"low_orders": low, "high_orders": high, "spearman": rho, "by_order": by_order.tolist()},
        sign * rho >= CORRELATION and sign * (high - low) > 0,
        f"{scope}, it {direction} from the lowest third of the orders to the highest, with a rank "
        f"correlation of at least {CORRELATION} in size",
    )


def exponential(name: str, by_order: pd.Series) -> Claim:
    """Whether the logarithm of a metric is a rising straight line in the order."""
    logarithms = np.log(by_order[by_order > 0])
    if len(logarithms) < 3:
        return Claim(name, "fewer than three orders have a positive value", None)
    factor = np.exp(np.polyfit(logarithms.index, logarithms, 1)[0])
    r2 = np.corrcoef(logarithms.index, logarithms)[0, 1] ** 2
    return Claim(
        name,
        {"factor_per_order": factor, "r2": r2, "by_order": by_order.tolist()},
        factor > 1 and r2 >= STRAIGHT,
        f"in the final model, its logarithm rises along a line with R² of at least {STRAIGHT}",
    )


def steeper(frame: pd.DataFrame, accuracies: dict[str, float]) -> Claim:
    """Whether variance grows faster with the order as training goes on, by checkpoint."""
    name, variances = "training steepens the variance", frame.set_index(["checkpoint", "order"])
    fits = [exponential(name, variances.loc[each, "variance"]) for each in accuracies]
    if any(each.holds is None for each in fits):
        return Claim(name, "fewer than three orders have a positive value", None)
    factors = [each.measured["factor_per_order"] for each in fits]
    return Claim(
        name,
        {"epoch": [*accuracies], "test_accuracy": [*accuracies.values()], "factor": factors},
        factors[-1] >= factors[0] + STEEPER,
        f"the factor per order rises by {STEEPER} from the first checkpoint to the final model",
    )


def sparse(name: str, curve: np.ndarray, **context: Any) -> Claim:
    """Whether few dividends are salient, from the mean of the sorted |I| over the largest."""
    share = np.mean(curve > SALIENT)
    return Claim(
        name,
        {"salient_share": share, **context},
        share <= SPARSE,
        f"at most {SPARSE:.0%} of the mean sorted dividends are above {SALIENT:.0%} of the largest",
    )
