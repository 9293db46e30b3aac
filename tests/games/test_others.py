from dataclasses import replace

import numpy as np
import pytest

import conceptlens as cl
from conceptlens.games.terms import the_others


def test_the_others_are_their_single_players_everywhere(tmp_path):
    weights = np.arange(20.0, 0, -1) * (-1) ** np.arange(20)
    full = cl.explain(lambda z: z @ weights, np.ones(20), baseline=0)
    concepts = (*full.concepts[:3], the_others(full.concepts[3:]))
    e = replace(full, fit=replace(full.fit, concepts=concepts))
    e = cl.load(cl.save(e, tmp_path / "e"))
    masks = np.random.default_rng(0).random((50, 20)) < 0.5
    assert e.predict(masks) == pytest.approx(masks @ weights)
    assert e.intercept + sum(each.effect for each in e.concepts) == pytest.approx(e.prediction)
    assert e.banzhaf() == pytest.approx(weights)
    assert e.index("FSII").values == pytest.approx(weights[e.index("FSII").groups[:, 0]])
    assert e.to_frame().iloc[-1, :3].tolist() == ["the others", "others", 1]
