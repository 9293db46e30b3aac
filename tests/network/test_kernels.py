import pytest
import torch
from torch import nn

import conceptlens as cl
from conceptlens.core.seeding import seeded_torch
from conceptlens.network.fast import kernels


@pytest.mark.skipif(not kernels._AVAILABLE, reason="this PyTorch has no oneDNN linear kernel")
def test_the_kernel_for_other_makers_processors_gives_the_same_scores(monkeypatch):
    with seeded_torch(0):
        model, x = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 256)), torch.randn(8)
    values, used, linear = {}, [], kernels.linear
    monkeypatch.setattr(kernels, "linear", lambda *a: used.append(is_intel) or linear(*a))
    for is_intel in (True, False):
        monkeypatch.setattr(kernels, "_is_intel", lambda answer=is_intel: answer)
        values[is_intel] = cl.explain(model, x, baseline=0, target=0).interactions.values
    assert set(used) == {False}
    assert values[False] == pytest.approx(values[True], abs=1e-5)
