import numpy as np
import pandas as pd
import pytest
import torch

from experiments.catalogue.easy_first import mean_order, settled
from experiments.frame import Setup, run
from experiments.trends import claims_about, exponential, trend

ORDERS = np.arange(1, 13)
NAMES = ["variance", "stability", "consistency", "instability", "similarity", "adversarial"]


@pytest.mark.parametrize("true", [True, False])
def test_each_verdict_follows_the_numbers(true):
    up = 2.0 ** (ORDERS if true else -ORDERS)
    columns = dict(zip(NAMES, [up, 1 / up, 1 / up, up, 1 / up, up], strict=True), order=ORDERS)
    early = pd.DataFrame({**columns, "checkpoint": "5"})
    frame = pd.concat([early, early.assign(checkpoint="final", similarity=1.0)])
    claims = claims_about(frame, 0.5 ** np.arange(100) if true else np.linspace(1, 0, 100))
    assert [claim.claim for claim in claims] == [*NAMES, "sparsity"]
    assert [claim.holds for claim in claims] == [true] * 7


def test_a_flat_or_undefined_curve_is_no_trend():
    assert not trend("flat", pd.Series(1.0, ORDERS), "rises", "").holds
    assert trend("undefined", pd.Series(np.nan, ORDERS), "rises", "").holds is None


def test_linear_growth_is_not_exponential():
    assert not exponential("linear", pd.Series(0.0004 * ORDERS, ORDERS)).holds


def test_a_sample_is_learned_once_it_is_never_forgotten():
    learned = torch.tensor([[1, 1, 0, 1], [1, 0, 1, 1], [1, 1, 1, 0]]).bool()
    assert settled(learned).tolist() == [1, 3, 2, 4]


def test_the_mean_order_of_planted_concepts():
    found = mean_order(lambda x: x[:, 0] - 3 * x[:, 1:].prod(dim=1), torch.ones(4), baseline=0)
    assert found == pytest.approx((1 * 1 + 3 * 3) / 4)


def test_the_theorems_and_errata_are_confirmed(tmp_path):
    claims = run("theorems", Setup(preset="smoke", data=tmp_path, out=tmp_path))
    assert [claim.claim for claim in claims if not claim.holds] == [
        "Theorem 2, on a ReLU network",
        "Proposition 1 as printed",
        "Appendix G.4 as printed",
    ]
