"""Exact ConceptSHAP of 8 concepts on 2,000 examples, at a hidden layer 64 wide.

The head has one more hidden layer and 10 classes. Each function does its set-up, and returns the
work to be timed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

import conceptlens as cl
from experiments.training import fit, seeded

CONCEPTS = 8
EXAMPLES = 2000
LOOPED = 8


def ours() -> Callable[[], Any]:
    """The default call: all 255 decoders."""
    *question, concepts = _case()
    shap = cl.concept_shap
    return lambda: shap(*question, concepts=concepts, progress=False).score


def one_after_another() -> Callable[[], Any]:
    """The same decoders, alone, for one coalition of each size. Activations are read beforehand."""
    from conceptlens.directions.completeness.problem import STEPS, DecodingProblem
    from conceptlens.network.network import Network

    model, inputs, labels, concepts = _case()
    problem = DecodingProblem(
        Network(model),
        inputs,
        labels,
        concepts,
        held_out=0.3,
        steps=STEPS,
        multi_label=None,
        seed=0,
        progress=False,
    )

    def work() -> float:
        for coalition in np.tri(LOOPED, CONCEPTS, dtype=bool):
            hits = problem.held_out_hits(concepts.directions, coalition[None])
        return float(problem.scoring.scores(hits)[0])

    return work


def _case() -> tuple[Any, ...]:
    with seeded(0):
        x = torch.randn(EXAMPLES, 32)
        y = (x[:, :CONCEPTS] @ torch.randn(CONCEPTS, 10)).argmax(dim=1)
        model = nn.Sequential(
            nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)
        )
    fit(model, x, y, epochs=10, rate=0.01, seed=0, adam=True)
    hidden = model[:2](x).detach().double()
    directions = torch.linalg.pinv(hidden - hidden.mean(dim=0)) @ x[:, :CONCEPTS].double()
    return model, x, y, cl.Concepts(directions.T, layer="1")
